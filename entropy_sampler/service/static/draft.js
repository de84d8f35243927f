// Keeps the page's state in the browser. The format's version is in the key, so a release never
// overwrites a draft that it cannot read. A tab writes only the parts that it changed.

import { showError } from "./dom.js";

const KEY = "entropy-sampler.draft.1";
const DELAY_MS = 400;

export class Draft {
  #timer = null;
  #known = {}; // Each part's JSON, as this tab last saved or took it.

  // `parts` has, by name, objects with a `state`. `adopt(name, state)` is for another tab's change.
  constructor(parts, adopt) {
    this.parts = parts;
    addEventListener("pagehide", () => this.#flush());
    document.addEventListener("visibilitychange", () => this.#flush());
    addEventListener("storage", ({ key, oldValue, newValue }) => {
      if (key !== KEY || !newValue) return;
      const [old, stored] = [oldValue, newValue].map((text) => JSON.parse(text) ?? {});
      for (const name of Object.keys(parts).filter((each) => each in stored)) {
        if (JSON.stringify(stored[name]) === JSON.stringify(old[name]) || this.#isChanged(name)) continue;
        adopt(name, stored[name]);
        this.#note(name);
      }
    });
  }

  // A draft that cannot be read is set aside, and not lost.
  load() {
    let text = null;
    for (const name of Object.keys(this.parts)) this.#note(name);
    try {
      text = localStorage.getItem(KEY);
      for (const [name, state] of Object.entries(JSON.parse(text) ?? {})) {
        if (Object.hasOwn(this.parts, name)) this.parts[name].state = state;
      }
      for (const name of Object.keys(this.parts)) this.#note(name);
    } catch {
      if (text === null) return; // Storage is blocked, which the first save reports.
      for (const [name, part] of Object.entries(this.parts)) part.state = JSON.parse(this.#known[name]);
      localStorage.removeItem(KEY);
      localStorage.setItem(`${KEY}.damaged`, text);
      showError(new Error(`The saved draft is damaged. It is kept in this site's local storage as ${KEY}.damaged.`));
    }
  }

  touch() {
    this.#timer ??= setTimeout(() => this.#flush(), DELAY_MS);
  }

  #note(name) {
    this.#known[name] = JSON.stringify(this.parts[name].state);
  }

  #isChanged(name) {
    return this.#known[name] !== JSON.stringify(this.parts[name].state);
  }

  #flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const changed = Object.keys(this.parts).filter((name) => this.#isChanged(name));
    if (!changed.length) return;
    const textAlone = (_, value) => (value?.options ? { text: value.text } : value);
    for (const replacer of [undefined, textAlone]) {
      try {
        const stored = JSON.parse(localStorage.getItem(KEY)) ?? {};
        for (const name of changed) stored[name] = this.parts[name].state;
        localStorage.setItem(KEY, JSON.stringify(stored, replacer));
        for (const name of changed) this.#note(name);
        return;
      } catch {} // Over the quota, the candidates go before the words do.
    }
    showError(new Error("This browser cannot store the draft. Copy your text before you leave."));
  }
}
