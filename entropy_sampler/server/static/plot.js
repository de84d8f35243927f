// Plots future entropy and alpha over an editor's tokens.

import { lengthOf } from "./blocks.js";
import { make } from "./dom.js";

const SIZE = 1000;
const MARGIN = 30;
const MAX_TOKENS = 400;

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// The tokens around the selected one, or else the last ones, each as {piece, start}.
function tokensOf({ blocks, token }) {
  const tokens = [];
  let start = lengthOf(blocks);
  const hasEnough = () => tokens.length >= MAX_TOKENS && !(token && tokens.at(-MAX_TOKENS / 2).start > token.start);
  for (let at = blocks.length - 1; at >= 0 && !hasEnough(); at--) {
    for (const piece of blocks[at].toReversed()) {
      start -= piece.text.length;
      if (piece.options && !hasEnough()) tokens.push({ piece, start });
    }
  }
  return tokens.slice(-MAX_TOKENS).reverse();
}

// Returns null if there is nothing to plot.
export function plot(editor) {
  const tokens = tokensOf(editor);
  const entropies = tokens.map(({ piece }) => piece.h);
  if (tokens.length < 2 || average(entropies) === null) return null;
  const x = (rank) => ((rank / (tokens.length - 1)) * SIZE).toFixed(1);
  const y = (value) => Math.round(SIZE - MARGIN - value * (SIZE - 2 * MARGIN));
  // Each point is the mean of the values within `reach` of it.
  const line = (name, values, reach = 0) => {
    const means = values.map((_, rank) => average(values.slice(Math.max(0, rank - reach), rank + reach + 1)));
    const points = means.flatMap((mean, rank) => (mean === null ? [] : `${x(rank)} ${y(mean)}`));
    return shape("path", { class: name, d: `M${points.join("L")}` });
  };
  const alphas = tokens.map(({ piece }) => (piece.alpha + 1) / 2);

  const summary = `future entropy (mean ${average(entropies).toFixed(2)})`;
  const chart = shape("svg", {
    viewBox: `0 0 ${SIZE} ${SIZE}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `Alpha and ${summary} along ${tokens.length} tokens`,
  });
  chart.append(line("entropy", entropies), line("trend", entropies, 3), line("alpha", alphas));
  const selected = tokens.findIndex(({ start }) => start === editor.token?.start);
  if (selected >= 0) chart.append(shape("path", { class: "marker", d: `M${x(selected)} 0V${SIZE}` }));
  chart.onclick = (event) => {
    const box = chart.getBoundingClientRect();
    editor.select(tokens[Math.round(((event.clientX - box.left) / box.width) * (tokens.length - 1))]);
  };
  const axis = (...labels) => make("div", { ariaHidden: "true" }, ...labels.map((text) => make("span", {}, text)));
  const caption = make("figcaption", {}, make("span", {}, `━ ${summary}`), make("span", {}, "┅ alpha"));
  return make("figure", {}, caption, make("div", { className: "chart" }, axis("1", "0"), chart, axis("1", "0", "−1")));
}

function average(values) {
  const known = values.filter((value) => value !== null);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}
