"""The playground loses no text, says only what is true, and works on a phone and by keyboard."""

import socket

import pytest
from playwright.sync_api import expect
from support.playground import fresh_tab, letter_server

from entropy_sampler.server.loading import answering_while_loading


@pytest.fixture(scope="module")
def server(tiny):
    with letter_server(tiny, "-c", 512) as started:
        yield started


@pytest.fixture
def tab(each_browser, server):
    with fresh_tab(each_browser, server) as opened:
        yield opened.open()


def focused(tab):
    return tab.page.evaluate("document.activeElement.id || document.activeElement.ariaLabel")


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_newer_of_two_backups_wins(tab, each_browser, server, tmp_path, order):
    for number in range(2):
        tab.editor.fill(f"Text {number}")
        tab.page.fill("#name", f"Name {number}")
        tab.page.click("#show-stories")
        (tmp_path / f"{number}.json").write_text(tab.download("#back-up")[1])
    with fresh_tab(each_browser, server) as other:
        other.open()
        for number in order:
            other.upload("#restore", tmp_path / f"{number}.json")
            other.page.locator("#stories button", has_text="Name").click()
        expect(other.editor).to_have_value("Text 1")
        other.reload()
        assert (other.text, other.page.input_value("#name")) == ("Text 1", "Name 1")


def test_a_bad_file_does_not_stop_the_others(tab, tmp_path):
    for name, content in (("a.txt", b"First"), ("b.txt", b"\0"), ("c.txt", b"Third")):
        (tmp_path / name).write_bytes(content)
    tab.upload("#open-file", sorted(tmp_path.iterdir()))
    expect(tab.error).to_contain_text("b.txt")
    expect(tab.editor).to_have_value("Third")
    tab.page.click("#show-stories")
    expect(tab.page.locator("#stories li")).to_have_count(2)


def test_a_story_deleted_in_another_tab_is_offered_back(tab):
    tab.editor.fill("Precious")
    tab.settle()
    other = tab.new_tab()
    expect(other.editor).to_have_value("Precious")
    tab.intercept("hold")
    tab.page.click("#go")
    other.page.click("#show-stories")
    other.page.get_by_label("Delete Precious").click()
    expect(other.page.locator("#deleted")).to_be_hidden()
    expect(tab.page.locator("#deleted")).to_be_visible()
    tab.page.keyboard.press("Escape")
    tab.page.click("#deleted button")
    expect(tab.page.locator("#deleted")).to_be_hidden()
    expect(other.page.get_by_label("Delete Precious")).to_be_visible()
    tab.reload()
    assert tab.text == "Precious"


def test_picking_a_word_in_a_gap_keeps_the_later_text(tab):
    tab.editor.fill("One two. The end")
    tab.select(8)
    tab.press("#go")
    first = tab.text
    tab.click_token(2)
    tab.press(tab.page.locator("#candidates button:not([aria-current])").first)
    assert tab.text != first
    assert (tab.text[:10], tab.text[-8:]) == (first[:10], " The end")


def test_reset_brings_back_an_emptied_style(tab):
    tab.page.select_option("#preset", "prose")
    tab.page.click("#show-settings")
    style = tab.page.input_value("#set-style")
    tab.page.locator("#set-style").press("Control+a")
    tab.page.keyboard.press("Delete")
    expect(tab.page.locator("#set-style")).to_have_value("")
    tab.page.click("#reset")
    expect(tab.page.locator("#set-style")).to_have_value(style)


def test_a_retry_uses_new_notes_and_a_download_says_that_it_lacks_them(tab):
    tab.write()
    tab.page.click("#show-notes")
    tab.page.fill("#notes", "Mara cooks.")
    tab.intercept("pass")
    tab.press("#retry")
    assert tab.page.evaluate("[sent[0].notes, sent[0].prompt]") == ["Mara cooks.", "Once"]
    tab.page.click("#undo")
    assert (tab.text, tab.page.input_value("#notes")) == ("Once", "Mara cooks.")
    tab.page.click("#show-stories")
    tab.download("#download-md")
    expect(tab.status).to_contain_text("not the notes")


def test_a_direction_is_used_once_and_by_its_retry(tab):
    tab.editor.fill("Once")
    tab.page.fill("#direction", "she refuses")
    tab.reload()
    tab.intercept("pass")
    tab.page.locator("#direction").press("Enter")
    tab.finish()
    expect(tab.page.locator("#direction")).to_have_value("")
    tab.press("#retry")
    tab.press("#go")
    assert tab.page.evaluate("sent.map(body => body.direction ?? '')") == ["she refuses"] * 2 + [""]


def test_the_first_sentence_is_rewritten_whole_by_an_instruction(tab):
    tab.editor.fill("FIRST ONE. Then more.")
    tab.select(0, 10)
    tab.page.fill("#direction", "shorter")
    tab.press("#go")
    assert ("FIRST" in tab.text, tab.text[-11:]) == (False, " Then more.")
    tab.page.click("#show-prompt")
    for words in ("FIRST ONE.", "shorter"):
        expect(tab.page.locator("#prompt p")).to_contain_text(words)


def test_the_focus_stays_near_and_a_double_click_deletes_one_turn(tab):
    tab.mode("chat")
    tab.send("One")
    tab.send("Two")
    tab.page.locator("#retry").press("Enter")
    tab.finish()
    assert focused(tab) == "retry"
    for detail in (1, 2):  # Firefox's driver counts both clicks of a double click as first ones.
        tab.page.get_by_role("button", name="Delete").first.dispatch_event(
            "click", {"detail": detail}
        )
    assert len(tab.turns()) == 3
    tab.page.get_by_role("button", name="Delete").first.press("Enter")
    assert (len(tab.turns()), focused(tab)) == (2, "You")
    expect(tab.status).to_contain_text("Undo brings it back")
    tab.page.click("#show-versions")
    expect(tab.page.locator("#version-list [tabindex='0']")).to_have_count(1)
    tab.page.locator("#version-list [aria-current]").press("ArrowDown")
    tab.page.keyboard.press("Tab")
    assert focused(tab) == "preview"
    expect(tab.page.locator("#bring-back")).to_be_enabled()


def test_the_gauge_shows_what_the_model_will_read(tab):
    tab.editor.fill("Line is here.\n" * 100)
    expect(tab.page.locator("#find-cutoff")).to_be_visible()
    tab.select(13)
    expect(tab.page.locator("#find-cutoff")).to_be_hidden()
    shown = tab.page.inner_text("#context-usage span")
    tab.intercept("pass")
    tab.press("#go")
    usage = tab.server.post("/v1/completions", **tab.page.evaluate("sent[0]") | {"stream": False})
    assert shown == f"{usage['usage']['prompt_tokens']} of 512 tokens"
    tab.mode("chat")
    for letter in "ABC":
        tab.send(letter * 130)
    tab.reload()
    expect(tab.page.locator("#messages .truncated")).to_have_count(4)


def test_an_error_goes_when_its_cause_does(tab):
    tab.press("#go")
    expect(tab.error).to_contain_text("Write a few words")
    tab.editor.fill("Once")
    expect(tab.error).to_be_hidden()


def test_a_comparison_says_when_both_are_the_same(tab):
    tab.page.select_option("#preset", "plain")
    tab.mode("compare")
    tab.page.fill("#opening", "Once")
    tab.press("#go")
    expect(tab.page.locator("#pair-seed")).to_contain_text("are the same")


def test_the_sliders_values_show_on_a_phone(tab):
    for width, height in ((360, 700), (740, 360)):
        tab.page.set_viewport_size({"width": width, "height": height})
        for name in ("max_tokens", "temperature"):
            expect(tab.page.locator(f"#set-{name}")).to_be_in_viewport(ratio=0.99)


def test_a_page_waits_while_the_model_loads(each_browser):
    with socket.create_server(("127.0.0.1", 0)) as listener, answering_while_loading(listener):
        page = each_browser.new_page()
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")
        expect(page.locator("p")).to_contain_text("The model is loading")
        page.close()
