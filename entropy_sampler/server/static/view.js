// The base class of the three modes' views. A view shows a story, and plans generations for it.
//
// A subclass provides `editors`, `actionLabel` (the main button's text), `canRetry` and show(isBusy).
// Its start(), retry() and branch(editor, offset, piece) return plans (see generation.js).
// nextRequest(fields) returns the body that start() would send, or null. markWindow(start) shows where
// that prompt's window starts, and may return a function that scrolls there.

import { complete } from "./api.js";
import { find } from "./dom.js";
import { Editor, editOf } from "./editor.js";

export class View {
  story = null;
  lastRequest = null;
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
    if (story !== this.story) this.lastRequest = null;
    this.story = story;
  }

  show(isBusy) {
    for (const { input, key } of this.#fields) {
      if (input.value !== this.state[key]) input.value = this.state[key];
      input.readOnly = isBusy;
    }
  }

  nextRequest() {
    return null;
  }

  // Never empty, so that the server moves its window in long steps, and says where that starts.
  notesOf({ notes }) {
    return notes || this.app.setup.defaults.notes || "\n";
  }

  send(body, signal) {
    this.lastRequest = body;
    return complete(body, signal);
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
