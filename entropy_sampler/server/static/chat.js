// A conversation, in which any turn can be edited, retried or deleted.

import { measure } from "./api.js";
import { between, textOf, toBlocks, typed } from "./blocks.js";
import { button, count, find, focusOn, make } from "./dom.js";
import { MODES, SPEAKERS } from "./modes.js";
import { View } from "./view.js";

const EMPTY_REPLY = { role: "assistant", reasoning: "", text: [] };

export class Chat extends View {
  #rows = []; // For each turn: {role, element, editor, details}.
  #firstKept = 0; // The oldest turn that is still in the prompt.
  #isBusy = false;
  #pending = null; // The message typed during generation, as {state, message, update}.

  constructor(app) {
    super(app);
    this.bindField("#notes", "notes");
    find("#message").addEventListener("input", (event) =>
      this.#isBusy ? this.#savePending(event.target.value) : this.commitField(event.target, "message", event),
    );
  }

  get editors() {
    return this.#rows.map(({ editor }) => editor);
  }

  get plotted() {
    return [this.editors.find(({ token }) => token) ?? this.editors.at(-1)].filter(Boolean);
  }

  get actionLabel() {
    const last = this.state.turns.at(-1);
    if (!last || this.state.message.trim()) return "Send";
    return last.role === "user" ? "Reply" : "Continue";
  }

  get canRetry() {
    return this.state.turns.at(-1)?.role === "assistant";
  }

  show(isBusy) {
    if (this.#isBusy && !isBusy) this.commitField(find("#message"), "message");
    if (!this.#isBusy && find("#message").value !== this.state.message) find("#message").value = this.state.message;
    this.#isBusy = isBusy;
    if (!isBusy) this.#pending = null;
    super.show(isBusy);
    const { turns } = this.state;
    const kept = this.#rows.findIndex(({ role }, index) => role !== turns[index]?.role);
    for (const { element } of kept < 0 ? [] : this.#rows.splice(kept)) element.remove();
    turns.forEach(({ role, reasoning, text }, index) => {
      const { editor, details } = (this.#rows[index] ??= this.#addRow(role, index));
      editor.show(text, isBusy);
      details.hidden = !reasoning;
      if (details.lastChild.textContent !== reasoning) details.lastChild.textContent = reasoning;
    });
    if (isBusy) this.markWindow(this.#firstKept);
  }

  // With no new message, this continues the last reply.
  start() {
    const message = this.state.message.trim();
    if (message) {
      const turns = [...this.state.turns, { role: "user", reasoning: "", text: toBlocks(typed(message)) }];
      this.app.change({ ...this.state, turns, message: "" }, { cause: "sent", words: message });
    }
    const { turns } = this.state;
    if (!turns.length) throw new Error("Type a message first.");
    if (turns.at(-1).role === "user") return this.#planAt(turns.length);
    return this.#planAt(turns.length - 1, turns.at(-1).reasoning, turns.at(-1).text.flat());
  }

  retry(index = this.state.turns.length - 1) {
    return this.#planAt(index + (this.state.turns[index].role === "user"));
  }

  branch(editor, offset, piece) {
    const index = this.editors.indexOf(editor);
    return this.#planAt(index, this.state.turns[index].reasoning, [...between(editor.blocks.flat(), 0, offset), piece]);
  }

  nextRequest(fields) {
    const { turns, message } = this.state;
    const messages = [...turns.map(asMessage), ...(message.trim() ? [{ role: "user", content: message.trim() }] : [])];
    return messages.length ? { ...fields, notes: this.notesOf(this.state), messages } : null;
  }

  markWindow(first) {
    this.#firstKept = first;
    this.#rows.forEach(({ element }, index) => element.classList.toggle("truncated", index < first));
  }

  // The message box stays editable during generation. Its text is saved on a side branch until that ends.
  #savePending(message) {
    if (!this.#pending || !message.startsWith(this.#pending.message)) {
      this.#pending = { state: this.state, update: this.story.createChild(this.story.head.id, { cause: "typed" }) };
    }
    this.#pending.message = message;
    this.#pending.update({ ...this.#pending.state, message }, { words: message });
  }

  // Plans a reply that replaces the turn at `index` and all later turns.
  #planAt(index, reasoning = "", beginning = []) {
    const { state } = this;
    const earlier = state.turns.slice(0, index);
    if (!earlier.length) throw new Error("There is no message before that reply for the model to answer.");
    const prefill = { role: "assistant", content: textOf([beginning]), ...(!beginning.length && { reasoning_content: reasoning }) };
    const messages = [...earlier.map(asMessage), ...(reasoning || beginning.length ? [prefill] : [])];
    const replaced = state.turns[index] && !beginning.length && !reasoning ? textOf(state.turns[index].text) : "";
    const overrides = { continue_final_message: messages.length > index, ...(replaced && { earlier_texts: [replaced.slice(0, 4000)] }) };
    const plan = {
      parent: this.story.head.id,
      metadata: { cause: "wrote" },
      prefixes: [beginning],
      notice: state.turns.length > index + 1 ? "The later turns are kept under Versions." : "",
      stateFor([completion]) {
        const reply = { ...EMPTY_REPLY, reasoning: reasoning + completion.reasoning, text: toBlocks(completion.pieces) };
        return { ...state, turns: [...earlier, reply] };
      },
      caret: ([completion]) => [this.editors.at(-1), completion.text.length],
      streams: async (fields, signal) => {
        const body = { ...fields, ...overrides, notes: this.notesOf(state), messages };
        this.#firstKept = (await measure(body, signal)).start;
        const rest = fields.recall ? ", except for passages that it recalls" : "";
        if (this.#firstKept) plan.notice += ` The context is full, so the model no longer sees the oldest ${count(this.#firstKept, "message")}${rest}.`;
        return [this.send(body, signal)];
      },
    };
    return plan;
  }

  #addRow(role, index) {
    const withTurns = (turns) => ({ ...this.state, turns });
    const editor = this.makeEditor(SPEAKERS[role], (text) => withTurns(this.state.turns.with(index, { ...this.state.turns[index], text })));
    const remove = ({ detail }) => {
      if (detail > 1) return; // The second click of a double click lands on the next turn.
      const words = MODES.chat.fullText({ turns: [this.state.turns[index]] });
      this.app.change(withTurns(this.state.turns.toSpliced(index, 1)), { cause: "deleted", words });
      this.app.setStatus("The turn is deleted. Undo brings it back.");
      focusOn((this.editors[index] ?? this.editors.at(-1))?.input ?? find("#message"));
    };
    const actions = [button("Retry", () => this.app.generate(() => this.retry(index))), button("Delete", remove)];
    const details = make("details", {}, make("summary", {}, "Reasoning"), make("p", { dir: "auto" }));
    const heading = make("div", { className: "heading" }, make("h2", {}, SPEAKERS[role]), ...actions);
    const element = make("article", { className: `sheet ${role}` }, heading, details, editor.element);
    find("#messages").append(element);
    return { role, element, editor, details };
  }
}

const asMessage = ({ role, text }) => ({ role, content: textOf(text) });
