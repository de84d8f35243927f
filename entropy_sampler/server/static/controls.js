// The settings, as controls made from the server's declarations.

import { find, make, showError } from "./dom.js";

// Those in front: a writer's name for each, and its slider's [low, high, step]. The box takes the whole range.
const FRONT = {
  max_tokens: ["Length", [20, 600, 20]],
  alpha: ["Openness", [-1, 1, 0.05]],
  temperature: ["Randomness", [0, 2, 0.05]],
};
const FIRST_OF_THE_REST = ["banned_strings", "stop", "seed", "style", "negative_prompt", "profile_strength", "min_p"];
const KEPT_ACROSS_PRESETS = ["max_tokens", "seed", "context_shift"];
const TYPED_KINDS = ["text", "list", "map"]; // A preset never takes away what was typed.
const USUAL_LENGTH = 120;

const tidyBans = (phrases) => [...new Set(phrases.map((phrase) => phrase.replace(/^[^\S\n]+|[^\S\n]+$/g, "")).filter(Boolean))];

const escapeLine = (text) => text.replaceAll("\\", "\\\\").replaceAll("\n", "\\n");
const unescapeLine = (line) => line.replace(/\\([\\n])/g, (_, code) => (code === "n" ? "\n" : "\\"));
const linesOf = (input) => input.value.split("\n").filter(Boolean);

// By kind: how a value is shown, how it is read back (undefined if it is faulty), and a hint.
const NUMERIC = { read: (input) => (input.value && input.validity.valid ? input.valueAsNumber : undefined) };
const KINDS = {
  number: NUMERIC,
  integer: NUMERIC,
  switch: { read: (input) => input.checked },
  choice: {},
  text: {},
  list: {
    show: (items) => items.map(escapeLine).join("\n"),
    read: (input) => linesOf(input).map(unescapeLine),
    hint: "Here, one to a line; \\n is a line break.",
  },
  map: {
    show: (map) => Object.entries(map).map((pair) => pair.join("=")).join("\n"),
    read(input) {
      const pairs = linesOf(input).map((line) => /^(.+)=\s*([-+]?\d*\.?\d+)\s*$/.exec(line));
      return pairs.every(Boolean) ? Object.fromEntries(pairs.map(([, key, bias]) => [key.trimEnd(), +bias])) : undefined;
    },
    hint: "One ID=VALUE to a line.",
  },
};

export class Controls {
  #values; // `preset`, and each setting that was changed.
  #declared;
  #faults = new Map();
  #refreshers = new Map();

  // `stored` are the Preferences that keep the values.
  constructor(setup, stored) {
    this.setup = setup;
    this.stored = stored;
    this.#declared = Object.fromEntries(setup.declarations.map((each) => [each.name, each]));
    this.#values = Object.fromEntries(Object.entries(stored.all()).filter(([name, value]) => this.#accepts(name, value)));
    stored.watch((name, value) => (value === undefined || this.#accepts(name, value)) && this.#take(name, value));

    find("#preset").append(new Option("as served", ""), ...Object.keys(setup.presets).map((name) => new Option(name, name)));
    find("#preset").onchange = ({ target }) => this.#choose(target.value);
    find("#reset").onclick = () => this.#choose(this.#preset);
    const rest = new Set([...FIRST_OF_THE_REST, ...Object.keys(this.#declared)].filter((name) => !(name in FRONT)));
    find("#front").append(...Object.keys(FRONT).map((name) => this.#control(this.#declared[name])));
    find("#rest").append(...[...rest].map((name) => this.#control(this.#declared[name])));
    this.#refresh();
  }

  get values() {
    return this.#values;
  }

  value(name) {
    // The server adds a request's bans to its own.
    if (name === "banned_strings") return [...new Set([...this.#base[name], ...(this.#values[name] ?? [])])];
    return this.#values[name] ?? this.#usual[name] ?? this.#base[name];
  }

  // A request's fields. It throws while a control holds something that is no value.
  fields() {
    for (const fault of this.#faults.values()) throw new Error(fault);
    const { preset, ...changes } = this.#values;
    if (changes.banned_strings) changes.banned_strings = tidyBans(changes.banned_strings);
    return { model: this.#preset, ...this.#usual, ...changes };
  }

  ban(phrase) {
    this.#set("banned_strings", tidyBans([...this.value("banned_strings"), phrase]));
  }

  // Lists are merged, and any other setting that was changed here stays.
  restore(values) {
    for (const [name, value] of Object.entries(values ?? {}).filter((pair) => this.#accepts(...pair))) {
      const own = this.#values[name];
      this.#set(name, Array.isArray(own) && name !== "samplers" ? [...new Set([...own, ...value])] : (own ?? value));
    }
  }

  get #preset() {
    return Object.hasOwn(this.setup.presets, this.#values.preset) ? this.#values.preset : "";
  }

  get #base() {
    return this.#preset ? this.setup.presets[this.#preset] : this.setup.defaults;
  }

  // Where the page's defaults are not the server's: a text has a length, and a long story goes on.
  get #usual() {
    return { context_shift: true, ...(this.#base.max_tokens < 0 && { max_tokens: USUAL_LENGTH }) };
  }

  #accepts(name, value) {
    const usual = name === "preset" ? "" : this.setup.defaults[name];
    const hasTexts = !Array.isArray(value) || value.every((item) => typeof item === "string");
    return usual !== undefined && value?.constructor === usual.constructor && hasTexts;
  }

  #choose(preset) {
    const isKept = (name) => KEPT_ACROSS_PRESETS.includes(name) || (TYPED_KINDS.includes(this.#declared[name]?.kind) && name !== "samplers");
    for (const name of [...Object.keys(this.#values), ...this.#faults.keys()]) if (!isKept(name)) this.#set(name, undefined);
    this.#set("preset", preset);
  }

  #set(name, value, source) {
    if (!this.stored.set(name, value)) showError(new Error("This browser cannot store the settings, so they last only until a reload."));
    this.#take(name, value, source);
  }

  #take(name, value, source) {
    if (value === undefined) delete this.#values[name];
    else this.#values[name] = value;
    this.#faults.delete(name);
    if (name === "preset") this.#refresh();
    else this.#refreshers.get(name)?.(source);
  }

  #refresh() {
    find("#preset").value = this.#preset;
    for (const [name, refresh] of this.#refreshers) if (!this.#faults.has(name)) refresh();
  }

  #control(declaration) {
    const { name, kind, low, high, description } = declaration;
    const { show = String, read = (input) => input.value, hint = "" } = KINDS[kind];
    const [label = name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase()), [min, max, step] = []] = FRONT[name] ?? [];
    const input = Object.assign(inputFor(declaration), { id: `set-${name}` });
    const help = make("small", { id: `help-${name}` }, `${description} ${hint}`);
    const sliders = step ? [make("input", { type: "range", min, max, step, ariaLabel: `${label} slider` })] : [];
    const control = make("div", { className: "control" }, make("label", { htmlFor: input.id }, label), input, ...sliders, help);
    if (step) control.title = `${name}: ${description}`;
    input.setAttribute("aria-describedby", help.id);

    this.#refreshers.set(name, (source) => {
      for (const each of [input, ...sliders].filter((other) => other !== source)) {
        each[kind === "switch" ? "checked" : "value"] = kind === "switch" ? this.value(name) : show(this.value(name));
      }
      control.classList.toggle("edited", show(this.value(name)) !== show(this.#usual[name] ?? this.#base[name]));
    });
    control.oninput = ({ target }) => {
      const value = read(target);
      const demand = hint || `It takes a ${kind === "integer" ? "whole " : ""}number from ${low} to ${high}.`;
      if (value === undefined) this.#faults.set(name, `${label} is not valid. ${demand}`);
      else this.#set(name, value, target);
    };
    return control;
  }
}

function inputFor({ kind, low, high, choices }) {
  if (kind === "switch") return make("input", { type: "checkbox" });
  if (kind === "choice") return make("select", {}, ...choices.map((choice) => new Option(choice)));
  if (KINDS[kind] !== NUMERIC) return make("textarea", { rows: 2, spellcheck: false });
  return make("input", { type: "number", min: low, max: high, step: kind === "integer" ? 1 : "any" });
}
