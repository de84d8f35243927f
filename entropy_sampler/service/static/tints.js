// The tinted copy of a passage. A span for each of thousands of tokens would make every key slow,
// so pieces come in chunks, and a chunk far from the screen is plain text.

import { make } from "./dom.js";

const CHUNK = 40;
const LEVELS = 5;

export class Tints {
  element = make("div", { className: "tints", ariaHidden: "true" });
  #chunks = []; // Of {element, pieces, selected, isNear}.
  #watcher = new IntersectionObserver((entries) => this.#notice(entries), { rootMargin: "150px" });

  show(pieces, selected) {
    const count = Math.ceil(pieces.length / CHUNK);
    for (const { element } of this.#chunks.splice(count)) {
      this.#watcher.unobserve(element);
      element.remove();
    }
    for (let number = 0; number < count; number++) {
      const chunk = this.#chunks[number] ?? this.#addChunk(number === count - 1);
      const own = pieces.slice(number * CHUNK, (number + 1) * CHUNK);
      const marked = pieces[selected] && Math.floor(selected / CHUNK) === number ? selected % CHUNK : null;
      const isSame = own.length === chunk.pieces.length && own.every((piece, at) => piece === chunk.pieces[at]);
      if (!isSame || marked !== chunk.selected) draw(Object.assign(chunk, { pieces: own, selected: marked }));
    }
  }

  boxesOf(index) {
    const span = this.#chunks[Math.floor(index / CHUNK)]?.element.children[index % CHUNK];
    return [...(span?.getClientRects() ?? [])];
  }

  #addChunk(isNear) {
    const chunk = { element: make("span"), pieces: [], selected: null, isNear };
    this.#chunks.push(chunk);
    this.element.append(chunk.element);
    this.#watcher.observe(chunk.element);
    return chunk;
  }

  #notice(entries) {
    for (const { target, isIntersecting: isNear } of entries) {
      const chunk = this.#chunks.find(({ element }) => element === target);
      if (chunk && chunk.isNear !== isNear) draw(Object.assign(chunk, { isNear }));
    }
  }
}

function draw({ element, pieces, selected, isNear }) {
  if (isNear) element.replaceChildren(...pieces.map((piece, at) => spanFor(piece, at === selected)));
  else element.textContent = pieces.map((piece) => piece.text).join("");
}

// The space that opens a token is left untinted, which keeps words apart.
function spanFor({ text, h, options, chosen, plain, isPicked }, isSelected) {
  if (!options) return make("span", {}, text);
  const tint = h === null ? "" : `h${Math.min(LEVELS - 1, Math.floor(h * LEVELS))}`;
  const word = make("span", { className: chosen === plain || isPicked ? tint : `${tint} changed` }, text.trimStart());
  return make("span", { className: isSelected ? "token selected" : "token" }, /^\s*/.exec(text)[0], word);
}
