// A conversation, in which any turn can be edited, retried or deleted.

import { ask, write } from "./api.js";
import { between, textOf, toBlocks, typed } from "./blocks.js";
import { button, count, find, make } from "./dom.js";
import { KINDS, SPEAKERS } from "./kinds.js";
import { View } from "./view.js";

const EMPTY_REPLY = { role: "assistant", reasoning: "", text: [] };

export class Chat extends View {
  #rows = []; // For each turn: {role, element, passage, thoughts}.
  #firstSeen = 0; // The oldest turn that is still in the prompt.
  #isBusy = false;
  #aside = null; // What is typed while the model writes, as {state, message, grow}.

  constructor(desk) {
    super(desk);
    this.bindField("#notes", "notes");
    find("#message").addEventListener("input", (event) =>
      this.#isBusy ? this.#keepAside(event.target.value) : this.takeField(event.target, "message", event),
    );
  }

  get passages() {
    return this.#rows.map(({ passage }) => passage);
  }

  get plotted() {
    return [this.passages.find(({ token }) => token) ?? this.passages.at(-1)].filter(Boolean);
  }

  get verb() {
    const last = this.state.turns.at(-1);
    if (!last || this.state.message.trim()) return "Send";
    return last.role === "user" ? "Reply" : "Continue";
  }

  get canRetry() {
    return this.state.turns.at(-1)?.role === "assistant";
  }

  open(story) {
    if (story !== this.story) this.#firstSeen = 0;
    super.open(story);
  }

  show(isBusy) {
    if (this.#isBusy && !isBusy) this.takeField(find("#message"), "message");
    if (!this.#isBusy && find("#message").value !== this.state.message) find("#message").value = this.state.message;
    this.#isBusy = isBusy;
    if (!isBusy) this.#aside = null;
    super.show(isBusy);
    const { turns } = this.state;
    if (!isBusy && turns.length < this.#rows.length) this.#firstSeen = 0; // There may be room again.
    const kept = this.#rows.findIndex(({ role }, index) => role !== turns[index]?.role);
    for (const { element } of kept < 0 ? [] : this.#rows.splice(kept)) element.remove();
    turns.forEach(({ role, reasoning, text }, index) => {
      const { element, passage, thoughts } = (this.#rows[index] ??= this.#addRow(role, index));
      passage.show(text, isBusy);
      thoughts.hidden = !reasoning;
      if (thoughts.lastChild.textContent !== reasoning) thoughts.lastChild.textContent = reasoning;
      element.classList.toggle("unseen", index < this.#firstSeen);
    });
  }

  // With no new message, the last reply goes on.
  start() {
    const message = this.state.message.trim();
    if (message) {
      const turns = [...this.state.turns, { role: "user", reasoning: "", text: toBlocks(typed(message)) }];
      this.desk.change({ ...this.state, turns, message: "" }, { cause: "sent", words: message });
    }
    const { turns } = this.state;
    if (!turns.length) throw new Error("Type a message first.");
    if (turns.at(-1).role === "user") return this.#planAt(turns.length);
    return this.#planAt(turns.length - 1, turns.at(-1).reasoning, turns.at(-1).text.flat());
  }

  retry(index = this.state.turns.length - 1) {
    return this.#planAt(index + (this.state.turns[index].role === "user"));
  }

  branch(passage, offset, piece) {
    const index = this.passages.indexOf(passage);
    return this.#planAt(index, this.state.turns[index].reasoning, [...between(passage.blocks.flat(), 0, offset), piece]);
  }

  async gauge(fields) {
    const { notes, turns } = this.state;
    return turns.length ? this.#fit(fields, notes, turns.map(asMessage), this.#firstSeen) : { tokens: 0 };
  }

  // The box stays open while the model writes. Its text joins the story after that, and is a branch until then.
  #keepAside(message) {
    if (!this.#aside || !message.startsWith(this.#aside.message)) {
      this.#aside = { state: this.state, grow: this.story.sprout(this.story.head.id, { cause: "typed" }) };
    }
    this.#aside.message = message;
    this.#aside.grow({ ...this.#aside.state, message }, { words: message });
  }

  #fit(fields, notes, messages, first, signal) {
    return ask("playground/turns", { ...fields, first, messages: withSystem(notes, messages) }, signal);
  }

  // A reply in place of the turn at `index` and of all that follows it.
  #planAt(index, reasoning = "", beginning = []) {
    const { state } = this;
    const earlier = state.turns.slice(0, index);
    if (!earlier.length) throw new Error("There is no message before that reply for the model to answer.");
    const begun = { role: "assistant", content: textOf([beginning]), ...(!beginning.length && { reasoning_content: reasoning }) };
    const messages = [...earlier.map(asMessage), ...(reasoning || beginning.length ? [begun] : [])];
    const replaced = state.turns[index] && !beginning.length && !reasoning ? textOf(state.turns[index].text) : "";
    const own = { continue_final_message: messages.length > index, ...(replaced && { earlier_texts: [replaced.slice(0, 4000)] }) };
    if (index < state.turns.length - 1) this.#firstSeen = 0;
    const plan = {
      parent: this.story.head.id,
      facts: { cause: "wrote" },
      beginnings: [beginning],
      remark: state.turns.length > index + 1 ? "The later turns are kept under Versions." : "",
      stateFor([output]) {
        const reply = { ...EMPTY_REPLY, reasoning: reasoning + output.reasoning, text: toBlocks(output.pieces) };
        return { ...state, turns: [...earlier, reply] };
      },
      caret: ([output]) => [this.passages.at(-1), output.text.length],
      streams: async (fields, signal) => {
        const { first } = await this.#fit({ ...fields, ...own }, state.notes, messages, this.#firstSeen, signal);
        if (first > this.#firstSeen) {
          plan.remark += ` The context is full, so the model no longer sees the oldest ${count(first, "message")}.`;
        }
        this.#firstSeen = first;
        return [write({ ...fields, ...own, messages: withSystem(state.notes, messages.slice(first)) }, signal)];
      },
    };
    return plan;
  }

  #addRow(role, index) {
    const withTurns = (turns) => ({ ...this.state, turns });
    const passage = this.makePassage(SPEAKERS[role], (text) => withTurns(this.state.turns.with(index, { ...this.state.turns[index], text })));
    const remove = () => {
      const words = KINDS.chat.whole({ turns: [this.state.turns[index]] });
      this.desk.change(withTurns(this.state.turns.toSpliced(index, 1)), { cause: "deleted", words });
    };
    const actions = [button("Retry", () => this.desk.write(() => this.retry(index))), button("Delete", remove)];
    const thoughts = make("details", {}, make("summary", {}, "Reasoning"), make("p", { dir: "auto" }));
    const heading = make("div", { className: "heading" }, make("h2", {}, SPEAKERS[role]), ...actions);
    const element = make("article", { className: `sheet ${role}` }, heading, thoughts, passage.element);
    find("#messages").append(element);
    return { role, element, passage, thoughts };
  }
}

const asMessage = ({ role, text }) => ({ role, content: textOf(text) });
const withSystem = (notes, messages) => [...(notes.trim() ? [{ role: "system", content: notes.trim() }] : []), ...messages];
