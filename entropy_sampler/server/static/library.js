// All the stories: finding, making, naming and deleting them, and keeping tabs in step.

import { Database, isLater } from "./database.js";
import { KINDS } from "./kinds.js";
import { Story, firstRecords } from "./story.js";

const BACKUP_FORMAT = "entropy-sampler desk";
const BACKUP_VERSION = 2;

export class Library {
  #cards = new Map(); // Every record of the types "story" and "bookmark".
  #loaded = new Map();
  #arriving = new Map(); // Records that came while their story was being read.
  #unborn = new Map(); // The first records of stories in which nothing has been written yet.

  // `observer` has stored(error), mayFollow(story), changedElsewhere(story, hasParted) and removed(id).
  constructor(observer) {
    this.observer = observer;
    this.database = new Database({
      stored: (error) => observer.stored(error),
      received: (records) => this.#receive(records),
      removed: (id) => {
        if (this.#loaded.has(id)) this.#loaded.get(id).save = () => {};
        for (const map of [this.#loaded, this.#cards]) map.delete(id);
        observer.removed(id);
      },
    });
  }

  async open() {
    await this.database.open();
    for (const type of ["story", "bookmark"]) {
      for (const record of await this.database.find("type", type)) this.#cards.set(record.id, record);
    }
  }

  // Each is {id, kind, name, title, time}, and the last used comes first.
  list() {
    const stories = [...this.#cards.values()].filter(({ type }) => type === "story");
    return stories.map(({ id }) => this.card(id)).sort((one, other) => other.time - one.time);
  }

  card(id) {
    if (!this.has(id)) return null;
    const { kind, name } = this.#cards.get(id);
    const { title = "", time = 0 } = this.#cards.get(`${id}:bookmark`) ?? {};
    return { id, kind, name, time, title: name || title || `Untitled ${KINDS[kind].noun}` };
  }

  has(id) {
    return this.#cards.has(id);
  }

  async load(id) {
    if (this.#loaded.has(id)) return this.#loaded.get(id);
    this.#arriving.set(id, []);
    const records = await this.database.find("story", id);
    const arrived = this.#arriving.get(id) ?? [];
    this.#arriving.delete(id);
    return this.#loaded.get(id) ?? this.#hold(withoutOrphans([...new Map([...records, ...arrived].map((each) => [each.id, each])).values()]));
  }

  // An empty story is stored only once it is written in.
  begin(kind) {
    const records = firstRecords(kind, KINDS[kind].empty);
    this.#unborn.set(records[0].id, records);
    return this.#hold(records);
  }

  add(kind, state, details) {
    const records = firstRecords(kind, state, details);
    this.#save(records);
    return this.#hold(records);
  }

  rename(story, name) {
    this.#save([{ type: "story", id: story.id, story: story.id, kind: story.kind, name, time: Date.now() }]);
  }

  remove(id) {
    return this.database.remove(id);
  }

  async backUp(settings) {
    const records = withoutOrphans(await this.database.find()).filter(({ story }) => this.has(story));
    return JSON.stringify({ format: BACKUP_FORMAT, version: BACKUP_VERSION, settings, records });
  }

  // It only adds, so nothing that is here is lost. Returns the number of stories in the backup.
  async restore({ format, version, records }) {
    if (format !== BACKUP_FORMAT) throw new Error("That file is not a backup of the playground.");
    if (version !== BACKUP_VERSION) {
      throw new Error(`That backup has format version ${version}, and this release reads ${BACKUP_VERSION}. Upgrade entropy-sampler.`);
    }
    const count = checkedCount(records);
    const held = new Map((await this.database.find()).map((record) => [record.id, record]));
    const fresh = records.filter((each) => !held.has(each.id) || (held.get(each.id).isOpen && isLater(each, held.get(each.id))));
    this.database.put(fresh);
    this.#receive(fresh, false);
    return count;
  }

  #hold(records) {
    const story = new Story(records, (...changed) => this.#save(changed));
    this.#loaded.set(story.id, story);
    return story;
  }

  #save(changed) {
    const { story } = changed[0];
    const records = [...(this.#unborn.get(story) ?? []), ...changed];
    // Without this, a browser that runs short of space may clear the site's data.
    if (this.#unborn.delete(story)) navigator.storage?.persist?.();
    for (const record of records) if (record.type !== "version") this.#cards.set(record.id, record);
    this.database.put(records);
  }

  #receive(records, isFromTab = true) {
    for (const record of records) {
      if (record.type !== "version") this.#cards.set(record.id, record);
      else if (this.#loaded.has(record.story)) this.#loaded.get(record.story).versions.set(record.id, record);
      this.#arriving.get(record.story)?.push(record);
    }
    for (const [id, own] of Map.groupBy(records, ({ story }) => story)) {
      const story = this.#loaded.get(id);
      if (!story) continue;
      const bookmark = isFromTab && own.find(({ type }) => type === "bookmark");
      this.observer.changedElsewhere(story, bookmark && !story.keepUpWith(bookmark, this.observer.mayFollow(story)));
    }
  }
}

// Without the versions that grew from missing ones, as when a tab wrote on while another deleted.
function withoutOrphans(records) {
  const built = Map.groupBy(records.filter(({ type }) => type === "version"), ({ base }) => base);
  const rooted = new Set(built.get(null));
  for (const { id } of rooted) for (const version of built.get(id) ?? []) rooted.add(version);
  return records.filter((record) => record.type !== "version" || rooted.has(record));
}

// Opens each story of a backup, so that a damaged one is refused before anything is stored.
function checkedCount(records) {
  try {
    const stories = Map.groupBy(records, ({ story }) => story);
    for (const [id, own] of stories) {
      const story = new Story(own, null);
      const isSound = own.every((record) => typeof record.id === "string") && withoutOrphans(own).length === own.length;
      if (story.id !== id || !isSound) throw new TypeError();
      KINDS[story.kind].whole(story.state);
    }
    return stories.size;
  } catch {
    throw new Error("That backup is damaged, so nothing was restored from it.");
  }
}
