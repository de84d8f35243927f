// Undo and redo over a mode's states.

const DEPTH = 100;

export class History {
  #past = []; // Of {before, after}.
  #future = [];

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  record(before, after) {
    if (readsAlike(before, after)) return;
    this.#past = [...this.#past.slice(1 - DEPTH), { before, after }];
    this.#future = [];
  }

  hasTypingSince(now) {
    return this.canUndo && !readsAlike(now, this.#past.at(-1).after);
  }

  // Both return the state to show. Typing since the last change is a step of its own.
  undo(now) {
    this.#future.push(now);
    return this.hasTypingSince(now) ? this.#past.at(-1).after : this.#past.pop().before;
  }

  redo(now) {
    const after = this.#future.pop();
    this.#past.push({ before: now, after });
    return after;
  }
}

function readsAlike(...states) {
  const joined = (_, part) => (part?.[0]?.text === undefined ? part : part.map(({ text }) => text).join(""));
  const [one, other] = states.map((state) => JSON.stringify(state, joined));
  return one === other;
}
