// Opens the drafts of format 1, which kept one text of each kind in local storage.
// They stay there until their story is deleted, so that an earlier release still finds them.

import { between, joined, toBlocks } from "./blocks.js";
import { attempt } from "./database.js";
import { KINDS } from "./kinds.js";

const PREFIX = "entropy-sampler.draft.1.";

const stored = (name) => attempt(() => localStorage.getItem(PREFIX + name)) ?? null;
const part = (name) => JSON.parse(stored(name));

// By kind: the parts that it was kept in, and its state.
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
      const { opening, isInstruction, asked, panes } = part("compare") ?? KINDS.compare.empty;
      return { opening, isInstruction, asked: { ...asked, seed: null }, panes: panes.map(toBlocks) };
    },
  },
};

// A reply had its reasoning in its text, between tags.
function asTurn({ role, pieces }) {
  const block = role === "assistant" && /^<think>\n?([^]*?)(?:\n?<\/think>\s*|$)/.exec(joined(pieces));
  return { role, reasoning: block ? block[1] : "", text: toBlocks(between(pieces, block ? block[0].length : 0)) };
}

// The same draft always gets the same id, so it is taken over only once.
function idOf(kind) {
  const text = JSON.stringify(READERS[kind].names.map(stored));
  let hash = 0;
  for (let at = 0; at < text.length; at++) hash = (Math.imul(hash, 16777619) ^ text.charCodeAt(at)) >>> 0;
  return `draft-${kind}-${text.length}-${hash}`;
}

// Returns the first part that was damaged, if any, as an error.
export function takeOverDrafts(library, settings, view) {
  let fault = null;
  for (const [kind, { names, read }] of Object.entries(READERS)) {
    if (library.has(idOf(kind))) continue;
    try {
      const state = read();
      if (KINDS[kind].whole(state)) library.add(kind, state, { id: idOf(kind), cause: "opened" });
    } catch {
      const [key, text] = [PREFIX + names[0], stored(names[0])];
      attempt(() => {
        localStorage.setItem(`${key}.damaged`, text);
        localStorage.removeItem(key);
      });
      fault ??= new Error(`A saved draft is damaged. It is kept in this site's local storage as ${key}.damaged.`);
    }
  }
  if (!view.get("hasTakenDraft") && stored("settings") !== null) {
    const { preset = "", changes = {} } = attempt(() => part("settings")) ?? {};
    for (const [name, value] of Object.entries({ ...changes, preset })) settings.set(name, value);
    view.set("hasTakenDraft", true);
  }
  view.set("tint", view.get("tint") ?? attempt(() => part("isTinted")) ?? undefined);
  view.set("kind", view.get("kind") ?? attempt(() => part("mode")) ?? undefined);
  return fault;
}

export function removeDraftOf(id) {
  for (const [kind, { names }] of Object.entries(READERS)) {
    if (id === idOf(kind)) for (const name of names) localStorage.removeItem(PREFIX + name);
  }
}
