// The page at work: running a mode, stopping, branching, undoing.

import { request } from "./api.js";
import { Controls } from "./controls.js";
import { find, make, showError } from "./dom.js";
import { Draft } from "./draft.js";
import { inspect } from "./inspector.js";
import { Chat, Compare, Write } from "./modes.js";
import { pickedPiece } from "./passage.js";
import { plot } from "./plot.js";

const UNDO_DEPTH = 100;
const PLOT_DELAY_MS = 120;

export class Desk {
  #name = "write";
  #history = { write: [], chat: [], compare: [] }; // Of {before, after}, and for a text {begin, origin}.
  #stopper = null;
  #inspected = null;
  #plotTimer = null;

  constructor(setup, fail) {
    this.setup = setup;
    this.fail = fail;
    this.draft = new Draft(() => this.#gather(), (state) => this.#stopper || this.#adopt(state));
    this.controls = new Controls(setup, () => this.draft.touch());
    const keep = (pieces) => this.#addToEditor(pieces);
    this.modes = { write: new Write(this), chat: new Chat(this), compare: new Compare(this, keep) };
    this.draft.load((state) => {
      this.#name = Object.hasOwn(this.modes, state.mode) ? state.mode : "write";
      this.#adopt(state);
    });
    this.#listen();
  }

  get mode() {
    return this.modes[this.#name];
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
    find("#go").onclick = () => (this.#stopper ? this.#stopper.abort() : this.#go());
    find("#retry").onclick = () => this.#retry();
    find("#undo").onclick = () => this.#undo();
    find("#clear").onclick = () => this.#change(() => (this.mode.state = this.mode.constructor.EMPTY));
    find("#export").onclick = () => this.#export().catch(this.fail);
    find("#close-inspector").onclick = () => this.#closeInspector();
    find("#tint").onchange = ({ target }) => document.body.classList.toggle("untinted", !target.checked);
    find("main").addEventListener("input", () => {
      this.draft.touch();
      this.#refresh();
    });
    document.addEventListener("keydown", (event) => this.#takeKey(event));
  }

  #takeKey(event) {
    if (event.isComposing || find("#desk").hidden) return;
    if (event.key === "Escape") {
      if (this.#stopper) this.#stopper.abort();
      else this.#closeInspector();
    } else if (event.key === "Enter" && event.altKey) {
      event.preventDefault();
      this.mode.passages.find((passage) => passage.input === event.target)?.selectAtCaret();
      find("#candidates [aria-current]")?.focus();
    } else if (event.key === "Enter") {
      const isSend = event.target.id === "message" && !event.shiftKey;
      if (!(isSend || event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.#go();
    } else if (/^Arrow(Up|Down)$/.test(event.key) && event.target.closest("#candidates")) {
      event.preventDefault();
      event.target[event.key === "ArrowUp" ? "previousSibling" : "nextSibling"]?.focus();
    }
  }

  #closeInspector() {
    const passage = this.#inspected;
    if (find("#inspector").matches(":focus-within") && matchMedia("(hover: hover)").matches) {
      passage?.input.focus({ preventScroll: true });
    }
    passage?.select(null);
  }

  #show(name) {
    this.#name = name;
    this.selected(null);
    showError(null);
    find("#status").textContent = "";
    this.draft.touch();
    this.#refresh();
  }

  #go() {
    this.#write(() => this.mode.start());
  }

  #branch(passage, index, option) {
    const place = this.mode.passages.indexOf(passage);
    this.#write(() => {
      const target = this.mode.passages[place]; // After a retry it is another object.
      const piece = pickedPiece(target.pieces[index], option);
      target.load([...target.pieces.slice(0, index), piece]);
      if (matchMedia("(hover: hover)").matches) target.input.focus({ preventScroll: true });
      return [target];
    });
  }

  // The last text again. What it replaces stays one Undo away.
  #retry() {
    const { origin, begin } = this.#history[this.#name].at(-1);
    this.#write(begin, origin);
  }

  #undo() {
    const { before, after } = this.#history[this.#name].pop();
    // Typing since then is not thrown away: the next Undo brings it back.
    if (!this.#isNow(after)) this.#history[this.#name].push({ before: this.mode.state, after: before });
    this.mode.state = before;
    this.selected(null);
    this.draft.touch();
    this.#refresh();
  }

  #isNow(state) {
    const joined = (_, part) => (part?.[0]?.text === undefined ? part : part.map(({ text }) => text).join(""));
    const words = (value) => JSON.stringify(value, joined);
    return words(state) === words(this.mode.state);
  }

  #change(action) {
    const before = this.mode.state;
    action();
    this.#remember({ before, after: this.mode.state });
    this.selected(null);
    this.draft.touch();
    this.#refresh();
  }

  #remember(entry) {
    this.#history[this.#name] = [...this.#history[this.#name].slice(1 - UNDO_DEPTH), entry];
  }

  #addToEditor(pieces) {
    this.#show("write");
    const gap = this.mode.passage.text ? [{ text: "\n\n" }] : [];
    this.#change(() => (this.mode.state = [...this.mode.state, ...gap, ...pieces]));
  }

  // `begin` gives the passages to write into, once the mode is in the state `origin`.
  async #write(begin, origin = null) {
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
      if (origin) mode.state = origin;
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
      const ending = { stop: " · the text ended here", stopped: " · stopped", length: "" };
      find("#status").textContent = `${progress.tokens} tokens · seed ${fields.seed}${ending[progress.finish]}`;
    } catch (error) {
      failure = error;
    }
    if (failure && !progress.tokens) {
      mode.state = before;
      find("#status").textContent = "";
    } else {
      this.#remember({ before, after: mode.state, begin, origin: origin ?? before });
    }
    this.#stopper = null;
    if (failure) this.fail(failure);
    this.#refresh();
  }

  async #stream(passage, source, progress) {
    let follows = passage.pieces.at(-1)?.isPicked;
    let isFollowed = true;
    for await (const { text, step, finish } of source) {
      passage.append(text, step, follows);
      follows ||= Boolean(step);
      progress.tokens += step ? 1 : 0;
      progress.finish = finish ?? progress.finish;
      if (step && progress.tokens === 1) find("#status").textContent = "Writing…";
      if (isFollowed && this.#name !== "compare") isFollowed = follow(passage, progress);
    }
  }

  async #export() {
    const response = await request("playground/preset", this.controls.fields());
    const href = URL.createObjectURL(await response.blob());
    make("a", { href, download: "playground.toml" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  #refresh() {
    const isBusy = this.#stopper !== null;
    const last = this.#history[this.#name].at(-1);
    for (const button of document.querySelectorAll("nav button")) {
      button.ariaPressed = button.dataset.mode === this.#name;
      button.disabled = isBusy;
      find(`#${button.dataset.mode}`).hidden = button.dataset.mode !== this.#name;
    }
    const goesOn = this.#name === "chat" && this.mode.passages.length && !find("#message").value.trim();
    find("#go").textContent = isBusy ? "Stop" : goesOn ? "Continue" : this.mode.verb;
    find("#retry").disabled = isBusy || !last?.begin || !this.#isNow(last.after);
    find("#undo").disabled = isBusy || !last;
    for (const button of document.querySelectorAll("#clear, #panes button")) button.disabled = isBusy;
    find("#candidates").inert = isBusy;
    for (const passage of this.mode.passages) passage.input.readOnly = isBusy;
    this.#replot();
  }

  #replot() {
    this.#plotTimer ??= setTimeout(() => {
      this.#plotTimer = null;
      find("#plots").replaceChildren(...this.mode.plotted.map((passage) => plot(passage) ?? make("div")));
    }, PLOT_DELAY_MS);
  }

  #gather() {
    const states = Object.entries(this.modes).map(([name, mode]) => [name, mode.state]);
    const view = { mode: this.#name, isTinted: find("#tint").checked };
    return { ...view, settings: this.controls.state, ...Object.fromEntries(states) };
  }

  #adopt(state) {
    this.controls.state = state.settings ?? {};
    for (const [name, mode] of Object.entries(this.modes)) mode.state = state[name] ?? mode.constructor.EMPTY;
    find("#tint").checked = state.isTinted ?? true;
    document.body.classList.toggle("untinted", !find("#tint").checked);
    this.selected(null);
    this.#refresh();
    this.draft.settle();
  }
}

// Keeps the text's end in view. False once the reader has scrolled up, and is to be left there.
function follow(passage, progress) {
  if (scrollY < (progress.scrolledTo ?? 0) - 40) return false;
  const hidden = passage.element.getBoundingClientRect().bottom + 110 - innerHeight;
  if (hidden > 0) scrollBy(0, hidden);
  progress.scrolledTo = scrollY;
  return true;
}
