// An editable text that remembers how each of its tokens was drawn.
//
// A piece is {text} if it was typed. A token also has alpha, h (its future entropy), chosen and
// plain (places in options; plain is what ordinary sampling would have drawn), and options, each
// [text, p, H]. isFirst opens a run of tokens, and isPicked marks a branch.
// Pieces are never changed, so snapshots share them.

import { make } from "./dom.js";
import { Tints } from "./tints.js";

const LISTED_OPTIONS = 12;

export class Passage {
  pieces = [];
  selected = null;
  #tints = new Tints();
  #text = "";

  // `observer` has changed(passage) and selected(passage).
  constructor(label, observer, placeholder = "") {
    this.observer = observer;
    this.input = make("textarea", { ariaLabel: label, placeholder, spellcheck: false, dir: "auto" });
    this.element = make("div", { className: "passage" }, this.#tints.element, this.input);
    this.input.addEventListener("input", () => this.#takeEdit());
    this.input.addEventListener("scroll", () => (this.input.scrollTop = 0));
    this.input.addEventListener("click", (event) => this.select(this.#tokenAt(event)));
    this.input.addEventListener("keyup", (event) => {
      if (/^(Arrow|Home|End|Page)/.test(event.key)) this.selectAtCaret();
    });
  }

  get text() {
    return this.#text;
  }

  load(pieces) {
    this.#splice(0, this.pieces.length, pieces);
    this.input.value = this.#text = pieces.map((piece) => piece.text).join("");
  }

  truncate(count) {
    this.load(this.pieces.slice(0, count));
  }

  // A step knows the H of the token before it, which is the last piece unless a run has just begun.
  append(text, step, isFirst) {
    text = text.replaceAll("\r", ""); // A textarea would turn it into a line break.
    const last = this.pieces.at(-1);
    if (step && last?.options && last.h === null && (!isFirst || last.isPicked)) {
      this.#splice(this.pieces.length - 1, 1, [{ ...last, h: round(step.preceding_entropy) }]);
    }
    if (step || text) this.appendPiece(step ? { ...tokenPiece(text, step), ...(isFirst && { isFirst }) } : { text });
  }

  appendPiece(piece) {
    this.#splice(this.pieces.length, 0, [piece]);
    this.input.setRangeText(piece.text, this.#text.length, this.#text.length, "preserve");
    this.#text += piece.text;
  }

  select(index) {
    this.selected = this.pieces[index]?.options ? index : null;
    this.#tints.show(this.pieces, this.selected);
    this.observer.selected(this);
  }

  selectAtCaret() {
    this.select(this.#locate(Math.max(0, this.input.selectionStart - 1))[0]);
  }

  // The caret lands between two characters, so the pointer decides which token was meant.
  #tokenAt({ clientX: x, clientY: y }) {
    const { selectionStart: caret, selectionEnd } = this.input;
    if (caret !== selectionEnd) return null;
    const [after, before] = [caret, Math.max(0, caret - 1)].map((at) => this.#locate(at)[0]);
    const holds = (box) => box.left <= x && x <= box.right && box.top - 6 <= y && y <= box.bottom + 6;
    return [after, before].find((index) => this.#tints.boxesOf(index).some(holds)) ?? null;
  }

  // The piece that holds the character at `offset`, and where that piece starts.
  #locate(offset) {
    let index = 0;
    let start = 0;
    while (index < this.pieces.length && start + this.pieces[index].text.length <= offset) {
      start += this.pieces[index++].text.length;
    }
    return [index, start];
  }

  // The tokens that an edit touched become typed text. The rest keep their history.
  #takeEdit() {
    const [old, text] = [this.#text, this.input.value];
    const shorter = Math.min(old.length, text.length);
    let [head, tail] = [0, 0];
    const afterCaret = Math.min(shorter, text.length - this.input.selectionEnd);
    while (tail < afterCaret && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
    while (head < shorter - tail && old[head] === text[head]) head++;
    let [first, start] = this.#locate(head);
    let [end, stop] = [first, start];
    while (stop < old.length - tail) stop += this.pieces[end++].text.length;
    if (first > 0 && !this.pieces[first - 1].options) start -= this.pieces[--first].text.length;
    const typed = text.slice(start, stop + text.length - old.length);
    this.#text = text;
    if (this.selected !== null) this.select(null);
    this.#splice(first, end - first, typed ? [{ text: typed }] : []);
  }

  #splice(start, count, pieces) {
    if (this.selected !== null && this.selected >= start && count > 0) this.select(null);
    this.pieces = [...this.pieces.slice(0, start), ...pieces, ...this.pieces.slice(start + count)];
    this.#tints.show(this.pieces, this.selected);
    this.observer.changed(this);
  }
}

// The piece that stands where the writer picked another of a token's options.
export function pickedPiece(piece, option) {
  const [text, , h] = piece.options[option];
  return { ...piece, text: text.replaceAll("\r", ""), h, chosen: option, isPicked: true };
}

function tokenPiece(text, step) {
  const ids = [step.token_id, step.plain_token_id];
  const listed = step.candidates.filter((each, rank) => rank < LISTED_OPTIONS || ids.includes(each.id));
  const [chosen, plain] = ids.map((id) => listed.findIndex((each) => each.id === id));
  const options = listed.map((each) => [each.text, round(each.p), round(each.future_entropy)]);
  return { text, alpha: round(step.alpha), h: options[chosen][2], chosen, plain, options };
}

const round = (value) => (value === null ? null : Number(value.toPrecision(3)));
