// Future entropy and alpha along a passage's tokens.

import { lengthOf } from "./blocks.js";
import { make } from "./dom.js";

const SIZE = 1000;
const MARGIN = 30;
const MOST_TOKENS = 400;

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// The tokens around the selected one, or else the last ones, each as {piece, start}.
function tokensOf({ blocks, token }) {
  const tokens = [];
  let start = lengthOf(blocks);
  const hasEnough = () => tokens.length >= MOST_TOKENS && !(token && tokens.at(-MOST_TOKENS / 2).start > token.start);
  for (let at = blocks.length - 1; at >= 0 && !hasEnough(); at--) {
    for (const piece of blocks[at].toReversed()) {
      start -= piece.text.length;
      if (piece.options && !hasEnough()) tokens.push({ piece, start });
    }
  }
  return tokens.slice(-MOST_TOKENS).reverse();
}

// Null for a passage with no tokens to plot.
export function plot(passage) {
  const places = tokensOf(passage);
  const entropies = places.map(({ piece }) => piece.h);
  if (places.length < 2 || average(entropies) === null) return null;
  const x = (rank) => ((rank / (places.length - 1)) * SIZE).toFixed(1);
  const y = (value) => Math.round(SIZE - MARGIN - value * (SIZE - 2 * MARGIN));
  // Each point is the mean of the values within `reach` of it.
  const line = (name, values, reach = 0) => {
    const means = values.map((_, rank) => average(values.slice(Math.max(0, rank - reach), rank + reach + 1)));
    const points = means.flatMap((mean, rank) => (mean === null ? [] : `${x(rank)} ${y(mean)}`));
    return shape("path", { class: name, d: `M${points.join("L")}` });
  };
  const alphas = places.map(({ piece }) => (piece.alpha + 1) / 2);

  const summary = `future entropy (mean ${average(entropies).toFixed(2)})`;
  const chart = shape("svg", {
    viewBox: `0 0 ${SIZE} ${SIZE}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `Alpha and ${summary} along ${places.length} tokens`,
  });
  chart.append(line("entropy", entropies), line("trend", entropies, 3), line("alpha", alphas));
  const selected = places.findIndex(({ start }) => start === passage.token?.start);
  if (selected >= 0) chart.append(shape("path", { class: "marker", d: `M${x(selected)} 0V${SIZE}` }));
  chart.onclick = (event) => {
    const box = chart.getBoundingClientRect();
    passage.select(places[Math.round(((event.clientX - box.left) / box.width) * (places.length - 1))]);
  };
  const axis = (...labels) => make("div", { ariaHidden: "true" }, ...labels.map((text) => make("span", {}, text)));
  const caption = make("figcaption", {}, make("span", {}, `━ ${summary}`), make("span", {}, "┅ alpha"));
  return make("figure", {}, caption, make("div", { className: "chart" }, axis("1", "0"), chart, axis("1", "0", "−1")));
}

function average(values) {
  const known = values.filter((value) => value !== null);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}
