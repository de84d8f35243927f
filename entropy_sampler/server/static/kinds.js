// What each kind of story holds, and how that reads as plain text.

import { textOf } from "./blocks.js";

const paragraphs = (...texts) => texts.filter(Boolean).join("\n\n");

export const PANE_NAMES = ["Plain sampling", "Your settings"];
export const SPEAKERS = { user: "You", assistant: "Model" };

// `whole` has every word. `body` is what a download gets, and `opening` names a story that has no name.
export const KINDS = {
  write: {
    noun: "story",
    empty: { notes: "", text: [] },
    whole: ({ notes, text }) => paragraphs(notes, textOf(text)),
    body: ({ text }) => textOf(text),
    opening: ({ text }) => textOf(text.slice(0, 9)),
  },
  chat: {
    noun: "chat",
    // The notes are the system prompt, and `message` is not yet sent. A turn is {role, reasoning, text}.
    empty: { notes: "", turns: [], message: "" },
    whole: ({ notes, turns, message }) =>
      paragraphs(notes, ...turns.flatMap(({ role, reasoning, text }) => [`## ${SPEAKERS[role]}`, quoted(reasoning), textOf(text)]), message),
    opening: ({ turns, message }) => (turns.length ? textOf(turns[0].text) : message),
  },
  compare: {
    noun: "comparison",
    // `asked` is what the panes answer, since the opening may have been changed since.
    empty: { opening: "", isInstruction: false, asked: { opening: "", isInstruction: false, seed: null }, panes: [[], []] },
    whole: ({ opening, asked, panes }) =>
      paragraphs(
        opening,
        asked.opening !== opening && asked.opening,
        ...panes.flatMap((text, side) => (text.length ? [`## ${PANE_NAMES[side]}`, textOf(text)] : [])),
      ),
    opening: ({ opening }) => opening,
  },
};

function quoted(text) {
  return text && text.replace(/^/gm, "> ");
}
