// Gets past the API key, if there is one, and starts the page.

import { KeyError, ask, hasKey, setKey } from "./api.js";
import { Desk } from "./desk.js";
import { find, showError } from "./dom.js";

let desk = null;

function fail(error) {
  const needsKey = error instanceof KeyError;
  showError(needsKey && !hasKey() ? null : error);
  if (needsKey) {
    find("#desk").hidden = find("#tools").hidden = true;
    find("#key").hidden = false;
    find("#key-input").select();
  }
}

async function open() {
  const setup = await ask("playground/setup");
  showError(null);
  find("#model").textContent = setup.model;
  desk ??= await Desk.open(setup, fail);
  find("#key").hidden = true;
  find("#desk").hidden = find("#tools").hidden = false;
  desk.resume();
}

find("#error button").onclick = () => showError(null);
find("#key").onsubmit = (event) => {
  event.preventDefault();
  setKey(find("#key-input").value);
  open().catch(fail);
};
open().catch(fail);
