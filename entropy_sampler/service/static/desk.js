// The page at work: running a mode, stopping, branching, undoing.

import { request } from "./api.js";
import { Controls } from "./controls.js";
import { find, make, showError } from "./dom.js";
import { Draft } from "./draft.js";
import { History } from "./history.js";
import { inspect } from "./inspector.js";
import { Chat, Compare, Write } from "./modes.js";
import { pickedPiece } from "./passage.js";
import { plot } from "./plot.js";

const PLOT_DELAY_MS = 200;
const LARGE_DELETION = 40;

// A part of the draft that lives in one property of an object.
const partIn = (holder, property) => ({
  get state() {
    return holder[property];
  },
  set state(value) {
    holder[property] = value;
  },
});

export class Desk {
  name = "write";
  #histories = { write: new History(), chat: new History(), compare: new History() };
  #stopper = null;
  #inspected = null;
  #plotTimer = null;

  constructor(setup, fail) {
    this.setup = setup;
    this.fail = fail;
    this.controls = new Controls(setup, () => this.draft.touch());
    const keep = (pieces) => this.#addToEditor(pieces);
    this.modes = { write: new Write(this), chat: new Chat(this), compare: new Compare(this, keep) };
    const parts = {
      ...this.modes,
      settings: this.controls,
      mode: partIn(this, "name"),
      message: partIn(find("#message"), "value"),
      isTinted: partIn(find("#tint"), "checked"),
    };
    this.draft = new Draft(parts, (name, state) => this.#adopt(name, state));
    this.draft.load();
    if (!Object.hasOwn(this.modes, this.name)) this.name = "write";
    this.#listen();
    this.#settle();
  }

  get mode() {
    return this.modes[this.name];
  }

  get #history() {
    return this.#histories[this.name];
  }

  // What a passage calls.

  changed() {
    this.draft.touch();
    this.#replot();
  }

  selected(passage) {
    const index = passage?.selected ?? null;
    if (this.#inspected !== passage) this.#inspected?.select(null);
    this.#inspected = index === null ? null : passage;
    inspect(passage?.pieces[index], (option) => this.#branch(passage, index, option));
    this.#replot();
  }

  #listen() {
    for (const button of document.querySelectorAll("nav button")) {
      button.onclick = () => this.#show(button.dataset.mode);
    }
    find("[data-mode=chat]").hidden = find("#instruct").parentElement.hidden = !this.setup.has_chat;
    find("#go").onclick = () => (this.#stopper ? this.#stopper.abort() : this.#write(() => this.mode.start()));
    find("#retry").onclick = () => this.#write(() => this.mode.retry());
    find("#undo").onclick = () => this.#travel("undo");
    find("#redo").onclick = () => this.#travel("redo");
    find("#clear").onclick = () => this.#change(() => this.mode.clear());
    find("#export").onclick = () => this.#export().catch(this.fail);
    find("#close-inspector").onclick = () => this.#closeInspector();
    document.addEventListener("keydown", (event) => this.#takeKey(event));

    // Writing into a textarea ends its own undo, so a large deletion goes into ours.
    let beforeDeletion = null;
    find("main").addEventListener("beforeinput", ({ target }) => {
      beforeDeletion = target.selectionEnd - target.selectionStart >= LARGE_DELETION ? this.mode.state : null;
    });
    find("main").addEventListener("input", () => {
      if (beforeDeletion) this.#history.record(beforeDeletion, this.mode.state);
      beforeDeletion = null;
      this.draft.touch();
      this.#refresh();
    });
  }

  #takeKey(event) {
    const { key, target } = event;
    const hasControl = event.ctrlKey || event.metaKey;
    if (event.isComposing || find("#desk").hidden) return;
    if (key === "Escape") {
      if (this.#stopper) this.#stopper.abort();
      else this.#closeInspector();
    } else if (key === "Enter" && event.altKey) {
      this.mode.passages.find((passage) => passage.input === target)?.selectAtCaret();
      find("#candidates [aria-current]")?.focus();
    } else if (key === "Enter" && (hasControl || (target.id === "message" && !event.shiftKey))) {
      this.#write(() => this.mode.start());
    } else if (key === "z" && hasControl && !event.shiftKey && target.closest(".passage")) {
      if (!this.#history.canUndo || this.#history.hasTypingSince(this.mode.state)) return;
      find("#undo").click();
    } else if (/^Arrow(Up|Down)$/.test(key) && target.closest("#candidates")) {
      target[key === "ArrowUp" ? "previousSibling" : "nextSibling"]?.focus();
    } else {
      return;
    }
    event.preventDefault();
  }

  #closeInspector() {
    if (find("#inspector").matches(":focus-within")) focusOn(this.#inspected);
    this.selected(null);
  }

  #show(name) {
    this.name = name;
    showError(null);
    find("#status").textContent = "";
    this.#settle();
  }

  #branch(passage, index, option) {
    const typed = passage.pieces.slice(index).filter((piece) => !piece.options && piece.text.trim());
    const hasLaterTurns = this.name === "chat" && passage !== this.mode.passages.at(-1);
    const question = "Branching here removes what you wrote after this word. Undo brings it back. Branch?";
    if ((typed.length || hasLaterTurns) && !confirm(question)) return;
    this.#write(() => {
      passage.load([...passage.pieces.slice(0, index), pickedPiece(passage.pieces[index], option)]);
      focusOn(passage);
      return [passage];
    });
  }

  #travel(direction) {
    this.mode.state = this.#history[direction](this.mode.state);
    this.#settle();
  }

  #change(action, name = this.name) {
    const before = this.modes[name].state;
    action();
    this.#histories[name].record(before, this.modes[name].state);
    this.#settle();
  }

  // From another tab. False if this one keeps its own.
  #adopt(name, state) {
    const take = () => (this.draft.parts[name].state = state);
    if (name === "mode" || (name === this.name && this.#stopper)) return false;
    if (name in this.modes) this.#change(take, name);
    else take();
    this.#refresh();
    return true;
  }

  #addToEditor(pieces) {
    this.#show("write");
    const gap = this.mode.passage.text ? [{ text: "\n\n" }] : [];
    this.#change(() => (this.mode.state = [...this.mode.state, ...gap, ...pieces]));
  }

  // `begin` makes room, and gives the passages to write into.
  async #write(begin) {
    if (this.#stopper) return;
    const { mode } = this;
    const before = mode.state;
    const progress = { tokens: 0, finish: "stopped" };
    const stopper = (this.#stopper = new AbortController());
    let failure = null;
    showError(null);
    try {
      const fields = this.controls.fields();
      const seed = this.controls.value("seed");
      fields.seed = seed < 0 ? Math.floor(Math.random() * 2 ** 31) : seed;
      const passages = begin();
      find("#status").textContent = "Reading…";
      this.#refresh();
      const streams = passages.map((passage) =>
        this.#stream(passage, mode.source(passage, fields, stopper.signal), progress).catch((error) => {
          if (!stopper.signal.aborted) failure = error;
          stopper.abort();
        }),
      );
      await Promise.all(streams);
      const ending = { stop: " · the model ended the text", stopped: " · stopped", length: "" };
      find("#status").textContent = `${progress.tokens} tokens · seed ${fields.seed}${ending[progress.finish]}`;
    } catch (error) {
      failure = error;
    }
    if (progress.tokens || progress.finish !== "stopped") this.#history.record(before, mode.state);
    else mode.abandon(before);
    this.#stopper = null;
    if (failure) {
      find("#status").textContent = "";
      this.fail(failure);
    }
    this.#refresh();
  }

  async #stream(passage, source, progress) {
    let isFirst = true;
    let isFollowed = this.name !== "compare";
    for await (const { text, step, finish } of source) {
      passage.append(text, step, isFirst);
      isFirst &&= !step;
      progress.tokens += step ? 1 : 0;
      progress.finish = finish ?? progress.finish;
      if (step && progress.tokens === 1) find("#status").textContent = "Writing…";
      isFollowed &&= follow(passage, progress);
    }
  }

  async #export() {
    const response = await request("playground/preset", this.controls.fields());
    const href = URL.createObjectURL(await response.blob());
    make("a", { href, download: "playground.toml" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  #settle() {
    this.selected(null);
    this.draft.touch();
    this.#refresh();
  }

  #refresh() {
    const isBusy = this.#stopper !== null;
    for (const button of document.querySelectorAll("nav button")) {
      button.ariaPressed = button.dataset.mode === this.name;
      button.disabled = isBusy;
      find(`#${button.dataset.mode}`).hidden = button.dataset.mode !== this.name;
    }
    find("#go").textContent = isBusy ? "Stop" : this.mode.verb;
    find("#retry").disabled = isBusy || !this.mode.canRetry;
    find("#undo").disabled = isBusy || !this.#history.canUndo;
    find("#redo").disabled = isBusy || !this.#history.canRedo;
    for (const button of document.querySelectorAll("#clear, #panes button")) button.disabled = isBusy;
    find("#candidates").inert = isBusy;
    for (const passage of this.mode.passages) passage.input.readOnly = isBusy;
    document.body.classList.toggle("untinted", !find("#tint").checked);
    this.#replot();
  }

  #replot() {
    this.#plotTimer ??= setTimeout(() => {
      this.#plotTimer = null;
      find("#plots").replaceChildren(...this.mode.plotted.map((passage) => plot(passage) ?? make("div")));
    }, PLOT_DELAY_MS);
  }
}

// On a touch screen, focus would bring up the keyboard.
function focusOn(passage) {
  if (!matchMedia("(pointer: coarse)").matches) passage?.input.focus({ preventScroll: true });
}

// Keeps the text's end in view. False once the reader has scrolled up, and is to be left there.
function follow(passage, progress) {
  if (scrollY < (progress.scrolledTo ?? 0) - 40) return false;
  const hidden = passage.element.getBoundingClientRect().bottom + 110 - innerHeight;
  if (hidden > 0) scrollBy(0, hidden);
  progress.scrolledTo = scrollY;
  return true;
}
