// The Stories dialog: lists stories, and imports, exports and backs them up.

import { toBlocks, typed } from "./blocks.js";
import { button, count, find, formatTime, make, showError } from "./dom.js";
import { download, readText } from "./files.js";
import { removeDraftOf } from "./migration.js";
import { MODES } from "./modes.js";

const MAX_TEXT_MEGABYTES = 5;
const MAX_BACKUP_MEGABYTES = 500;

export class StoryList {
  constructor(app) {
    this.app = app;
    this.store = app.store;
    find("#show-stories").onclick = () => {
      this.refresh();
      find("#story-list").showModal();
    };
    find("#new").onclick = this.#closing(() => app.open(this.store.begin(app.story.mode)));
    find("#download").onclick = this.#closing(() => this.#download());
    find("#back-up").onclick = find("#rescue").onclick = this.#closing(() => this.#backUp());
    this.#bindFileInput("#open-file", (file) => this.#openFile(file));
    this.#bindFileInput("#restore", (file) => this.#restore(file));
  }

  refresh() {
    const summaries = this.store.list();
    find("#new").textContent = `New ${MODES[this.app.story.mode].noun}`;
    find("#stories").replaceChildren(...summaries.map((summary) => this.#row(summary)));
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

  #bindFileInput(selector, take) {
    const input = find(selector);
    input.previousElementSibling.onclick = () => input.click();
    input.onchange = this.#closing(async () => {
      const files = [...input.files];
      input.value = "";
      const errors = [];
      for (const file of files) await take(file).catch((error) => errors.push(error.message));
      if (errors.length) throw new Error(errors.join(" "));
    });
  }

  #row({ id, mode, title, time }) {
    const open = button(make("bdi", {}, title), this.#closing(async () => this.app.open(await this.store.load(id))));
    open.append(make("small", {}, `${MODES[mode].noun} · ${formatTime(time)}`));
    open.ariaCurrent = id === this.app.story.id ? "true" : null;
    const remove = () => {
      if (!confirm(`Delete “${title}” and all its versions? This cannot be undone.`)) return;
      removeDraftOf(id);
      this.store.remove(id).catch(this.app.fail);
      find("#new").focus();
    };
    return make("li", {}, open, button("Delete", remove, { ariaLabel: `Delete ${title}` }));
  }

  async #openFile(file) {
    const text = toBlocks(typed(await readText(file, MAX_TEXT_MEGABYTES)));
    this.app.add("write", { notes: "", text }, file.name.replace(/\.(txt|md|markdown)$/i, ""));
  }

  #download() {
    const { id, mode, state } = this.app.story;
    const { fullText, download: toText = fullText } = MODES[mode];
    const name = this.store.summary(id)?.title.replace(/[.…]+$/, "") || "story";
    download(`${name}.md`, toText(state), "text/markdown");
    if (mode === "write" && state.notes.trim()) this.app.setStatus("The file has the text, and not the notes. A backup has both.");
  }

  async #backUp() {
    const backup = await this.store.backUp(this.app.controls.values);
    download(`stories-${new Date().toISOString().slice(0, 10)}.json`, backup, "application/json");
  }

  async #restore(file) {
    const text = await readText(file, MAX_BACKUP_MEGABYTES);
    let backup;
    try {
      backup = JSON.parse(text) ?? {};
    } catch {
      throw new Error(`The file ${file.name} is not a whole backup. For a story, use “Open a file”.`);
    }
    const stories = await this.store.restore(backup);
    this.app.controls.restore(backup.settings);
    this.app.setStatus(`Restored ${count(stories, "item")}. Existing stories were kept.`);
    find("#show-stories").click();
  }
}
