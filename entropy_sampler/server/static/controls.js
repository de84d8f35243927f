// The form controls for the settings, built from the server's declarations.

import { find, make, showError } from "./dom.js";

// The settings in the footer: each one's label, and its slider's [min, max, step]. The number box takes the full range.
const MAIN_SETTINGS = {
  max_tokens: ["Length", [20, 600, 20]],
  temperature: ["Randomness", [0, 2, 0.05]],
};
const LISTED_FIRST = ["banned_strings", "stop", "seed", "style", "negative_prompt", "profile_strength", "recall", "min_p", "future_score", "alpha"];
const KEPT_ACROSS_PRESETS = ["max_tokens", "seed", "context_shift", "recall"];
const SET_BY_VIEWS = ["notes", "direction", "rewrite"];
const FREE_TEXT_TYPES = ["text", "list", "map"]; // Choosing a preset keeps these too, unless they are empty.
const DEFAULT_MAX_TOKENS = 120;

const tidyBans = (phrases) => [...new Set(phrases.map((phrase) => phrase.replace(/^[^\S\n]+|[^\S\n]+$/g, "")).filter(Boolean))];

const escapeLine = (text) => text.replaceAll("\\", "\\\\").replaceAll("\n", "\\n");
const unescapeLine = (line) => line.replace(/\\([\\n])/g, (_, code) => (code === "n" ? "\n" : "\\"));
const linesOf = (input) => input.value.split("\n").filter(Boolean);

// For each type of setting: how to show a value, how to read one (undefined if it is invalid), and a hint.
const NUMERIC = { read: (input) => (input.value && input.validity.valid ? input.valueAsNumber : undefined) };
const INPUT_TYPES = {
  number: NUMERIC,
  integer: NUMERIC,
  switch: { read: (input) => input.checked },
  choice: {},
  text: {},
  list: {
    show: (items) => items.map(escapeLine).join("\n"),
    read: (input) => linesOf(input).map(unescapeLine),
    hint: "One per line; \\n is a line break.",
  },
  map: {
    show: (map) => Object.entries(map).map((pair) => pair.join("=")).join("\n"),
    read(input) {
      const pairs = linesOf(input).map((line) => /^(.+)=\s*([-+]?\d*\.?\d+)\s*$/.exec(line));
      return pairs.every(Boolean) ? Object.fromEntries(pairs.map(([, key, bias]) => [key.trimEnd(), +bias])) : undefined;
    },
    hint: "One ID=VALUE per line.",
  },
};

export class Controls {
  #values; // `preset`, and each setting that was changed.
  #declared;
  #errors = new Map();
  #refreshers = new Map();

  // `stored` is the Preferences object that persists the values.
  constructor(setup, stored) {
    this.setup = setup;
    this.stored = stored;
    this.#declared = Object.fromEntries(setup.declarations.filter(({ name }) => !SET_BY_VIEWS.includes(name)).map((each) => [each.name, each]));
    this.#values = Object.fromEntries(Object.entries(stored.all()).filter(([name, value]) => this.#accepts(name, value)));
    stored.watch((name, value) => (value === undefined || this.#accepts(name, value)) && this.#apply(name, value));

    find("#preset").append(new Option("as served", ""), ...Object.keys(setup.presets).map((name) => new Option(name, name)));
    find("#preset").onchange = ({ target }) => this.#choosePreset(target.value);
    find("#reset").onclick = () => this.#choosePreset(this.#preset);
    const rest = new Set([...LISTED_FIRST, ...Object.keys(this.#declared)].filter((name) => !(name in MAIN_SETTINGS)));
    find("#main-settings").append(...Object.keys(MAIN_SETTINGS).map((name) => this.#control(this.#declared[name])));
    find("#other-settings").append(...[...rest].map((name) => this.#control(this.#declared[name])));
    this.#refresh();
  }

  get values() {
    return this.#values;
  }

  value(name) {
    // The server adds a request's bans to its own.
    if (name === "banned_strings") return [...new Set([...this.#base[name], ...(this.#values[name] ?? [])])];
    return this.#values[name] ?? this.#defaultOf(name);
  }

  // The settings as request fields. Throws if a control holds an invalid value.
  fields() {
    for (const error of this.#errors.values()) throw new Error(error);
    const { preset, ...changes } = this.#values;
    if (changes.banned_strings) changes.banned_strings = tidyBans(changes.banned_strings);
    return { model: this.#preset, ...this.#pageDefaults, ...changes };
  }

  ban(phrase) {
    this.#set("banned_strings", tidyBans([...this.value("banned_strings"), phrase]));
  }

  // Merges a backup's settings. Lists are joined; for other settings, a local change wins.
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

  // Unlike the server, the page defaults to a length limit, context shift and recall.
  get #pageDefaults() {
    return { context_shift: true, recall: true, ...(this.#base.max_tokens < 0 && { max_tokens: DEFAULT_MAX_TOKENS }) };
  }

  // What a setting is if it is left alone.
  #defaultOf(name) {
    const hasAlpha = "alpha" in this.#values || this.#values.wave_period > 0;
    return this.#pageDefaults[name] ?? this.#base[name === "future_score" && hasAlpha ? "score_with_alpha" : name];
  }

  #accepts(name, value) {
    const example = name === "preset" ? "" : this.setup.defaults[name];
    const hasTexts = !Array.isArray(value) || value.every((item) => typeof item === "string");
    return example !== undefined && !SET_BY_VIEWS.includes(name) && value?.constructor === example.constructor && hasTexts;
  }

  #choosePreset(preset) {
    const isFreeText = (name) => FREE_TEXT_TYPES.includes(this.#declared[name]?.type) && !["samplers", "future_score"].includes(name);
    const isKept = (name) => KEPT_ACROSS_PRESETS.includes(name) || (isFreeText(name) && Object.keys(this.#values[name] ?? "").length > 0);
    for (const name of [...Object.keys(this.#values), ...this.#errors.keys()]) if (!isKept(name)) this.#set(name, undefined);
    this.#set("preset", preset);
  }

  #set(name, value, source) {
    if (!this.stored.set(name, value)) showError(new Error("This browser cannot store the settings, so they last only until a reload."));
    this.#apply(name, value, source);
  }

  #apply(name, value, source) {
    if (value === undefined) delete this.#values[name];
    else this.#values[name] = value;
    this.#errors.delete(name);
    if (name === "preset") this.#refresh();
    else for (const each of new Set([name, "future_score"])) this.#refreshers.get(each)?.(source);
  }

  #refresh() {
    find("#preset").value = this.#preset;
    for (const [name, refresh] of this.#refreshers) if (!this.#errors.has(name)) refresh();
  }

  #control(declaration) {
    const { name, type, low, high, description } = declaration;
    const { show = String, read = (input) => input.value, hint = "" } = INPUT_TYPES[type];
    const [label = name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase()), [min, max, step] = []] = MAIN_SETTINGS[name] ?? [];
    const input = Object.assign(inputFor(declaration), { id: `set-${name}` });
    const help = make("small", { id: `help-${name}` }, `${description} ${hint}`);
    const sliders = step ? [make("input", { type: "range", min, max, step, ariaLabel: `${label} slider` })] : [];
    const control = make("div", { className: "control" }, make("label", { htmlFor: input.id }, label), input, ...sliders, help);
    if (step) control.title = `${name}: ${description}`;
    input.setAttribute("aria-describedby", help.id);

    this.#refreshers.set(name, (source) => {
      for (const each of [input, ...sliders].filter((other) => other !== source)) {
        each[type === "switch" ? "checked" : "value"] = type === "switch" ? this.value(name) : show(this.value(name));
      }
      control.classList.toggle("edited", show(this.value(name)) !== show(this.#defaultOf(name)));
    });
    control.oninput = ({ target }) => {
      const value = read(target);
      const expected = hint || `It takes a ${type === "integer" ? "whole " : ""}number from ${low} to ${high}.`;
      if (value === undefined) this.#errors.set(name, `${label} is not valid. ${expected}`);
      else this.#set(name, value, target);
    };
    return control;
  }
}

function inputFor({ type, low, high, choices }) {
  if (type === "switch") return make("input", { type: "checkbox" });
  if (type === "choice") return make("select", {}, ...choices.map((choice) => new Option(choice)));
  if (INPUT_TYPES[type] !== NUMERIC) return make("textarea", { rows: 2, spellcheck: false });
  return make("input", { type: "number", min: low, max: high, step: type === "integer" ? 1 : "any" });
}
