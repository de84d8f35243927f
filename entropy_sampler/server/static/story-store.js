// The collection of stories: lists, loads, creates, renames, deletes and backs them up.

import { MODES } from "./modes.js";
import { Story, firstRecords } from "./story.js";
import { Sync } from "./sync.js";

const BACKUP_FORMAT = "entropy-sampler desk";
const BACKUP_VERSION = 3; // It adds the patches that the server makes for a file's changes.
const ABANDONED_MS = 30_000;

export class StoryStore {
  #metadata = new Map(); // Every record that is not a version.
  #loaded = new Map();
  #unstored = new Map(); // The records of stories that the server gets at their next change.

  // `observer` has reported(message), shown(), mayFollow(story), changedElsewhere(story, hasDiverged, isInFile) and listChanged().
  constructor(observer) {
    this.observer = observer;
    this.sync = new Sync({
      fields: () => ({ loaded: [...this.#loaded.keys()], watched: observer.shown()?.id, text: this.#unwrittenText() }),
      merge: (records) => this.merge(records),
      received: (records, overruled) => this.#receive(records, overruled),
      reported: observer.reported,
    });
  }

  // The summary of every story, most recently used first.
  list({ isDeleted = false } = {}) {
    const summaries = [...this.#metadata.values()].filter(({ type }) => type === "story").map(({ id }) => this.summary(id));
    return summaries.filter((each) => each.isDeleted === isDeleted).sort((one, other) => other.time - one.time);
  }

  summary(id) {
    if (this.#metadata.get(id)?.type !== "story") return null;
    const { kind: mode, name, isDeleted = false } = this.#metadata.get(id);
    const { title = "", time = 0 } = this.#metadata.get(`${id}:bookmark`) ?? {};
    return { id, mode, name, time, isDeleted, file: this.#metadata.get(`${id}:file`)?.name, title: name || title || `Untitled ${MODES[mode].noun}` };
  }

  // Whether the server has ever had it.
  has(id) {
    return this.#metadata.has(id);
  }

  async load(id) {
    if (this.#loaded.has(id)) return this.#loaded.get(id);
    const stored = this.sync.store ? (await this.sync.send({ load: id, text: null })).loaded : [];
    const unsaved = [...this.sync.unsaved.values()].filter(({ story }) => story === id);
    return this.#loaded.get(id) ?? this.#createStory(withoutOrphans([...stored, ...unsaved]));
  }

  // Creates a story that is not stored until its first change.
  begin(mode) {
    const records = firstRecords(mode, MODES[mode].empty);
    this.#unstored.set(records[0].id, records);
    return this.#createStory(records);
  }

  add(mode, state, details) {
    const records = firstRecords(mode, state, details);
    this.#save(records);
    return this.#createStory(records);
  }

  // `changes` has a new `name`, or `isDeleted`.
  update({ id, mode }, changes) {
    this.#save([{ type: "story", id, story: id, kind: mode, name: this.summary(id)?.name ?? "", time: Date.now(), ...changes }]);
  }

  erase(id) {
    return this.sync.send({ erase: id });
  }

  // No version is lost, and the later name and current version win.
  async merge(records) {
    await this.sync.merge(records);
    for (const id of new Set(records.map(({ story }) => story))) {
      if (!this.summary(id)) continue;
      (await this.load(id)).moveTo(this.#currentVersion(id));
      if (this.#unwrittenText()) await this.sync.send();
    }
  }

  // With `isRescue`, it has only the stories that are open in this tab, and needs no server.
  async backUp(settings, isRescue) {
    const records = [];
    for (const { id } of this.list().filter(({ id }) => !isRescue || this.#loaded.has(id))) records.push(...this.#recordsOf(await this.load(id)));
    return JSON.stringify({ format: BACKUP_FORMAT, version: BACKUP_VERSION, settings, records: withoutOrphans(records) });
  }

  // Returns the number of stories in the backup.
  async restore({ format, version, records }) {
    if (format !== BACKUP_FORMAT) throw new Error("That file is not a backup of the playground.");
    if (![2, BACKUP_VERSION].includes(version)) {
      throw new Error(`That backup has format version ${version}, and this release reads up to ${BACKUP_VERSION}. Upgrade entropy-sampler.`);
    }
    const ids = validatedIds(records);
    await this.merge(records);
    for (const summary of ids.map((id) => this.summary(id))) if (summary.isDeleted) this.update(summary, { isDeleted: false });
    for (const id of ids) this.observer.changedElsewhere(this.#loaded.get(id), false);
    return ids.length;
  }

  #recordsOf({ id, versions }) {
    return [this.#metadata.get(id), ...versions.values(), this.#metadata.get(`${id}:bookmark`)].filter(Boolean);
  }

  #currentVersion(id) {
    return this.#metadata.get(`${id}:bookmark`)?.trail.at(-1);
  }

  // The text of a story whose file is behind. A book is long, so it is not sent for each keystroke.
  #unwrittenText() {
    for (const story of this.#loaded.values()) {
      const [version, file] = [story.versions.get(this.#currentVersion(story.id)), this.#metadata.get(`${story.id}:file`)];
      if (story.mode !== "write" || !version || (version.isOpen && Date.now() - version.time < ABANDONED_MS)) continue;
      if (file?.version === version.id && file.time === version.time) continue;
      this.#loaded.delete(story.id); // To the back, so that a file that fails holds up no other.
      this.#loaded.set(story.id, story);
      return { story: story.id, version: version.id, text: MODES.write.download(story.stateAt(version.id)) };
    }
    return null;
  }

  #createStory(records) {
    const story = new Story(records, (...changed) => this.#save(changed));
    this.#loaded.set(story.id, story);
    return story;
  }

  #save(changed) {
    const { story, type } = changed[0];
    const records = [...(this.#unstored.get(story) ?? []), ...changed];
    this.#unstored.delete(story);
    for (const record of records) if (record.type !== "version") this.#metadata.set(record.id, record);
    this.sync.put(records);
    if (type === "bookmark" && this.summary(story).isDeleted) this.update(this.summary(story), { isDeleted: false });
  }

  // `overruled` are records from elsewhere that this tab has replaced since.
  #receive(records, overruled) {
    for (const record of records) {
      const story = this.#loaded.get(record.story);
      if (record.type === "erased") this.#forget(record.story);
      if (record.type !== "version") this.#metadata.set(record.id, record);
      else story?.versions.set(record.id, record);
    }
    for (const bookmark of [...overruled, ...records].filter(({ type, story }) => type === "bookmark" && this.#loaded.has(story))) {
      const story = this.#loaded.get(bookmark.story);
      if (story !== this.observer.shown() && !overruled.includes(bookmark)) story.moveTo(bookmark.trail.at(-1));
      const hasDiverged = !story.syncWith(bookmark, !overruled.includes(bookmark) && this.observer.mayFollow(story));
      this.observer.changedElsewhere(story, hasDiverged, story.versions.get(bookmark.trail.at(-1))?.cause === "edited");
    }
    if (records.length) this.observer.listChanged();
  }

  // A tab that still shows an erased story can save it again.
  #forget(id) {
    const story = this.#loaded.get(id);
    if (story && story === this.observer.shown()) this.#unstored.set(id, this.#recordsOf(story));
    else this.#loaded.delete(id);
    for (const key of [`${id}:bookmark`, `${id}:file`]) this.#metadata.delete(key);
  }
}

// Drops versions whose base is missing, as when one tab edits a story while another erases it.
function withoutOrphans(records) {
  const built = Map.groupBy(records.filter(({ type }) => type === "version"), ({ base }) => base);
  const rooted = new Set(built.get(null));
  for (const { id } of rooted) for (const version of built.get(id) ?? []) rooted.add(version);
  return records.filter((record) => record.type !== "version" || rooted.has(record));
}

// Opens each story of a backup, so that a damaged one is refused before anything is stored.
function validatedIds(records) {
  try {
    const stories = Map.groupBy(records, ({ story }) => story);
    for (const [id, own] of stories) {
      const story = new Story(own, null);
      const isValid = own.every((record) => typeof record.id === "string") && withoutOrphans(own).length === own.length;
      if (story.id !== id || !isValid) throw new TypeError();
      MODES[story.mode].fullText(story.state);
    }
    return [...stories.keys()];
  } catch {
    throw new Error("That backup is damaged, so nothing was restored from it.");
  }
}
