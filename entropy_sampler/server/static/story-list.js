// The Stories dialog: lists stories, and imports, exports and backs them up.

import { request } from "./api.js";
import { toBlocks, typed } from "./blocks.js";
import { button, count, find, formatTime, make, showError } from "./dom.js";
import { bindFileInput, download, forEachFile, readFiles } from "./files.js";
import { removeBrowserCopy } from "./migration.js";
import { MODES } from "./modes.js";

const MAX_BACKUP_MEGABYTES = 500;

export class StoryList {
  #shown = "";

  constructor(app) {
    this.app = app;
    this.store = app.store;
    find("#show-stories").onclick = () => {
      this.refresh();
      find("#story-list").showModal();
    };
    find("#new").onclick = this.#closing(() => app.open(this.store.begin(app.story.mode)));
    for (const kind of ["md", "docx"]) find(`#download-${kind}`).onclick = this.#closing(() => this.#download(kind));
    find("#back-up").onclick = this.#closing(() => this.#backUp(false));
    find("#rescue").onclick = this.#closing(() => this.#backUp(true));
    const each = (take) => this.#closing((files) => forEachFile(files, take));
    bindFileInput(find("#open-file"), each((file) => this.#open([file], "text")));
    bindFileInput(find("#open-folder"), this.#closing((files) => this.#open(files, "folder")));
    bindFileInput(find("#open-notes"), each((file) => this.#addNotes(file)));
    bindFileInput(find("#restore"), each((file) => this.#restore(file)));
  }

  // Unchanged lists are left alone, so that they keep the focus.
  refresh() {
    const [kept, deleted] = [this.store.list(), this.store.list({ isDeleted: true })];
    const shown = JSON.stringify([kept, deleted, this.app.story.id]);
    find("#new").textContent = `New ${MODES[this.app.story.mode].noun}`;
    if (shown === this.#shown && find("#story-list").open) return;
    this.#shown = shown;
    find("#stories").replaceChildren(...kept.map((summary) => this.#row(summary)));
    find("#deleted-stories ul").replaceChildren(...deleted.map((summary) => this.#deletedRow(summary)));
    find("#deleted-stories").hidden = !deleted.length;
  }

  // The dialog closes first, so that an error is not hidden behind it.
  #closing(action) {
    return async (...values) => {
      find("#story-list").close();
      showError(null);
      try {
        await action(...values);
      } catch (error) {
        this.app.fail(error);
      }
    };
  }

  #row(summary) {
    const { id, mode, title, time, file } = summary;
    const open = button(make("bdi", {}, title), this.#closing(async () => this.app.open(await this.store.load(id))));
    open.append(make("small", {}, [MODES[mode].noun, formatTime(time), file].filter(Boolean).join(" · ")));
    open.ariaCurrent = id === this.app.story.id ? "true" : null;
    return make("li", {}, open, button("Delete", this.#setDeleted(summary, true), { ariaLabel: `Delete ${title}` }));
  }

  #deletedRow(summary) {
    const { id, title } = summary;
    const erase = () => {
      if (!confirm(`Erase “${title}” and all its versions? This cannot be undone.`)) return;
      this.store.erase(id).then(() => removeBrowserCopy(id), this.#closing((error) => Promise.reject(error)));
      find("#new").focus();
    };
    const restore = button("Restore", this.#setDeleted(summary, false), { ariaLabel: `Restore ${title}` });
    return make("li", {}, make("bdi", {}, title), restore, button("Erase", erase, { ariaLabel: `Erase ${title}` }));
  }

  #setDeleted(summary, isDeleted) {
    return ({ detail }) => {
      if (detail > 1) return; // The second click of a double click lands on the next row.
      if (isDeleted && summary.id === this.app.story.id) this.app.open(this.store.begin(summary.mode));
      this.store.update(summary, { isDeleted });
      this.refresh();
      find("#new").focus();
    };
  }

  async #open(files, kind) {
    const { text, names } = await readFiles(files, kind);
    const name = kind === "folder" ? names[0].split("/")[0] : names[0].replace(/\.(txt|md|markdown|docx)$/i, "");
    this.app.add("write", { notes: "", text: toBlocks(typed(text)) }, name);
    if (kind === "folder") this.app.setStatus(`Opened ${count(names.length, "file")}, from ${names[0]} to ${names.at(-1)}.`);
  }

  async #addNotes(file) {
    const { text, warning } = await readFiles([file], "notes");
    const { state } = this.app.story;
    this.app.change({ ...state, notes: `${state.notes.trimEnd()}\n\n${text}`.trimStart() }, { cause: "opened", words: text.slice(0, 500) });
    this.app.setStatus(`Added ${file.name} to the notes. ${warning}`);
  }

  async #download(kind) {
    const { id, mode, state } = this.app.story;
    const { fullText, download: toText = fullText } = MODES[mode];
    const [name, text] = [this.store.summary(id)?.title.replace(/[.…]+$/, "") || "story", toText(state)];
    if (kind === "md") download(`${name}.md`, text, "text/markdown");
    else download(`${name}.docx`, await (await request("playground/docx", { text })).blob(), "application/octet-stream");
    if (mode === "write" && state.notes.trim()) this.app.setStatus("The file has the text, and not the notes. A backup has both.");
  }

  async #backUp(isRescue) {
    const backup = await this.store.backUp(this.app.controls.values, isRescue);
    download(`stories-${new Date().toISOString().slice(0, 10)}.json`, backup, "application/json");
  }

  async #restore(file) {
    if (file.size > MAX_BACKUP_MEGABYTES * 1e6) throw new Error(`The file ${file.name} is larger than the limit of ${MAX_BACKUP_MEGABYTES} MB.`);
    const notWhole = new Error(`The file ${file.name} is not a whole backup in UTF-8. For a story, use “Open a file”.`);
    const parse = (bytes) => JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
    const backup = (await file.arrayBuffer().then(parse).catch(() => Promise.reject(notWhole))) ?? {};
    const stories = await this.store.restore(backup);
    this.app.controls.restore(backup.settings);
    this.app.setStatus(`Restored ${count(stories, "item")}. Existing stories were kept.`);
    find("#show-stories").click();
  }
}
