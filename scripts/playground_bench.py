"""Times the playground on a long story: playground_bench.py URL [chromium|firefox].

It needs the dev extra, that browser, and a server with an empty --stories folder.
 The model writes a passage, which is repeated, with its
sampling data, among typed paragraphs until there are 100,000 words.
"""

import shutil
import statistics
import sys
import time

from playwright.sync_api import Page, sync_playwright

WORDS = 100_000
REPEATS = 30
FILL = """async count => {
  const {StoryStore} = await import("./static/story-store.js");
  const {joined, toBlocks} = await import("./static/blocks.js");
  const store = new StoryStore({reported() {}, shown() {}, listChanged() {}});
  await store.sync.open();
  const story = await store.load(store.list()[0].id);
  const tokens = story.state.text.flat().filter(piece => piece.options);
  const pair = () => [...structuredClone(tokens), {text: `\\n\\n${joined(tokens)}\\n\\n`}];
  const length = Math.ceil(count / joined(pair()).trim().split(/\\s+/).length);
  store.add("write", {notes: "", text: toBlocks(Array.from({length}, pair).flat())});
  while (store.sync.unsaved.size) await store.sync.send();
}"""
# From an input's own time stamp to the end of the frame after it.
WATCH = """() => {
  window.delays = [];
  const note = event => requestAnimationFrame(() => setTimeout(
    () => delays.push(performance.now() - event.timeStamp)));
  for (const kind of ["keydown", "pointerup"]) addEventListener(kind, note, true);
}"""
FRAMES = """() => new Promise(resolve => {
  const gaps = [];
  let last = null;
  const tick = now => {
    const status = document.querySelector("#status").textContent;
    if (status === "Writing…") { if (last) gaps.push(now - last); last = now; }
    status.endsWith("…") ? requestAnimationFrame(tick) : resolve(gaps);
  };
  requestAnimationFrame(tick);
})"""


def show(name: str, milliseconds: list[float]) -> None:
    print(f"{name:<24}{statistics.median(milliseconds):>10.0f}{max(milliseconds):>10.0f}")


def write(page: Page) -> list[float]:
    page.click("#go")
    gaps: list[float] = page.evaluate(FRAMES)
    page.wait_for_timeout(1000)
    if page.is_visible("#error"):
        sys.exit(page.inner_text("#error p"))
    return gaps


def time_typing(page: Page, name: str) -> None:
    page.keyboard.type("the " * (REPEATS // 4), delay=150)
    page.wait_for_timeout(300)
    show(name, page.evaluate("delays.splice(0)"))


def main(url: str, browser_name: str = "chromium") -> None:
    with sync_playwright() as playwright:
        program = shutil.which(browser_name)
        if browser_name == "chromium":
            browser = playwright.chromium.launch(executable_path=program)
        else:
            browser = playwright.firefox.launch(executable_path=program, channel="moz-firefox")
        page = browser.new_context().new_page()
        page.goto(url)
        page.get_by_label("Your text").fill("The harbour was quiet until")
        page.click("#show-settings")
        page.check("#set-ignore_eos")
        page.keyboard.press("Escape")
        write(page)
        print(f"{'ms':<24}{'median':>10}{'longest':>10}")
        page.evaluate(WATCH)
        time_typing(page, "key, in 100 words")
        page.evaluate(FILL, WORDS)
        page.close()

        page, started = page.context.new_page(), time.perf_counter()
        page.goto(url)
        page.locator("#write .token").first.wait_for(state="attached")
        show("opening the story", [(time.perf_counter() - started) * 1000])
        show("frame while streaming", write(page))
        page.evaluate("main => main.scrollTop /= 2", page.query_selector("main"))
        page.wait_for_timeout(500)
        page.evaluate(WATCH)
        for step in range(REPEATS):
            page.mouse.click(400 + 15 * step, 150 + 10 * step)
            page.wait_for_timeout(200)
        show("click in mid-text", page.evaluate("delays.splice(0)"))
        time_typing(page, "key in mid-text")


if __name__ == "__main__":
    main(*sys.argv[1:3])
