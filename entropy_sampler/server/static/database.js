// Keeps records in IndexedDB, and tells the other tabs of them. Each has an id, a type and a story.
// The format's version is in the names, so a release never overwrites what it cannot read.

import { newId } from "./story.js";

export const PREFIX = "entropy-sampler.desk.2";
const JOURNAL = `${PREFIX}.unsaved.`;
const STORE = "records";
const DELAY_MS = 200;

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request[request instanceof IDBTransaction ? "oncomplete" : "onsuccess"] = () => resolve(request.result);
    request[request instanceof IDBTransaction ? "onabort" : "onerror"] = () => reject(request.error);
  });

// Of two copies of one version, whether `record` is the later.
export const isLater = (record, held) =>
  !held || record.time > held.time || (record.time === held.time && held.isOpen && !record.isOpen);

export class Database {
  hasFailed = false;
  #connection = null;
  #unsaved = new Map();
  #untold = new Map();
  #timer = null;
  #journal = JOURNAL + newId();
  #channel = new BroadcastChannel(PREFIX);

  // `observer` has received(records), removed(story) and stored(error), whose error may be null.
  constructor(observer) {
    this.observer = observer;
    this.#channel.onmessage = ({ data: { records, removed } }) => {
      if (removed) this.#erase(removed).catch((error) => this.#report(error)); // This tab may just have written to it.
      else observer.received(records);
    };
    addEventListener("beforeunload", (event) => this.hasFailed && this.#unsaved.size && event.preventDefault());
  }

  // If it cannot be opened, records stay in memory, and the first save says so.
  async open() {
    try {
      const request = indexedDB.open(PREFIX);
      request.onupgradeneeded = () => {
        const store = request.result.createObjectStore(STORE, { keyPath: "id" });
        for (const index of ["type", "story"]) store.createIndex(index, index);
      };
      this.#connection = await outcome(request);
      await this.#takeJournals();
    } catch (error) {
      this.#report(error);
    }
  }

  // The records with that value of `type` or `story`. With no arguments, all of them.
  async find(index, value) {
    const unsaved = () => [...this.#unsaved.values()].filter((record) => !index || record[index] === value);
    const before = unsaved();
    const store = this.#connection?.transaction(STORE).objectStore(STORE);
    const stored = store ? await outcome(index ? store.index(index).getAll(value) : store.getAll()) : [];
    return [...new Map([...stored, ...before, ...unsaved()].map((record) => [record.id, record])).values()];
  }

  put(records) {
    for (const record of records) for (const map of [this.#unsaved, this.#untold]) map.set(record.id, record);
    this.#timer ??= setTimeout(() => this.flush(), DELAY_MS);
  }

  async flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.#untold.size) this.#channel.postMessage({ records: [...this.#untold.values()] });
    this.#untold.clear();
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

  // A page that is closing may not live to see a transaction end, but local storage is written at once.
  leave() {
    if (this.#unsaved.size) attempt(() => localStorage.setItem(this.#journal, JSON.stringify([...this.#unsaved.values()])));
    this.flush();
  }

  remove(story) {
    this.#channel.postMessage({ removed: story });
    return this.#erase(story);
  }

  async #erase(story) {
    for (const map of [this.#unsaved, this.#untold]) {
      for (const [id, record] of map) if (record.story === story) map.delete(id);
    }
    this.observer.removed(story);
    if (!this.#connection) return;
    await this.#write((store) => {
      store.index("story").getAllKeys(story).onsuccess = ({ target }) => target.result.forEach((id) => store.delete(id));
    });
    await this.flush(); // There may be room now.
  }

  async #write(change) {
    if (!this.#connection) throw new Error("Its storage is blocked.");
    const transaction = this.#connection.transaction(STORE, "readwrite");
    const done = outcome(transaction);
    try {
      change(transaction.objectStore(STORE));
    } catch (error) {
      done.catch(() => {});
      transaction.abort();
      throw error;
    }
    await done;
  }

  async #takeJournals() {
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

// For web storage, which may be blocked or full. The database is what reports that.
export function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}
