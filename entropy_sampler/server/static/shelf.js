// The list of stories, with their files and backups.

import { toBlocks, typed } from "./blocks.js";
import { button, count, find, make, when } from "./dom.js";
import { removeDraftOf } from "./drafts.js";
import { download, readText } from "./files.js";
import { KINDS } from "./kinds.js";

const MOST_TEXT_MEGABYTES = 5;
const MOST_BACKUP_MEGABYTES = 500;

export class Shelf {
  constructor(desk) {
    this.desk = desk;
    this.library = desk.library;
    find("#show-shelf").onclick = () => {
      this.refresh();
      find("#shelf").showModal();
    };
    find("#new").onclick = this.#closing(() => desk.open(this.library.begin(desk.story.kind)));
    find("#download").onclick = this.#closing(() => this.#download());
    find("#back-up").onclick = find("#rescue").onclick = this.#closing(() => this.#backUp());
    this.#takeFiles("#open-file", (file) => this.#openFile(file));
    this.#takeFiles("#restore", (file) => this.#restore(file));
  }

  refresh() {
    const cards = this.library.list();
    find("#new").textContent = `New ${KINDS[this.desk.story.kind].noun}`;
    find("#stories").replaceChildren(...cards.map((card) => this.#row(card)));
  }

  // The dialog closes first, so that an error is not hidden behind it.
  #closing(action) {
    return async (...values) => {
      find("#shelf").close();
      try {
        await action(...values);
      } catch (error) {
        this.desk.fail(error);
      }
    };
  }

  #takeFiles(selector, take) {
    const input = find(selector);
    input.previousElementSibling.onclick = () => input.click();
    input.onchange = this.#closing(async () => {
      const files = [...input.files];
      input.value = "";
      for (const file of files) await take(file);
    });
  }

  #row({ id, kind, title, time }) {
    const open = button(make("bdi", {}, title), this.#closing(async () => this.desk.open(await this.library.load(id))));
    open.append(make("small", {}, `${KINDS[kind].noun} · ${when(time)}`));
    open.ariaCurrent = id === this.desk.story.id ? "true" : null;
    const remove = () => {
      if (!confirm(`Delete “${title}” and all its versions? This cannot be undone.`)) return;
      removeDraftOf(id);
      this.library.remove(id).catch(this.desk.fail);
    };
    return make("li", {}, open, button("Delete", remove, { ariaLabel: `Delete ${title}` }));
  }

  async #openFile(file) {
    const text = toBlocks(typed(await readText(file, MOST_TEXT_MEGABYTES)));
    this.desk.add("write", { notes: "", text }, file.name.replace(/\.(txt|md|markdown)$/i, ""));
  }

  #download() {
    const { id, kind, state } = this.desk.story;
    const { whole, body = whole } = KINDS[kind];
    const name = this.library.card(id)?.title.replace(/[.…]+$/, "") || "story";
    download(`${name}.md`, body(state), "text/markdown");
  }

  async #backUp() {
    const backup = await this.library.backUp(this.desk.controls.values);
    download(`stories-${new Date().toISOString().slice(0, 10)}.json`, backup, "application/json");
  }

  async #restore(file) {
    const text = await readText(file, MOST_BACKUP_MEGABYTES);
    let backup;
    try {
      backup = JSON.parse(text) ?? {};
    } catch {
      throw new Error(`The file ${file.name} is not a whole backup. For a story, use “Open a file”.`);
    }
    const stories = await this.library.restore(backup);
    this.desk.controls.restore(backup.settings);
    this.desk.say(`Restored ${count(stories, "text")}, beside those that were here.`);
    find("#show-shelf").click();
  }
}
