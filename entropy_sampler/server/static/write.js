// Write mode: continues a story at its end or at the caret, rewrites a selection, or offers several choices.

import { between, joined, lengthOf, splice, textOf } from "./blocks.js";
import { button, find, make } from "./dom.js";
import { Preferences } from "./preferences.js";
import { newId } from "./story.js";
import { View } from "./view.js";

const WAYS = 3;
const DIVERGENCE = 1.5;
const SUFFIX_LENGTH = 4000;
const MAX_EARLIER_TEXTS = 8;
const EARLIER_LENGTH = 4000;
const CHARACTERS_PER_TOKEN = 2; // A token has about four, so a rewrite may grow to twice the length.
// As on the server: a word in a script that has spaces between words.
const WORD_START = /^(?!['’](?:[sdtm]|ll|re|ve)\b)(?:[«‹—]\p{Zs}|[\p{Quotation_Mark}\p{Ps}\p{Sc}*_¿¡])*(?![\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])[\p{L}\p{N}]/u;

export class Write extends View {
  #offer = null; // The generation whose completions are shown side by side.
  #tab = new Preferences("sessionStorage", "place");

  constructor(app) {
    super(app);
    const hint = "Begin a story, in a line or a chapter. The model will carry it on.";
    this.editor = this.makeEditor("Your text", (text) => ({ ...this.state, text }), hint);
    this.editors = [this.editor];
    find("#write .sheet").append(this.editor.element);
    this.bindField("#notes", "notes");
    find("#ways").onclick = () => app.generate(() => this.#planAt(this.story.head.id, this.#targetRange(), { ways: WAYS }));
    Object.assign(find("#direction"), { hidden: !app.setup.has_chat, value: this.#tab.get("direction") ?? "" });
    find("#direction").oninput = ({ target }) => this.#setDirection(target.value);
    find("#close-offer").onclick = () => this.showOffer(null);
  }

  get actionLabel() {
    const [start, end] = this.editor.selection;
    if (start < end) return "Rewrite";
    const isAtEnd = lengthOf(this.state.text) - end < SUFFIX_LENGTH && !this.editor.input.value.slice(end).trim();
    return isAtEnd ? "Continue" : "Write here";
  }

  get canRetry() {
    return Boolean(this.#lastWritten.place); // A generated version stores the range that it replaced.
  }

  // The version that made the current text. Any later ones changed only the notes.
  get #lastWritten() {
    const { story } = this;
    let version = story.head;
    const hasThisText = ({ text } = {}) => text && lengthOf(text) === lengthOf(this.state.text) && textOf(text) === textOf(this.state.text);
    while (!version.place && version.parent && hasThisText(story.stateAt(version.parent))) version = story.versions.get(version.parent);
    return version;
  }

  show(isBusy) {
    super.show(isBusy);
    this.editor.show(this.state.text, isBusy);
    const isStale = this.#offer && (this.#offer.story !== this.story || this.#offer.plan.parent !== this.story.head.id);
    this.showOffer(isStale ? null : this.#offer);
  }

  showOffer(generation) {
    const isNew = generation !== this.#offer;
    this.#offer = generation;
    find("#offer").hidden = !generation;
    if (!generation) return;
    const keep = (index) => () => generation.ids[index] && this.app.goTo(generation.ids[index]);
    const card = (_, index) => make("article", { className: "sheet" }, make("p", { dir: "auto", tabIndex: 0 }), button("Keep", keep(index)));
    if (isNew) find("#offered").replaceChildren(...generation.completions.map(card));
    generation.completions.forEach((completion, index) => (find("#offered").children[index].firstChild.textContent = completion.text.trim()));
  }

  start() {
    return this.#planAt(this.story.head.id, this.#targetRange());
  }

  retry() {
    const [{ story }, { parent, place: range }, { notes }] = [this, this.#lastWritten, this.state];
    // Each change of the notes has put the later attempts one version further on.
    const siblings = [];
    for (let at = story.versions.get(parent); at; at = at.isBeforeRetry && story.versions.get(at.parent)) {
      siblings.unshift(...story.childrenOf(at.id).filter((each) => each.place?.start === range.start));
    }
    const before = story.stateAt(parent);
    // The new notes get a version of their own, so that undoing the retry keeps them.
    const start = before.notes === notes ? parent : story.createChild(parent, { cause: "typed", isBeforeRetry: true })({ ...before, notes }, { words: notes });
    return this.#planAt(start, range, { earlier: siblings.map(({ words }) => words) });
  }

  branch(_, start, piece) {
    const later = between(this.state.text.flat(), start);
    const end = start + joined(later.slice(0, later.findLastIndex(({ gap }) => !piece.gap || gap === piece.gap) + 1)).length;
    return this.#planAt(this.story.head.id, { start, end, beginning: [piece] });
  }

  nextRequest(fields) {
    const body = this.#bodyFor(this.state, this.#targetRange());
    return body.prompt.trim() || body.rewrite || this.state.notes.trim() ? { ...fields, ...body } : null;
  }

  markWindow(start) {
    this.editor.markCutoff(start);
    return start ? () => this.editor.reveal(start + 1) : null;
  }

  #setDirection(text) {
    this.#tab.set("direction", (find("#direction").value = text) || undefined);
    this.app.contextMeter.refresh();
  }

  // A retry has the direction of the first attempt, unless there is a new one.
  #bodyFor(state, { start, end, beginning = [], direction }) {
    const whole = textOf(state.text);
    const [rewrite, after] = [beginning.length ? "" : whole.slice(start, end), whole.slice(end, end + SUFFIX_LENGTH)];
    const optional = { rewrite, suffix: after.trim() && after, direction: find("#direction").value.trim() || direction };
    return { prompt: whole.slice(0, start) + joined(beginning), notes: this.notesOf(state), ...Object.fromEntries(Object.entries(optional).filter(([, value]) => value)) };
  }

  // The selection without its outer spaces, or else the caret, moved to the end of its word.
  #targetRange() {
    const text = this.editor.input.value;
    let [start, end] = this.editor.selection;
    const selected = text.slice(start, end);
    if (selected.trim()) {
      return { start: end - selected.trimStart().length, end: start + selected.trimEnd().length };
    }
    const word = /[\p{Script=Latin}\p{Script=Cyrillic}\p{Script=Greek}\p{N}'’]/u;
    if (word.test(text[end - 1] ?? "")) while (word.test(text[end] ?? "")) end++;
    return { start: end, end };
  }

  #planAt(parent, range, { ways = 1, earlier = [] } = {}) {
    const { start, end, beginning = [] } = range;
    const state = this.story.stateAt(parent);
    const body = { ...this.#bodyFor(state, range), n: ways };
    const { rewrite: replaced, direction, suffix = "" } = body;
    if (!body.prompt.trim() && !state.notes.trim() && !replaced) {
      throw new Error(suffix ? "The model needs a few words before that position to continue from." : "Write a few words first, for the model to continue.");
    }
    if (replaced) body.max_tokens = Math.ceil(replaced.length / CHARACTERS_PER_TOKEN) + (direction ? 80 : 16);
    const others = [!direction && replaced, ...earlier].filter(Boolean).slice(-MAX_EARLIER_TEXTS);
    if (others.length) body.earlier_texts = others.map((other) => other.slice(0, EARLIER_LENGTH));
    if (ways > 1 || (replaced && others.length)) body.divergence = this.app.controls.value("divergence") || DIVERGENCE;
    const gap = suffix && (beginning[0]?.gap ?? newId());
    const marked = (piece) => (gap ? { ...piece, gap } : piece);
    const cause = beginning.length ? "branched" : replaced ? "rewrote" : "wrote";
    return {
      parent,
      metadata: { cause: ways > 1 ? "offered" : cause, place: { ...range, direction } },
      prefixes: Array.from({ length: ways }, () => beginning),
      isChoice: ways > 1,
      hasSuffix: Boolean(suffix),
      isBeforeWord: WORD_START.test(suffix),
      notice: beginning.length ? "What followed that word is kept under Versions." : ways > 1 ? "All three stay under Versions." : "",
      stateFor: ([completion]) => ({ ...state, text: splice(state.text, start, end, completion.pieces.map(marked)) }),
      caret: ([completion]) => [this.editor, ways > 1 ? end : start + completion.text.length],
      streams: async (fields, signal) => [this.send({ ...fields, ...body }, signal)],
      onWritten: () => find("#direction").value.trim() === direction && this.#setDirection(""), // Or it would happen twice.
    };
  }
}
