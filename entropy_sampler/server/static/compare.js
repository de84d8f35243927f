// Compare mode: one prompt and one seed, completed by plain sampling and with the user's settings.

import { complete } from "./api.js";
import { between, joined, textOf, toBlocks, typed } from "./blocks.js";
import { button, find, make, setText } from "./dom.js";
import { PANE_NAMES } from "./modes.js";
import { sharedEnds } from "./patches.js";
import { View } from "./view.js";

// The temperature and the filters are left alone, so the two differ only by look-ahead and steering.
const PLAIN = {
  alpha: -1, wave_period: 0, confidence_threshold: 1, exhaustive: false,
  style: "", negative_prompt: "", contrast_premise: 0, profile_strength: 0,
};

export class Compare extends View {
  actionLabel = "Write both";

  constructor(app) {
    super(app);
    this.editors = PANE_NAMES.map((name, side) => {
      const editor = this.makeEditor(name, (text) => ({ ...this.state, panes: this.state.panes.with(side, text) }));
      const keep = button("Go on in Write", () => {
        const { opening, isInstruction } = this.state.asked;
        app.add("write", { notes: "", text: toBlocks([...typed(isInstruction ? "" : opening), ...editor.blocks.flat()]) });
      });
      find("#panes").append(make("article", { className: "sheet" }, make("h2", {}, name), editor.element, keep));
      return editor;
    });
    this.bindField("#opening", "opening");
    find("#instruct").onchange = ({ target }) => app.change({ ...this.state, isInstruction: target.checked }, { cause: "switched" });
  }

  get canRetry() {
    return this.state.asked.seed !== null;
  }

  show(isBusy) {
    super.show(isBusy);
    const { isInstruction, asked, panes } = this.state;
    Object.assign(find("#instruct"), { checked: isInstruction, disabled: isBusy });
    setText("#pair-seed", asked.seed === null ? "" : `${isBusy ? "" : likeness(panes)} Both are from seed ${asked.seed}. Retry uses it again.`.trim());
    this.editors.forEach((editor, side) => {
      editor.show(panes[side], isBusy);
      editor.element.nextSibling.hidden = !panes[side].length;
    });
  }

  start(seed) {
    const { opening, isInstruction } = this.state;
    if (!opening.trim()) throw new Error("Write an opening first, for both to continue.");
    return this.#plan({ opening: opening.replace(/ +$/, ""), isInstruction, seed }, [0, 1]);
  }

  retry() {
    return this.#plan(this.state.asked, [0, 1]);
  }

  branch(editor, offset, piece) {
    return this.#plan(this.state.asked, [this.editors.indexOf(editor)], [...between(editor.blocks.flat(), 0, offset), piece]);
  }

  #plan(asked, sides, beginning = []) {
    const { state } = this;
    const text = joined(beginning);
    const messages = [{ role: "user", content: asked.opening }, ...(text ? [{ role: "assistant", content: text }] : [])];
    const prompt = asked.isInstruction ? { messages } : { prompt: asked.opening + text };
    const shown = ({ reasoning, pieces }) => toBlocks([...typed(reasoning && `(${reasoning.trim()})\n\n`), ...pieces]);
    return {
      parent: this.story.head.id,
      metadata: { cause: text ? "branched" : "wrote" },
      seed: asked.seed,
      prefixes: sides.map(() => beginning),
      stateFor: (completions) => ({ ...state, asked, panes: sides.reduce((panes, side, at) => panes.with(side, shown(completions[at])), state.panes) }),
      streams: async (fields, signal) => sides.map((side, at) => complete({ ...fields, ...(side === 0 && PLAIN), ...prompt }, signal, at)),
    };
  }
}

function likeness(panes) {
  const [one, other] = panes.map(textOf);
  if (one === other) return one ? "The two texts are the same." : "";
  const shared = one.slice(0, sharedEnds(one, other, 0)[0]).replace(/\S*$/, "").trim();
  return shared ? `They part after “${shared.split(/\s+/).slice(-4).join(" ")}”.` : "";
}
