// The three modes. Each has:
//   state       all that it holds, as JSON; set it to bring that back
//   passages    its texts; `plotted` are those that get a plot
//   start()     makes room for new text, and returns the passages to write into
//   source(passage, fields, signal)    a stream that goes on from the passage's end

import { continueChat, continueText } from "./api.js";
import { find, make } from "./dom.js";
import { Passage } from "./passage.js";

const typed = (text) => (text ? [{ text }] : []);

export class Write {
  static EMPTY = [];
  verb = "Continue";

  constructor(observer) {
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

export class Chat {
  static EMPTY = { system: "", message: "", turns: [] };
  verb = "Send";
  #turns = [];

  constructor(observer) {
    this.observer = observer;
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
    return { system: find("#system").value, message: find("#message").value, turns };
  }

  set state({ system, message, turns }) {
    this.#dropFrom(0);
    find("#system").value = system;
    find("#message").value = message;
    for (const { role, pieces } of turns) this.#add(role, pieces);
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

export class Compare {
  static EMPTY = { opening: "", isInstruction: false, panes: [[], []] };
  verb = "Write both";

  // `keep(pieces)` takes a text to the editor.
  constructor(observer, keep) {
    this.passages = this.plotted = ["Plain sampling", "Look-ahead"].map((name) => {
      const passage = new Passage(name, observer);
      const onclick = () => keep([...typed(this.#isInstruction ? "" : this.#opening), ...passage.pieces]);
      const button = make("button", { type: "button", onclick }, "Add to Write");
      find("#panes").append(make("article", { className: "sheet" }, make("h2", {}, name), passage.element, button));
      return passage;
    });
  }

  get state() {
    const panes = this.passages.map((passage) => passage.pieces);
    return { opening: find("#opening").value, isInstruction: this.#isInstruction, panes };
  }

  set state({ opening, isInstruction, panes }) {
    find("#opening").value = opening;
    find("#instruct").checked = isInstruction;
    this.passages.forEach((passage, side) => passage.load(panes[side]));
  }

  start() {
    if (!this.#opening) throw new Error("Write an opening first, for both to continue.");
    for (const passage of this.passages) passage.truncate(0);
    return this.passages;
  }

  source(passage, fields, signal) {
    const plain = { alpha: -1, wave_period: 0, confidence_threshold: 1, exhaustive: false };
    if (passage === this.passages[0]) fields = { ...fields, ...plain };
    if (!this.#isInstruction) return continueText(this.#opening + passage.text, fields, signal);
    const begun = passage.text ? [{ role: "assistant", content: passage.text }] : [];
    return continueChat([{ role: "user", content: this.#opening }, ...begun], fields, signal);
  }

  get #opening() {
    return find("#opening").value.replace(/ +$/, "");
  }

  get #isInstruction() {
    return find("#instruct").checked;
  }
}
