// Shows how full the context is, where a long story's window starts, and the whole prompt.

import { measure } from "./api.js";
import { find, setText } from "./dom.js";

const DELAY_MS = 1000;

export class ContextMeter {
  #timer = null;
  #latestRequest = 0;

  // `onChange()` is called after each update.
  constructor(app, onChange) {
    Object.assign(this, { app, onChange });
    find("#last-prompt").onchange = () => this.#showPrompt();
    find("#show-prompt").onclick = () => {
      Object.assign(find("#last-prompt"), { checked: Boolean(app.view.lastRequest), disabled: !app.view.lastRequest });
      find("#prompt").showModal();
      this.#showPrompt();
    };
  }

  // Debounced, because the server has to read the whole story.
  refresh(delay = DELAY_MS) {
    clearTimeout(this.#timer);
    const request = ++this.#latestRequest;
    this.#timer = setTimeout(async () => {
      const usage = await this.#measure().catch(() => null); // The next generation reports the error.
      if (request === this.#latestRequest) this.#show({ ...usage, reveal: this.app.view.markWindow?.(usage?.start ?? 0) });
    }, delay);
  }

  async #measure(body) {
    body ??= this.app.view.nextRequest(this.app.controls.fields());
    return body && measure(body);
  }

  async #showPrompt() {
    const text = find("#prompt p");
    text.textContent = "";
    const usage = this.#measure(find("#last-prompt").checked ? this.app.view.lastRequest : undefined);
    text.textContent = await usage.then((found) => found?.prompt ?? "", ({ message }) => message);
    text.scrollTop = text.scrollHeight;
  }

  #show(usage) {
    find("#context-usage").hidden = !usage?.tokens;
    if (!usage?.tokens) return;
    const [tokens, limit] = [usage.tokens, usage.limit].map((number) => number.toLocaleString("en"));
    Object.assign(find("#context-meter"), { max: usage.limit, value: usage.tokens });
    setText("#context-usage span", `${tokens} of ${limit} tokens`);
    Object.assign(find("#find-cutoff"), { hidden: !usage.reveal, onclick: usage.reveal });
    this.onChange();
  }
}
