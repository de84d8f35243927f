// Shows how full the context is, with a link to where a long story is truncated.

import { find, setText } from "./dom.js";

const DELAY_MS = 1000;

export class ContextMeter {
  #timer = null;
  #latestRequest = 0;

  // `measure()` resolves to the current view's contextUsage(). `onChange()` is called after each update.
  constructor(measure, onChange) {
    Object.assign(this, { measure, onChange });
  }

  // Debounced, because the server has to tokenize the whole story.
  refresh(delay = DELAY_MS) {
    clearTimeout(this.#timer);
    const request = ++this.#latestRequest;
    this.#timer = setTimeout(async () => {
      const usage = await this.measure().catch(() => null); // The next generation reports the error.
      if (request === this.#latestRequest) this.#show(usage);
    }, delay);
  }

  #show(usage) {
    find("#context-usage").hidden = !usage?.tokens;
    if (!usage?.tokens) return;
    const [tokens, limit] = [usage.tokens, usage.limit].map((number) => number.toLocaleString("en"));
    Object.assign(find("#context-meter"), { max: usage.limit, value: usage.tokens });
    setText("#context-usage span", `${tokens} of ${limit} tokens`);
    Object.assign(find("#find-cutoff"), { hidden: !usage.reveal, onclick: usage.reveal });
    this.onChange();
  }
}
