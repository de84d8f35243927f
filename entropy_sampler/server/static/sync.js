// Saves records on the server, and fetches those that other tabs and editors have changed.
// What the server has not taken yet is kept in a journal in local storage.

import { fetchJson } from "./api.js";
import { attempt } from "./preferences.js";
import { newId } from "./story.js";

const JOURNAL = "entropy-sampler.journal.1.";
const SAVE_DELAY_MS = 200;
const POLL_MS = 1000;
const BATCH_CHARACTERS = 2_000_000;

export class Sync {
  store = ""; // The id of the server's store, once it has answered.
  unsaved = new Map();
  #tab = newId();
  #since = 0;
  #queue = Promise.resolve();
  #timer = null;
  #journal = null;
  #channel = new BroadcastChannel(JOURNAL);

  // `observer` has fields(), merge(records), received(records, overruled) and reported(message), whose message may be empty.
  constructor(observer) {
    this.observer = observer;
    this.#channel.onmessage = () => this.#schedule(0);
    addEventListener("focus", () => this.#schedule(0));
    addEventListener("beforeunload", (event) => this.#writeJournal() || event.preventDefault());
  }

  // Takes over the journals that other tabs left. What the server cannot take stays unsaved.
  async open() {
    await this.send().catch(() => {});
    const isOurs = (key) => [this.store, ""].some((store) => key.startsWith(`${JOURNAL}${store}.`));
    for (const key of attempt(() => Object.keys(localStorage).filter(isOurs)) ?? []) {
      const records = attempt(() => JSON.parse(localStorage.getItem(key))) ?? [];
      const isMerged = this.store && (await this.observer.merge(records).then(() => true, () => false));
      if (!isMerged) {
        const fresh = records.filter(({ id, time }) => !(this.unsaved.get(id)?.time > time));
        this.put(fresh);
        this.observer.received(fresh, []);
      }
      const kept = localStorage.getItem(key);
      localStorage.removeItem(key);
      if (!this.#writeJournal()) localStorage.setItem(key, kept);
    }
  }

  put(records) {
    for (const record of records) this.unsaved.set(record.id, record);
    this.#schedule(SAVE_DELAY_MS);
  }

  // Resolves to the server's reply. Requests go one at a time, so that no change is missed.
  send(fields = {}) {
    const exchange = () => this.#exchange(fields);
    return (this.#queue = this.#queue.then(exchange, exchange));
  }

  // Adds records from elsewhere. The server keeps the later of two that have one id.
  async merge(records) {
    for (const merged of batches(records)) await this.send({ merged });
  }

  // The page may be gone before a request ends, or before one that is queued begins.
  leave() {
    this.#writeJournal();
    if (this.unsaved.size) this.#exchange({}, true).catch(() => {});
  }

  #schedule(delay) {
    if (this.#timer?.delay <= delay) return;
    clearTimeout(this.#timer?.id);
    const run = () => {
      this.#timer = null;
      if (this.unsaved.size || !document.hidden) this.send().catch(() => {});
      else this.#schedule(POLL_MS);
    };
    this.#timer = { delay, id: setTimeout(run, delay) };
  }

  async #exchange(fields, isLeaving = false) {
    const [records = []] = fields.load ? [] : batches([...this.unsaved.values()]); // A story must open though the disk is full.
    const body = { store: this.store, tab: this.#tab, since: this.#since, records, ...this.observer.fields(), ...fields };
    try {
      const reply = await fetchJson("playground/stories", body, undefined, isLeaving);
      if (records.length) this.#channel.postMessage(null);
      if (isLeaving) return reply; // It was not queued, so the next reply covers it again.
      const sent = new Set(records.map(({ id }) => id));
      for (const record of records) if (this.unsaved.get(record.id) === record) this.unsaved.delete(record.id);
      [this.store, this.#since] = [reply.store, reply.since];
      const isOverruled = (record) => this.unsaved.has(record.id) || (sent.has(record.id) && !reply.after.includes(record));
      const { true: overruled = [], false: fresh = [] } = Object.groupBy([...reply.before, ...reply.after], isOverruled);
      this.observer.received(fresh, overruled);
      this.observer.reported(reply.problem && `The story is saved, but its file is not up to date: ${reply.problem}`);
      if (this.#journal) this.#writeJournal();
      this.#schedule(this.unsaved.size ? SAVE_DELAY_MS : POLL_MS);
      return reply;
    } catch (error) {
      const place = this.#writeJournal() ? "are kept in this browser until the server takes them" : "are not saved";
      this.observer.reported(this.unsaved.size || !this.store ? `Your changes ${place}: ${error.message.replace(/^The /, "the ")}` : "");
      this.#schedule(POLL_MS);
      throw error;
    }
  }

  // Returns whether nothing would be lost.
  #writeJournal() {
    const key = this.unsaved.size ? `${JOURNAL}${this.store}.${this.#tab}` : null;
    const write = () => {
      if (key) localStorage.setItem(key, JSON.stringify([...this.unsaved.values()]));
      if (this.#journal && this.#journal !== key) localStorage.removeItem(this.#journal);
      this.#journal = key;
      return true;
    };
    return attempt(write) ?? !key;
  }
}

// Versions go first, so that the server never lists a story that it has only a part of.
function* batches(records) {
  let [batch, size] = [[], 0];
  for (const record of ["version", "bookmark", "story"].flatMap((kind) => records.filter(({ type }) => type === kind))) {
    batch.push(record);
    if ((size += JSON.stringify(record).length) < BATCH_CHARACTERS) continue;
    yield batch;
    [batch, size] = [[], 0];
  }
  if (batch.length) yield batch;
}
