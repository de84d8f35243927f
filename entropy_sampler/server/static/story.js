// A story is a tree of versions that only grows. Undo, Redo and Retry just move within it.
//
// A version is {id, parent, base, patches, cause, words, time, isOpen}: `patches` make its state
// from that of `base`, and `words` are those that it added or removed. While it is open, the tab
// that made it may still replace it. So a child of another tab's open version repeats the patches
// that it saw, and has the same base.

import { KINDS } from "./kinds.js";
import { applyPatch, diff } from "./patches.js";

const PAUSE_MS = 3000; // Typing is one version until such a pause, or for the longest time below.
const LONGEST_MS = 20_000;
const CACHE_EVERY = 100;
const TRAIL_LENGTH = 50;
const TITLE_LENGTH = 48;

export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36).padStart(7, "0")).join("");

// The records of a story that starts with `state`.
export function firstRecords(kind, state, { id = newId(), name = "", cause = "began" } = {}) {
  const [story, time] = [id, Date.now()];
  const root = { type: "version", id: `${id}:root`, story, parent: null, base: null, patches: [{ set: state }], cause, words: "", time };
  return [{ type: "story", id, story, kind, name }, root, bookmark(id, kind, [root.id], state)];
}

// What the shelf shows of a story, and the versions that a tab was last at. It ends with the present one.
function bookmark(story, kind, trail, state) {
  const opening = KINDS[kind].opening(state).slice(0, 500).trim().replace(/^#+ /, "").split("\n")[0];
  const title = opening.length > TITLE_LENGTH ? `${opening.slice(0, TITLE_LENGTH).replace(/\s+\S*$/, "")}…` : opening;
  return { type: "bookmark", id: `${story}:bookmark`, story, trail, title: title.toWellFormed(), time: Date.now() };
}

export class Story {
  versions = new Map();
  #trail;
  #bookmark;
  #states = new WeakMap();
  #cameFrom = new Map(); // For each version, the child that Undo left.
  #open = new Set(); // The ids of this tab's open versions.
  #typing = null;

  // `save(...records)` stores them.
  constructor(records, save) {
    ({ id: this.id, kind: this.kind } = records.find(({ type }) => type === "story"));
    this.save = save;
    for (const record of records) if (record.type === "version") this.versions.set(record.id, record);
    this.#bookmark = records.findLast(({ type }) => type === "bookmark");
    const marked = this.#bookmark?.trail.at(-1);
    this.#trail = [this.versions.has(marked) ? marked : this.newestFirst()[0].id];
  }

  get #headId() {
    return this.#trail.at(-1);
  }

  set #headId(id) {
    if (id !== this.#headId) this.#trail = [...this.#trail.slice(1 - TRAIL_LENGTH), id];
  }

  get head() {
    return this.versions.get(this.#headId);
  }

  get state() {
    return this.stateAt(this.#headId);
  }

  get redoTarget() {
    return this.#cameFrom.get(this.#headId) ?? this.childrenOf(this.#headId).at(-1)?.id;
  }

  newestFirst() {
    return [...this.versions.values()].reverse().sort((one, other) => other.time - one.time);
  }

  childrenOf(id) {
    return [...this.versions.values()].filter(({ parent }) => parent === id).sort((one, other) => one.time - other.time);
  }

  stateAt(id) {
    const line = [];
    let version = this.versions.get(id);
    for (; version && !this.#states.has(version); version = this.versions.get(version.base)) {
      if (line.push(version) > this.versions.size) throw new Error("The story's versions form a ring.");
    }
    let state = this.#states.get(version);
    line.reverse().forEach((each, index) => {
      state = each.patches.reduce(applyPatch, state);
      if (index % CACHE_EVERY === 0 || index >= line.length - 2) this.#states.set(each, state);
    });
    return state;
  }

  // Returns a function that makes a child of `parentId`, and that replaces it on each later call.
  sprout(parentId, facts) {
    const parent = this.versions.get(parentId);
    const [base, inherited] = parent.isOpen ? [parent.base, parent.patches] : [parent.id, []];
    const [id, before] = [newId(), this.stateAt(parentId)];
    return (state, more = {}) => {
      const patches = [...inherited, diff(before, state)];
      const version = { type: "version", id, story: this.id, parent: parentId, base, patches, words: "", ...facts, ...more };
      this.#put({ ...version, time: Date.now(), isOpen: true }, state);
      this.#open.add(id);
      this.#cameFrom.set(parentId, id);
      return id;
    };
  }

  // A change that is a version of its own.
  change(state, facts) {
    this.close();
    this.checkout(this.sprout(this.#headId, facts)(state));
  }

  // An edit by hand. It joins the version before if both only add, or both only remove, in one
  // place. So every word that was ever typed stands whole in some version.
  edit(state, { start, added, removed, caret, isComposing }) {
    const cause = removed && !added ? "deleted" : "typed";
    const goesOn = [start, start + removed.length].includes(this.#typing?.caret) && cause === this.#typing?.cause;
    const mayJoin = goesOn && (!(added && removed) || isComposing);
    if (!mayJoin || Date.now() - this.#typing.began > LONGEST_MS) {
      this.close();
      this.#typing = { cause, words: "", began: Date.now(), grow: this.sprout(this.#headId, { cause }) };
    }
    const typing = this.#typing;
    if (cause === "typed") typing.words = typing.words.slice(0, typing.words.length - (mayJoin ? removed.length : 0)) + added;
    else typing.words = caret < typing.caret ? removed + typing.words : typing.words + removed;
    typing.caret = caret;
    this.follow(typing.grow(state, { words: typing.words }));
    clearTimeout(typing.timer);
    typing.timer = setTimeout(() => this.close(), PAUSE_MS);
  }

  // Goes to a version that is still growing.
  follow(id) {
    this.#headId = id;
    this.save(bookmark(this.id, this.kind, this.#trail, this.state));
  }

  checkout(id) {
    this.close();
    if (id === this.head.parent) this.#cameFrom.set(id, this.#headId);
    this.follow(id);
  }

  // For a tab that is reloaded. It goes back to its version, unless another tab has gone on from there.
  resume(id) {
    const isPassed = this.#bookmark?.trail.includes(id) || this.line().has(id);
    if (this.versions.has(id) && !isPassed) this.#trail = [id];
  }

  // The ids from the present version back to the first.
  line() {
    const ids = new Set();
    for (let at = this.head; at && !ids.has(at.id); at = this.versions.get(at.parent)) ids.add(at.id);
    return ids;
  }

  // Yields each version with its state and its base's, without keeping them all.
  *everyState() {
    const built = Map.groupBy(this.versions.values(), ({ base }) => base);
    for (const due = [[null, undefined]]; due.length; ) {
      const [base, before] = due.pop();
      for (const version of built.get(base) ?? []) {
        const state = version.patches.reduce(applyPatch, before);
        due.push([version.id, state]);
        yield [version, state, before];
      }
    }
  }

  close() {
    clearTimeout(this.#typing?.timer);
    this.#typing = null;
    for (const id of this.#open) this.#put({ ...this.versions.get(id), isOpen: false }, this.stateAt(id));
    this.#open.clear();
  }

  // Another tab's bookmark. This tab follows if that one has been where this one is.
  // Returns false if the two have parted.
  keepUpWith({ trail }, mayMove) {
    const id = trail.at(-1);
    if (id === this.#headId || !this.versions.has(id)) return true;
    if (!mayMove || !trail.includes(this.#headId)) return false;
    this.close();
    this.#headId = id;
    return true;
  }

  #put(version, state) {
    this.versions.set(version.id, version);
    this.#states.set(version, state);
    this.save(version);
  }
}
