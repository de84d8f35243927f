// The top-level controller: opens a story in its view, runs generations, and updates the buttons.

import { fetchJson, request } from "./api.js";
import { pickedPiece } from "./blocks.js";
import { Chat } from "./chat.js";
import { setCliches } from "./cliches.js";
import { Compare } from "./compare.js";
import { ContextMeter } from "./context-meter.js";
import { Controls } from "./controls.js";
import { count, find, focusOn, make, setText, showError } from "./dom.js";
import { download } from "./files.js";
import { Generation } from "./generation.js";
import { inspect } from "./inspector.js";
import { migrateDrafts, migrateRecords } from "./migration.js";
import { MODES } from "./modes.js";
import { bindPanels } from "./panels.js";
import { plot } from "./plot.js";
import { Preferences } from "./preferences.js";
import { bindShortcuts } from "./shortcuts.js";
import { StoryList } from "./story-list.js";
import { StoryStore } from "./story-store.js";
import { TabState } from "./tab-state.js";
import { Versions } from "./versions.js";
import { Write } from "./write.js";

const DIVERGED_NOTICE = "Another tab or editor is at a different version of this. It is under Versions.";
const MAX_BAN_LENGTH = 200;
const SELECTION_DELAY_MS = 250;
const LOCKED_WHILE_BUSY = "nav button, #show-stories, #show-versions, #add-notes, #clear, #ways, #panes button, #offered button, #messages button";

export class App {
  view = null;
  #generation = null;
  #inspected = null;
  #frame = null;
  #selectionTimer = null;
  #tabState = new TabState();
  #display = new Preferences("localStorage", "shown");

  static async open(setup, fail) {
    const app = Object.assign(new App(), { setup, fail });
    await app.#prepare();
    return app;
  }

  get story() {
    return this.view.story;
  }

  async #prepare() {
    const settings = new Preferences("localStorage", "setting");
    this.store = new StoryStore({
      reported: (message) => {
        setText("#unsaved p", message);
        find("#unsaved").hidden = !message;
      },
      shown: () => this.view?.story,
      mayFollow: (story) => !(this.#generation && story === this.story),
      changedElsewhere: (...details) => this.#onChangeElsewhere(...details),
      listChanged: () => this.view && [this.storyList.refresh(), this.#refreshButtons()],
    });
    await this.store.sync.open().catch(showError);
    if (this.store.sync.store) await migrateRecords(this.store).catch(showError);
    const migrationError = migrateDrafts(this.store, settings, this.#display);
    if (migrationError) showError(migrationError);
    setCliches(await fetchJson("playground/profile").catch((error) => showError(error) ?? []));
    this.controls = new Controls(this.setup, settings);
    this.views = { write: new Write(this), chat: new Chat(this), compare: new Compare(this) };
    this.contextMeter = new ContextMeter(this, () => this.#paint());
    this.storyList = new StoryList(this);
    new Versions(this);
    const mode = this.#tabState.mode ?? this.#display.get("kind");
    await this.#showMode(Object.hasOwn(MODES, mode) ? mode : "write");
    this.#listen();
  }

  // Called once the page is visible.
  resume() {
    if (!this.#tabState.resume()) this.#focus();
    this.#refresh();
  }

  open(story) {
    this.#generation?.stop();
    this.view?.story.close();
    this.inspect(null);
    this.view = this.views[story.mode];
    this.view.open(story);
    this.#display.set("kind", story.mode);
    document.body.dataset.view = story.mode;
    for (const tab of document.querySelectorAll("nav button")) {
      tab.ariaPressed = tab.dataset.mode === story.mode;
      find(`#${tab.dataset.mode}`).hidden = tab.dataset.mode !== story.mode;
    }
    this.setStatus(story.head.hasDiverged ? DIVERGED_NOTICE : "");
    this.#show();
    this.#focus(Infinity);
  }

  add(mode, state, name = "") {
    this.open(this.store.add(mode, state, { name, cause: "opened" }));
  }

  change(state, metadata) {
    this.story.change(state, metadata);
    this.#show();
  }

  goTo(id) {
    if (this.#generation || !id) return;
    this.story.checkout(id);
    this.setStatus("");
    this.#show();
    if (this.story.mode === "write") this.#focus();
  }

  undo() {
    this.goTo(this.story.head.parent);
  }

  redo() {
    this.goTo(this.story.redoTarget);
  }

  start() {
    this.generate((seed) => this.view.start(seed));
  }

  escape() {
    if (this.#generation) return this.#generation.stopForUser();
    if (find("#inspector").matches(":focus-within")) this.#inspected.input.focus({ preventScroll: true });
    this.inspect(null);
  }

  setStatus(message) {
    setText("#status", message);
  }

  edited() {
    this.contextMeter.refresh();
    this.view.show(false);
    this.#refreshButtons();
    this.#refreshSelectionSoon();
  }

  inspect(editor) {
    const [before, token] = [this.#inspected, editor?.token];
    this.#inspected = token ? editor : null;
    if (before && before !== this.#inspected) before.token = null;
    const branch = (option) => this.generate(() => this.view.branch(editor, token.start, pickedPiece(token.piece, option)));
    inspect(token?.piece, branch);
    if (token) editor.reveal(token.start + token.piece.text.length);
    this.#paint();
  }

  // `makePlan(seed)` returns a plan, as described in generation.js.
  async generate(makePlan) {
    if (this.#generation) return;
    showError(null);
    const [{ view }, focused] = [this, document.activeElement];
    try {
      const [fields, fixedSeed] = [this.controls.fields(), this.controls.value("seed")];
      const newSeed = fixedSeed < 0 ? Math.floor(Math.random() * 2 ** 31) : fixedSeed;
      const plan = makePlan(newSeed);
      const [generation, seed] = [(this.#generation = new Generation(this.story, plan)), plan.seed ?? newSeed];
      this.views.write.showOffer(plan.isChoice ? generation : null);
      this.inspect(null);
      this.setStatus("Processing the prompt…");
      this.#show();
      await generation.run({ ...fields, seed }, this.#onToken(generation));
      this.setStatus(`${generation.ending} ${plan.notice ?? ""} ${generation.hasDiverged ? DIVERGED_NOTICE : ""} ${count(generation.tokens, "token")}, seed ${seed}.`);
    } catch (error) {
      this.setStatus("");
      this.fail(error);
      this.#clearErrorOnInput();
    }
    const generation = this.#generation;
    this.#generation = null;
    if (generation && !generation.ids.length) this.views.write.showOffer(null);
    this.#show();
    if (document.activeElement === find("#go") && focused.matches("button") && focused.checkVisibility()) focused.focus();
    if (view === this.views.write && view === this.view && generation?.ids.length && !generation.plan.isChoice && !find("dialog[open]")) {
      const [{ input }, caret] = generation.plan.caret(generation.completions);
      input.setSelectionRange(caret, caret);
      if (!document.activeElement.matches("input, select, textarea")) focusOn(input);
      this.#refresh();
    }
  }

  // A generation fails because of the text or a setting, so its error goes once either changes.
  #clearErrorOnInput() {
    const shown = find("#error p").textContent;
    document.addEventListener("input", () => find("#error p").textContent === shown && showError(null), { once: true });
  }

  // Returns a callback that shows each new token, and scrolls to it until the user scrolls away.
  #onToken(generation) {
    let top = null;
    return () => {
      if (generation.tokens) this.setStatus("Writing…");
      this.view.show(true);
      this.#refresh();
      if (top !== null && Math.abs(find("main").scrollTop - top) > 40) return;
      const [editor, offset] = generation.plan.caret?.(generation.completions) ?? [];
      if (generation.ids.length && this.story.mode === "chat") find("main").scrollTop = find("main").scrollHeight;
      else editor?.reveal(offset);
      if (generation.ids.length) top = find("main").scrollTop;
    };
  }

  async #showMode(mode) {
    const { id, version } = this.#tabState.storyOf(mode);
    const summary = this.store.list().find((each) => (id ? each.id === id : each.mode === mode));
    const story = summary ? await this.store.load(summary.id) : this.store.begin(mode);
    if (!this.views[mode].story) story.resume(version);
    this.open(story);
  }

  #onChangeElsewhere(story, hasDiverged, isInFile) {
    if (story !== this.view?.story) return;
    if (this.#generation) return void (this.#generation.hasDiverged ||= hasDiverged);
    if (hasDiverged || isInFile) this.setStatus(hasDiverged ? DIVERGED_NOTICE : "Its file was changed. Undo brings back the text from before.");
    this.#show();
  }

  #listen() {
    for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => this.#showMode(tab.dataset.mode).catch(this.fail);
    find("[data-mode=chat]").hidden = !this.setup.has_chat && !this.store.list().some(({ mode }) => mode === "chat");
    find("#instruct").parentElement.hidden = !this.setup.has_chat;
    // The second click of a double click would stop what the first began.
    find("#go").onclick = ({ detail }) => detail < 2 && (this.#generation ? this.#generation.stopForUser() : this.start());
    find("#retry").onclick = () => this.generate(() => this.view.retry());
    find("#deleted button").onclick = () => this.goTo(this.story.head.id);
    find("#undo").onclick = () => this.undo();
    find("#redo").onclick = () => this.redo();
    find("#clear").onclick = () => this.#clear();
    find("#ban").onclick = () => this.#ban();
    find("#name").oninput = ({ target }) => this.store.update(this.story, { name: target.value.trim() });
    find("#close-inspector").onclick = () => this.escape();
    find("#export").onclick = () => this.#export().catch(this.fail).finally(() => find("#settings").close());
    bindPanels(this.#display, () => this.#paint());
    document.addEventListener("selectionchange", () => this.#refreshSelectionSoon());
    find("main").addEventListener("scroll", () => this.#paint());
    new ResizeObserver(() => this.#paint()).observe(find("main"));
    addEventListener("focus", () => this.#generation || this.contextMeter.refresh(0)); // The server may have restarted.
    addEventListener("pagehide", () => this.#leave());
    document.addEventListener("visibilitychange", () => document.hidden && this.store.sync.leave());
    addEventListener("blur", () => this.#generation || this.story.close()); // The writer may be going to its file.
    bindShortcuts(this);
  }

  #leave() {
    this.#generation?.stop();
    this.story.close();
    this.view.show(false);
    this.#tabState.remember(this.story);
    this.#tabState.leave();
    this.store.sync.leave();
  }

  #clear() {
    const { mode, state } = this.story;
    const kept = Object.entries(state).filter(([key]) => ["notes", "message"].includes(key));
    this.change({ ...MODES[mode].empty, ...Object.fromEntries(kept) }, { cause: "cleared" });
    this.setStatus("Cleared. Undo or Versions brings it back.");
  }

  get #selectedPhrase() {
    const { input, selection: [start, end] = [] } = this.view.editors.find(({ selection }) => selection[0] < selection[1]) ?? {};
    return end - start <= MAX_BAN_LENGTH ? input.value.slice(start, end).trim() : "";
  }

  #ban() {
    const phrase = this.#selectedPhrase;
    this.controls.ban(phrase);
    this.setStatus(`The model will not write “${phrase}”. The list is under Settings.`);
  }

  async #export() {
    download("playground.toml", await (await request("playground/preset", this.controls.fields())).blob());
  }

  // Focuses the mode's main input, and moves the caret to `offset` if one is given.
  #focus(offset) {
    const input = find({ write: "#write textarea", chat: "#message", compare: "#opening" }[this.story.mode]);
    if (offset !== undefined) input.selectionStart = Math.min(offset, input.value.length);
    focusOn(input);
    if (this.story.mode === "write") this.view.editor.reveal(input.selectionEnd);
    else find("main").scrollTop = this.story.mode === "chat" ? find("main").scrollHeight : 0;
  }

  #show() {
    this.view.show(this.#generation !== null);
    if (!this.#generation) this.contextMeter.refresh(0);
    this.#refresh();
  }

  #refresh() {
    this.#refreshButtons();
    this.#refreshSelection();
  }

  // Debounced, because reading a long textarea's selection is slow.
  #refreshSelectionSoon() {
    clearTimeout(this.#selectionTimer);
    this.#selectionTimer = setTimeout(() => this.#refreshSelection(), SELECTION_DELAY_MS);
    if (!this.#generation && this.view === this.views.write) this.contextMeter.refresh();
  }

  #refreshSelection() {
    const label = this.view.actionLabel;
    setText("#go", this.#generation ? "Stop" : label);
    find("#direction").placeholder = label === "Rewrite" ? "How to rewrite it, such as “shorter” (optional)" : "What happens next (optional)";
    find("#ban").hidden = this.#generation !== null || !this.#selectedPhrase;
  }

  #refreshButtons() {
    const { story, view } = this;
    const isBusy = this.#generation !== null;
    const summary = this.store.summary(story.id);
    const isBlank = story.versions.size === 1 && story.head.cause === "began";
    this.#tabState.remember(story);
    const focused = document.activeElement;
    for (const control of document.querySelectorAll(LOCKED_WHILE_BUSY)) control.disabled = isBusy;
    find("#retry").disabled = isBusy || !view.canRetry;
    find("#undo").disabled = isBusy || !story.head.parent;
    find("#redo").disabled = isBusy || !story.redoTarget;
    find("#actions").hidden = isBlank;
    find("#deleted").hidden = summary ? !summary.isDeleted : !this.store.has(story.id);
    if (isBusy && focused.disabled) find("#go").focus();
    find("#name").placeholder = summary?.title ?? `Untitled ${MODES[story.mode].noun}`;
    if (document.activeElement !== find("#name")) find("#name").value = summary?.name ?? "";
    find("#show-notes").classList.toggle("edited", Boolean(story.state.notes));
    document.title = summary ? `${summary.title} · entropy-sampler` : "entropy-sampler";
    this.#paint();
  }

  #paint() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      for (const editor of this.view.editors) editor.paint();
      if (!find("#legend-panel").hidden) find("#plots").replaceChildren(...this.view.plotted.map((editor) => plot(editor) ?? make("div")));
    });
  }
}
