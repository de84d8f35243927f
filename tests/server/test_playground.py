"""The playground's views, in each browser, against a real server."""

import dataclasses
import random
import re

import pytest
from playwright.sync_api import expect
from support.desk import fresh_desk, letter_server
from support.serving import assert_error

from entropy_sampler.config.presets import build_settings
from entropy_sampler.config.settings import Settings

KEY = "sésame"
CONTEXT = 512
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny):
    with letter_server(tiny, "-c", CONTEXT) as started:
        yield started


@pytest.fixture
def desk(each_browser, server):
    with fresh_desk(each_browser, server) as opened:
        yield opened.open()


def served(server, route="/v1/completions", **body):
    return server.post(route, **body, return_steps=True)["choices"][0]


def token(text, /, **fields):
    candidates = [{"id": 1, "text": text, "p": 1, "future_entropy": 0.5}]
    step = {"token_id": 1, "plain_token_id": 1, "alpha": 0, "candidates": candidates}
    return {"choices": [{"text": text, "steps": [step], **fields}]}


def ending(cause, **fields):
    return {"choices": [{"text": "", "steps": [], "finish_cause": cause, **fields}]}


def test_only_the_files_need_no_key(each_browser, tiny):
    with letter_server(tiny, "--api-key", KEY) as server, fresh_desk(each_browser, server) as desk:
        policy = server.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        assert server.get("/static/main.js").headers["content-type"].startswith("text/javascript")
        assert server.get("/playground/setup").status_code == 401
        authorised = {"Authorization": f"Bearer {KEY}".encode()}
        assert server.get("/static/%2e%2e/app.py", headers=authorised).status_code == 404

        desk.page.goto(server.url)
        desk.page.get_by_label("API key").fill(KEY)
        desk.page.keyboard.press("Enter")
        expect(desk.editor).to_be_focused()
        assert len(desk.write()) == 34
        desk.intercept({"status": 401, "body": ""})
        desk.page.click("#go")
        expect(desk.error).to_contain_text("did not accept that API key")
        expect(desk.page.get_by_label("API key")).to_be_focused()


def test_the_first_screen_has_one_button_and_four_controls(desk):
    expect(desk.editor).to_be_focused()
    expect(desk.page.locator("#desk button:visible")).to_have_text(["Continue"])
    labels = desk.page.locator("#desk label:visible")
    expect(labels).to_have_text(["Preset", "Length", "Openness", "Randomness"])


def test_write_inspect_branch_and_undo(desk, server):
    page, reply = desk.page, served(server, prompt="Once")
    assert desk.write() == "Once" + reply["text"]
    expect(desk.status).to_contain_text("reached the length")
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
    expect(page.locator("#write .token > span").nth(at)).to_have_class(re.compile(tint))
    page.click("#show-key")
    expect(page.locator("#plots path")).to_have_count(3)

    desk.click_token(at)
    expect(page.locator("#candidates [aria-current]")).to_contain_text(chosen["text"])
    desk.press(page.locator("#candidates button:not([aria-current])").first)
    other = next(c["text"] for c in steps[at]["candidates"] if c is not chosen)
    stem = "Once" + reply["text"][:at] + other
    branched = stem + served(server, prompt=stem)["text"]
    expect(desk.editor).to_have_value(branched)
    for keys, text in (
        ("Control+z", "Once" + reply["text"]),
        ("Control+Shift+z", branched),
        ("Control+z", "Once" + reply["text"]),
        ("Control+y", branched),
    ):
        page.keyboard.press(keys)
        expect(desk.editor).to_have_value(text)


def test_edits_keep_the_tints_in_step_and_a_reload_keeps_the_caret(desk):
    page, chance = desk.page, random.Random(0)
    desk.write()
    for _ in range(12):
        start = chance.randrange(len(desk.text))
        desk.select(start, start + chance.randrange(2))
        page.keyboard.press(chance.choice(["a", "Backspace", "Enter", "Delete"]))
        assert page.locator("#write .tints").text_content() == desk.text
    page.wait_for_timeout(200)
    text, tokens = desk.text, page.locator(".token").count()
    assert 18 <= tokens < 30
    desk.enter("alpha", "0.35")
    desk.select(3, 7)
    desk.reload()
    expect(desk.editor).to_have_value(text)
    expect(desk.editor).to_be_focused()
    assert desk.editor.evaluate("e => [e.selectionStart, e.selectionEnd]") == [3, 7]
    expect(page.locator(".token")).to_have_count(tokens)
    expect(page.get_by_label("Openness slider")).to_have_value("0.35")


def test_by_keyboard_alone_and_stopping(desk):
    page, text = desk.page, desk.write()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Alt+Enter")
    expect(page.locator("#candidates [aria-current]")).to_be_focused()
    desk.enter("max_tokens", "-1")
    page.locator("#candidates [aria-current]").press("Enter")
    expect(desk.status).to_have_text("Writing…")
    page.keyboard.press("Escape")
    expect(desk.status).to_contain_text("You stopped it")
    assert desk.text.startswith(text[:-1])
    expect(desk.editor).to_be_focused()


def test_a_gap_that_is_stopped_ends_in_a_space(desk):
    desk.editor.fill("One.\nBy morning")
    desk.select(5)
    desk.page.evaluate(
        """event => { window.fetch = async (_, {signal}) => new Response(new ReadableStream({
            start(stream) {
                stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(event)}\\n\\n`));
                signal?.addEventListener("abort", () => stream.error(new Error("aborted")));
            }})) }""",
        {"choices": [{"text": "the depths of"}]},
    )
    desk.page.click("#go")
    expect(desk.page.locator("#write .tints")).to_contain_text("the depths ofBy morning")
    desk.page.keyboard.press("Escape")
    expect(desk.editor).to_have_value("One.\nthe depths of By morning")


def test_a_double_click_does_not_stop_what_it_starts(desk):
    desk.editor.fill("Once")
    desk.intercept("hold")
    desk.page.click("#go")
    # Firefox's driver counts both clicks of a double click as first ones.
    desk.page.locator("#go").dispatch_event("click", {"detail": 2})
    desk.page.evaluate("release()")
    desk.finish()
    assert len(desk.text) == 34


def test_writing_at_the_caret_and_rewriting(desk, server):
    desk.editor.fill("one two three four")
    desk.select(5)  # In mid-word, so the word is finished first.
    expect(desk.page.locator("#go")).to_have_text("Write here")
    desk.press("#go")
    gap = served(server, prompt="one two", suffix=" three four")["text"]
    assert desk.text == f"one two{gap} three four"
    expect(desk.status).to_contain_text("leads into what follows")

    desk.page.click("#undo")
    desk.select(3, 14)
    expect(desk.page.locator("#go")).to_have_text("Rewrite")
    desk.intercept("pass")
    desk.press("#go")
    (body,) = desk.page.evaluate("sent")
    asked = (body["prompt"], body["suffix"], body["earlier_texts"], body["divergence"] > 0)
    assert asked == ("one ", " four", ["two three"], True)
    (rewrite,) = server.post("/v1/completions", **body | {"stream": False})["choices"]
    assert desk.text == f"one {rewrite['text']} four"


def test_three_ways_stand_side_by_side_and_all_stay(desk):
    desk.editor.fill("Once")
    desk.press("#ways")
    ways = desk.page.locator("#offered p").all_text_contents()
    assert (len(set(ways)), desk.text) == (3, "Once")
    desk.page.locator("#offered button").nth(1).click()
    assert desk.text.removeprefix("Once").strip() == ways[1]
    expect(desk.page.locator("#offer")).to_be_hidden()
    desk.reload()
    assert {text.removeprefix("Once").strip() for text in desk.versions()} >= {*ways}


def test_a_long_story_goes_on_with_its_notes(desk, server):
    page, text = desk.page, "".join(f"Line {number} is here.\n" for number in range(300))
    page.click("#show-notes")
    page.fill("#notes", "Mara is a cook.")
    desk.editor.fill(text)
    expect(page.locator("#find-edge")).to_be_visible()
    expect(page.locator("#gauge")).to_contain_text(f"of {CONTEXT} tokens")
    page.click("#find-edge")
    expect(page.locator("#write .edge")).to_be_in_viewport()
    first_seen = page.evaluate("""() => {
      const {top} = document.querySelector(".edge").getBoundingClientRect();
      const rows = [...document.querySelectorAll(".tints > div")];
      return rows.find(row => row.getBoundingClientRect().bottom > top + 10).textContent;
    }""")
    desk.intercept("pass")
    desk.press("#go")
    assert len(desk.text) == len(text) + 30
    (body,) = page.evaluate("sent")
    read = server.post("/completion", **body | {"stream": False})["prompt"]
    assert read.startswith(f"Mara is a cook.\n\n{first_seen}")
    assert read.endswith("Line 299 is here.\n")

    page.fill("#notes", "n" * CONTEXT)
    desk.press("#go")
    expect(desk.error).to_contain_text("notes come to")


def test_the_windows_routes_refuse_what_they_cannot_measure(server):
    assert_error(server.send("/playground/turns", {"messages": []}), 400, "messages")
    assert_error(server.send("/playground/window", {"text": "\ud800"}), 400, "surrogate")
    only_system = {"messages": [{"role": "system", "content": "S"}], "first": 9}
    assert server.post("/playground/turns", **only_system)["first"] == 0


def test_bans_by_selection_and_with_spaces_survive_a_preset(desk):
    text = desk.write()
    phrase = re.search(r"[a-z]{2}", text[4:])[0]
    desk.set(banned_strings=" zq \n", stop="END")
    desk.select(at := text.index(phrase, 4), at + 2)
    desk.page.click("#ban")
    desk.page.select_option("#preset", "article")
    desk.reload()
    desk.intercept("pass")
    desk.press("#retry")
    (body,) = desk.page.evaluate("sent")
    assert [body[key] for key in ("model", "banned_strings", "stop")] == [
        "article",
        ["zq", phrase],
        ["END"],
    ]


def test_tints_follow_tokens_when_text_is_held_back(desk):
    desk.answer_with(
        token(" the", text=" th"),
        token(" end", text="e "),
        token("\ufffd", text="end"),
        token("\ufffd", text="é"),
        token(" of", text=" o"),
        ending("stop_string"),
    )
    assert desk.write("At") == "At the endé o"
    expect(desk.page.locator(".token > span")).to_have_text(["the", "end", "é", "o"])
    expect(desk.status).to_contain_text("met a stop string")


def test_worn_phrases_are_marked_in_any_case(desk, server):
    worn = server.get("/playground/profile").json()
    phrase = next(entry for entry in worn if entry.count(" ") == 1)
    desk.editor.fill(f"Xyz {phrase.upper()}, xyz{phrase.replace(' ', '')}.")
    expect(desk.page.locator(".tints mark")).to_have_text([phrase.upper()])


def test_any_turn_of_a_chat_can_be_retried_or_deleted(desk, server):
    desk.mode("chat")
    messages = []
    for text in ("One", "Two"):
        desk.send(text)
        messages.append({"role": "user", "content": text})
        messages.append(served(server, CHAT, messages=messages)["message"])
    turns = [message["content"] for message in messages]
    assert desk.turns() == turns
    rows = desk.page.locator("#messages article")
    rows.nth(1).get_by_role("button", name="Delete").click()
    assert desk.turns() == [turns[0], *turns[2:]]
    desk.page.click("#undo")
    desk.set(seed=2)
    desk.press(rows.nth(1).get_by_role("button", name="Retry"))
    reply = served(server, CHAT, messages=messages[:1], seed=2)["message"]
    assert desk.turns() == ["One", reply["content"]]
    desk.page.click("#undo")
    assert desk.turns() == turns


def test_a_full_chat_drops_its_oldest_turns_with_a_notice(desk):
    desk.mode("chat")
    desk.page.click("#show-notes")
    desk.page.fill("#notes", "Be brief.")
    desk.intercept("pass")
    for letter in "ABC":
        desk.send(letter * 120)
    expect(desk.status).to_contain_text("no longer sees the oldest 4 messages")
    assert [m["content"] for m in desk.page.evaluate("sent.at(-1).messages")] == [
        "Be brief.",
        "C" * 120,
    ]
    assert len(desk.turns()) == 6
    expect(desk.page.locator("#messages .unseen")).to_have_count(4)
    for _ in range(3):
        desk.page.locator("#messages article").last.get_by_role("button", name="Delete").click()
    expect(desk.page.locator("#messages .unseen")).to_have_count(0)


def test_reasoning_is_folded(desk):
    desk.mode("chat")
    parts = [("<think>", {}), ("Hm", {"reasoning_content": "Hm"}), ("</think>", {})]
    events = [token(text, delta=delta) for text, delta in [*parts, ("Yes", {"content": "Yes"})]]
    events.append(ending("end", delta={}))
    for event in events:
        del event["choices"][0]["text"]
    desk.answer_with(*events)
    desk.send("?")
    assert desk.turns() == ["?", "Yes"]
    expect(desk.page.locator("#messages .token")).to_have_text(["Yes"])
    thoughts = desk.page.locator(".assistant details p")
    expect(thoughts).to_be_hidden()
    desk.page.click(".assistant summary")
    expect(thoughts).to_have_text("Hm")


def test_a_comparison_keeps_its_seed(desk, server):
    page = desk.page
    desk.mode("compare")
    page.fill("#opening", "Once")
    desk.set(seed=-1)
    desk.press("#go")
    desk.mode("write")
    desk.reload()
    desk.mode("compare")
    seed = int(re.search(r"seed (\d+)", page.inner_text("#pair-seed"))[1])
    for _ in range(2):
        for name, preset in (("Plain sampling", "plain"), ("Your settings", "default")):
            text = served(server, prompt="Once", seed=seed, model=preset)["text"]
            expect(page.get_by_label(name, exact=True)).to_have_value(text)
        desk.press("#retry")
    page.click("#show-key")
    expect(page.locator("#plots figure")).to_have_count(2)
    page.get_by_role("button", name="Go on in Write").last.click()
    expect(desk.editor).to_have_value("Once" + text)


def test_every_setting_has_a_control_and_exports(desk, tmp_path):
    page, names = desk.page, {f"set-{field.name}" for field in dataclasses.fields(Settings)}
    assert set(page.locator("[id^=set-]").evaluate_all("all => all.map(e => e.id)")) == names
    page.select_option("#preset", "article")
    expect(page.locator("#set-min_p")).to_have_value("0")
    desk.enter("alpha", "0.5")
    desk.set(stop="a\\nb\nc", logit_bias="7=-2")
    page.click("#show-settings")
    (tmp_path / "p.toml").write_text(desk.download("#export")[1])
    changes = {"alpha": 0.5, "stop": ["a\nb", "c"], "logit_bias": {7: -2}}
    assert build_settings(tmp_path / "p.toml", {}) == build_settings("article", changes)


def test_errors_show_in_the_page_and_cost_no_text(desk):
    desk.page.click("#show-settings")
    desk.page.uncheck("#set-context_shift")
    desk.page.keyboard.press("Escape")
    assert desk.write("word " * 500) == "word " * 500
    expect(desk.error).to_contain_text("the context holds")
    desk.enter("alpha", "7")
    desk.write()
    expect(desk.error).to_contain_text("number from -1 to 1")
    desk.enter("alpha", "0")
    desk.intercept("fail")
    assert desk.write() == "Once"
    expect(desk.error).to_contain_text("cannot be reached")
    desk.mode("chat")
    desk.send("Hello")
    assert desk.turns() == ["Hello"]
    expect(desk.page.locator("#go")).to_have_text("Reply")


def test_a_models_markup_stays_text_on_a_phone(desk):
    page, hostile = desk.page, '<img src=x onerror="alert(1)"><b>' + "long" * 30
    desk.answer_with(token(hostile), {"error": {"message": hostile}})
    page.set_viewport_size({"width": 360, "height": 700})
    assert desk.write() == "Once" + hostile
    desk.click_token(0)
    for place in ("#candidates", "#error"):
        expect(page.locator(place)).to_contain_text(hostile)
    expect(page.locator("#candidates")).to_be_in_viewport()
    for view in ("#show-versions", "#show-shelf"):
        page.click(view)
        page.keyboard.press("Escape")
    assert (page.locator("img").count(), page.locator("b").count()) == (1, 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_message_box_stays_in_view_on_a_small_screen(desk):
    desk.page.set_viewport_size({"width": 360, "height": 380})
    desk.mode("chat")
    for message in ("One\n" * 20, "Two"):
        desk.send(message)
        expect(desk.page.locator("#message")).to_be_in_viewport(ratio=1)
        expect(desk.page.locator("#go")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("break_every", [50, 10_000])
def test_a_long_text_is_tinted_where_it_is_looked_at(desk, break_every):
    words = [f" w{n}" + "\n" * (n % break_every == 7) for n in range(4000)]
    facts = {"alpha": 0, "h": 0.5, "chosen": 0, "plain": 0}
    desk.open_with_draft(write=[{"text": w, "options": [[w, 1, 0.5]], **facts} for w in words])
    page = desk.page
    box = page.locator(".token", has_text="w3990").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#candidates [aria-current]")).to_contain_text("w3990")
    expect(page.locator("#candidates")).to_be_in_viewport(ratio=1)
    assert page.locator(".token").count() < 1000
    assert page.locator("#write .tints").text_content() == "".join(words)
    heights = desk.editor.evaluate("e => (e.style.height = 0) || e.scrollHeight")
    assert heights == pytest.approx(page.locator("#write .tints").bounding_box()["height"], abs=1)


def test_the_page_follows_the_systems_dark_scheme(desk):
    if desk.page.context.browser.browser_type.name != "chromium":
        pytest.skip("Firefox's driver cannot change the scheme")
    colour = "getComputedStyle(document.body).backgroundColor"
    light = desk.page.evaluate(colour)
    desk.page.emulate_media(color_scheme="dark")
    assert desk.page.evaluate(colour) != light
