// A story: written on at its end or at the caret, rewritten in part, or continued in several ways.

import { ask, write } from "./api.js";
import { joined, lengthOf, splice, textOf } from "./blocks.js";
import { button, find, make } from "./dom.js";
import { View } from "./view.js";

const WAYS = 3;
const DIVERGENCE = 1.5;
const SUFFIX_LENGTH = 4000;
const MOST_EARLIER_TEXTS = 8;
const EARLIER_LENGTH = 4000;
const LETTERS_FOR_A_TOKEN = 2.5; // A token has about four, so a rewrite may grow by half.
// As on the server: a word in a script that has spaces between words.
const WORD_START = /^(?!['’](?:[sdtm]|ll|re|ve)\b)(?:[«‹—]\p{Zs}|[\p{Quotation_Mark}\p{Ps}\p{Sc}*_¿¡])*(?![\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])[\p{L}\p{N}]/u;

export class Write extends View {
  #offer = null; // The run whose texts stand side by side.

  constructor(desk) {
    super(desk);
    const hint = "Begin a story, in a line or a chapter. The model will carry it on.";
    this.passage = this.makePassage("Your text", (text) => ({ ...this.state, text }), hint);
    this.passages = [this.passage];
    find("#write .sheet").append(this.passage.element);
    this.bindField("#notes", "notes");
    find("#ways").onclick = () => desk.write(() => this.#planAt(this.story.head.id, this.#place(), { ways: WAYS }));
    find("#close-offer").onclick = () => this.showOffer(null);
  }

  get verb() {
    const [start, end] = this.passage.selection;
    if (start < end) return "Rewrite";
    const isAtEnd = lengthOf(this.state.text) - end < SUFFIX_LENGTH && !this.passage.input.value.slice(end).trim();
    return isAtEnd ? "Continue" : "Write here";
  }

  get canRetry() {
    return Boolean(this.story.head.place);
  }

  show(isBusy) {
    super.show(isBusy);
    this.passage.show(this.state.text, isBusy);
    const isStale = this.#offer && (this.#offer.story !== this.story || this.#offer.plan.parent !== this.story.head.id);
    this.showOffer(isStale ? null : this.#offer);
  }

  showOffer(run) {
    const isNew = run !== this.#offer;
    this.#offer = run;
    find("#offer").hidden = !run;
    if (!run) return;
    const keep = (index) => () => run.ids[index] && this.desk.goTo(run.ids[index]);
    const card = (_, index) => make("article", { className: "sheet" }, make("p", { dir: "auto", tabIndex: 0 }), button("Keep", keep(index)));
    if (isNew) find("#offered").replaceChildren(...run.outputs.map(card));
    run.outputs.forEach((output, index) => (find("#offered").children[index].firstChild.textContent = output.text.trim()));
  }

  start() {
    return this.#planAt(this.story.head.id, this.#place());
  }

  retry() {
    const { parent, place } = this.story.head;
    const siblings = this.story.childrenOf(parent).filter((each) => each.place?.start === place.start);
    return this.#planAt(parent, place, { earlier: siblings.map(({ words }) => words) });
  }

  branch(_, start, piece) {
    return this.#planAt(this.story.head.id, { start, end: lengthOf(this.state.text), beginning: [piece] });
  }

  async gauge(fields) {
    const { notes, text } = this.state;
    const whole = textOf(text);
    const view = await ask("playground/window", { ...fields, notes, text: whole });
    if (this.state?.text !== text) return null;
    const edge = view.seen === null ? 0 : Math.max(0, whole.length - view.seen.length);
    this.passage.markEdge(edge);
    return { ...view, reveal: edge ? () => this.passage.reveal(edge + 1) : null };
  }

  // The selection without its outer spaces, or else the caret, moved to the end of its word.
  #place() {
    const text = this.passage.input.value;
    let [start, end] = this.passage.selection;
    const selected = text.slice(start, end);
    if (selected.trim()) {
      [start, end] = [end - selected.trimStart().length, start + selected.trimEnd().length];
      // A rewrite needs something to go on from.
      if (!text.slice(0, start).trim() && !this.state.notes.trim()) {
        start += /^(\S{1,20}(?=\s)|[^\p{Script=Latin}]{2}(?=.)|)/u.exec(text.slice(start, end))[0].length;
      }
      return { start, end };
    }
    const word = /[\p{Script=Latin}\p{Script=Cyrillic}\p{Script=Greek}\p{N}'’]/u;
    if (word.test(text[end - 1] ?? "")) while (word.test(text[end] ?? "")) end++;
    return { start: end, end };
  }

  #planAt(parent, place, { ways = 1, earlier = [] } = {}) {
    const { start, end, beginning = [] } = place;
    const state = this.story.stateAt(parent);
    const whole = textOf(state.text);
    const text = whole.slice(0, start) + joined(beginning);
    const replaced = beginning.length ? "" : whole.slice(start, end);
    const after = whole.slice(end, end + SUFFIX_LENGTH);
    if (!text.trim() && !state.notes.trim()) {
      throw new Error(whole.trim() ? "The model needs a few words before that place to go on from." : "Write a few words first, for the model to continue.");
    }
    const own = { n: ways, ...(after.trim() && { suffix: after }) };
    if (replaced) own.max_tokens = Math.ceil(replaced.length / LETTERS_FOR_A_TOKEN) + 16;
    const others = [replaced, ...earlier].filter(Boolean).slice(-MOST_EARLIER_TEXTS);
    if (others.length) own.earlier_texts = others.map((other) => other.slice(0, EARLIER_LENGTH));
    if (ways > 1 || replaced) own.divergence = this.desk.controls.value("divergence") || DIVERGENCE;
    const cause = beginning.length ? "branched" : replaced ? "rewrote" : "wrote";
    return {
      parent,
      facts: { cause: ways > 1 ? "offered" : cause, place },
      beginnings: Array.from({ length: ways }, () => beginning),
      isChoice: ways > 1,
      leadsIn: "suffix" in own,
      isBeforeWord: WORD_START.test(after),
      remark: beginning.length ? "What followed that word is kept under Versions." : ways > 1 ? "All three stay under Versions." : "",
      stateFor: ([output]) => ({ ...state, text: splice(state.text, start, end, output.pieces) }),
      caret: ([output]) => [this.passage, ways > 1 ? end : start + output.text.length],
      async streams(fields, signal) {
        const framing = { ...fields, notes: state.notes, text: "" };
        const { opening, n_keep } = state.notes.trim() ? await ask("playground/window", framing, signal) : { opening: "" };
        return [write({ ...fields, ...own, ...(opening && { n_keep }), prompt: opening + text }, signal)];
      },
    };
  }
}
