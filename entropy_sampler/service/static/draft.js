// Keeps the page's state in the browser. The format's version is in the key, so a release never
// overwrites a draft that it cannot read.

import { showError } from "./dom.js";

const KEY = "entropy-sampler.draft.1";
const DELAY_MS = 400;

export class Draft {
  #timer = null;

  // `adopt(state)` is called when another tab has saved.
  constructor(gather, adopt) {
    this.gather = gather;
    addEventListener("pagehide", () => this.#flush());
    document.addEventListener("visibilitychange", () => this.#flush());
    addEventListener("storage", ({ key, newValue }) => {
      if (key === KEY && newValue && this.#timer === null) adopt(JSON.parse(newValue));
    });
  }

  // Calls `use(state)`. A draft that it cannot take is set aside, and not lost.
  load(use) {
    let stored = null;
    try {
      stored = localStorage.getItem(KEY);
      use(JSON.parse(stored) ?? {});
    } catch {
      use({});
      if (stored === null) return; // Storage is blocked, which the first save reports.
      localStorage.removeItem(KEY);
      localStorage.setItem(`${KEY}.damaged`, stored);
      showError(new Error(`The saved draft is damaged. It is kept in this site's local storage as ${KEY}.damaged.`));
    }
  }

  touch() {
    this.#timer ??= setTimeout(() => this.#flush(), DELAY_MS);
  }

  // For changes that came from the store itself.
  settle() {
    clearTimeout(this.#timer);
    this.#timer = null;
  }

  #flush() {
    if (this.#timer === null) return;
    this.settle();
    const textAlone = (_, value) => (value?.options ? { text: value.text } : value);
    for (const replacer of [undefined, textAlone]) {
      try {
        localStorage.setItem(KEY, JSON.stringify(this.gather(), replacer));
        return;
      } catch {} // Over the quota, the candidates go before the words do.
    }
    showError(new Error("This browser cannot store the draft. Copy your text before you leave."));
  }
}
