// Opens and closes the panels and dialogs, and switches the highlights on and off.

import { find } from "./dom.js";

const HIGHLIGHT_KEYS = { entropy: "tint", cliches: "worn" }; // The storage key of each checkbox.

// `stored` is the Preferences object for the highlights. `onResize()` is called when a panel opens or closes.
export function bindPanels(stored, onResize) {
  find("#show-settings").onclick = () => find("#settings").showModal();
  for (const close of document.querySelectorAll("dialog .close")) close.onclick = () => close.closest("dialog").close();
  for (const toggle of document.querySelectorAll("[aria-controls]")) {
    toggle.onclick = () => {
      const panel = find(`#${toggle.getAttribute("aria-controls")}`);
      toggle.ariaExpanded = !(panel.hidden = !panel.hidden);
      panel.querySelector("textarea")?.focus();
      onResize();
    };
  }
  for (const [name, key] of Object.entries(HIGHLIGHT_KEYS)) {
    const box = Object.assign(find(`#show-${name}`), { checked: stored.get(key) ?? true });
    box.onchange = () => {
      document.body.classList.toggle(`no-${name}`, !box.checked);
      stored.set(key, box.checked);
    };
    box.onchange();
  }
}
