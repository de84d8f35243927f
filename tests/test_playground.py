"""The playground, in Chromium, against a real server."""

import dataclasses
import json
import random
import re

import pytest
from playwright.sync_api import expect
from support.serving import serving

from entropy_sampler.presets import build_settings
from entropy_sampler.settings import Settings

KEY = "sésame"
AUTHORISED = {"Authorization": f"Bearer {KEY}".encode()}
DRAFT = "entropy-sampler.draft.1"
# Letters and spaces alone, so that each of the tiny model's tokens is a character.
BANS = [t for t in range(320) if t != 32 and not 97 <= t <= 122]


@pytest.fixture(scope="module")
def server(tiny):
    biases = [word for token in BANS for word in ("--logit-bias", f"{token}=-100")]
    with serving(tiny.path, "--api-key", KEY, "-n", 30, "--seed", 1, "-t", 1, *biases) as started:
        yield started


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context()


@pytest.fixture
def page(context, server):
    """Every test also checks for script errors, breaches of the policy, and other hosts."""
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda m: "Failed to load resource" in m.text or faults.append(m.text))
    page.on("request", lambda r: server.url in r.url or faults.append(r.url))
    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Your text")).to_be_focused()
    yield page
    page.goto(f"{server.url}/health")
    page.evaluate("localStorage.clear()")
    page.close()
    assert faults == []


def finish(page):
    expect(page.locator("#go")).not_to_have_text("Stop", timeout=60_000)


def write(page, text="Once "):
    page.get_by_label("Your text").fill(text)
    page.keyboard.press("Control+Enter")
    finish(page)
    return page.get_by_label("Your text").input_value()


def served(server, route="/v1/completions", **body):
    return server.send(route, {**body, "return_steps": True}, headers=AUTHORISED).json()["choices"][
        0
    ]


def click_token(page, scope, index):
    box = page.locator(f"{scope} .token").nth(index).bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def open_with(page, server, draft):
    page.goto(f"{server.url}/health")
    for name, state in draft.items():
        page.evaluate(
            "pair => localStorage.setItem(...pair)", [f"{DRAFT}.{name}", json.dumps(state)]
        )
    page.goto(server.url)
    expect(page.get_by_label("Your text")).to_be_focused()


def test_only_the_files_need_no_key(server):
    policy = server.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert server.get("/static/main.js").headers["content-type"].startswith("text/javascript")
    assert server.get("/playground/setup").status_code == 401
    assert server.get("/static/%2e%2e/app.py", headers=AUTHORISED).status_code == 404


def test_write_inspect_branch_and_undo(page, server):
    reply = served(server, prompt="Once")
    assert write(page) == "Once" + reply["text"]
    steps = reply["steps"]
    expect(page.locator("#write .token .changed")).to_have_count(
        sum(step["token_id"] != step["plain_token_id"] for step in steps)
    )
    at = next(
        n
        for n in range(5, 29)
        if len(steps[n]["candidates"]) > 1 and not steps[n]["is_gated"] and reply["text"][n] != " "
    )
    (chosen,) = (c for c in steps[at]["candidates"] if c["id"] == steps[at]["token_id"])
    tint = f"h{int(chosen['future_entropy'] * 5)}"
    expect(page.locator("#write .token span").nth(at)).to_have_class(re.compile(tint))
    expect(page.locator("#plots path")).to_have_count(3)

    click_token(page, "#write", at)
    expect(page.locator("#candidates [aria-current]")).to_contain_text(chosen["text"])
    page.locator("#candidates button:not([aria-current])").first.click()
    finish(page)
    other = next(c["text"] for c in steps[at]["candidates"] if c is not chosen)
    stem = "Once" + reply["text"][:at] + other
    expect(page.get_by_label("Your text")).to_have_value(stem + served(server, prompt=stem)["text"])
    page.click("#undo")
    expect(page.get_by_label("Your text")).to_have_value("Once" + reply["text"])


def test_retry_undo_and_redo_lose_no_typing(page):
    editor, first = page.get_by_label("Your text"), write(page)
    page.fill("#set-seed", "2")
    page.click("#retry")
    finish(page)
    second = editor.input_value()
    assert (second[:4], len(second) == len(first), second != first) == ("Once", True, True)
    editor.press("Control+End")
    editor.press_sequentially(" MINE")
    expect(page.locator("#retry")).to_be_disabled()
    click_token(page, "#write", next(n for n in range(30) if second[4 + n] != " "))
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.locator("#candidates button").first.click()
    for button, text in (
        ("undo", second),
        ("undo", first),
        ("redo", second),
        ("redo", f"{second} MINE"),
    ):
        page.click(f"#{button}")
        expect(editor).to_have_value(text)


def test_a_second_tab_loses_nothing_while_the_first_writes(page, context, server):
    held = []
    page.route("**/v1/*", lambda route: held.append(route))
    page.get_by_label("Your text").fill("Once")
    page.click("#go")
    with page.expect_popup() as popup:  # It inherits the key.
        page.evaluate("void window.open(location.href)")
    other = popup.value
    other.click("[data-mode=chat]")
    other.get_by_label("Your message").fill("Mine")
    expect(page.locator("#message")).to_have_value("Mine")
    held[0].continue_()
    finish(page)
    expect(other.locator("#write textarea")).to_have_value(
        page.get_by_label("Your text").input_value()
    )
    expect(other.get_by_label("Your message")).to_have_value("Mine")
    other.close()


def test_edits_keep_the_tints_in_step_and_the_draft_survives_a_reload(page):
    write(page)
    editor, chance = page.get_by_label("Your text"), random.Random(0)
    for _ in range(6):
        start = chance.randrange(len(editor.input_value()))
        editor.evaluate(
            "(e, at) => e.setSelectionRange(...at)", [start, start + chance.randrange(3)]
        )
        page.keyboard.press(chance.choice(["a", "Backspace", "Enter", "Delete"]))
        assert page.locator("#write .tints").text_content() == editor.input_value()
    text, tokens = editor.input_value(), page.locator(".token").count()
    assert 18 <= tokens < 30
    page.fill("#set-alpha", "0.35")
    page.reload()
    expect(editor).to_have_value(text)
    expect(page.locator(".token")).to_have_count(tokens)
    expect(page.get_by_label("Alpha slider")).to_have_value("0.35")


def test_by_keyboard_alone_and_stopping(page, server):
    text = write(page)
    page.keyboard.press("Control+End")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Alt+Enter")
    expect(page.locator("#candidates [aria-current]")).to_be_focused()
    page.fill("#set-max_tokens", "-1")
    page.locator("#candidates [aria-current]").press("Enter")
    expect(page.locator("#status")).to_have_text("Writing…")
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_contain_text("stopped")
    assert page.get_by_label("Your text").input_value().startswith(text[:-1])
    expect(page.get_by_label("Your text")).to_be_focused()


def test_chat_and_compare(page, server):
    page.click("[data-mode=chat]")
    messages = []
    for text in ("One", "Two"):
        page.get_by_label("Your message").fill(text)
        page.keyboard.press("Enter")
        finish(page)
        messages.append({"role": "user", "content": text})
        reply = served(server, "/v1/chat/completions", messages=messages)["message"]["content"]
        messages.append({"role": "assistant", "content": reply})
        expect(page.get_by_label("Model", exact=True).last).to_have_value(reply)
    page.click("#undo")
    expect(page.locator("#messages article")).to_have_count(2)

    page.click("[data-mode=compare]")
    page.fill("#opening", "Once")
    page.fill("#set-seed", "-1")
    page.click("#go")
    finish(page)
    seed = int(re.search(r"seed (\d+)", page.inner_text("#status"))[1])
    for name, preset in (("Plain sampling", "plain"), ("Look-ahead", "default")):
        text = served(server, prompt="Once", seed=seed, model=preset)["text"]
        expect(page.get_by_label(name, exact=True)).to_have_value(text)
    expect(page.locator("#plots figure")).to_have_count(2)


def test_every_setting_has_a_control_and_exports(page):
    names = {f"set-{field.name}" for field in dataclasses.fields(Settings)}
    assert set(page.locator("[id^=set-]").evaluate_all("all => all.map(e => e.id)")) == names
    page.select_option("#preset", "article")
    expect(page.locator("#set-min_p")).to_have_value("0")
    page.click("#settings summary")
    for name, value in {"alpha": "0.5", "stop": "a\\nb\nc", "logit_bias": "7=-2"}.items():
        page.fill(f"#set-{name}", value)
    with page.expect_download() as download:
        page.click("#export")
    changes = {"alpha": 0.5, "stop": ["a\nb", "c"], "logit_bias": {7: -2}}
    assert build_settings(download.value.path(), {}) == build_settings("article", changes)


def test_errors_show_in_the_page_and_cost_no_text(page):
    error = page.get_by_role("alert")
    assert write(page, "word " * 2500) == "word " * 2500
    expect(error).to_contain_text("the context holds")
    page.fill("#set-alpha", "7")
    write(page)
    expect(error).to_contain_text("number from -1 to 1")
    page.fill("#set-alpha", "0")
    page.route("**/v1/*", lambda route: route.abort())
    write(page)
    expect(error).to_contain_text("cannot be reached")
    page.route("**/v1/*", lambda route: route.fulfill(status=401))
    write(page)
    expect(error).to_contain_text("did not accept that API key")
    expect(page.get_by_label("API key")).to_be_focused()


def test_a_models_markup_stays_text_at_phone_width_in_the_dark(page):
    hostile = '<img src=x onerror="alert(1)"><b>' + "long" * 30
    candidates = [{"id": 1, "text": hostile, "p": 1, "future_entropy": 0.5}]
    step = {"token_id": 1, "plain_token_id": 1, "alpha": 0, "candidates": candidates}
    events = [{"choices": [{"text": hostile, "steps": [step]}]}, {"error": {"message": hostile}}]
    page.route(
        "**/v1/*", lambda r: r.fulfill(body="".join(f"data: {json.dumps(e)}\n\n" for e in events))
    )
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    assert write(page) == "Once" + hostile
    click_token(page, "#write", 0)
    for place in ("#candidates", "#error"):
        expect(page.locator(place)).to_contain_text(hostile)
    expect(page.locator("#candidates")).to_be_in_viewport()
    assert (page.locator("img").count(), page.locator("b").count()) == (1, 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_a_draft_of_format_1_opens_and_a_damaged_one_is_kept(page, server):
    token = {
        "text": " b",
        "alpha": 0,
        "h": 0.9,
        "chosen": 0,
        "plain": 0,
        "options": [[" b", 1, 0.9]],
    }
    draft = {"mode": "write", "isTinted": True, "write": [{"text": "a"}, token], "message": "Hi"}
    draft["settings"] = {"preset": "wave", "changes": {"alpha": 0.5}}
    draft["chat"] = {"system": "S", "turns": [{"role": "assistant", "pieces": [token]}]}
    asked = {"opening": "O", "isInstruction": False}
    draft["compare"] = {**asked, "asked": asked, "panes": [[], [token]]}
    open_with(page, server, draft)
    values = {"#write textarea": "a b", "#system": "S", "#message": "Hi", "#opening": "O"}
    values |= {"#messages textarea": " b", "#preset": "wave", "#set-alpha": "0.5"}
    for place, value in values.items():
        expect(page.locator(place)).to_have_value(value)

    open_with(page, server, {"write": 3})
    expect(page.get_by_role("alert")).to_contain_text("damaged")
    expect(page.locator("#system")).to_have_value("S")
    assert page.evaluate(f"localStorage['{DRAFT}.write.damaged']") == "3"


def test_a_long_text_is_tinted_where_it_is_looked_at(page, server):
    words = [f" w{number}" for number in range(4000)]
    facts = {"alpha": 0, "h": 0.5, "chosen": 0, "plain": 0}
    open_with(
        page, server, {"write": [{"text": w, "options": [[w, 1, 0.5]], **facts} for w in words]}
    )
    page.locator("#plots").scroll_into_view_if_needed()
    word = page.locator(".token", has_text="w3990")
    box = word.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#candidates [aria-current]")).to_contain_text("w3990")
    assert page.locator(".token").count() < 1000
    assert page.locator("#write .tints").text_content() == "".join(words)
    heights = page.locator("#write textarea").evaluate("e => [e.scrollHeight, e.clientHeight]")
    assert heights[0] <= heights[1] + 1  # The two layers wrap alike.
