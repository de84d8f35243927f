// The page at work: it opens a story in its view, runs the model, and keeps the buttons in step.

import { ask, request } from "./api.js";
import { pickedPiece } from "./blocks.js";
import { Chat } from "./chat.js";
import { Compare } from "./compare.js";
import { Controls } from "./controls.js";
import { count, find, make, setText, showError } from "./dom.js";
import { takeOverDrafts } from "./drafts.js";
import { download } from "./files.js";
import { Gauge } from "./gauge.js";
import { inspect } from "./inspector.js";
import { listenForKeys } from "./keys.js";
import { KINDS } from "./kinds.js";
import { Library } from "./library.js";
import { Place } from "./place.js";
import { plot } from "./plot.js";
import { Preferences } from "./preferences.js";
import { Run } from "./run.js";
import { Shelf } from "./shelf.js";
import { Versions } from "./versions.js";
import { Write } from "./write.js";
import { setWorn } from "./worn.js";

const PARTED = "Another tab is at a different version of this. It is under Versions.";
const LONGEST_BAN = 200;
const SELECTION_DELAY_MS = 250;
const LOCKED_WHILE_BUSY = "nav button, #show-shelf, #show-versions, #clear, #ways, #panes button, #offered button, #messages button";

export class Desk {
  view = null;
  #run = null;
  #inspected = null;
  #frame = null;
  #selectionTimer = null;
  #place = new Place();
  #shown = new Preferences("localStorage", "shown");

  static async open(setup, fail) {
    const desk = Object.assign(new Desk(), { setup, fail });
    await desk.#prepare();
    return desk;
  }

  get story() {
    return this.view.story;
  }

  async #prepare() {
    const settings = new Preferences("localStorage", "setting");
    this.library = new Library({
      stored: (error) => (find("#unsaved").hidden = !error),
      mayFollow: (story) => !(this.#run && story === this.story),
      changedElsewhere: (story, hasParted) => this.#takeOtherTabs(story, hasParted),
      removed: (id) => this.#takeRemoval(id),
    });
    await this.library.open();
    const fault = takeOverDrafts(this.library, settings, this.#shown);
    if (fault) showError(fault);
    const worn = await ask("playground/profile").catch((error) => showError(error) ?? []);
    setWorn(worn);
    this.controls = new Controls(this.setup, settings);
    this.views = { write: new Write(this), chat: new Chat(this), compare: new Compare(this) };
    this.gauge = new Gauge(this.setup.context, async () => this.view.gauge(this.controls.fields()), () => this.#paint());
    this.shelf = new Shelf(this);
    new Versions(this);
    const kind = this.#place.kind ?? this.#shown.get("kind");
    await this.#showKind(Object.hasOwn(KINDS, kind) ? kind : "write");
    this.#listen();
  }

  // Called once the page is visible.
  resume() {
    if (!this.#place.resume()) this.#focus();
    this.#refresh();
  }

  open(story) {
    this.#run?.stop();
    this.view?.story.close();
    this.inspect(null);
    this.view = this.views[story.kind];
    this.view.open(story);
    this.#shown.set("kind", story.kind);
    document.body.dataset.kind = story.kind;
    for (const tab of document.querySelectorAll("nav button")) {
      tab.ariaPressed = tab.dataset.mode === story.kind;
      find(`#${tab.dataset.mode}`).hidden = tab.dataset.mode !== story.kind;
    }
    this.say("");
    this.#show();
    this.#focus(Infinity);
  }

  add(kind, state, name = "") {
    this.open(this.library.add(kind, state, { name, cause: "opened" }));
  }

  change(state, facts) {
    this.story.change(state, facts);
    this.#show();
  }

  goTo(id) {
    if (this.#run || !id) return;
    this.story.checkout(id);
    this.say("");
    this.#show();
    if (this.story.kind === "write") this.#focus();
  }

  undo() {
    this.goTo(this.story.head.parent);
  }

  redo() {
    this.goTo(this.story.redoTarget);
  }

  start() {
    this.write((seed) => this.view.start(seed));
  }

  escape() {
    if (this.#run) return this.#run.stop();
    if (find("#inspector").matches(":focus-within")) this.#inspected.input.focus({ preventScroll: true });
    this.inspect(null);
  }

  say(message) {
    setText("#status", message);
  }

  edited() {
    this.gauge.refresh();
    this.view.show(false);
    this.#refreshButtons();
    this.#followSelectionSoon();
  }

  inspect(passage) {
    const [before, token] = [this.#inspected, passage?.token];
    this.#inspected = token ? passage : null;
    if (before && before !== this.#inspected) before.token = null;
    const branch = (option) => this.write(() => this.view.branch(passage, token.start, pickedPiece(token.piece, option)));
    inspect(token?.piece, branch);
    if (token) passage.reveal(token.start + token.piece.text.length);
    this.#paint();
  }

  // `makePlan(seed)` gives a plan for a Run.
  async write(makePlan) {
    if (this.#run) return;
    showError(null);
    const { view } = this;
    try {
      const [fields, given] = [this.controls.fields(), this.controls.value("seed")];
      const fresh = given < 0 ? Math.floor(Math.random() * 2 ** 31) : given;
      const plan = makePlan(fresh);
      const [run, seed] = [(this.#run = new Run(this.story, plan)), plan.seed ?? fresh];
      this.views.write.showOffer(plan.isChoice ? run : null);
      this.inspect(null);
      this.say("Reading…");
      this.#show();
      await run.write({ ...fields, seed }, this.#follower(run));
      this.say(`${run.ending} ${plan.remark ?? ""} ${run.hasParted ? PARTED : ""} ${count(run.tokens, "token")}, seed ${seed}.`);
    } catch (error) {
      this.say("");
      this.fail(error);
    }
    const run = this.#run;
    this.#run = null;
    if (run && !run.ids.length) this.views.write.showOffer(null);
    this.#show();
    if (view === this.views.write && view === this.view && run?.ids.length && !run.plan.isChoice && !find("dialog[open]")) {
      const [{ input }, caret] = run.plan.caret(run.outputs);
      input.setSelectionRange(caret, caret);
      if (!document.activeElement.matches("input, select, textarea")) focusOn(input);
      this.#refresh();
    }
  }

  // Shows each new token, and keeps it in view until the reader scrolls away.
  #follower(run) {
    let top = null;
    return () => {
      if (run.tokens) this.say("Writing…");
      this.view.show(true);
      this.#refresh();
      if (top !== null && Math.abs(find("main").scrollTop - top) > 40) return;
      const [passage, offset] = run.plan.caret?.(run.outputs) ?? [];
      if (run.ids.length && this.story.kind === "chat") find("main").scrollTop = find("main").scrollHeight;
      else passage?.reveal(offset);
      if (run.ids.length) top = find("main").scrollTop;
    };
  }

  async #showKind(kind) {
    const { id, version } = this.#place.storyOf(kind);
    const card = this.library.card(id) ?? (id ? null : this.library.list().find((each) => each.kind === kind));
    const story = card ? await this.library.load(card.id) : this.library.begin(kind);
    if (!this.views[kind].story) story.resume(version);
    this.open(story);
  }

  #takeOtherTabs(story, hasParted) {
    if (story !== this.view?.story) return;
    if (this.#run) return void (this.#run.hasParted ||= hasParted);
    if (hasParted) this.say(PARTED);
    this.#show();
  }

  #takeRemoval(id) {
    if (id === this.view?.story.id) this.open(this.library.begin(this.story.kind));
    this.shelf.refresh();
  }

  #listen() {
    for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => this.#showKind(tab.dataset.mode).catch(this.fail);
    find("[data-mode=chat]").hidden = !this.setup.has_chat && !this.library.list().some(({ kind }) => kind === "chat");
    find("#instruct").parentElement.hidden = !this.setup.has_chat;
    // The second click of a double click would stop what the first began.
    find("#go").onclick = ({ detail }) => detail < 2 && (this.#run ? this.#run.stop() : this.start());
    find("#retry").onclick = () => this.write(() => this.view.retry());
    find("#undo").onclick = () => this.undo();
    find("#redo").onclick = () => this.redo();
    find("#clear").onclick = () => this.#clear();
    find("#ban").onclick = () => this.#ban();
    find("#name").oninput = ({ target }) => this.library.rename(this.story, target.value.trim());
    find("#close-inspector").onclick = () => this.escape();
    find("#show-settings").onclick = () => find("#settings").showModal();
    find("#export").onclick = () => this.#export().catch(this.fail).finally(() => find("#settings").close());
    for (const close of document.querySelectorAll("dialog .close")) close.onclick = () => close.closest("dialog").close();
    for (const toggle of document.querySelectorAll("[aria-controls]")) toggle.onclick = () => this.#togglePanel(toggle);
    for (const name of ["tint", "worn"]) {
      const box = Object.assign(find(`#${name}`), { checked: this.#shown.get(name) ?? true });
      (box.onchange = () => this.#shown.set(name, !document.body.classList.toggle(`no-${name}`, !box.checked)))();
    }
    document.addEventListener("selectionchange", () => this.#followSelectionSoon());
    find("main").addEventListener("scroll", () => this.#paint());
    new ResizeObserver(() => this.#paint()).observe(find("main"));
    addEventListener("pagehide", () => this.#leave());
    document.addEventListener("visibilitychange", () => document.hidden && this.library.database.leave());
    listenForKeys(this);
  }

  #leave() {
    this.#run?.stop();
    this.story.close();
    this.view.show(false);
    this.#place.note(this.story);
    this.#place.leave();
    this.library.database.leave();
  }

  #togglePanel(toggle) {
    const panel = find(`#${toggle.getAttribute("aria-controls")}`);
    toggle.ariaExpanded = !(panel.hidden = !panel.hidden);
    panel.querySelector("textarea")?.focus();
    this.#paint();
  }

  #clear() {
    const { kind, state } = this.story;
    const kept = Object.entries(state).filter(([key]) => ["notes", "message"].includes(key));
    this.change({ ...KINDS[kind].empty, ...Object.fromEntries(kept) }, { cause: "cleared" });
    this.say("Cleared. Undo or Versions brings it back.");
  }

  get #selectedPhrase() {
    const { input, selection: [start, end] = [] } = this.view.passages.find(({ selection }) => selection[0] < selection[1]) ?? {};
    return end - start <= LONGEST_BAN ? input.value.slice(start, end).trim() : "";
  }

  #ban() {
    const phrase = this.#selectedPhrase;
    this.controls.ban(phrase);
    this.say(`The model will not write “${phrase}”. The list is under Settings.`);
  }

  async #export() {
    download("playground.toml", await (await request("playground/preset", this.controls.fields())).blob());
  }

  // With an offset, the caret goes there.
  #focus(offset) {
    const input = find({ write: "#write textarea", chat: "#message", compare: "#opening" }[this.story.kind]);
    if (offset !== undefined) input.selectionStart = Math.min(offset, input.value.length);
    focusOn(input);
    if (this.story.kind === "write") this.view.passage.reveal(input.selectionEnd);
    else find("main").scrollTop = this.story.kind === "chat" ? find("main").scrollHeight : 0;
  }

  #show() {
    this.view.show(this.#run !== null);
    if (!this.#run) this.gauge.refresh(0);
    this.#refresh();
  }

  #refresh() {
    this.#refreshButtons();
    this.#followSelection();
  }

  // Reading a long textarea's selection is slow, so it waits for a pause between keys.
  #followSelectionSoon() {
    clearTimeout(this.#selectionTimer);
    this.#selectionTimer = setTimeout(() => this.#followSelection(), SELECTION_DELAY_MS);
  }

  #followSelection() {
    setText("#go", this.#run ? "Stop" : this.view.verb);
    find("#ban").hidden = this.#run !== null || !this.#selectedPhrase;
  }

  #refreshButtons() {
    const { story, view } = this;
    const isBusy = this.#run !== null;
    const card = this.library.card(story.id);
    const isBlank = story.versions.size === 1 && story.head.cause === "began";
    this.#place.note(story);
    for (const control of document.querySelectorAll(LOCKED_WHILE_BUSY)) control.disabled = isBusy;
    find("#retry").disabled = isBusy || !view.canRetry;
    find("#undo").disabled = isBusy || !story.head.parent;
    find("#redo").disabled = isBusy || !story.redoTarget;
    find("#actions").hidden = isBlank;
    find("#name").placeholder = card?.title ?? `Untitled ${KINDS[story.kind].noun}`;
    if (document.activeElement !== find("#name")) find("#name").value = card?.name ?? "";
    find("#show-notes").classList.toggle("edited", Boolean(story.state.notes));
    document.title = card ? `${card.title} · entropy-sampler` : "entropy-sampler";
    this.#paint();
  }

  #paint() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      for (const passage of this.view.passages) passage.paint();
      if (!find("#key-panel").hidden) find("#plots").replaceChildren(...this.view.plotted.map((passage) => plot(passage) ?? make("div")));
    });
  }
}

// On a touch screen, focus would bring up the keyboard.
function focusOn(input) {
  if (!matchMedia("(pointer: coarse)").matches) input.focus({ preventScroll: true });
}
