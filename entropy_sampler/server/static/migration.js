// Moves to the server what earlier releases kept in the browser: format 2's records in IndexedDB,
// and format 1's draft for each mode. The browser keeps its copy until the story is erased.

import { between, joined, toBlocks } from "./blocks.js";
import { MODES } from "./modes.js";
import { PREFIX as DATABASE, Preferences, attempt } from "./preferences.js";

const PREFIX = "entropy-sampler.draft.1.";

const stored = (name) => attempt(() => localStorage.getItem(PREFIX + name)) ?? null;
const part = (name) => JSON.parse(stored(name));

// For each mode: the draft's storage keys, and a function that reads it as a story's state.
const READERS = {
  write: { names: ["write"], read: () => ({ notes: "", text: toBlocks(part("write") ?? []) }) },
  chat: {
    names: ["chat", "message"],
    read() {
      const { system, turns } = part("chat") ?? { system: "", turns: [] };
      return { notes: system, turns: turns.map(asTurn), message: part("message") ?? "" };
    },
  },
  compare: {
    names: ["compare"],
    read() {
      const { opening, isInstruction, asked, panes } = part("compare") ?? MODES.compare.empty;
      return { opening, isInstruction, asked: { ...asked, seed: null }, panes: panes.map(toBlocks) };
    },
  },
};

// Format 1 stored a reply's reasoning in its text, between tags.
function asTurn({ role, pieces }) {
  const block = role === "assistant" && /^<think>\n?([^]*?)(?:\n?<\/think>\s*|$)/.exec(joined(pieces));
  return { role, reasoning: block ? block[1] : "", text: toBlocks(between(pieces, block ? block[0].length : 0)) };
}

// The same draft always gets the same id, so it is migrated only once.
function idOf(mode) {
  const text = JSON.stringify(READERS[mode].names.map(stored));
  let hash = 0;
  for (let at = 0; at < text.length; at++) hash = (Math.imul(hash, 16777619) ^ text.charCodeAt(at)) >>> 0;
  return `draft-${mode}-${text.length}-${hash}`;
}

const settled = (request) => new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));
const journalKeys = () => attempt(() => Object.keys(localStorage).filter((key) => key.startsWith(`${DATABASE}.unsaved.`))) ?? [];
const journalAt = (key) => attempt(() => JSON.parse(localStorage.getItem(key))) ?? [];

// Resolves to a function that gives the object store, or to null if the browser has none.
async function openDatabase() {
  const databases = (await attempt(() => indexedDB.databases().catch(() => []))) ?? [];
  const connection = databases.some(({ name }) => name === DATABASE) && (await settled(indexedDB.open(DATABASE)));
  return connection?.objectStoreNames?.contains("records") ? (mode) => connection.transaction("records", mode).objectStore("records") : null;
}

// A story is moved again only if an earlier release has changed it since.
export async function migrateRecords(store) {
  const [records, journal] = [await openDatabase(), journalKeys().flatMap(journalAt)];
  const find = async (index, value) => [...(records ? await settled(records().index(index).getAll(value)) : []), ...journal.filter((each) => each[index] === value)];
  const moved = new Preferences("localStorage", `moved.${store.sync.store}`);
  for (const [id, own] of Map.groupBy([...(await find("type", "story")), ...(await find("type", "bookmark"))], ({ story }) => story)) {
    const time = Math.max(...own.map(({ time }) => time ?? 0));
    if (moved.get(id) === time) continue;
    const all = await find("story", id);
    // Without its first version, it is what one tab saved after another had deleted the story.
    if (all.some(({ base }) => base === null)) await store.merge(all);
    moved.set(id, time);
  }
}

// Returns an error for the first damaged draft, or null.
export function migrateDrafts(store, settings, display) {
  let firstError = null;
  for (const [mode, { names, read }] of Object.entries(READERS)) {
    if (!store.sync.store || store.has(idOf(mode))) continue;
    try {
      const state = read();
      if (MODES[mode].fullText(state)) store.add(mode, state, { id: idOf(mode), cause: "opened" });
    } catch {
      const [key, text] = [PREFIX + names[0], stored(names[0])];
      attempt(() => {
        localStorage.setItem(`${key}.damaged`, text);
        localStorage.removeItem(key);
      });
      firstError ??= new Error(`A saved draft is damaged. It is kept in this site's local storage as ${key}.damaged.`);
    }
  }
  if (!display.get("hasTakenDraft") && stored("settings") !== null) {
    const { preset = "", changes = {} } = attempt(() => part("settings")) ?? {};
    for (const [name, value] of Object.entries({ ...changes, preset })) settings.set(name, value);
    display.set("hasTakenDraft", true);
  }
  display.set("tint", display.get("tint") ?? attempt(() => part("isTinted")) ?? undefined);
  display.set("kind", display.get("kind") ?? attempt(() => part("mode")) ?? undefined);
  return firstError;
}

export async function removeBrowserCopy(id) {
  for (const key of journalKeys()) localStorage.setItem(key, JSON.stringify(journalAt(key).filter(({ story }) => story !== id)));
  const records = await openDatabase();
  for (const key of records ? await settled(records().index("story").getAllKeys(id)) : []) records("readwrite").delete(key);
  for (const [mode, { names }] of Object.entries(READERS)) {
    if (id === idOf(mode)) for (const name of names) localStorage.removeItem(PREFIX + name);
  }
}
