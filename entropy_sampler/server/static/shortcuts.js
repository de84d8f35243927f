// Keyboard shortcuts. They override a textarea's own undo and redo, which ignore generated text.

import { find } from "./dom.js";

const isStoryText = (target) => target.matches?.(".editor textarea, #notes, #message, #opening");
const isField = (target) => target.matches?.("textarea, input");

export function bindShortcuts(app) {
  document.addEventListener("keydown", (event) => {
    if (event.isComposing || find("#app").hidden || find("dialog[open]")) return;
    const action = actionFor(event, app);
    if (!action) return;
    event.preventDefault();
    action();
  });
  document.addEventListener("beforeinput", (event) => {
    const direction = { historyUndo: "undo", historyRedo: "redo" }[event.inputType];
    if (!direction || !isStoryText(event.target)) return;
    event.preventDefault();
    app[direction]();
  });
}

function actionFor({ key, target, ctrlKey, metaKey, shiftKey, altKey, repeat }, app) {
  const hasControl = (ctrlKey || metaKey) && !altKey;
  const letter = hasControl && (isStoryText(target) || !isField(target)) ? key.toLowerCase() : "";
  if (key === "Escape") return () => app.escape();
  if (key === "Enter" && altKey) {
    return () => {
      app.view.editors.find(({ input }) => input === target)?.selectAtCaret();
      find("#candidates [aria-current]")?.focus();
    };
  }
  if (key === "Enter" && (hasControl || (["message", "direction"].includes(target.id) && !shiftKey))) return () => repeat || app.start();
  if (letter === "y" || (letter === "z" && shiftKey)) return () => app.redo();
  if (letter === "z") return () => app.undo();
  if (/^Arrow(Up|Down)$/.test(key) && target.closest("#candidates")) {
    return () => target[key === "ArrowUp" ? "previousSibling" : "nextSibling"]?.focus();
  }
  return null;
}
