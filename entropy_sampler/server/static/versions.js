// The view of a story's tree, in which any version can be found and brought back.

import { blockText } from "./blocks.js";
import { button, find, make, when } from "./dom.js";
import { KINDS } from "./kinds.js";
import { sharedEnds } from "./patches.js";

const PAGE = 100;
const EXCERPT = 120;
const AROUND = 600;
const MOST_SHOWN = 20_000;
const CAUSES = {
  began: "The beginning",
  opened: "Opened",
  typed: "You typed",
  deleted: "You deleted",
  cleared: "You cleared it",
  sent: "You sent",
  switched: "You changed the kind of opening",
  wrote: "The model wrote",
  rewrote: "The model rewrote",
  branched: "You picked a word",
  offered: "One of several ways",
};

export class Versions {
  #shown = PAGE;
  #selected = null;

  constructor(desk) {
    this.desk = desk;
    find("#show-versions").onclick = () => {
      [this.#shown, find("#search").value] = [PAGE, ""];
      this.#select(desk.story.head.id);
      this.#list();
      find("#versions").showModal();
    };
    find("#search").oninput = find("#only-ends").onchange = () => this.#list();
    find("#older").onclick = () => {
      this.#shown += PAGE;
      this.#list();
    };
    find("#bring-back").onclick = () => {
      find("#versions").close();
      desk.goTo(this.#selected);
    };
  }

  #list() {
    const { story } = this.desk;
    const all = story.newestFirst();
    const parents = new Set(all.map(({ parent }) => parent));
    const line = story.line();
    const wanted = find("#search").value.trim().toLowerCase();
    const matching = wanted && versionsWith(story, wanted);
    const isWanted = ({ id }) => !(find("#only-ends").checked && parents.has(id)) && (!wanted || matching.has(id));
    const found = all.filter(isWanted);
    const rows = found.slice(0, this.#shown).map((version) => {
      const place = version === story.head ? "on the desk" : line.has(version.id) ? "" : "another branch";
      const words = this.#wordsOf(version);
      const from = Math.max(0, words.toLowerCase().indexOf(wanted) - EXCERPT / 3);
      const row = button(make("small", {}, [CAUSES[version.cause], when(version.time), place].filter(Boolean).join(" · ")), () => this.#select(version.id));
      row.append(make("bdi", {}, words.slice(from, from + EXCERPT).toWellFormed()));
      Object.assign(row, { value: version.id, ariaCurrent: version.id === this.#selected ? "true" : null });
      return make("li", { className: line.has(version.id) ? "" : "aside" }, row);
    });
    find("#version-list").replaceChildren(...rows);
    find("#older").hidden = found.length <= this.#shown;
  }

  #wordsOf({ id, parent, words }) {
    return parent === null ? this.#textAt(id) : words;
  }

  #textAt(id) {
    const { story } = this.desk;
    return id === null ? "" : KINDS[story.kind].whole(story.stateAt(id));
  }

  // Shows what the version changed, among the words around it.
  #select(id) {
    const { story } = this.desk;
    this.#selected = id;
    for (const row of find("#version-list").querySelectorAll("button")) row.ariaCurrent = row.value === id ? "true" : null;
    find("#bring-back").disabled = id === story.head.id;
    const [before, after] = [story.versions.get(id).parent, id].map((each) => this.#textAt(each));
    const [head, tail] = sharedEnds(before, after);
    const end = after.length - tail;
    const cut = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
    const [removed, added] = [before.slice(head, before.length - tail), after.slice(head, end)];
    const changes = [make("del", {}, cut(removed, MOST_SHOWN)), make("ins", {}, cut(added, MOST_SHOWN))];
    const opening = head > AROUND ? `…${after.slice(head - AROUND, head)}` : after.slice(0, head);
    find("#preview").replaceChildren(opening, ...changes, cut(after.slice(end), AROUND));
    find("#preview").scrollTop = changes[0].offsetTop - 100;
  }
}

// The ids of the versions that wrote or removed those words, though they were typed over several.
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
