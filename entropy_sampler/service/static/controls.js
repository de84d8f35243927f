// The settings, as controls made from the server's declarations.

import { find, make } from "./dom.js";

// Those in front, with a slider's [low, high, step] where one helps. The box takes the whole range.
const FRONT = {
  alpha: [-1, 1, 0.05],
  temperature: [0, 2, 0.05],
  min_p: [0, 0.3, 0.01],
  wave_period: [0, 120, 5],
  max_tokens: null,
  seed: null,
};
const KEPT_ACROSS_PRESETS = ["max_tokens", "seed"];
const USUAL_LENGTH = 80;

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
  #preset = "";
  #changes = {};
  #faults = new Map();
  #refreshers = [];

  constructor(setup, onChange) {
    this.setup = setup;
    this.onChange = onChange;
    const names = Object.keys(setup.presets);
    find("#preset").append(new Option("the server's settings", ""), ...names.map((name) => new Option(name, name)));
    find("#preset").onchange = ({ target }) => this.#choose(target.value);
    find("#reset").onclick = () => this.#choose(this.#preset);
    const declared = Object.fromEntries(setup.declarations.map((each) => [each.name, each]));
    find("#front").append(...Object.keys(FRONT).map((name) => this.#control(declared[name])));
    find("#rest").append(...setup.declarations.filter(({ name }) => !(name in FRONT)).map((each) => this.#control(each)));
    this.state = {};
  }

  get state() {
    return { preset: this.#preset, changes: this.#changes };
  }

  set state({ preset = "", changes = {} }) {
    this.#preset = Object.hasOwn(this.setup.presets, preset) ? preset : "";
    this.#changes = { ...changes };
    if (this.value("max_tokens") < 0) this.#changes.max_tokens ??= USUAL_LENGTH;
    this.#faults.clear();
    find("#preset").value = this.#preset;
    for (const refresh of this.#refreshers) refresh();
  }

  value(name) {
    return this.#changes[name] ?? this.#base[name];
  }

  // A request's fields. It throws while a control holds something that is no value.
  fields() {
    for (const fault of this.#faults.values()) throw new Error(fault);
    return { model: this.#preset, ...this.#changes };
  }

  get #base() {
    return this.#preset ? this.setup.presets[this.#preset] : this.setup.defaults;
  }

  #choose(preset) {
    const kept = Object.entries(this.#changes).filter(([name]) => KEPT_ACROSS_PRESETS.includes(name));
    this.state = { preset, changes: Object.fromEntries(kept) };
    this.onChange();
  }

  #control(declaration) {
    const { name, kind, low, high, description } = declaration;
    const { show = String, read = (input) => input.value, hint = "" } = KINDS[kind];
    const label = name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());
    const input = Object.assign(inputFor(declaration), { id: `set-${name}` });
    const help = make("small", { id: `help-${name}` }, `${description} ${hint}`);
    const [min, max, step] = FRONT[name] ?? [];
    const sliders = step ? [make("input", { type: "range", min, max, step, ariaLabel: `${label} slider` })] : [];
    const control = make("div", { className: "control" }, make("label", { htmlFor: input.id }, label), input, ...sliders, help);
    input.setAttribute("aria-describedby", help.id);

    const refresh = (source) => {
      for (const each of [input, ...sliders].filter((other) => other !== source)) {
        each[kind === "switch" ? "checked" : "value"] = kind === "switch" ? this.value(name) : show(this.value(name));
      }
      control.classList.toggle("edited", show(this.value(name)) !== show(this.#base[name]));
    };
    this.#refreshers.push(refresh);
    control.oninput = ({ target }) => {
      const value = read(target);
      if (value === undefined) {
        const demand = hint || `It takes a ${kind === "integer" ? "whole " : ""}number from ${low} to ${high}.`;
        this.#faults.set(name, `${label} is not valid. ${demand}`);
        return;
      }
      this.#faults.delete(name);
      this.#changes[name] = value;
      refresh(target);
      this.onChange();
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
