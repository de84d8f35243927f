// For each mode (Write, Chat and Compare): a story's empty state, and its conversions to plain text.

import { textOf } from "./blocks.js";

const paragraphs = (...texts) => texts.filter(Boolean).join("\n\n");

export const PANE_NAMES = ["Plain sampling", "Your settings"];
export const SPEAKERS = { user: "You", assistant: "Model" };

// `fullText` includes everything, `download` is the exported text, and `preview` titles an unnamed story.
export const MODES = {
  write: {
    noun: "story",
    empty: { notes: "", text: [] },
    fullText: ({ notes, text }) => paragraphs(notes, textOf(text)),
    download: ({ text }) => textOf(text),
    preview: ({ text }) => textOf(text.slice(0, 9)),
  },
  chat: {
    noun: "chat",
    // The notes are the system prompt, and `message` is not yet sent. A turn is {role, reasoning, text}.
    empty: { notes: "", turns: [], message: "" },
    fullText: ({ notes, turns, message }) =>
      paragraphs(notes, ...turns.flatMap(({ role, reasoning, text }) => [`## ${SPEAKERS[role]}`, quoted(reasoning), textOf(text)]), message),
    preview: ({ turns, message }) => (turns.length ? textOf(turns[0].text) : message),
  },
  compare: {
    noun: "comparison",
    // `asked` is the prompt that the panes were generated from. `opening` may have been edited since.
    empty: { opening: "", isInstruction: false, asked: { opening: "", isInstruction: false, seed: null }, panes: [[], []] },
    fullText: ({ opening, asked, panes }) =>
      paragraphs(
        opening,
        asked.opening !== opening && asked.opening,
        ...panes.flatMap((text, side) => (text.length ? [`## ${PANE_NAMES[side]}`, textOf(text)] : [])),
      ),
    preview: ({ opening }) => opening,
  },
};

function quoted(text) {
  return text && text.replace(/^/gm, "> ");
}
