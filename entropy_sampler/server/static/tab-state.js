// What a reload restores in this tab: the open stories and their versions, the caret and the focus.

import { find } from "./dom.js";
import { Preferences } from "./preferences.js";

const editors = () => [...document.querySelectorAll("#app textarea")].filter((input) => input.checkVisibility());

export class TabState {
  #tab = new Preferences("sessionStorage", "place");
  #lastEditor = null;

  constructor() {
    find("#app").addEventListener("focusin", ({ target }) => target.matches("textarea") && (this.#lastEditor = target));
  }

  get mode() {
    return this.#tab.get("kind");
  }

  // The story that was last open in that mode, as {id, version}.
  storyOf(mode) {
    return this.#tab.get(mode) ?? {};
  }

  remember({ id, mode, head }) {
    this.#tab.set("kind", mode);
    this.#tab.set(mode, { id, version: head.id });
  }

  leave() {
    const { selectionStart: start, selectionEnd: end } = this.#lastEditor ?? {};
    const editor = editors().indexOf(this.#lastEditor);
    this.#tab.set("caret", { editor, start, end, scroll: find("main").scrollTop, hasNotes: !find("#notes-panel").hidden });
  }

  // Returns false if the tab is new.
  resume() {
    const caret = this.#tab.get("caret");
    if (caret?.hasNotes && find("#notes-panel").hidden) find("#show-notes").click();
    const input = editors()[caret?.editor];
    if (!input) return false;
    input.focus({ preventScroll: true });
    input.setSelectionRange(caret.start, caret.end);
    find("main").scrollTop = caret.scroll;
    return true;
  }
}
