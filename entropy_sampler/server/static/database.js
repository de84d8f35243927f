// Stores records in IndexedDB, and broadcasts them to other tabs. Each has an id, a type and a story.
// The format's version is in the storage keys, so a release never overwrites what it cannot read.

import { newId } from "./story.js";

export const PREFIX = "entropy-sampler.desk.2";
const JOURNAL = `${PREFIX}.unsaved.`;
const STORE = "records";
const DELAY_MS = 200;

const toPromise = (request) =>
  new Promise((resolve, reject) => {
    request[request instanceof IDBTransaction ? "oncomplete" : "onsuccess"] = () => resolve(request.result);
    request[request instanceof IDBTransaction ? "onabort" : "onerror"] = () => reject(request.error);
  });

// Whether `record` is newer than `existing`. A story's record has no time until it is renamed.
export const isLater = (record, existing) =>
  !existing || record.time > (existing.time ?? 0) || (record.time === existing.time && existing.isOpen && !record.isOpen);

export class Database {
  hasFailed = false;
  #connection = null;
  #unsaved = new Map();
  #unbroadcast = new Map();
  #timer = null;
  #journal = JOURNAL + newId();
  #channel = new BroadcastChannel(PREFIX);

  // `observer` has received(records), removed(story, isElsewhere) and stored(error), whose error may be null.
  constructor(observer) {
    this.observer = observer;
    this.#channel.onmessage = ({ data: { records, removed } }) => {
      if (removed) this.#erase(removed, true).catch((error) => this.#report(error)); // This tab may just have written to it.
      else observer.received(records);
    };
    addEventListener("beforeunload", (event) => this.hasFailed && this.#unsaved.size && event.preventDefault());
  }

  // If the database cannot be opened, records stay in memory, and each save reports an error.
  async open() {
    try {
      const request = indexedDB.open(PREFIX);
      request.onupgradeneeded = () => {
        const store = request.result.createObjectStore(STORE, { keyPath: "id" });
        for (const index of ["type", "story"]) store.createIndex(index, index);
      };
      this.#connection = await toPromise(request);
      await this.#replayJournals();
    } catch (error) {
      this.#report(error);
    }
  }

  // The records with that value of `type` or `story`. With no arguments, all of them.
  async find(index, value) {
    const unsaved = () => [...this.#unsaved.values()].filter((record) => !index || record[index] === value);
    const before = unsaved();
    const store = this.#connection?.transaction(STORE).objectStore(STORE);
    const stored = store ? await toPromise(index ? store.index(index).getAll(value) : store.getAll()) : [];
    return [...new Map([...stored, ...before, ...unsaved()].map((record) => [record.id, record])).values()];
  }

  put(records) {
    for (const record of records) for (const map of [this.#unsaved, this.#unbroadcast]) map.set(record.id, record);
    this.#timer ??= setTimeout(() => this.flush(), DELAY_MS);
  }

  async flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.#unbroadcast.size) this.#channel.postMessage({ records: [...this.#unbroadcast.values()] });
    this.#unbroadcast.clear();
    const records = [...this.#unsaved.values()];
    if (!records.length) return;
    try {
      await this.#write((store) => records.forEach((record) => store.put(record)));
    } catch (error) {
      return this.#report(error);
    }
    for (const record of records) if (this.#unsaved.get(record.id) === record) this.#unsaved.delete(record.id);
    if (!this.#unsaved.size) attempt(() => localStorage.removeItem(this.#journal));
    this.#report(null);
  }

  // A closing page may be gone before a transaction commits, so unsaved records also go to local storage.
  leave() {
    if (this.#unsaved.size) attempt(() => localStorage.setItem(this.#journal, JSON.stringify([...this.#unsaved.values()])));
    this.flush();
  }

  remove(story) {
    this.#channel.postMessage({ removed: story });
    return this.#erase(story);
  }

  async #erase(story, isElsewhere = false) {
    for (const map of [this.#unsaved, this.#unbroadcast]) {
      for (const [id, record] of map) if (record.story === story) map.delete(id);
    }
    this.observer.removed(story, isElsewhere);
    if (!this.#connection) return;
    await this.#write((store) => {
      store.index("story").getAllKeys(story).onsuccess = ({ target }) => target.result.forEach((id) => store.delete(id));
    });
    await this.flush(); // There may be room now.
  }

  async #write(change) {
    if (!this.#connection) throw new Error("Its storage is blocked.");
    const transaction = this.#connection.transaction(STORE, "readwrite");
    const done = toPromise(transaction);
    try {
      change(transaction.objectStore(STORE));
    } catch (error) {
      done.catch(() => {});
      transaction.abort();
      throw error;
    }
    await done;
  }

  async #replayJournals() {
    for (const key of Object.keys(localStorage).filter((each) => each.startsWith(JOURNAL))) {
      const records = JSON.parse(localStorage.getItem(key) ?? "[]");
      await this.#write((store) => {
        for (const record of records) {
          store.get(record.id).onsuccess = ({ target }) => isLater(record, target.result) && store.put(record);
        }
      });
      localStorage.removeItem(key);
    }
  }

  #report(error) {
    this.hasFailed = error !== null;
    this.observer.stored(error);
  }
}

// Runs `action`, and returns undefined if it throws. Web storage throws when it is blocked or full.
export function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}
