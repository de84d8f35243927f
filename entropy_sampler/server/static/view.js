// What the three views share. A view shows one kind of story, and turns presses into plans for a Run.
//
// Each has `passages`, `verb` (the main button's label), `canRetry` and show(isBusy). Its start(),
// retry() and branch(passage, offset, piece) return plans. gauge(fields) resolves to how much of
// the context the story takes, or to null.

import { find } from "./dom.js";
import { Passage, editOf } from "./passage.js";

export class View {
  story = null;
  #fields = [];

  // `desk` has edited(), inspect(passage), write(plan), change(state, facts) and say(message).
  constructor(desk) {
    this.desk = desk;
  }

  get state() {
    return this.story.state;
  }

  get plotted() {
    return this.passages;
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

  async gauge() {
    return null;
  }

  // Keeps a plain textarea and one string of the state in step.
  bindField(selector, key) {
    const input = find(selector);
    this.#fields.push({ input, key });
    input.addEventListener("input", (event) => this.desk.view === this && this.takeField(input, key, event));
  }

  takeField(input, key, event) {
    if (input.value === this.state[key]) return;
    this.story.edit({ ...this.state, [key]: input.value }, editOf(input, this.state[key], event));
    this.desk.edited();
  }

  // `stateWith(blocks)` is the state in which the passage has those.
  makePassage(label, stateWith, placeholder) {
    const edited = (blocks, edit) => {
      this.story.edit(stateWith(blocks), edit);
      this.desk.edited();
    };
    return new Passage(label, edited, (passage) => this.desk.inspect(passage), placeholder);
  }
}
