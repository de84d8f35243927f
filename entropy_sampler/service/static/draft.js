// Keeps the page's state in the browser, a key for each part, so a tab writes only what it changed.
// The format's version is in the keys, so a release never overwrites a draft that it cannot read.

import { showError } from "./dom.js";

const PREFIX = "entropy-sampler.draft.1.";
const DELAY_MS = 700;

const textAlone = (_, value) => (value?.options ? { text: value.text } : value);

export class Draft {
  #timer = null;
  #known = {}; // Each part's JSON, as this tab last saved or took it.

  // `parts` has, by name, objects with a `state`. `adopt(name, state)` is for another tab's change.
  constructor(parts, adopt) {
    this.parts = parts;
    addEventListener("pagehide", () => this.#flush());
    document.addEventListener("visibilitychange", () => this.#flush());
    addEventListener("storage", ({ key, newValue }) => {
      const name = Object.keys(parts).find((each) => PREFIX + each === key);
      if (!name || !newValue || this.#json(name) !== this.#known[name]) return;
      if (adopt(name, JSON.parse(newValue))) this.#known[name] = this.#json(name);
    });
  }

  // A part that cannot be read is set aside, and not lost.
  load() {
    for (const [name, part] of Object.entries(this.parts)) {
      const [key, empty] = [PREFIX + name, part.state];
      let text = null;
      try {
        text = localStorage.getItem(key);
        if (text !== null) part.state = JSON.parse(text);
      } catch {
        if (text === null) continue; // Storage is blocked, which the first save reports.
        part.state = empty;
        localStorage.removeItem(key);
        localStorage.setItem(`${key}.damaged`, text);
        showError(new Error(`The saved draft is damaged. It is kept in this site's local storage as ${key}.damaged.`));
      }
      this.#known[name] = this.#json(name);
    }
  }

  touch() {
    this.#timer ??= setTimeout(() => this.#flush(), DELAY_MS);
  }

  #json(name, replacer) {
    return JSON.stringify(this.parts[name].state, replacer);
  }

  #flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    for (const name of Object.keys(this.parts)) {
      const text = this.#json(name);
      if (text === this.#known[name]) continue;
      // Over the quota, the candidates go before the words do.
      if (!store(name, text) && !store(name, this.#json(name, textAlone))) {
        showError(new Error("This browser cannot store the draft. Copy your text before you leave."));
      }
      this.#known[name] = text;
    }
  }
}

function store(name, text) {
  try {
    localStorage.setItem(PREFIX + name, text);
    return true;
  } catch {
    return false;
  }
}
