"""Times the playground with 4,000 tokens shown: playground_bench.py URL, with a server there.

It needs the dev extra and Chromium. The model writes a passage, which is repeated to that length.
"""

import shutil
import statistics
import sys

from playwright.sync_api import Page, sync_playwright

TOKENS = 4000
REPEATS = 20
FILL = """count => {
  const key = "entropy-sampler.draft.1.write";
  const tokens = JSON.parse(localStorage.getItem(key)).filter(piece => piece.options);
  const draft = Array.from({length: count}, (_, index) => tokens[index % tokens.length]);
  localStorage.setItem(key, JSON.stringify(draft));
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
    print(f"{name:<22}{statistics.median(milliseconds):>10.0f}{max(milliseconds):>10.0f}")


def write(page: Page) -> list[float]:
    page.click("#go")
    gaps: list[float] = page.evaluate(FRAMES)
    page.wait_for_timeout(1000)
    if page.is_visible("#error"):
        sys.exit(page.inner_text("#error p"))
    return gaps


def main(url: str) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        page.get_by_label("Your text").fill("The harbour was quiet until")
        page.click("#settings summary")
        page.check("#set-ignore_eos")
        write(page)
        page.evaluate(FILL, TOKENS)
        page.reload()
        page.locator("#plots svg").wait_for()
        print(f"{'ms':<22}{'median':>10}{'longest':>10}")
        show("frame while streaming", write(page))
        page.evaluate(WATCH)
        for step in range(REPEATS):
            page.get_by_label("Your text").click(position={"x": 20 + 25 * step, "y": 900})
            page.wait_for_timeout(200)
        show("click on a token", page.evaluate("delays.splice(0)"))
        page.keyboard.type("a" * REPEATS, delay=200)
        show("key in mid-text", page.evaluate("delays.splice(0)"))


if __name__ == "__main__":
    main(sys.argv[1])
