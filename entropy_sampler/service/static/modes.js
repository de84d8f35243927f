// The three modes. Each has:
//   state       all that it holds, as JSON; set it to bring that back
//   passages    its texts; `plotted` are those that get a plot
//   start()     makes room for new text, and returns the passages to write into
//   retry()     the same, in place of the last text, if `canRetry`
//   abandon(state)    goes back to a state, when nothing came of start()
//   source(passage, fields, signal)    a stream that goes on from the passage's end

import { continueChat, continueText } from "./api.js";
import { find, make } from "./dom.js";
import { Passage } from "./passage.js";

const typed = (text) => (text ? [{ text }] : []);

class Mode {
  abandon(state) {
    this.state = state;
  }
}

export class Write extends Mode {
  verb = "Continue";

  constructor(observer) {
    super();
    const hint = "Begin a story, in a line or a chapter. The model will carry it on.";
    this.passage = new Passage("Your text", observer, hint);
    this.passages = this.plotted = [this.passage];
    find("#write .sheet").append(this.passage.element);
  }

  get state() {
    return this.passage.pieces;
  }

  set state(pieces) {
    this.passage.load(pieces);
  }

  get canRetry() {
    return this.#lastRun > 0 && this.state.slice(this.#lastRun).every((piece) => piece.options);
  }

  get #lastRun() {
    return this.state.findLastIndex((piece) => piece.isFirst);
  }

  clear() {
    this.state = [];
  }

  retry() {
    this.passage.truncate(this.#lastRun);
    return this.passages;
  }

  start() {
    if (!this.passage.text.trim()) throw new Error("Write a few words first, for the model to continue.");
    // A token brings its own leading space, and after a typed one models write oddly.
    const last = this.passage.pieces.at(-1);
    if (!last.options && /\S $/.test(this.passage.text)) {
      this.state = [...this.state.slice(0, -1), ...typed(last.text.slice(0, -1))];
    }
    return this.passages;
  }

  source(passage, fields, signal) {
    return continueText(passage.text, fields, signal);
  }
}

export class Chat extends Mode {
  #turns = [];

  constructor(observer) {
    super();
    this.observer = observer;
  }

  get verb() {
    return this.#turns.length && !find("#message").value.trim() ? "Continue" : "Send";
  }

  get canRetry() {
    return this.#turns.length > 0;
  }

  get passages() {
    return this.#turns.map((turn) => turn.passage);
  }

  get plotted() {
    const passage = this.passages.find((each) => each.selected !== null) ?? this.passages.at(-1);
    return passage ? [passage] : [];
  }

  get state() {
    const turns = this.#turns.map(({ role, passage }) => ({ role, pieces: passage.pieces }));
    return { system: find("#system").value, turns };
  }

  set state({ system, turns }) {
    this.#dropFrom(0);
    find("#system").value = system;
    for (const { role, pieces } of turns) this.#add(role, pieces);
  }

  clear() {
    this.#dropFrom(0);
  }

  retry() {
    this.passages.at(-1).truncate(0);
    return this.passages.slice(-1);
  }

  // The message goes back in the box, ahead of whatever was typed since.
  abandon(state) {
    const sent = this.#turns[state.turns.length]?.passage.text;
    find("#message").value = [sent, find("#message").value].filter(Boolean).join("\n");
    super.abandon(state);
  }

  // With no new message, the last reply goes on.
  start() {
    const message = find("#message").value.trim();
    if (!message && !this.#turns.length) throw new Error("Type a message first.");
    if (message) {
      find("#message").value = "";
      this.#add("user", typed(message));
      this.#add("assistant", []);
    }
    return this.passages.slice(-1);
  }

  // What followed the passage no longer follows from it.
  source(passage, fields, signal) {
    this.#dropFrom(this.passages.indexOf(passage) + 1);
    const messages = this.#turns.map((turn) => ({ role: turn.role, content: turn.passage.text }));
    if (!passage.text) messages.pop();
    const system = find("#system").value.trim();
    if (system) messages.unshift({ role: "system", content: system });
    return continueChat(messages, fields, signal);
  }

  #add(role, pieces) {
    const name = role === "user" ? "You" : "Model";
    const passage = new Passage(name, this.observer);
    const element = make("article", { className: `sheet ${role}` }, make("h2", {}, name), passage.element);
    this.#turns.push({ role, passage, element });
    find("#messages").append(element);
    passage.load(pieces);
  }

  #dropFrom(index) {
    for (const { element } of this.#turns.splice(index)) element.remove();
  }
}

export class Compare extends Mode {
  verb = "Write both";
  canRetry = false;
  #asked = { opening: "", isInstruction: false }; // What the panes answer; the box may have moved on.

  // `keep(pieces)` takes a text to the editor.
  constructor(observer, keep) {
    super();
    this.passages = this.plotted = ["Plain sampling", "Look-ahead"].map((name) => {
      const passage = new Passage(name, observer);
      const onclick = () => keep([...typed(this.#asked.isInstruction ? "" : this.#asked.opening), ...passage.pieces]);
      const button = make("button", { type: "button", onclick }, "Add to Write");
      find("#panes").append(make("article", { className: "sheet" }, make("h2", {}, name), passage.element, button));
      return passage;
    });
  }

  get state() {
    const panes = this.passages.map((passage) => passage.pieces);
    return { opening: find("#opening").value, isInstruction: find("#instruct").checked, asked: this.#asked, panes };
  }

  set state({ opening, isInstruction, asked, panes }) {
    find("#opening").value = opening;
    find("#instruct").checked = isInstruction;
    this.#asked = asked;
    this.passages.forEach((passage, side) => passage.load(panes[side]));
  }

  clear() {
    this.state = { ...this.state, opening: "", panes: [[], []] };
  }

  start() {
    const opening = find("#opening").value.replace(/ +$/, "");
    if (!opening) throw new Error("Write an opening first, for both to continue.");
    this.#asked = { opening, isInstruction: find("#instruct").checked };
    for (const passage of this.passages) passage.truncate(0);
    return this.passages;
  }

  source(passage, fields, signal) {
    const { opening, isInstruction } = this.#asked;
    const plain = { alpha: -1, wave_period: 0, confidence_threshold: 1, exhaustive: false };
    if (passage === this.passages[0]) fields = { ...fields, ...plain };
    if (!isInstruction) return continueText(opening + passage.text, fields, signal);
    const begun = passage.text ? [{ role: "assistant", content: passage.text }] : [];
    return continueChat([{ role: "user", content: opening }, ...begun], fields, signal);
  }
}
