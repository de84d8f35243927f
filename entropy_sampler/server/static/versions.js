// The Versions dialog: searches, previews and restores a story's versions.

import { blockText } from "./blocks.js";
import { button, find, formatTime, make } from "./dom.js";
import { MODES } from "./modes.js";
import { sharedEnds } from "./patches.js";

const PAGE = 100;
const EXCERPT = 120;
const CONTEXT_LENGTH = 600;
const MAX_SHOWN = 20_000;
const CAUSES = {
  began: "The beginning",
  opened: "Opened",
  typed: "You typed",
  deleted: "You deleted",
  edited: "Changed in its file",
  cleared: "You cleared it",
  sent: "You sent",
  switched: "You changed the type of opening",
  wrote: "The model wrote",
  rewrote: "The model rewrote",
  branched: "You picked a word",
  offered: "One of several ways",
};

export class Versions {
  #shown = PAGE;
  #selected = null;

  constructor(app) {
    this.app = app;
    find("#show-versions").onclick = () => {
      [this.#shown, find("#search").value] = [PAGE, ""];
      this.#select(app.story.head.id);
      this.#list();
      find("#versions").showModal();
    };
    find("#search").oninput = find("#only-ends").onchange = () => this.#list();
    // The list is one stop for Tab, and the arrow keys move within it.
    find("#version-list").onkeydown = (event) => {
      const sibling = { ArrowDown: "nextSibling", ArrowUp: "previousSibling" }[event.key];
      const row = sibling && event.target.closest("li")?.[sibling]?.firstChild;
      if (!row) return;
      event.preventDefault();
      row.click();
      row.focus();
    };
    find("#older").onclick = () => {
      this.#shown += PAGE;
      this.#list();
    };
    find("#bring-back").onclick = () => {
      find("#versions").close();
      app.goTo(this.#selected);
    };
  }

  #list() {
    const { story } = this.app;
    const all = story.newestFirst();
    const parents = new Set(all.map(({ parent }) => parent));
    const ancestry = story.ancestry();
    const wanted = find("#search").value.trim().toLowerCase();
    const matching = wanted && versionsWith(story, wanted);
    const isWanted = ({ id }) => !(find("#only-ends").checked && parents.has(id)) && (!wanted || matching.has(id));
    const found = all.filter(isWanted);
    const rows = found.slice(0, this.#shown).map((version) => {
      const status = version === story.head ? "current" : ancestry.has(version.id) ? "" : "another branch";
      const words = this.#wordsOf(version);
      const from = Math.max(0, words.toLowerCase().indexOf(wanted) - EXCERPT / 3);
      const row = button(make("small", {}, [CAUSES[version.cause], formatTime(version.time), status].filter(Boolean).join(" · ")), () => this.#select(version.id));
      row.append(make("bdi", {}, words.slice(from, from + EXCERPT).toWellFormed()));
      row.value = version.id;
      return make("li", { className: ancestry.has(version.id) ? "" : "other-branch" }, row);
    });
    find("#version-list").replaceChildren(...rows);
    find("#older").hidden = found.length <= this.#shown;
    this.#markSelected();
  }

  #markSelected() {
    const rows = [...find("#version-list").querySelectorAll("button")];
    const stop = rows.find(({ value }) => value === this.#selected) ?? rows[0];
    for (const row of rows) Object.assign(row, { ariaCurrent: row.value === this.#selected ? "true" : null, tabIndex: row === stop ? 0 : -1 });
  }

  #wordsOf({ id, parent, words }) {
    return parent === null ? this.#textAt(id) : words;
  }

  #textAt(id) {
    const { story } = this.app;
    return id === null ? "" : MODES[story.mode].fullText(story.stateAt(id));
  }

  // Previews the version as a diff against its parent.
  #select(id) {
    const { story } = this.app;
    this.#selected = id;
    this.#markSelected();
    find("#bring-back").disabled = id === story.head.id;
    const [before, after] = [story.versions.get(id).parent, id].map((each) => this.#textAt(each));
    const [head, tail] = sharedEnds(before, after);
    const end = after.length - tail;
    const cut = (text, limit) => (text.length > limit ? `${text.slice(0, limit)}…` : text);
    const [removed, added] = [before.slice(head, before.length - tail), after.slice(head, end)];
    const changes = [make("del", {}, cut(removed, MAX_SHOWN)), make("ins", {}, cut(added, MAX_SHOWN))];
    const opening = head > CONTEXT_LENGTH ? `…${after.slice(head - CONTEXT_LENGTH, head)}` : after.slice(0, head);
    find("#preview").replaceChildren(opening, ...changes, cut(after.slice(end), CONTEXT_LENGTH));
    find("#preview").scrollTop = changes[0].offsetTop - 100;
  }
}

// The ids of the versions that added or removed `wanted`, even if typing it spanned several versions.
function versionsWith(story, wanted) {
  const known = new WeakMap(); // Versions share nearly all of their blocks.
  const has = (value) => {
    if (typeof value === "string") return value.toLowerCase().includes(wanted);
    if (!value || typeof value !== "object") return false;
    const isBlock = typeof value[0]?.text === "string";
    const isFound = known.get(value) ?? (isBlock ? has(blockText(value)) : Object.values(value).some(has));
    known.set(value, isFound);
    return isFound;
  };
  const ids = new Set();
  for (const [version, state, before] of story.everyState()) {
    if (has(version.words) || (has(state) && !has(before))) ids.add(version.id);
  }
  return ids;
}
