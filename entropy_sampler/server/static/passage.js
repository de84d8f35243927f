// The editor: a textarea over a tinted copy of its text.

import { lengthOf, splice, textOf, tokenAt, typed } from "./blocks.js";
import { find, make } from "./dom.js";
import { sharedEnds } from "./patches.js";
import { Tints } from "./tints.js";

const SPARE_PIXELS = 48;

// What the last input did to a textarea that held `old`.
export function editOf(input, old, event) {
  const { value, selectionEnd: caret } = input;
  const [start, tail] = sharedEnds(old, value, value.length - caret);
  const [removed, added] = [old, value].map((text) => text.slice(start, text.length - tail));
  return { start, removed, added, caret, value, isComposing: event?.isComposing };
}

export class Passage {
  blocks = [];
  token = null; // The one whose candidates are shown, as {piece, start}.
  #text = ""; // The textarea's, which lags while the model writes.
  #tints = new Tints();
  #outline = make("div", { className: "outline", hidden: true });
  #edge = make("div", { className: "edge", hidden: true }, make("span", {}, "The model reads from here"));
  #edgeAt = 0;

  // `edited(blocks, edit)` hears of typing, and `inspect(passage)` of a change of `token`.
  constructor(label, edited, inspect, placeholder = "") {
    this.inspect = inspect;
    this.input = make("textarea", { ariaLabel: label, placeholder, spellcheck: false, dir: "auto" });
    this.element = make("div", { className: "passage" }, this.#tints.element, this.#outline, this.#edge, this.input);
    this.input.addEventListener("input", (event) => {
      const edit = editOf(this.input, this.#text, event);
      const { start, removed, added } = edit;
      if (!removed && !added) return;
      this.#text = edit.value;
      this.#take(splice(this.blocks, start, start + removed.length, typed(added)));
      edited(this.blocks, edit);
    });
    this.input.addEventListener("scroll", () => (this.input.scrollTop = 0));
    this.input.addEventListener("click", (event) => this.select(this.#tokenUnder(event)));
    this.input.addEventListener("keyup", (event) => {
      if (this.token && /^(Arrow|Home|End|Page)/.test(event.key)) this.selectAtCaret();
    });
  }

  get selection() {
    return [this.input.selectionStart, this.input.selectionEnd];
  }

  // Setting a long textarea's value lays all of it out again. So while the model writes, the
  // tinted copy shows the text, and the textarea catches up at the end.
  show(blocks, isBusy) {
    const isBehind = blocks !== this.blocks || this.input.readOnly;
    if (blocks !== this.blocks) this.#take(blocks);
    if (isBusy !== this.input.readOnly) this.element.classList.toggle("busy", (this.input.readOnly = isBusy));
    if (isBehind && !isBusy) this.#catchUp();
  }

  paint() {
    this.#tints.paint();
    const place = (element, box) => {
      element.hidden = !box;
      const frame = box && this.element.getBoundingClientRect();
      const sizes = box && { top: box.top - frame.top, left: box.left - frame.left, width: box.width, height: box.height };
      for (const [name, size] of Object.entries(sizes ?? {})) element.style.setProperty(`--${name}`, `${size}px`);
    };
    place(this.#outline, this.token && this.#boxesOf(this.token).at(-1));
    place(this.#edge, this.#edgeAt ? this.#tints.boxesOf(this.#edgeAt, this.#edgeAt + 1).at(-1) : null);
  }

  // Marks where the model's view begins. Zero takes the mark away.
  markEdge(offset) {
    this.#edgeAt = offset;
  }

  // Scrolls no further than it takes to show the character before `offset`.
  reveal(offset) {
    const [main, at] = [find("main"), Math.max(1, Math.min(offset, lengthOf(this.blocks)))];
    const [box, frame] = [this.#tints.boxesOf(at - 1, at).at(-1), main.getBoundingClientRect()];
    if (!box) return;
    const spare = Math.min(SPARE_PIXELS, frame.height / 4);
    main.scrollTop += Math.max(0, box.bottom + spare - frame.bottom) + Math.min(0, box.top - spare - frame.top);
  }

  select(token) {
    if (!token && !this.token) return;
    this.token = token;
    this.inspect(this);
  }

  selectAtCaret() {
    this.select(tokenAt(this.blocks, Math.max(0, this.input.selectionStart - 1)));
  }

  #take(blocks) {
    this.blocks = blocks;
    this.#tints.show(blocks);
    this.select(null);
  }

  // The caret goes to the end of what changed.
  #catchUp() {
    const text = textOf(this.blocks);
    if (text === this.#text) return;
    const [, tail] = sharedEnds(this.#text, text);
    const caret = text.startsWith(this.#text) || this.#text.startsWith(text) ? text.length : text.length - tail;
    this.input.value = this.#text = text;
    this.input.setSelectionRange(caret, caret);
  }

  #boxesOf({ piece: { text }, start }) {
    const space = text.trim() ? text.length - text.trimStart().length : 0;
    return this.#tints.boxesOf(start + space, start + (text.trimEnd() || text).length);
  }

  // The caret lands between two characters, so the pointer decides which token was meant.
  #tokenUnder({ clientX: x, clientY: y }) {
    const [caret, end] = this.selection;
    if (caret !== end || this.input.readOnly) return null;
    const holds = (box) => box.left - 1 <= x && x <= box.right + 1 && box.top - 6 <= y && y <= box.bottom + 6;
    const tokens = [caret, Math.max(0, caret - 1)].map((at) => tokenAt(this.blocks, at));
    return tokens.find((token) => token && this.#boxesOf(token).some(holds)) ?? null;
  }
}
