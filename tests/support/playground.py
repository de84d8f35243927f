"""The playground in a browser, as its tests use it."""

import json
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from support.serving import serving

DRAFT = "entropy-sampler.draft.1"
# Letters and spaces alone, so that each of the tiny model's tokens is a character.
_BANS = [token for token in range(320) if token != 32 and not 97 <= token <= 122]
# Firefox's driver cannot hold or answer a request, so the page's own fetch is wrapped.
_INTERCEPT = """reply => {
  const real = (window.realFetch ??= fetch);
  window.sent = [];
  window.fetch = (path, options) => {
    if (!path.startsWith("v1/")) return real(path, options);
    sent.push(JSON.parse(options.body));
    if (reply === "pass") return real(path, options);
    if (reply === "fail") return Promise.reject(new TypeError());
    if (reply !== "hold") return Promise.resolve(new Response(reply.body, reply));
    return new Promise((resolve, reject) => {
      window.release = () => resolve(real(path, options));
      options.signal.onabort = () => reject(options.signal.reason);
    });
  };
}"""
_EVERY_VERSION = """() => {
  document.querySelector("#show-versions").click();
  const older = document.querySelector("#older");
  while (!older.hidden) older.click();
  const shown = [...document.querySelectorAll("#version-list button")].map(row => {
    row.click();
    const parts = [...document.querySelector("#preview").childNodes];
    return parts.filter(part => part.nodeName !== "DEL").map(part => part.textContent).join("");
  });
  document.querySelector("#versions").close();
  return shown;
}"""

expect.set_options(timeout=20_000)


@contextmanager
def letter_server(model, *flags, stories=None):
    biases = [word for token in _BANS for word in ("--logit-bias", f"{token}=-100")]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        stories = stories or Path(folder, "stories")
        usual = ("-n", 30, "--seed", 1, "-t", 1, "--stories", stories)
        with serving(model.path, *usual, *biases, *flags) as server:
            server.stories = stories
            yield server


class Tab:
    """The playground in one browser tab."""

    def __init__(self, page, server, faults):
        self.page, self.server, self._faults = page, server, faults
        self.editor = page.get_by_label("Your text")
        self.error = page.locator("#error")
        self.status = page.locator("#status")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: server.url in r.url or faults.append(r.url))

    @property
    def text(self):
        return self.editor.input_value()

    def open(self):
        self.page.goto(self.server.url)
        expect(self.page.locator("#go")).to_be_visible()
        return self

    def reload(self):
        self.page.reload()
        expect(self.page.locator("#go")).to_be_visible()

    def new_tab(self):
        return Tab(self.page.context.new_page(), self.server, self._faults).open()

    def open_with_draft(self, **parts):
        self.page.goto(f"{self.server.url}/static/icon.svg")
        self.page.evaluate("sessionStorage.clear(), localStorage.clear()")
        for name, state in parts.items():
            pair = [f"{DRAFT}.{name}", json.dumps(state)]
            self.page.evaluate("pair => localStorage.setItem(...pair)", pair)
        self.open()

    def mode(self, kind):
        self.page.click(f"[data-mode={kind}]")
        expect(self.page.locator(f"[data-mode={kind}]")).to_have_attribute("aria-pressed", "true")

    def press(self, button):
        """Clicks it, and waits for the model if that starts it."""
        (self.page.locator(button) if isinstance(button, str) else button).click()
        self.finish()

    def finish(self):
        expect(self.page.locator("#go")).not_to_have_text("Stop", timeout=60_000)

    def write(self, text="Once"):
        self.editor.fill(text)
        self.page.keyboard.press("Control+Enter")
        self.finish()
        return self.text

    def send(self, message):
        self.page.fill("#message", message)
        self.page.keyboard.press("Enter")
        self.finish()

    def turns(self):
        return self.page.locator("#messages textarea").evaluate_all("all => all.map(e => e.value)")

    def select(self, start, end=None):
        self.editor.focus()
        self.editor.evaluate("(e, at) => e.setSelectionRange(...at)", [start, end or start])

    def set(self, **values):
        self.page.click("#show-settings")
        for name, value in values.items():
            self.enter(name, value)
        self.page.keyboard.press("Escape")

    def enter(self, name, value):
        """By keys, since Firefox's driver adds to what a box for numbers holds."""
        self.page.locator(f"#set-{name}").press("Control+a")
        self.page.keyboard.type(str(value))

    def click_token(self, index, scope="#write"):
        token = self.page.locator(f"{scope} .token > span").nth(index)
        box = token.bounding_box()
        self.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    def intercept(self, reply):
        """`reply` is pass, fail, hold, or a response's status and body."""
        self.page.evaluate(_INTERCEPT, reply)

    def answer_with(self, *events):
        self.intercept({"body": "".join(f"data: {json.dumps(event)}\n\n" for event in events)})

    def versions(self):
        """The text of every version, as the view of them shows it."""
        return self.page.evaluate(_EVERY_VERSION)

    def download(self, button):
        """The name and the text of the file that the button offers."""
        self.page.evaluate("""() => {
          URL.createObjectURL = blob => ((window.offered = blob), "#");
          HTMLAnchorElement.prototype.click = function () { window.offeredAs = this.download; };
          window.offeredAs = null;
        }""")
        self.page.click(button)
        for _ in range(200):
            if name := self.page.evaluate("window.offeredAs"):
                return name, self.page.evaluate("offered.text()")
            self.page.wait_for_timeout(50)
        raise AssertionError("no file was offered")

    def settle(self):
        """Waits until the server has the tab's changes, and the tab those from elsewhere."""
        self.page.evaluate("""async () => {
          const real = window.fetch;
          let idle = 0;
          await new Promise(resolve => {
            window.fetch = async (path, options) => {
              const response = await real(path, options);
              if (path.endsWith("stories")) {
                const {records, text} = JSON.parse(options.body);
                if (!records.length && !text && ++idle == 2) resolve();
                else dispatchEvent(new Event("focus"));
              }
              return response;
            };
            dispatchEvent(new Event("focus"));
          });
          window.fetch = real;
        }""")

    def upload(self, field, path):
        self.page.click("#show-stories")
        self.page.set_input_files(field, path)


@contextmanager
def fresh_tab(browser, server, *, keeps_stories=False):
    """A tab with empty storage. Fails on script errors, CSP violations and requests elsewhere."""
    if server.stories.exists() and not keeps_stories:
        server.stories.rename(server.stories.with_name(secrets.token_hex(4)))
    context, faults = browser.new_context(viewport={"width": 1280, "height": 800}), []
    try:
        yield Tab(context.new_page(), server, faults)
    finally:
        context.close()
    assert faults == []
