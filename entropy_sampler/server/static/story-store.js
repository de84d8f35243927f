// The collection of stories: lists, loads, creates, renames, deletes and backs them up, and syncs tabs.

import { Database, isLater } from "./database.js";
import { MODES } from "./modes.js";
import { Story, firstRecords } from "./story.js";

const BACKUP_FORMAT = "entropy-sampler desk";
const BACKUP_VERSION = 2;

export class StoryStore {
  #metadata = new Map(); // Every record of the types "story" and "bookmark".
  #loaded = new Map();
  #arriving = new Map(); // Records received while their story is loading.
  #unstored = new Map(); // The first records of stories in which nothing has been written yet.

  // `observer` has stored(error), mayFollow(story), changedElsewhere(story, hasDiverged) and removed(id, isElsewhere, name).
  constructor(observer) {
    this.observer = observer;
    this.database = new Database({
      stored: (error) => observer.stored(error),
      received: (records) => this.#receive(records),
      removed: (id, isElsewhere) => {
        const name = this.summary(id)?.name;
        if (this.#loaded.has(id)) this.#loaded.get(id).save = () => {};
        for (const map of [this.#loaded, this.#metadata]) map.delete(id);
        observer.removed(id, isElsewhere, name);
      },
    });
  }

  async open() {
    await this.database.open();
    for (const type of ["story", "bookmark"]) {
      for (const record of await this.database.find("type", type)) this.#metadata.set(record.id, record);
    }
  }

  // The summary of every story, most recently used first.
  list() {
    const stories = [...this.#metadata.values()].filter(({ type }) => type === "story");
    return stories.map(({ id }) => this.summary(id)).sort((one, other) => other.time - one.time);
  }

  summary(id) {
    if (!this.has(id)) return null;
    const { kind: mode, name } = this.#metadata.get(id);
    const { title = "", time = 0 } = this.#metadata.get(`${id}:bookmark`) ?? {};
    return { id, mode, name, time, title: name || title || `Untitled ${MODES[mode].noun}` };
  }

  has(id) {
    return this.#metadata.has(id);
  }

  async load(id) {
    if (this.#loaded.has(id)) return this.#loaded.get(id);
    this.#arriving.set(id, []);
    const records = await this.database.find("story", id);
    const arrived = this.#arriving.get(id) ?? [];
    this.#arriving.delete(id);
    return this.#loaded.get(id) ?? this.#createStory(withoutOrphans([...new Map([...records, ...arrived].map((each) => [each.id, each])).values()]));
  }

  // Creates a story that is not stored until its first change.
  begin(mode, state = MODES[mode].empty, details = {}) {
    const records = firstRecords(mode, state, details);
    this.#unstored.set(records[0].id, records);
    return this.#createStory(records);
  }

  add(mode, state, details) {
    const records = firstRecords(mode, state, details);
    this.#save(records);
    return this.#createStory(records);
  }

  rename(story, name) {
    this.#save([{ type: "story", id: story.id, story: story.id, kind: story.mode, name, time: Date.now() }]);
  }

  remove(id) {
    return this.database.remove(id);
  }

  async backUp(settings) {
    const records = withoutOrphans(await this.database.find()).filter(({ story }) => this.has(story));
    return JSON.stringify({ format: BACKUP_FORMAT, version: BACKUP_VERSION, settings, records });
  }

  // No version is lost, and the later name and current version win. Returns the number of stories in the backup.
  async restore({ format, version, records }) {
    if (format !== BACKUP_FORMAT) throw new Error("That file is not a backup of the playground.");
    if (version !== BACKUP_VERSION) {
      throw new Error(`That backup has format version ${version}, and this release reads ${BACKUP_VERSION}. Upgrade entropy-sampler.`);
    }
    const count = validateAndCount(records);
    const existing = new Map((await this.database.find()).map((record) => [record.id, record]));
    const mayChange = (record) => !record || record.type !== "version" || record.isOpen;
    const fresh = records.filter((each) => mayChange(existing.get(each.id)) && isLater(each, existing.get(each.id)));
    this.database.put(fresh);
    this.#receive(fresh, false);
    return count;
  }

  #createStory(records) {
    const story = new Story(records, (...changed) => this.#save(changed));
    this.#loaded.set(story.id, story);
    return story;
  }

  #save(changed) {
    const { story } = changed[0];
    const records = [...(this.#unstored.get(story) ?? []), ...changed];
    // Without this, a browser that runs short of space may clear the site's data.
    if (this.#unstored.delete(story)) navigator.storage?.persist?.();
    for (const record of records) if (record.type !== "version") this.#metadata.set(record.id, record);
    this.database.put(records);
  }

  #receive(records, isFromTab = true) {
    for (const record of records) {
      if (record.type !== "version") this.#metadata.set(record.id, record);
      else if (this.#loaded.has(record.story)) this.#loaded.get(record.story).versions.set(record.id, record);
      this.#arriving.get(record.story)?.push(record);
    }
    for (const [id, own] of Map.groupBy(records, ({ story }) => story)) {
      const story = this.#loaded.get(id);
      if (!story) continue;
      const bookmark = own.find(({ type }) => type === "bookmark");
      if (bookmark && !isFromTab) story.moveTo(bookmark.trail.at(-1));
      this.observer.changedElsewhere(story, bookmark && !story.syncWith(bookmark, this.observer.mayFollow(story)));
    }
  }
}

// Drops versions whose base is missing, as when one tab edits a story while another deletes it.
function withoutOrphans(records) {
  const built = Map.groupBy(records.filter(({ type }) => type === "version"), ({ base }) => base);
  const rooted = new Set(built.get(null));
  for (const { id } of rooted) for (const version of built.get(id) ?? []) rooted.add(version);
  return records.filter((record) => record.type !== "version" || rooted.has(record));
}

// Opens each story of a backup, so that a damaged one is refused before anything is stored.
function validateAndCount(records) {
  try {
    const stories = Map.groupBy(records, ({ story }) => story);
    for (const [id, own] of stories) {
      const story = new Story(own, null);
      const isValid = own.every((record) => typeof record.id === "string") && withoutOrphans(own).length === own.length;
      if (story.id !== id || !isValid) throw new TypeError();
      MODES[story.mode].fullText(story.state);
    }
    return stories.size;
  } catch {
    throw new Error("That backup is damaged, so nothing was restored from it.");
  }
}
