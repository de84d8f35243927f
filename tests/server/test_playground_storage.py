"""Nothing that is typed into the playground is lost: its versions, tabs, files and old drafts."""

import json
import random

import pytest
from playwright.sync_api import expect
from support.desk import DRAFT, fresh_desk, letter_server

TOKEN = {"text": " b", "alpha": 0, "h": 0.9, "chosen": 0, "plain": 0, "options": [[" b", 1, 0.9]]}


@pytest.fixture(scope="module")
def server(tiny):
    with letter_server(tiny, "-n", 8) as started:
        yield started


@pytest.fixture
def desk(each_browser, server):
    with fresh_desk(each_browser, server) as opened:
        yield opened.open()


def stories(desk):
    desk.page.click("#show-shelf")
    names = desk.page.locator("#stories bdi").all_text_contents()
    desk.page.keyboard.press("Escape")
    return names


def settle(desk):
    """Waits until the tab has stored its changes and told the others of them."""
    desk.page.wait_for_timeout(500)


def test_a_sentence_that_was_undone_can_be_found_and_brought_back(desk):
    page, first = desk.page, desk.write()
    page.keyboard.type(" MY SENTENCE")
    page.click("#undo")
    desk.press("#go")
    assert "MY" not in desk.text
    desk.reload()
    page.click("#show-versions")
    page.fill("#search", "my sent")
    expect(page.locator("#version-list li")).to_have_count(1)
    expect(page.locator("#version-list li")).to_contain_text("another branch")
    page.click("#version-list button")
    expect(page.locator("#preview ins")).to_have_text("MY SENTENCE")
    page.click("#bring-back")
    expect(desk.editor).to_have_value(f"{first} MY SENTENCE")


def test_undo_outlives_a_reload_after_a_branch_or_a_clear(desk):
    desk.write()
    desk.page.keyboard.type(" MINE")
    whole = desk.text
    desk.click_token(next(n for n in range(8) if whole[4 + n] != " "))
    for button in (desk.page.locator("#candidates button").last, "#clear"):
        desk.press(button)
        desk.reload()
        assert "MINE" not in desk.text
        desk.page.click("#undo")
        expect(desk.editor).to_have_value(whole)


def test_retry_replaces_only_the_last_continuation(desk):
    first = desk.write()
    desk.press("#go")
    second = desk.text
    desk.set(seed=2)
    desk.reload()
    desk.press("#retry")
    assert (desk.text.startswith(first), desk.text != second, desk.text != first) == (True,) * 3
    assert second in desk.versions()
    desk.page.keyboard.type("X")
    expect(desk.page.locator("#retry")).to_be_disabled()


def test_closing_the_tab_in_a_retry_keeps_the_reply_and_the_message_box(desk):
    desk.mode("chat")
    desk.send("One")
    turns = desk.turns()
    desk.intercept("hold")
    desk.page.click("#retry")
    desk.page.fill("#message", "Mine")
    desk.page.goto("about:blank")
    other = desk.new_tab()
    assert other.turns() == turns
    expect(other.page.locator("#message")).to_have_value("Mine")


def test_a_tab_follows_another_and_keeps_its_own_where_they_part(desk):
    desk.editor.fill("Once")
    settle(desk)
    other = desk.new_tab()
    expect(other.editor).to_have_value("Once")
    desk.intercept("hold")
    desk.page.click("#go")
    other.editor.press_sequentially(" MINE")
    settle(other)
    desk.page.evaluate("release()")
    desk.finish()
    for tab in (desk, other):
        expect(tab.status).to_contain_text("Another tab")
    texts = [desk.text, other.text]
    assert (len(texts[0]), texts[1]) == (12, "Once MINE")
    for tab, text in zip((desk, other), texts, strict=True):
        tab.reload()
        assert tab.text == text
        assert {*tab.versions()} >= {*texts}
    third = desk.new_tab()
    third.editor.press_sequentially("!")
    expect(desk.editor).to_have_value(texts[0] + "!")
    third.page.click("#undo")
    third.editor.press_sequentially("?")
    expect(desk.editor).to_have_value(texts[0] + "?")
    assert other.text == texts[1]


def test_words_are_found_though_a_typo_in_them_was_mended(desk):
    for key in [*"lighthoud", "Backspace", *"se"]:
        desk.page.keyboard.press(key)
    desk.page.click("#clear")
    desk.page.click("#show-versions")
    desk.page.fill("#search", "Lighthouse")
    desk.page.click("#version-list button")
    expect(desk.page.locator("#preview")).to_have_text("lighthouse")


def test_what_is_typed_over_while_the_model_replies_is_kept(desk):
    desk.mode("chat")
    desk.intercept("hold")
    desk.page.fill("#message", "One")
    desk.page.click("#go")
    for message in ("my draft", "x"):
        desk.page.fill("#message", message)
    desk.page.keyboard.press("Escape")
    desk.finish()
    expect(desk.page.locator("#message")).to_have_value("x")
    assert any("my draft" in text for text in desk.versions())


def test_a_story_that_is_deleted_in_mid_word_leaves_nothing(desk):
    desk.page.evaluate("() => { window.confirm = () => true; }")
    desk.page.keyboard.type("Secret")
    desk.page.click("#show-shelf")
    desk.page.get_by_label("Delete Secret").click()
    settle(desk)
    left = desk.page.evaluate("""async () => {
      const {Database} = await import("./static/database.js");
      const database = new Database({});
      await database.open();
      return database.find();
    }""")
    assert left == []


@pytest.mark.parametrize("seed", range(3))
def test_everything_typed_can_be_reached_after_random_use(desk, seed):
    chance, seen = random.Random(seed), set()
    desk.editor.fill("Once")
    settle(desk)
    tabs = [desk, desk.new_tab()]

    def type_a_word(tab):
        start = chance.randrange(len(tab.text) + 1)
        tab.select(start, start + chance.choice([0, 0, 6]))
        tab.page.keyboard.insert_text(word := f"[{len(seen)}]" + chance.choice(["", "\n", "😀"]))
        seen.add(word)

    def delete(tab):
        tab.select(start := chance.randrange(len(tab.text) + 1), start + chance.randrange(9))
        tab.page.keyboard.press("Backspace")

    def branch(tab):
        tab.select(chance.randrange(len(tab.text) + 1))
        tab.page.keyboard.press("Alt+Enter")
        tab.page.locator("#candidates button:visible").evaluate_all("all => all.at(-1)?.click()")
        tab.finish()

    def click(button):
        return lambda tab: [tab.page.locator(button).evaluate("e => e.click()"), tab.finish()]

    def reopen(tab):
        tab.page.goto("about:blank")
        tab.page.close()
        tabs[0] = tabs[1].new_tab()

    actions = [type_a_word] * 6 + [delete, branch, branch, lambda tab: tab.reload(), reopen]
    actions += [
        click(f"#{name}") for name in ("undo", "undo", "redo", "go", "go", "retry", "clear")
    ]
    for _ in range(45):
        if chance.random() < 0.3:
            tabs.reverse()
        tabs[0].page.bring_to_front()
        chance.choice(actions)(tabs[0])
    for tab in tabs:
        tab.page.goto("about:blank")
    versions = tabs[0].new_tab().versions()
    assert len(seen) > 8
    assert {word for word in seen if not any(word in text for text in versions)} == set()


def test_a_child_of_a_version_that_another_tab_goes_on_changing_stays_whole(desk):
    texts = desk.page.evaluate("""async () => {
      const {Story, firstRecords} = await import("./static/story.js");
      const stored = new Map(firstRecords("compare", {opening: ""}).map(r => [r.id, r]));
      const save = (...records) => records.forEach(r => stored.set(r.id, structuredClone(r)));
      const open = () => new Story([...stored.values()], save);
      const edit = {start: 0, caret: 0, added: "x", removed: ""};
      const type = (story, opening) => story.edit({opening}, edit);
      const one = open();
      type(one, "middle");
      const other = open();
      type(other, "middle end");
      type(one, "start middle");
      const last = open();
      return [...last.versions.keys()].map(id => last.stateAt(id).opening);
    }""")
    assert sorted(texts) == ["", "middle end", "start middle"]


def test_full_storage_is_said_at_once_with_a_download(desk):
    desk.editor.fill("Saved")
    settle(desk)
    desk.page.evaluate("""() => {
      window.put = IDBObjectStore.prototype.put;
      IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
    }""")
    desk.page.keyboard.type(" and not")
    expect(desk.page.locator("#unsaved")).to_be_visible()
    assert "and not" in desk.download("#rescue")[1]
    desk.page.evaluate("() => { IDBObjectStore.prototype.put = put; }")
    desk.editor.press_sequentially(" yet")
    expect(desk.page.locator("#unsaved")).to_be_hidden()
    desk.reload()
    assert desk.text == "Saved and not yet"


def test_stories_are_named_opened_downloaded_and_deleted(desk, tmp_path):
    page = desk.page
    desk.editor.fill("First words")
    (tmp_path / "Novel.md").write_bytes("# Één\r\n\r\nTwo\r\n".encode("utf-8-sig"))
    desk.upload("#open-file", tmp_path / "Novel.md")
    expect(desk.editor).to_have_value("# Één\n\nTwo\n")
    page.fill("#name", "A/B")
    page.click("#show-shelf")
    assert desk.download("#download") == ("A B.md", "# Één\n\nTwo\n")
    page.click("#show-shelf")
    page.click("#new")
    expect(desk.editor).to_have_value("")
    desk.reload()
    assert stories(desk) == ["A/B", "First words"]

    page.click("#show-shelf")
    page.evaluate("() => { window.confirm = () => true; }")
    page.get_by_label("Delete A/B").click()
    page.locator("#stories button", has_text="First words").click()
    expect(desk.editor).to_have_value("First words")
    desk.reload()
    assert stories(desk) == ["First words"]


@pytest.mark.parametrize(
    ("field", "content", "cause"),
    [
        ("#open-file", "Één".encode("utf-16"), "UTF-8"),
        ("#open-file", "Één".encode("cp1252"), "UTF-8"),
        ("#open-file", b"PK\3\4\0\0", "UTF-8"),
        ("#open-file", b"a" * 5_000_001, "5 MB"),
        ("#restore", b'{"format": "entropy-sampler desk", "vers', "not a whole backup"),
        ("#restore", b"[1]", "not a backup"),
        ("#restore", b'{"format": "entropy-sampler desk", "version": 3}', "version 3"),
        (
            "#restore",
            b'{"format": "entropy-sampler desk", "version": 2, "records": [{}]}',
            "damaged",
        ),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_gets_its_cause(desk, tmp_path, field, content, cause):
    desk.editor.fill("Mine")
    (tmp_path / "file.txt").write_bytes(content)
    desk.upload(field, tmp_path / "file.txt")
    expect(desk.error).to_contain_text(cause)
    assert (desk.text, stories(desk)) == ("Mine", ["Mine"])


def test_a_backup_restores_everything_beside_what_is_there(desk, each_browser, server, tmp_path):
    text = desk.write()
    desk.page.click("#clear")
    desk.set(banned_strings="one")
    desk.mode("chat")
    desk.send("Hello")
    desk.page.click("#show-shelf")
    name, backup = desk.download("#back-up")
    assert json.loads(backup)["version"] == 2
    (tmp_path / name).write_text(backup)
    with fresh_desk(each_browser, server) as other:
        other.open().editor.fill("Mine")
        other.set(banned_strings="two")
        for _ in range(2):
            other.upload("#restore", tmp_path / name)
            expect(other.page.locator("#stories li:visible")).to_have_count(3)
            other.page.keyboard.press("Escape")
        other.reload()
        assert sorted(stories(other)) == ["Hello", "Mine", "Untitled story"]
        expect(other.page.locator("#set-banned_strings")).to_have_value("two\none")
        other.page.click("#show-shelf")
        other.page.locator("#stories button", has_text="Untitled").click()
        expect(other.editor).to_have_value("")
        other.page.click("#undo")
        expect(other.editor).to_have_value(text)
        expect(other.page.locator("#write .token")).to_have_count(8)


def test_drafts_of_format_1_open_whole_and_once(desk):
    page, asked = desk.page, {"opening": "O", "isInstruction": False}
    reply = [{"text": "<think>\nHm\n</think>\n\nA"}, TOKEN]
    desk.open_with_draft(
        mode="chat",
        isTinted=False,
        write=[{"text": "a"}, TOKEN | {"isFirst": True}],
        message="Hi",
        settings={"preset": "wave", "changes": {"alpha": 0.5, "stop": ["x"]}},
        chat={"system": "S", "turns": [{"role": "assistant", "pieces": reply}]},
        compare={**asked, "asked": asked, "panes": [[], [TOKEN]]},
    )
    values = {"#notes": "S", "#message": "Hi", "#messages textarea": "A b", "#preset": "wave"}
    for place, value in (values | {"#set-alpha": "0.5", "#set-stop": "x"}).items():
        expect(page.locator(place)).to_have_value(value)
    expect(page.locator("#messages details p")).to_have_text("Hm")
    expect(page.locator("#tint")).not_to_be_checked()
    desk.mode("compare")
    expect(page.locator("#opening")).to_have_value("O")
    expect(page.get_by_label("Your settings")).to_have_value(" b")
    desk.mode("write")
    expect(desk.editor).to_have_value("a b")
    expect(page.locator("#write .token")).to_have_count(1)
    page.keyboard.type("c")
    desk.enter("alpha", "0.1")
    desk.reload()
    assert sorted(stories(desk)) == ["A b", "O", "a bc"]
    expect(page.locator("#set-alpha")).to_have_value("0.1")


def test_a_damaged_draft_is_kept(desk):
    desk.open_with_draft(write=3, message="Hi")
    expect(desk.error).to_contain_text("damaged")
    assert stories(desk) == ["Hi"]
    assert desk.page.evaluate(f"localStorage['{DRAFT}.write.damaged']") == "3"
