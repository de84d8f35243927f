// DOM helpers. Text enters the page only as text nodes and properties, never as markup.

export const find = (selector) => document.querySelector(selector);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function showError(error) {
  find("#error p").textContent = error ? error.message.replace(/^[a-z](?=[a-z]* )/, (c) => c.toUpperCase()) : "";
  find("#error").hidden = !error;
}

export const button = (label, onclick, properties = {}) => make("button", { type: "button", onclick, ...properties }, label);

// Unchanged text is not set again, because a screen reader would repeat it.
export function setText(selector, text) {
  if (find(selector).textContent !== text) find(selector).textContent = text;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function formatTime(time) {
  const isToday = new Date(time).toDateString() === new Date().toDateString();
  return new Date(time).toLocaleString([], isToday ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}

// Does nothing on a touch screen, where focus would bring up the keyboard.
export function focusOn(input) {
  if (!matchMedia("(pointer: coarse)").matches) input.focus({ preventScroll: true });
}
