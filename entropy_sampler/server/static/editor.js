// The editor: a textarea over a highlighted copy of its text.

import { lengthOf, splice, textOf, tokenAt, typed } from "./blocks.js";
import { find, make } from "./dom.js";
import { Highlights } from "./highlights.js";
import { sharedEnds } from "./patches.js";

const SCROLL_MARGIN = 48;

// Describes the edit that changed a textarea's value from `old`.
export function editOf(input, old, event) {
  const { value, selectionEnd: caret } = input;
  const [start, tail] = sharedEnds(old, value, value.length - caret);
  const [removed, added] = [old, value].map((text) => text.slice(start, text.length - tail));
  return { start, removed, added, caret, value, isComposing: event?.isComposing };
}

export class Editor {
  blocks = [];
  token = null; // The selected token, as {piece, start}.
  #text = ""; // The textarea's value, which is not updated during generation.
  #highlights = new Highlights();
  #outline = make("div", { className: "outline", hidden: true });
  #cutoff = make("div", { className: "cutoff", hidden: true }, make("span", {}, "The prompt starts here"));
  #cutoffAt = 0;

  // `edited(blocks, edit)` is called after typing, and `inspect(editor)` when `token` changes.
  constructor(label, edited, inspect, placeholder = "") {
    this.inspect = inspect;
    this.input = make("textarea", { ariaLabel: label, placeholder, spellcheck: false, dir: "auto" });
    this.element = make("div", { className: "editor" }, this.#highlights.element, this.#outline, this.#cutoff, this.input);
    this.input.addEventListener("input", (event) => {
      const edit = editOf(this.input, this.#text, event);
      const { start, removed, added } = edit;
      if (!removed && !added) return;
      this.#text = edit.value;
      this.#setBlocks(splice(this.blocks, start, start + removed.length, typed(added)));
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

  // Setting a long textarea's value lays all of it out again. So during generation the
  // highlighted copy shows the text, and the textarea catches up at the end.
  show(blocks, isBusy) {
    const isBehind = blocks !== this.blocks || this.input.readOnly;
    if (blocks !== this.blocks) this.#setBlocks(blocks);
    if (isBusy !== this.input.readOnly) this.element.classList.toggle("busy", (this.input.readOnly = isBusy));
    if (isBehind && !isBusy) this.#catchUp();
  }

  paint() {
    this.#highlights.paint();
    const position = (element, box) => {
      element.hidden = !box;
      const frame = box && this.element.getBoundingClientRect();
      const sizes = box && { top: box.top - frame.top, left: box.left - frame.left, width: box.width, height: box.height };
      for (const [name, size] of Object.entries(sizes ?? {})) element.style.setProperty(`--${name}`, `${size}px`);
    };
    position(this.#outline, this.token && this.#boxesOf(this.token).at(-1));
    position(this.#cutoff, this.#cutoffAt ? this.#highlights.boxesOf(this.#cutoffAt, this.#cutoffAt + 1).at(-1) : null);
  }

  // Marks where the truncated prompt starts. Zero removes the mark.
  markCutoff(offset) {
    this.#cutoffAt = offset;
  }

  // Scrolls no further than it takes to show the character before `offset`.
  reveal(offset) {
    const [main, at] = [find("main"), Math.max(1, Math.min(offset, lengthOf(this.blocks)))];
    const [box, frame] = [this.#highlights.boxesOf(at - 1, at).at(-1), main.getBoundingClientRect()];
    if (!box) return;
    const margin = Math.min(SCROLL_MARGIN, frame.height / 4);
    main.scrollTop += Math.max(0, box.bottom + margin - frame.bottom) + Math.min(0, box.top - margin - frame.top);
  }

  select(token) {
    if (!token && !this.token) return;
    this.token = token;
    this.inspect(this);
  }

  selectAtCaret() {
    this.select(tokenAt(this.blocks, Math.max(0, this.input.selectionStart - 1)));
  }

  #setBlocks(blocks) {
    this.blocks = blocks;
    this.#highlights.show(blocks);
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
    return this.#highlights.boxesOf(start + space, start + (text.trimEnd() || text).length);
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
