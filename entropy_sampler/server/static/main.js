// The entry point: asks for the API key if the server needs one, and starts the app.

import { KeyError, fetchJson, hasKey, setKey } from "./api.js";
import { App } from "./app.js";
import { find, showError } from "./dom.js";

let app = null;

function fail(error) {
  const needsKey = error instanceof KeyError;
  showError(needsKey && !hasKey() ? null : error);
  if (needsKey) {
    find("#app").hidden = find("#tools").hidden = true;
    find("#key").hidden = false;
    find("#key-input").select();
  }
}

async function open() {
  const setup = await fetchJson("playground/setup");
  showError(null);
  find("#model").textContent = setup.model;
  app ??= await App.open(setup, fail);
  find("#key").hidden = true;
  find("#app").hidden = find("#tools").hidden = false;
  app.resume();
}

find("#error button").onclick = () => showError(null);
find("#key").onsubmit = (event) => {
  event.preventDefault();
  setKey(find("#key-input").value);
  open().catch(fail);
};
open().catch(fail);
