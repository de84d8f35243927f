// The page's keys. Undo and Redo replace a textarea's own, which knows nothing of the model's text.

import { find } from "./dom.js";

const isStoryText = (target) => target.matches?.(".passage textarea, #notes, #message, #opening");
const isField = (target) => target.matches?.("textarea, input");

export function listenForKeys(desk) {
  document.addEventListener("keydown", (event) => {
    if (event.isComposing || find("#desk").hidden || find("dialog[open]")) return;
    const action = actionFor(event, desk);
    if (!action) return;
    event.preventDefault();
    action();
  });
  document.addEventListener("beforeinput", (event) => {
    const direction = { historyUndo: "undo", historyRedo: "redo" }[event.inputType];
    if (!direction || !isStoryText(event.target)) return;
    event.preventDefault();
    desk[direction]();
  });
}

function actionFor({ key, target, ctrlKey, metaKey, shiftKey, altKey, repeat }, desk) {
  const hasControl = (ctrlKey || metaKey) && !altKey;
  const letter = hasControl && (isStoryText(target) || !isField(target)) ? key.toLowerCase() : "";
  if (key === "Escape") return () => desk.escape();
  if (key === "Enter" && altKey) {
    return () => {
      desk.view.passages.find(({ input }) => input === target)?.selectAtCaret();
      find("#candidates [aria-current]")?.focus();
    };
  }
  if (key === "Enter" && (hasControl || (target.id === "message" && !shiftKey))) return () => repeat || desk.start();
  if (letter === "y" || (letter === "z" && shiftKey)) return () => desk.redo();
  if (letter === "z") return () => desk.undo();
  if (/^Arrow(Up|Down)$/.test(key) && target.closest("#candidates")) {
    return () => target[key === "ArrowUp" ? "previousSibling" : "nextSibling"]?.focus();
  }
  return null;
}
