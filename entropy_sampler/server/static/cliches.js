// Finds clichés: the overused words and phrases that the model's profile lists.

// As on the server, a character counts as a word in scripts without spaces.
const WORDS = /[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]|[\p{L}\p{N}\p{M}]+/gu;

let entries = new Set();
let maxWords = 0;

export function setCliches(phrases) {
  entries = new Set(phrases);
  maxWords = phrases.reduce((most, phrase) => Math.max(most, phrase.split(" ").length), 0);
}

// The [start, end] of each cliché in `text`, in order and without overlaps.
export function clicheSpans(text) {
  const words = [...text.matchAll(WORDS)];
  const folded = words.map(([word]) => word.replace(/[İı]/g, "i").toLowerCase());
  const spans = [];
  for (let first = 0; first < words.length; first++) {
    for (let last = Math.min(first + maxWords, words.length) - 1; last >= first; last--) {
      if (!entries.has(folded.slice(first, last + 1).join(" "))) continue;
      spans.push([words[first].index, words[last].index + words[last][0].length]);
      first = last;
    }
  }
  return spans;
}
