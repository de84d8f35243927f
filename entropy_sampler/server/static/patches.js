// Diffs and patches JSON values. Values are never mutated, so that they can share parts.
//
// A patch is null for no change, {set}, {at, cut, put} for a string or an array, or {within},
// which has a patch for each key or index that differs. For an edit to a story's file, the server
// makes {start, end, typed}, which replaces those characters of a text in blocks.

import { splice, typed } from "./blocks.js";

const STRIDE = 2048; // Strings are compared in slices first, which the browser does far faster.

const isObject = (value) => value?.constructor === Object;
const isLowSurrogate = (text, at) => /[\udc00-\udfff]/.test(text[at] ?? "");

// The lengths of the common prefix and suffix of two strings or arrays. The two do not overlap.
export function sharedEnds(one, other, maxTail = Infinity) {
  const shorter = Math.min(one.length, other.length);
  const isText = typeof one === "string";
  const shared = (limit, slice, item) => {
    let count = 0;
    while (isText && count + STRIDE <= limit && slice(one, count) === slice(other, count)) count += STRIDE;
    while (count < limit && item(one, count) === item(other, count)) count++;
    return count;
  };
  let tail = shared(
    Math.min(shorter, maxTail),
    (text, count) => text.slice(text.length - count - STRIDE, text.length - count),
    (items, count) => items[items.length - 1 - count],
  );
  if (isText && isLowSurrogate(one, one.length - tail)) tail--;
  let head = shared(shorter - tail, (text, count) => text.slice(count, count + STRIDE), (items, count) => items[count]);
  if (isText && head && isLowSurrogate(one, head)) head--;
  return [head, tail];
}

export function diff(before, after) {
  if (before === after) return null;
  const areArrays = Array.isArray(before) && Array.isArray(after);
  if (areArrays || (typeof before === "string" && typeof after === "string")) {
    const [at, tail] = sharedEnds(before, after);
    const [cut, put] = [before.length - at - tail, after.slice(at, after.length - tail)];
    return areArrays && cut === 1 && put.length === 1 ? { within: { [at]: diff(before[at], put[0]) } } : { at, cut, put };
  }
  if (isObject(before) && isObject(after) && `${Object.keys(before)}` === `${Object.keys(after)}`) {
    const changed = Object.keys(after).filter((key) => before[key] !== after[key]);
    return { within: Object.fromEntries(changed.map((key) => [key, diff(before[key], after[key])])) };
  }
  return { set: after };
}

export function applyPatch(value, patch) {
  if (patch === null) return value;
  if ("set" in patch) return patch.set;
  if ("typed" in patch) return splice(value, patch.start, patch.end, typed(patch.typed));
  if ("put" in patch) return value.slice(0, patch.at).concat(patch.put, value.slice(patch.at + patch.cut));
  const changes = Object.entries(patch.within).map(([key, inner]) => [key, applyPatch(value[key], inner)]);
  if (!Array.isArray(value)) return { ...value, ...Object.fromEntries(changes) };
  return changes.reduce((items, [index, item]) => items.with(index, item), value);
}
