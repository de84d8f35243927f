// The panel that lists the selected token's candidates.

import { find, make } from "./dom.js";

// `branch(option)` is called when a candidate is picked. With no piece, the panel closes.
export function inspect(piece, branch) {
  find("#inspector").hidden = !piece;
  if (!piece) return;
  find("#inspector-note").textContent = describe(piece);
  const heading = ["word", "likely", "open"].map((text) => make("span", {}, text));
  heading[1].title = "p: the model's probability";
  heading[2].title = "H: the future entropy. A dash means that the draw did not need it";
  const rows = piece.options.map((_, option) => row(piece, option, branch));
  find("#candidates").replaceChildren(make("div", {}, ...heading), ...rows);
}

function describe(piece) {
  if (!isWhole(piece)) return "This is part of a character or a stop string, so it cannot branch.";
  if (piece.options.length === 1) return "No other word passed the filters here.";
  const [chosen, plain] = [piece.chosen, piece.plain].map((at) => visible(piece.options[at][0]));
  let choice = "";
  if (piece.isPicked) choice = `You picked “${chosen}”.`;
  else if (piece.chosen !== piece.plain) choice = `Look-ahead chose “${chosen}” over “${plain}”.`;
  return `${choice} The draw is by chance, weighted by both columns. Pick a word to branch from it.`;
}

function row(piece, option, branch) {
  const [text, p, measured] = piece.options[option];
  const isChosen = option === piece.chosen;
  const h = isChosen ? piece.h : measured;
  const tag = isChosen ? "chosen" : option === piece.plain ? "plain pick" : "";
  const percent = p < 0.01 ? "<1%" : `${Math.round(p * 100)}%`;
  return make(
    "button",
    {
      type: "button",
      disabled: !isWhole(piece) || text.includes("\ufffd"),
      ariaCurrent: isChosen ? "true" : null,
      ariaLabel: `${visible(text)}, ${percent} likely, future entropy ${h?.toFixed(2) ?? "not measured"} ${tag}`,
      onclick: () => branch(option),
    },
    make("span", { className: "word" }, make("bdi", {}, visible(text)), make("small", {}, tag)),
    share("p", p, percent),
    share("h", h ?? 0, h?.toFixed(2) ?? "–"),
  );
}

function share(column, value, label) {
  const cell = make("span", { className: `share ${column}` }, label);
  cell.style.setProperty("--share", `${value * 100}%`);
  return cell;
}

// False if a character spans several tokens, or a stop string cut the token short.
const isWhole = ({ text, options, chosen }) => text === options[chosen][0].replaceAll("\r", "");

const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").trim() || "␣";
