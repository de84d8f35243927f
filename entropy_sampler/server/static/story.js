// A story is one document of any mode: an append-only tree of versions. Undo and Redo move within it.
//
// A version is {id, parent, base, patches, cause, words, time, isOpen}: `patches` make its state
// from that of `base`, and `words` are those that it added or removed. While it is open, the tab
// that made it may still replace it. So a child of another tab's open version repeats the patches
// that it saw, and has the same base.

import { MODES } from "./modes.js";
import { applyPatch, diff } from "./patches.js";

const PAUSE_MS = 3000; // Typing starts a new version after such a pause, or after MAX_TYPING_MS.
const MAX_TYPING_MS = 20_000;
const CACHE_EVERY = 100;
const TRAIL_LENGTH = 50;
const TITLE_LENGTH = 48;

export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36).padStart(7, "0")).join("");

// The records of a story that starts with `state`. The stored name of its mode is `kind`.
export function firstRecords(mode, state, { id = newId(), name = "", cause = "began" } = {}) {
  const [story, time] = [id, Date.now()];
  const root = { type: "version", id: `${id}:root`, story, parent: null, base: null, patches: [{ set: state }], cause, words: "", time };
  return [{ type: "story", id, story, kind: mode, name }, root, bookmark(id, mode, [root.id], state)];
}

// A record of the story's title and its `trail`: the versions that a tab last visited, the current one last.
function bookmark(story, mode, trail, state) {
  const opening = MODES[mode].preview(state).slice(0, 500).trim().replace(/^#+ /, "").split("\n")[0];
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
    ({ id: this.id, kind: this.mode } = records.find(({ type }) => type === "story"));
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
    const chain = [];
    let version = this.versions.get(id);
    for (; version && !this.#states.has(version); version = this.versions.get(version.base)) {
      if (chain.push(version) > this.versions.size) throw new Error("The story's versions form a cycle.");
    }
    let state = this.#states.get(version);
    chain.reverse().forEach((each, index) => {
      state = each.patches.reduce(applyPatch, state);
      if (index % CACHE_EVERY === 0 || index >= chain.length - 2) this.#states.set(each, state);
    });
    return state;
  }

  // Returns an update function. Its first call creates a child of `parentId`; later calls replace that child.
  createChild(parentId, metadata) {
    const parent = this.versions.get(parentId);
    const [base, inherited] = parent.isOpen ? [parent.base, parent.patches] : [parent.id, []];
    const [id, before] = [newId(), this.stateAt(parentId)];
    return (state, more = {}) => {
      const patches = [...inherited, diff(before, state)];
      const version = { type: "version", id, story: this.id, parent: parentId, base, patches, words: "", ...metadata, ...more };
      this.#put({ ...version, time: Date.now(), isOpen: true }, state);
      this.#open.add(id);
      this.#cameFrom.set(parentId, id);
      return id;
    };
  }

  // Commits `state` as a new version.
  change(state, metadata) {
    this.close();
    this.checkout(this.createChild(this.#headId, metadata)(state));
  }

  // Records typing. An edit is merged into the previous one only if both insert, or both delete, at
  // the same caret. So every word that was ever typed is complete in some version.
  edit(state, { start, added, removed, caret, isComposing }) {
    const cause = removed && !added ? "deleted" : "typed";
    const isContiguous = [start, start + removed.length].includes(this.#typing?.caret) && cause === this.#typing?.cause;
    const mayMerge = isContiguous && (!(added && removed) || isComposing);
    if (!mayMerge || Date.now() - this.#typing.began > MAX_TYPING_MS) {
      this.close();
      this.#typing = { cause, words: "", began: Date.now(), update: this.createChild(this.#headId, { cause }) };
    }
    const typing = this.#typing;
    if (cause === "typed") typing.words = typing.words.slice(0, typing.words.length - (mayMerge ? removed.length : 0)) + added;
    else typing.words = caret < typing.caret ? removed + typing.words : typing.words + removed;
    typing.caret = caret;
    this.follow(typing.update(state, { words: typing.words }));
    clearTimeout(typing.timer);
    typing.timer = setTimeout(() => this.close(), PAUSE_MS);
  }

  // Moves to a version without closing it.
  follow(id) {
    this.#headId = id;
    this.save(bookmark(this.id, this.mode, this.#trail, this.state));
  }

  checkout(id) {
    this.close();
    if (id === this.head.parent) this.#cameFrom.set(id, this.#headId);
    this.follow(id);
  }

  // Returns a reloaded tab to its version, unless another tab has continued from there.
  resume(id) {
    const isPassed = this.#bookmark?.trail.includes(id) || this.ancestry().has(id);
    if (this.versions.has(id) && !isPassed) this.#trail = [id];
  }

  // The ids from a version back to the root.
  ancestry(from = this.#headId) {
    const ids = new Set();
    for (let at = this.versions.get(from); at && !ids.has(at.id); at = this.versions.get(at.parent)) ids.add(at.id);
    return ids;
  }

  // Yields each version with its state and its base's, without keeping them all.
  *everyState() {
    const built = Map.groupBy(this.versions.values(), ({ base }) => base);
    for (const stack = [[null, undefined]]; stack.length; ) {
      const [base, before] = stack.pop();
      for (const version of built.get(base) ?? []) {
        const state = version.patches.reduce(applyPatch, before);
        stack.push([version.id, state]);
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

  // Moves to another tab's version, if that tab has passed through this tab's version.
  // Returns false if the two tabs have diverged.
  syncWith({ trail }, mayMove) {
    const id = trail.at(-1);
    if (id === this.#headId || !this.versions.has(id)) return true;
    if (!mayMove || !(trail.includes(this.#headId) || this.ancestry(id).has(this.#headId))) return false;
    this.moveTo(id);
    return true;
  }

  // Moves to a version that is already stored as the current one.
  moveTo(id) {
    this.close();
    if (this.versions.has(id)) this.#headId = id;
  }

  #put(version, state) {
    this.versions.set(version.id, version);
    this.#states.set(version, state);
    this.save(version);
  }
}
