// The base class of the three modes' views. A view shows a story, and plans generations for it.
//
// A subclass provides `editors`, `actionLabel` (the main button's text), `canRetry` and show(isBusy).
// Its start(), retry() and branch(editor, offset, piece) return plans (see generation.js).
// contextUsage(fields) resolves to {tokens, limit}, the next prompt's length and the context's, or to null.

import { find } from "./dom.js";
import { Editor, editOf } from "./editor.js";

export class View {
  story = null;
  #fields = [];

  constructor(app) {
    this.app = app;
  }

  get state() {
    return this.story.state;
  }

  get plotted() {
    return this.editors;
  }

  open(story) {
    this.story = story;
  }

  show(isBusy) {
    for (const { input, key } of this.#fields) {
      if (input.value !== this.state[key]) input.value = this.state[key];
      input.readOnly = isBusy;
    }
  }

  async contextUsage() {
    return null;
  }

  // Binds a plain textarea to the string `state[key]`.
  bindField(selector, key) {
    const input = find(selector);
    this.#fields.push({ input, key });
    input.addEventListener("input", (event) => this.app.view === this && this.commitField(input, key, event));
  }

  commitField(input, key, event) {
    if (input.value === this.state[key]) return;
    this.story.edit({ ...this.state, [key]: input.value }, editOf(input, this.state[key], event));
    this.app.edited();
  }

  // `stateWith(blocks)` returns the story's state with the editor's text set to `blocks`.
  makeEditor(label, stateWith, placeholder) {
    const edited = (blocks, edit) => {
      this.story.edit(stateWith(blocks), edit);
      this.app.edited();
    };
    return new Editor(label, edited, (editor) => this.app.inspect(editor), placeholder);
  }
}
