// The highlighted copy of an editor's text. A span for each of thousands of tokens would slow typing,
// so a block is plain text until it nears the viewport, and is then drawn in chunks.

import { blockText, joined, locate } from "./blocks.js";
import { clicheSpans } from "./cliches.js";
import { make } from "./dom.js";
import { sharedEnds } from "./patches.js";

const CHUNK = 40;
const LEVELS = 5;
const MARGIN = 200;

const isAbove = (element) => element.getBoundingClientRect().bottom < -MARGIN;
const isBelow = (element) => element.getBoundingClientRect().top > innerHeight + MARGIN;

export class Highlights {
  element = make("div", { className: "highlights", ariaHidden: "true" });
  #blocks = [];
  #rows = []; // An element for each block.
  #drawn = new Map(); // For each row near the viewport: its block, its clichés and its undrawn chunks.

  show(blocks) {
    const [head, tail] = sharedEnds(this.#blocks, blocks);
    const fresh = blocks.slice(head, blocks.length - tail).map((block) => make("div", {}, blockText(block)));
    const end = this.#rows.length - tail;
    const fragment = new DocumentFragment();
    for (const row of fresh) fragment.append(row);
    this.element.insertBefore(fragment, this.#rows[end] ?? null);
    for (const row of this.#rows.slice(head, end)) row.remove();
    this.#rows = this.#rows.slice(0, head).concat(fresh, this.#rows.slice(end));
    this.#blocks = blocks;
    this.element.classList.toggle("open-ended", blocks.at(-1)?.at(-1).text.endsWith("\n") ?? true);
  }

  // Call it when the text or the scroll position has changed.
  paint() {
    let [first, high] = [0, this.#rows.length];
    while (first < high) {
      const middle = (first + high) >> 1;
      [first, high] = isAbove(this.#rows[middle]) ? [middle + 1, high] : [first, middle];
    }
    const near = new Map();
    for (let at = first; at < this.#rows.length && !isBelow(this.#rows[at]); at++) near.set(this.#rows[at], this.#blocks[at]);
    for (const [row, { block }] of this.#drawn) {
      if (!near.has(row) && this.#drawn.delete(row)) row.textContent = blockText(block);
    }
    for (const [row, block] of near) if (!this.#drawn.has(row)) this.#drawn.set(row, splitIntoChunks(row, block));
    const isNear = ({ element }) => !isAbove(element) && !isBelow(element);
    const toDraw = [...this.#drawn.values()].flatMap((row) => [...row.undrawn].filter(isNear).map((chunk) => [row, chunk]));
    for (const [row, chunk] of toDraw) {
      row.undrawn.delete(chunk);
      draw(chunk, row.cliches);
    }
  }

  // Where the characters between two offsets of one block are on the screen.
  boxesOf(start, end) {
    const [index, from] = locate(this.#blocks, start);
    if (!this.#rows[index]) return [];
    const nodes = document.createTreeWalker(this.#rows[index], NodeFilter.SHOW_TEXT);
    const range = new Range();
    for (let at = from; at < end && nodes.nextNode(); at += nodes.currentNode.length) {
      const node = nodes.currentNode;
      if (at <= start) range.setStart(node, Math.min(start - at, node.length));
      range.setEnd(node, Math.min(end - at, node.length));
    }
    return [...range.getClientRects()];
  }
}

function splitIntoChunks(row, block) {
  const chunks = [];
  for (let at = 0, start = 0; at < block.length; at += CHUNK) {
    const pieces = block.slice(at, at + CHUNK);
    chunks.push({ pieces, start, element: make("span", {}, joined(pieces)) });
    start += chunks.at(-1).element.textContent.length;
  }
  row.replaceChildren(...chunks.map(({ element }) => element));
  return { block, cliches: clicheSpans(blockText(block)), undrawn: new Set(chunks) };
}

// The space that opens a token is not coloured, which keeps words apart.
function draw({ element, pieces, start }, cliches) {
  const spans = pieces.flatMap(({ text, h, options, chosen, plain, isPicked }) => {
    const from = start;
    start += text.length;
    if (!options) return marked(text, from, cliches);
    const [space] = /^\s*/.exec(text);
    const level = h === null ? "" : `h${Math.min(LEVELS - 1, Math.floor(h * LEVELS))}`;
    const className = chosen === plain || isPicked ? level : `${level} changed`;
    const word = make("span", { className }, ...marked(text.slice(space.length), from + space.length, cliches));
    return make("span", { className: "token" }, ...marked(space, from, cliches), word);
  });
  element.replaceChildren(...spans);
}

// Wraps the clichés in `text` in <mark>. `start` is the text's offset in its block.
function marked(text, start, cliches) {
  const parts = [];
  let done = 0;
  for (const [from, to] of cliches.filter(([from, to]) => to > start && from < start + text.length)) {
    const at = Math.max(0, from - start);
    parts.push(text.slice(done, at), make("mark", {}, text.slice(at, (done = to - start))));
  }
  return [...parts, text.slice(done)].filter(Boolean);
}
