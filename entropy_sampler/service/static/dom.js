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
