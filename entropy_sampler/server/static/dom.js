// Text enters the page only as text nodes and properties, never as markup.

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

// A paragraph that has not changed keeps its node, so a screen reader does not say it again.
export function setText(selector, text) {
  if (find(selector).textContent !== text) find(selector).textContent = text;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function when(time) {
  const isToday = new Date(time).toDateString() === new Date().toDateString();
  return new Date(time).toLocaleString([], isToday ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}
