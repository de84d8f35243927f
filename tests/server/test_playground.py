"""The playground's views, in each browser, against a real server."""

import dataclasses
import random
import re

import pytest
from playwright.sync_api import expect
from support.playground import fresh_tab, letter_server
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
def tab(each_browser, server):
    with fresh_tab(each_browser, server) as opened:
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
    with letter_server(tiny, "--api-key", KEY) as server, fresh_tab(each_browser, server) as tab:
        policy = server.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        assert server.get("/static/main.js").headers["content-type"].startswith("text/javascript")
        assert server.get("/playground/setup").status_code == 401
        authorised = {"Authorization": f"Bearer {KEY}".encode()}
        assert server.get("/static/%2e%2e/app.py", headers=authorised).status_code == 404

        tab.page.goto(server.url)
        tab.page.get_by_label("API key").fill(KEY)
        tab.page.keyboard.press("Enter")
        expect(tab.editor).to_be_focused()
        assert len(tab.write()) == 34
        tab.intercept({"status": 401, "body": ""})
        tab.page.click("#go")
        expect(tab.error).to_contain_text("did not accept that API key")
        expect(tab.page.get_by_label("API key")).to_be_focused()


def test_the_first_screen_has_one_button_and_three_controls(tab):
    expect(tab.editor).to_be_focused()
    expect(tab.page.locator("#app button:visible")).to_have_text(["Continue"])
    labels = tab.page.locator("#app label:visible")
    expect(labels).to_have_text(["Preset", "Length", "Randomness"])


def test_a_changed_alpha_shows_that_it_weighs_the_entropy(tab):
    score = tab.page.locator("#set-future_score")
    expect(score).to_have_value("certainty")
    tab.set(alpha="0.5")
    expect(score).to_have_value("entropy")


def test_a_changed_alpha_leaves_a_score_that_the_server_was_given(each_browser, tiny):
    with (
        letter_server(tiny, "--future-score", "certainty") as server,
        fresh_tab(each_browser, server) as tab,
    ):
        tab.open().set(alpha="0.5")
        expect(tab.page.locator("#set-future_score")).to_have_value("certainty")
        tab.intercept("pass")
        tab.write()
        assert "future_score" not in tab.page.evaluate("sent[0]")


def test_write_inspect_branch_and_undo(tab, server):
    page, reply = tab.page, served(server, prompt="Once")
    assert tab.write() == "Once" + reply["text"]
    expect(tab.status).to_contain_text("reached the length")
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
    level = f"h{int(chosen['future_entropy'] * 5)}"
    expect(page.locator("#write .token > span").nth(at)).to_have_class(re.compile(level))
    page.click("#show-legend")
    expect(page.locator("#plots path")).to_have_count(3)

    tab.click_token(at)
    expect(page.locator("#candidates [aria-current]")).to_contain_text(chosen["text"])
    tab.press(page.locator("#candidates button:not([aria-current])").first)
    other = next(c["text"] for c in steps[at]["candidates"] if c is not chosen)
    stem = "Once" + reply["text"][:at] + other
    branched = stem + served(server, prompt=stem)["text"]
    expect(tab.editor).to_have_value(branched)
    for keys, text in (
        ("Control+z", "Once" + reply["text"]),
        ("Control+Shift+z", branched),
        ("Control+z", "Once" + reply["text"]),
        ("Control+y", branched),
    ):
        page.keyboard.press(keys)
        expect(tab.editor).to_have_value(text)


def test_edits_keep_the_highlights_in_step_and_a_reload_keeps_the_caret(tab):
    page, chance = tab.page, random.Random(0)
    tab.write()
    for _ in range(12):
        start = chance.randrange(len(tab.text))
        tab.select(start, start + chance.randrange(2))
        page.keyboard.press(chance.choice(["a", "Backspace", "Enter", "Delete"]))
        assert page.locator("#write .highlights").text_content() == tab.text
    page.wait_for_timeout(200)
    text, tokens = tab.text, page.locator(".token").count()
    assert 18 <= tokens < 30
    tab.enter("temperature", "0.35")
    tab.select(3, 7)
    tab.reload()
    expect(tab.editor).to_have_value(text)
    expect(tab.editor).to_be_focused()
    assert tab.editor.evaluate("e => [e.selectionStart, e.selectionEnd]") == [3, 7]
    expect(page.locator(".token")).to_have_count(tokens)
    expect(page.get_by_label("Randomness slider")).to_have_value("0.35")


def test_by_keyboard_alone_and_stopping(tab):
    page, text = tab.page, tab.write()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Alt+Enter")
    expect(page.locator("#candidates [aria-current]")).to_be_focused()
    tab.enter("max_tokens", "-1")
    page.locator("#candidates [aria-current]").press("Enter")
    expect(tab.status).to_have_text("Writing…")
    page.keyboard.press("Escape")
    expect(tab.status).to_contain_text("You stopped it")
    assert tab.text.startswith(text[:-1])
    expect(tab.editor).to_be_focused()


def test_a_gap_that_is_stopped_ends_in_a_space(tab):
    tab.editor.fill("One.\nBy morning")
    tab.select(5)
    tab.page.evaluate(
        """event => {
          const real = fetch;
          window.fetch = async (path, options) => !path.startsWith("v1/") ? real(path, options) :
            new Response(new ReadableStream({start(stream) {
              stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(event)}\\n\\n`));
              options.signal.addEventListener("abort", () => stream.error(new Error("aborted")));
            }}));
        }""",
        {"choices": [{"text": "the depths of"}]},
    )
    tab.page.click("#go")
    expect(tab.page.locator("#write .highlights")).to_contain_text("the depths ofBy morning")
    tab.page.keyboard.press("Escape")
    expect(tab.editor).to_have_value("One.\nthe depths of By morning")


def test_a_double_click_does_not_stop_what_it_starts(tab):
    tab.editor.fill("Once")
    tab.intercept("hold")
    tab.page.click("#go")
    # Firefox's driver counts both clicks of a double click as first ones.
    tab.page.locator("#go").dispatch_event("click", {"detail": 2})
    tab.page.evaluate("release()")
    tab.finish()
    assert len(tab.text) == 34


def test_writing_at_the_caret_and_rewriting(tab, server):
    tab.editor.fill("one two three four")
    tab.select(5)  # In mid-word, so the word is finished first.
    expect(tab.page.locator("#go")).to_have_text("Write here")
    tab.press("#go")
    gap = served(server, prompt="one two", suffix=" three four")["text"]
    assert tab.text == f"one two{gap} three four"
    expect(tab.status).to_contain_text("leads into what follows")

    tab.page.click("#undo")
    tab.select(3, 14)
    expect(tab.page.locator("#go")).to_have_text("Rewrite")
    tab.intercept("pass")
    tab.press("#go")
    (body,) = tab.page.evaluate("sent")
    asked = (body["prompt"], body["suffix"], body["earlier_texts"], body["divergence"] > 0)
    assert (*asked, body["rewrite"]) == ("one ", " four", ["two three"], True, "two three")
    (rewrite,) = server.post("/v1/completions", **body | {"stream": False})["choices"]
    assert tab.text == f"one {rewrite['text']} four"


def test_three_ways_stand_side_by_side_and_all_stay(tab):
    tab.editor.fill("Once")
    tab.press("#ways")
    ways = tab.page.locator("#offered p").all_text_contents()
    assert (len(set(ways)), tab.text) == (3, "Once")
    tab.page.locator("#offered button").nth(1).click()
    assert tab.text.removeprefix("Once").strip() == ways[1]
    expect(tab.page.locator("#offer")).to_be_hidden()
    tab.reload()
    assert {text.removeprefix("Once").strip() for text in tab.versions()} >= {*ways}


def test_a_long_story_goes_on_with_its_notes(tab, server):
    page, text = tab.page, "".join(f"Line {number} is here.\n" for number in range(300))
    page.click("#show-notes")
    page.fill("#notes", "Mara is a cook.")
    tab.editor.fill(text)
    expect(page.locator("#find-cutoff")).to_be_visible()
    expect(page.locator("#context-usage")).to_contain_text(f"of {CONTEXT} tokens")
    page.click("#find-cutoff")
    expect(page.locator("#write .cutoff")).to_be_in_viewport()
    first_seen = page.evaluate("""() => {
      const {top} = document.querySelector(".cutoff").getBoundingClientRect();
      const rows = [...document.querySelectorAll(".highlights > div")];
      return rows.find(row => row.getBoundingClientRect().bottom > top + 10).textContent;
    }""")
    tab.intercept("pass")
    tab.press("#go")
    assert len(tab.text) == len(text) + 30
    (body,) = page.evaluate("sent")
    read = server.post("/completion", **body | {"stream": False})["prompt"]
    assert "Mara is a cook." in read.partition(first_seen)[0]
    assert f"\n{first_seen}" in read
    assert f"Line {int(first_seen.split()[1]) - 1} is" not in read
    assert read.endswith("Line 299 is here.\n")
    page.click("#show-prompt")
    expect(page.locator("#prompt p")).to_have_text(read)
    page.keyboard.press("Escape")

    page.fill("#notes", "n" * CONTEXT)
    tab.press("#go")
    expect(tab.error).to_contain_text("notes that always apply come to")


def test_the_context_routes_refuse_what_they_cannot_measure(server):
    assert_error(server.send("/playground/chat-context", {"messages": []}), 400, "messages")
    assert_error(server.send("/playground/story-context", {"prompt": "\ud800"}), 400, "surrogate")
    only_system = {"messages": [{"role": "system", "content": "S"}], "recall": True}
    assert server.post("/playground/chat-context", **only_system)["start"] == 0


def test_bans_by_selection_and_with_spaces_survive_a_preset(tab):
    text = tab.write()
    phrase = re.search(r"[a-z]{2}", text[4:])[0]
    tab.set(banned_strings=" zq \n", stop="END")
    tab.select(at := text.index(phrase, 4), at + 2)
    tab.page.click("#ban")
    tab.page.select_option("#preset", "article")
    tab.reload()
    tab.intercept("pass")
    tab.press("#retry")
    (body,) = tab.page.evaluate("sent")
    assert [body[key] for key in ("model", "banned_strings", "stop")] == [
        "article",
        ["zq", phrase],
        ["END"],
    ]


def test_highlights_follow_tokens_when_text_is_held_back(tab):
    tab.answer_with(
        token(" the", text=" th"),
        token(" end", text="e "),
        token("\ufffd", text="end"),
        token("\ufffd", text="é"),
        token(" of", text=" o"),
        ending("stop_string"),
    )
    assert tab.write("At") == "At the endé o"
    expect(tab.page.locator(".token > span")).to_have_text(["the", "end", "é", "o"])
    expect(tab.status).to_contain_text("met a stop string")


def test_cliches_are_marked_in_any_case(tab, server):
    cliches = server.get("/playground/profile").json()
    phrase = next(entry for entry in cliches if entry.count(" ") == 1)
    tab.editor.fill(f"Xyz {phrase.upper()}, xyz{phrase.replace(' ', '')}.")
    expect(tab.page.locator(".highlights mark")).to_have_text([phrase.upper()])


def test_any_turn_of_a_chat_can_be_retried_or_deleted(tab, server):
    tab.mode("chat")
    messages = []
    for text in ("One", "Two"):
        tab.send(text)
        messages.append({"role": "user", "content": text})
        messages.append(served(server, CHAT, messages=messages)["message"])
    turns = [message["content"] for message in messages]
    assert tab.turns() == turns
    rows = tab.page.locator("#messages article")
    rows.nth(1).get_by_role("button", name="Delete").click()
    assert tab.turns() == [turns[0], *turns[2:]]
    tab.page.click("#undo")
    tab.set(seed=2)
    tab.press(rows.nth(1).get_by_role("button", name="Retry"))
    reply = served(server, CHAT, messages=messages[:1], seed=2)["message"]
    assert tab.turns() == ["One", reply["content"]]
    tab.page.click("#undo")
    assert tab.turns() == turns


def test_a_full_chat_drops_its_oldest_turns_with_a_notice(tab):
    tab.mode("chat")
    tab.page.click("#show-notes")
    tab.page.fill("#notes", "Be brief.")
    tab.intercept("pass")
    for letter in "ABC":
        tab.send(letter * 120)
    expect(tab.status).to_contain_text("no longer sees the oldest 4 messages")
    read = tab.server.post("/playground/chat-context", **tab.page.evaluate("sent.at(-1)"))["prompt"]
    assert [text in read for text in ("Be brief.", "B" * 120, "C" * 120)] == [True, False, True]
    assert len(tab.turns()) == 6
    expect(tab.page.locator("#messages .truncated")).to_have_count(4)
    for _ in range(3):
        tab.page.locator("#messages article").last.get_by_role("button", name="Delete").click()
    expect(tab.page.locator("#messages .truncated")).to_have_count(0)


def test_reasoning_is_folded(tab):
    tab.mode("chat")
    parts = [("<think>", {}), ("Hm", {"reasoning_content": "Hm"}), ("</think>", {})]
    events = [token(text, delta=delta) for text, delta in [*parts, ("Yes", {"content": "Yes"})]]
    events.append(ending("end", delta={}))
    for event in events:
        del event["choices"][0]["text"]
    tab.answer_with(*events)
    tab.send("?")
    assert tab.turns() == ["?", "Yes"]
    expect(tab.page.locator("#messages .token")).to_have_text(["Yes"])
    thoughts = tab.page.locator(".assistant details p")
    expect(thoughts).to_be_hidden()
    tab.page.click(".assistant summary")
    expect(thoughts).to_have_text("Hm")


def test_a_comparison_keeps_its_seed(tab, server):
    page = tab.page
    tab.mode("compare")
    page.fill("#opening", "Once")
    tab.set(seed=-1)
    tab.press("#go")
    tab.mode("write")
    tab.reload()
    tab.mode("compare")
    seed = int(re.search(r"seed (\d+)", page.inner_text("#pair-seed"))[1])
    for _ in range(2):
        for name, preset in (("Plain sampling", "plain"), ("Your settings", "default")):
            text = served(server, prompt="Once", seed=seed, model=preset)["text"]
            expect(page.get_by_label(name, exact=True)).to_have_value(text)
        tab.press("#retry")
    page.click("#show-legend")
    expect(page.locator("#plots figure")).to_have_count(2)
    page.get_by_role("button", name="Go on in Write").last.click()
    expect(tab.editor).to_have_value("Once" + text)


def test_every_setting_has_a_control_and_exports(tab, tmp_path):
    page, names = tab.page, {f"set-{field.name}" for field in dataclasses.fields(Settings)}
    names -= {"set-notes", "set-direction", "set-rewrite"}  # These have places in the page itself.
    assert set(page.locator("[id^=set-]").evaluate_all("all => all.map(e => e.id)")) == names
    page.select_option("#preset", "article")
    expect(page.locator("#set-min_p")).to_have_value("0")
    tab.set(alpha="0.5", stop="a\\nb\nc", logit_bias="7=-2")
    page.click("#show-settings")
    (tmp_path / "p.toml").write_text(tab.download("#export")[1])
    changes = {"alpha": 0.5, "stop": ["a\nb", "c"], "logit_bias": {7: -2}}
    assert build_settings(tmp_path / "p.toml", {}) == build_settings("article", changes)


def test_errors_show_in_the_page_and_cost_no_text(tab):
    tab.page.click("#show-settings")
    tab.page.uncheck("#set-context_shift")
    tab.page.uncheck("#set-recall")
    tab.page.keyboard.press("Escape")
    assert tab.write("word " * 500) == "word " * 500
    expect(tab.error).to_contain_text("the context holds")
    tab.set(alpha="7")
    tab.write()
    expect(tab.error).to_contain_text("number from -1 to 1")
    tab.set(alpha="0")
    tab.intercept("fail")
    assert tab.write() == "Once"
    expect(tab.error).to_contain_text("cannot be reached")
    tab.mode("chat")
    tab.send("Hello")
    assert tab.turns() == ["Hello"]
    expect(tab.page.locator("#go")).to_have_text("Reply")


def test_a_models_markup_stays_text_on_a_phone(tab):
    page, hostile = tab.page, '<img src=x onerror="alert(1)"><b>' + "long" * 30
    tab.answer_with(token(hostile), {"error": {"message": hostile}})
    page.set_viewport_size({"width": 360, "height": 700})
    assert tab.write() == "Once" + hostile
    tab.click_token(0)
    for place in ("#candidates", "#error"):
        expect(page.locator(place)).to_contain_text(hostile)
    expect(page.locator("#candidates")).to_be_in_viewport()
    for view in ("#show-versions", "#show-stories"):
        page.click(view)
        page.keyboard.press("Escape")
    assert (page.locator("img").count(), page.locator("b").count()) == (1, 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_message_box_stays_in_view_on_a_small_screen(tab):
    tab.page.set_viewport_size({"width": 360, "height": 380})
    tab.mode("chat")
    for message in ("One\n" * 20, "Two"):
        tab.send(message)
        expect(tab.page.locator("#message")).to_be_in_viewport(ratio=1)
        expect(tab.page.locator("#go")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("break_every", [50, 10_000])
def test_a_long_text_is_highlighted_where_it_is_looked_at(tab, break_every):
    words = [f" w{n}" + "\n" * (n % break_every == 7) for n in range(4000)]
    facts = {"alpha": 0, "h": 0.5, "chosen": 0, "plain": 0}
    tab.open_with_draft(write=[{"text": w, "options": [[w, 1, 0.5]], **facts} for w in words])
    page = tab.page
    box = page.locator(".token", has_text="w3990").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#candidates [aria-current]")).to_contain_text("w3990")
    expect(page.locator("#candidates")).to_be_in_viewport(ratio=1)
    assert page.locator(".token").count() < 1000
    assert page.locator("#write .highlights").text_content() == "".join(words)
    heights = tab.editor.evaluate("e => (e.style.height = 0) || e.scrollHeight")
    assert heights == pytest.approx(
        page.locator("#write .highlights").bounding_box()["height"], abs=1
    )


def test_the_page_follows_the_systems_dark_scheme(tab):
    if tab.page.context.browser.browser_type.name != "chromium":
        pytest.skip("Firefox's driver cannot change the scheme")
    colour = "getComputedStyle(document.body).backgroundColor"
    light = tab.page.evaluate(colour)
    tab.page.emulate_media(color_scheme="dark")
    assert tab.page.evaluate(colour) != light
