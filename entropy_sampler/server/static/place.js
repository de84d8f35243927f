// Where this tab was, so that a reload returns there: its stories, their versions, the caret and the focus.

import { find } from "./dom.js";
import { Preferences } from "./preferences.js";

const editors = () => [...document.querySelectorAll("#desk textarea")].filter((input) => input.checkVisibility());

export class Place {
  #tab = new Preferences("sessionStorage", "place");
  #lastEditor = null;

  constructor() {
    find("#desk").addEventListener("focusin", ({ target }) => target.matches("textarea") && (this.#lastEditor = target));
  }

  get kind() {
    return this.#tab.get("kind");
  }

  // The last story of that kind, as {id, version}.
  storyOf(kind) {
    return this.#tab.get(kind) ?? {};
  }

  note({ id, kind, head }) {
    this.#tab.set("kind", kind);
    this.#tab.set(kind, { id, version: head.id });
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
