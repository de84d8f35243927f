// Collects one completion's streamed events into pieces (see blocks.js).
//
// A token's step and its text may come in different events, since the server holds back what could
// begin a stop string or a character. So both are queued, and matched by the token's own text.

import { joined, typed } from "./blocks.js";

const MAX_OPTIONS = 12;

export class Completion {
  reasoning = "";
  tokens = 0;
  finish = null;
  #pieces;
  #waiting = [];
  #unmatched = "";

  // `pieces` is the text that the completion continues.
  constructor(pieces = []) {
    this.#pieces = [...pieces];
  }

  get pieces() {
    return [...this.#pieces, ...typed(this.#unmatched)];
  }

  get text() {
    return joined(this.pieces);
  }

  push({ text, reasoning, step, finish }) {
    if (step) {
      // A step also reports the future entropy of the previous token.
      const before = this.#waiting.length ? this.#waiting : this.#pieces;
      if (before.at(-1)?.h === null) before.push({ ...before.pop(), h: round(step.preceding_entropy) });
      this.#waiting.push(tokenPiece(step));
      this.tokens++;
    }
    if (reasoning) [this.reasoning, this.#waiting] = [this.reasoning + reasoning, []];
    this.#unmatched += text.replaceAll("\r", ""); // A textarea would turn it into a line break.
    this.finish = finish ?? null;
    while (this.#matchNext());
  }

  #matchNext() {
    const [first] = this.#waiting;
    if (!first || !this.#unmatched) return false;
    if (this.#unmatched.startsWith(first.text)) return this.#take(1, first.text.length);
    if (first.text.startsWith(this.#unmatched)) return this.finish !== null && this.#take(1, Infinity);
    // Partial characters and reasoning tags are not in the text, so look for the next token that is.
    const offsetOf = ({ text }) => (text ? this.#unmatched.indexOf(text.slice(0, 2)) : -1);
    const next = this.#waiting.findIndex((piece, index) => index && offsetOf(piece) >= 0);
    if (next > 0) return this.#take(next, offsetOf(this.#waiting[next]));
    return this.finish !== null && this.#take(1, Infinity);
  }

  // Consumes `count` tokens, and gives the last of them the next `length` characters.
  #take(count, length) {
    const [piece, text] = [this.#waiting.splice(0, count).at(-1), this.#unmatched.slice(0, length)];
    if (text) this.#pieces.push({ ...piece, text });
    this.#unmatched = this.#unmatched.slice(text.length);
    return true;
  }
}

function tokenPiece(step) {
  const ids = [step.token_id, step.plain_token_id ?? step.token_id];
  const listed = step.candidates.filter((each, rank) => rank < MAX_OPTIONS || ids.includes(each.id));
  const [chosen, plain] = ids.map((id) => listed.findIndex((each) => each.id === id));
  const options = listed.map((each) => [each.text, round(each.p), round(each.future_entropy)]);
  return { text: options[chosen][0].replaceAll("\r", ""), alpha: round(step.alpha), h: options[chosen][2], chosen, plain, options };
}

const round = (value) => (typeof value === "number" ? Number(value.toPrecision(3)) : null);
