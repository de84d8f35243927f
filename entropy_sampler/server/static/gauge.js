// How full the model's context is, and where its view of a long text begins.

import { find, setText } from "./dom.js";

const DELAY_MS = 1000;

export class Gauge {
  #timer = null;
  #asked = 0;

  // `measure()` is a view's gauge. `onChange()` follows each new reading.
  constructor(limit, measure, onChange) {
    Object.assign(this, { limit, measure, onChange });
    find("#fullness").max = limit;
  }

  // Tokenizing takes the server a moment, so it waits for a pause in the typing.
  refresh(delay = DELAY_MS) {
    clearTimeout(this.#timer);
    const asked = ++this.#asked;
    this.#timer = setTimeout(async () => {
      const reading = await this.measure().catch(() => null); // The next press of the button reports any fault.
      if (asked === this.#asked) this.#show(reading);
    }, delay);
  }

  #show(reading) {
    find("#gauge").hidden = !reading?.tokens;
    if (!reading?.tokens) return;
    const [tokens, limit] = [reading.tokens, this.limit].map((number) => number.toLocaleString("en"));
    find("#fullness").value = reading.tokens;
    setText("#gauge span", `${tokens} of ${limit} tokens`);
    Object.assign(find("#find-edge"), { hidden: !reading.reveal, onclick: reading.reveal });
    this.onChange();
  }
}
