"""Nothing that is typed into the playground is lost: its versions, tabs, files and old drafts."""

import json
import random
from operator import itemgetter
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.playground import DRAFT, fresh_tab, letter_server

from entropy_sampler.files.word import read_docx, write_docx

TOKEN = {"text": " b", "alpha": 0, "h": 0.9, "chosen": 0, "plain": 0, "options": [[" b", 1, 0.9]]}


@pytest.fixture(scope="module")
def server(tiny):
    with letter_server(tiny, "-n", 8) as started:
        yield started


@pytest.fixture
def tab(each_browser, server):
    with fresh_tab(each_browser, server) as opened:
        yield opened.open()


def stories(tab):
    tab.page.click("#show-stories")
    names = tab.page.locator("#stories bdi").all_text_contents()
    tab.page.keyboard.press("Escape")
    return names


def test_a_sentence_that_was_undone_can_be_found_and_brought_back(tab):
    page, first = tab.page, tab.write()
    page.keyboard.type(" MY SENTENCE")
    page.click("#undo")
    tab.press("#go")
    assert "MY" not in tab.text
    tab.reload()
    page.click("#show-versions")
    page.fill("#search", "my sent")
    expect(page.locator("#version-list li")).to_have_count(1)
    expect(page.locator("#version-list li")).to_contain_text("another branch")
    page.click("#version-list button")
    expect(page.locator("#preview ins")).to_have_text("MY SENTENCE")
    page.click("#bring-back")
    expect(tab.editor).to_have_value(f"{first} MY SENTENCE")


def test_undo_outlives_a_reload_after_a_branch_or_a_clear(tab):
    tab.write()
    tab.page.keyboard.type(" MINE")
    whole = tab.text
    tab.click_token(next(n for n in range(8) if whole[4 + n] != " "))
    for button in (tab.page.locator("#candidates button").last, "#clear"):
        tab.press(button)
        tab.reload()
        assert "MINE" not in tab.text
        tab.page.click("#undo")
        expect(tab.editor).to_have_value(whole)


def test_retry_replaces_only_the_last_continuation(tab):
    first = tab.write()
    tab.press("#go")
    second = tab.text
    tab.set(seed=2)
    tab.reload()
    tab.press("#retry")
    assert (tab.text.startswith(first), tab.text != second, tab.text != first) == (True,) * 3
    assert second in tab.versions()
    tab.page.keyboard.type("X")
    expect(tab.page.locator("#retry")).to_be_disabled()


def test_closing_the_tab_in_a_retry_keeps_the_reply_and_the_message_box(tab):
    tab.mode("chat")
    tab.send("One")
    turns = tab.turns()
    tab.intercept("hold")
    tab.page.click("#retry")
    tab.page.fill("#message", "Mine")
    tab.page.goto("about:blank")
    other = tab.new_tab()
    assert other.turns() == turns
    expect(other.page.locator("#message")).to_have_value("Mine")


def test_a_tab_follows_another_and_keeps_its_own_where_they_diverge(tab):
    tab.editor.fill("Once")
    tab.settle()
    other = tab.new_tab()
    expect(other.editor).to_have_value("Once")
    tab.intercept("hold")
    tab.page.click("#go")
    other.editor.press_sequentially(" MINE")
    other.settle()
    tab.page.evaluate("release()")
    tab.finish()
    for each in (tab, other):
        expect(each.status).to_contain_text("Another tab")
    texts = [tab.text, other.text]
    assert (len(texts[0]), texts[1]) == (12, "Once MINE")
    for each, text in zip((tab, other), texts, strict=True):
        each.reload()
        assert each.text == text
        assert {*each.versions()} >= {*texts}
    third = tab.new_tab()
    third.editor.press_sequentially("!")
    expect(tab.editor).to_have_value(texts[0] + "!")
    third.page.click("#undo")
    third.editor.press_sequentially("?")
    expect(tab.editor).to_have_value(texts[0] + "?")
    assert other.text == texts[1]


def test_words_are_found_though_a_typo_in_them_was_fixed(tab):
    for key in [*"lighthoud", "Backspace", *"se"]:
        tab.page.keyboard.press(key)
    tab.page.click("#clear")
    tab.page.click("#show-versions")
    tab.page.fill("#search", "Lighthouse")
    tab.page.click("#version-list button")
    expect(tab.page.locator("#preview")).to_have_text("lighthouse")


def test_what_is_typed_over_while_the_model_replies_is_kept(tab):
    tab.mode("chat")
    tab.intercept("hold")
    tab.page.fill("#message", "One")
    tab.page.click("#go")
    for message in ("my draft", "x"):
        tab.page.fill("#message", message)
    tab.page.keyboard.press("Escape")
    tab.finish()
    expect(tab.page.locator("#message")).to_have_value("x")
    assert any("my draft" in text for text in tab.versions())


def test_a_deleted_story_is_restored_and_an_erased_one_leaves_nothing(tab, server):
    tab.page.evaluate("() => { window.confirm = () => true; }")
    tab.page.keyboard.type("Secret")
    tab.page.click("#show-stories")
    tab.page.get_by_label("Delete Secret").click()
    tab.page.click("#deleted-stories summary")
    for button, texts in (("Restore", ["Secret"]), ("Delete", []), ("Erase", [])):
        tab.page.get_by_label(f"{button} Secret").click()
        tab.settle()
        assert [file.read_text() for file in server.stories.glob("*.md")] == texts
    expect(tab.page.locator("#deleted-stories")).to_be_hidden()
    assert not any(b"ecret" in file.read_bytes() for file in server.stories.iterdir())


@pytest.mark.parametrize("seed", range(3))
def test_everything_typed_can_be_reached_after_random_use(tab, seed):
    chance, seen = random.Random(seed), set()
    tab.editor.fill("Once")
    tab.settle()
    tabs = [tab, tab.new_tab()]

    def type_a_word(each):
        start = chance.randrange(len(each.text) + 1)
        each.select(start, start + chance.choice([0, 0, 6]))
        each.page.keyboard.insert_text(word := f"[{len(seen)}]" + chance.choice(["", "\n", "😀"]))
        seen.add(word)

    def delete(each):
        each.select(start := chance.randrange(len(each.text) + 1), start + chance.randrange(9))
        each.page.keyboard.press("Backspace")

    def branch(each):
        each.select(chance.randrange(len(each.text) + 1))
        each.page.keyboard.press("Alt+Enter")
        each.page.locator("#candidates button:visible").evaluate_all("all => all.at(-1)?.click()")
        each.finish()

    def click(button):
        return lambda each: [each.page.locator(button).evaluate("e => e.click()"), each.finish()]

    def reopen(each):
        each.page.goto("about:blank")
        each.page.close()
        tabs[0] = tabs[1].new_tab()

    actions = [type_a_word] * 6 + [delete, branch, branch, lambda each: each.reload(), reopen]
    actions += [
        click(f"#{name}") for name in ("undo", "undo", "redo", "go", "go", "retry", "clear")
    ]
    for _ in range(45):
        if chance.random() < 0.3:
            tabs.reverse()
        tabs[0].page.bring_to_front()
        chance.choice(actions)(tabs[0])
    for each in tabs:
        each.page.goto("about:blank")
    versions = tabs[0].new_tab().versions()
    assert len(seen) > 8
    assert {word for word in seen if not any(word in text for text in versions)} == set()


def test_a_child_of_a_version_that_another_tab_goes_on_changing_stays_whole(tab):
    texts = tab.page.evaluate("""async () => {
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


def test_what_is_typed_while_the_server_is_down_is_saved_when_it_returns(
    each_browser, tiny, tmp_path
):
    folder = tmp_path / "stories"
    with letter_server(tiny, stories=folder) as first, fresh_tab(each_browser, first) as tab:
        tab.open().editor.fill("Saved")
        tab.settle()
        first.process.kill()
        tab.page.keyboard.type(" and not")
        expect(tab.page.locator("#unsaved")).to_contain_text("kept in this browser")
        assert "and not" in tab.download("#rescue")[1]
        tab.page.goto("about:blank")
        with letter_server(tiny, "--port", first.port, stories=folder):
            assert tab.open().text == "Saved and not"
            tab.settle()
    assert [file.read_text() for file in folder.glob("*.md")] == ["Saved and not"]


def test_another_browser_and_another_editor_share_the_story(tab, each_browser, server):
    written = tab.write("😀 One.\nTwo")
    tab.settle()
    (file,) = server.stories.glob("*.md")
    assert file.read_text() == written
    with fresh_tab(each_browser, server, keeps_stories=True) as other:
        assert other.open().text == written
        edited = written.replace("One.", "Één,\n\nand")
        file.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
        for each in (tab, other):
            expect(each.editor).to_have_value(edited)
    expect(tab.page.locator("#write .token")).to_have_count(8)
    tab.page.click("#undo")
    tab.settle()
    assert (tab.text, file.read_text()) == (written, written)
    assert edited in tab.versions()


def test_a_tab_that_slept_through_many_versions_catches_up(tab):
    tab.editor.fill("Once")
    tab.settle()
    other = tab.new_tab()
    other.page.evaluate("() => { window.real = fetch; fetch = () => Promise.reject(Error()); }")
    tab.page.evaluate("""() => {
      const input = document.querySelector("#write textarea");
      for (let count = 0; count < 110; count++) {
        input.value = count % 2 ? `${input.value}b` : `a${input.value}`;
        input.dispatchEvent(new InputEvent("input", {bubbles: true}));
      }
    }""")
    tab.settle()
    assert len(tab.versions()) > 55
    other.page.evaluate("() => { fetch = real; }")
    expect(other.editor).to_have_value(tab.text)


def test_what_a_full_disk_refused_is_there_after_a_reload(tab):
    tab.editor.fill("Saved")
    tab.settle()
    tab.page.context.add_init_script(
        refuse := """{
      const real = fetch;
      window.fetch = (path, options) => sessionStorage.isFull && /"type":"/.test(options?.body)
        ? Promise.resolve(new Response('{"error": {"message": "full"}}', {status: 507}))
        : real(path, options);
    }"""
    )
    tab.page.evaluate(f"() => {{ sessionStorage.isFull = 1; {refuse} }}")
    tab.page.keyboard.type(" and not")
    expect(tab.page.locator("#unsaved")).to_be_visible()
    tab.reload()
    assert tab.text == "Saved and not"
    tab.page.evaluate("delete sessionStorage.isFull")
    expect(tab.page.locator("#unsaved")).to_be_hidden()


def test_without_a_store_the_page_says_why_and_keeps_the_text(each_browser, tiny, tmp_path):
    (tmp_path / "file").touch()
    with (
        letter_server(tiny, stories=tmp_path / "file/stories") as server,
        fresh_tab(each_browser, server) as tab,
    ):
        text = tab.open().write()
        expect(tab.page.locator("#unsaved")).to_contain_text("folder of stories")
        tab.reload()
        assert tab.text == text
        (tmp_path / "file").unlink()
        expect(tab.page.locator("#unsaved")).to_be_hidden()
        tab.settle()
        assert [file.read_text() for file in server.stories.glob("*.md")] == [text]


def test_what_format_2_left_in_the_browser_is_moved_whole_and_once(tab, server):
    """Story 0 was renamed in one tab after another had deleted it."""
    stored = json.loads((Path(__file__).parents[1] / "fixtures/playground-2.json").read_text())
    tab.page.goto(f"{server.url}/static/icon.svg")
    tab.page.evaluate(
        """records => new Promise(resolve => {
          sessionStorage.clear();
          const [last] = records.splice(records.findLastIndex(({type}) => type == "version"), 1);
          localStorage["entropy-sampler.desk.2.unsaved.tab"] = JSON.stringify([last]);
          const request = indexedDB.open("entropy-sampler.desk.2");
          request.onupgradeneeded = () => {
            const store = request.result.createObjectStore("records", {keyPath: "id"});
            for (const index of ["type", "story"]) store.createIndex(index, index);
            records.forEach(record => store.put(record));
          };
          request.onsuccess = () => resolve(request.result.close());
        })""",
        [{"type": "story", "id": "0", "story": "0", "kind": "write"}, *stored["records"]],
    )
    tab.open().page.click("#show-stories")
    moved = json.loads(tab.download("#back-up")[1])["records"]
    assert sorted(moved, key=itemgetter("id")) == sorted(stored["records"], key=itemgetter("id"))
    assert [file.read_text() for file in server.stories.glob("Ferry-*.md")] == [tab.text]
    tab.editor.fill("Changed")
    tab.reload()
    assert (tab.text, len(stories(tab))) == ("Changed", 2)


def test_a_folder_a_docx_and_a_lorebook_are_opened(tab, tmp_path):
    (folder := tmp_path / "Novel").mkdir()
    (folder / "Chapter 10.docx").write_bytes(write_docx("# Ten\n\nThe *end*."))
    (folder / "chapter 2.txt").write_bytes("Één\r\n".encode("utf-16"))
    (folder / "cover.jpg").write_bytes(b"\0")
    tab.upload("#open-file", folder / "Chapter 10.docx")
    expect(tab.editor).to_have_value("# Ten\n\nThe *end*.")
    tab.page.click("#show-stories")
    assert tab.download("#download-docx")[0] == "Chapter 10.docx"
    data = bytes(tab.page.evaluate("async () => [...new Uint8Array(await offered.arrayBuffer())]"))
    assert read_docx(data, "") == tab.text
    book = {"entries": {"0": {"key": ["end"], "content": "It is near."}}}
    (tmp_path / "lore.json").write_text(json.dumps(book))
    tab.page.set_input_files("#open-notes", tmp_path / "lore.json")
    expect(tab.page.locator("#notes")).to_have_value("Keys: end\nIt is near.")
    tab.page.click("#show-prompt")
    expect(tab.page.locator("#prompt p")).to_contain_text("It is near.")
    tab.page.keyboard.press("Escape")
    if tab.page.context.browser.browser_type.name == "chromium":  # Firefox's driver takes none.
        tab.upload("#open-folder", folder)
        expect(tab.editor).to_have_value("Één\n\n# Ten\n\nThe *end*.")
        expect(tab.page.locator("#name")).to_have_value("Novel")


def test_stories_are_named_opened_downloaded_and_deleted(tab, tmp_path):
    page = tab.page
    tab.editor.fill("First words")
    (tmp_path / "Novel.md").write_bytes("# Één\r\n\r\nTwo\r\n".encode("utf-8-sig"))
    tab.upload("#open-file", tmp_path / "Novel.md")
    expect(tab.editor).to_have_value("# Één\n\nTwo\n")
    page.fill("#name", "A/B")
    page.click("#show-stories")
    assert tab.download("#download-md") == ("A B.md", "# Één\n\nTwo\n")
    page.click("#show-stories")
    page.click("#new")
    expect(tab.editor).to_have_value("")
    tab.reload()
    assert stories(tab) == ["A/B", "First words"]

    page.click("#show-stories")
    page.get_by_label("Delete A/B").click()
    page.locator("#stories button", has_text="First words").click()
    expect(tab.editor).to_have_value("First words")
    tab.reload()
    assert stories(tab) == ["First words"]


@pytest.mark.parametrize(
    ("field", "content", "cause"),
    [
        ("#open-file", b"PK\3\4word/document.xml", "damaged .docx"),
        ("#open-file", "Één".encode("cp1252"), "UTF-8"),
        ("#open-file", b"PK\3\4\0\0", "ZIP-based"),
        ("#open-file", b"a" * 5_000_001, "5 MB"),
        ("#restore", b'{"format": "entropy-sampler desk", "vers', "not a whole backup"),
        ("#restore", '{"format": "Één"}'.encode("cp1252"), "UTF-8"),
        ("#restore", b"[1]", "not a backup"),
        ("#restore", b'{"format": "entropy-sampler desk", "version": 4}', "version 4"),
        (
            "#restore",
            b'{"format": "entropy-sampler desk", "version": 2, "records": [{}]}',
            "damaged",
        ),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_gets_its_cause(tab, tmp_path, field, content, cause):
    tab.editor.fill("Mine")
    (tmp_path / "file.txt").write_bytes(content)
    tab.upload(field, tmp_path / "file.txt")
    expect(tab.error).to_contain_text(cause)
    assert (tab.text, stories(tab)) == ("Mine", ["Mine"])


def test_a_backup_restores_everything_beside_what_is_there(tab, each_browser, server, tmp_path):
    text = tab.write()
    tab.page.click("#clear")
    tab.set(banned_strings="one")
    tab.mode("chat")
    tab.send("Hello")
    tab.page.click("#show-stories")
    name, backup = tab.download("#back-up")
    assert json.loads(backup)["version"] == 3
    (tmp_path / name).write_text(backup)
    with fresh_tab(each_browser, server) as other:
        other.open().editor.fill("Mine")
        other.set(banned_strings="two")
        for _ in range(2):
            other.upload("#restore", tmp_path / name)
            expect(other.page.locator("#stories li:visible")).to_have_count(3)
            other.page.keyboard.press("Escape")
        other.reload()
        assert sorted(stories(other)) == ["Hello", "Mine", "Untitled story"]
        expect(other.page.locator("#set-banned_strings")).to_have_value("two\none")
        other.page.click("#show-stories")
        other.page.locator("#stories button", has_text="Untitled").click()
        expect(other.editor).to_have_value("")
        other.page.click("#undo")
        expect(other.editor).to_have_value(text)
        expect(other.page.locator("#write .token")).to_have_count(8)


def test_drafts_of_format_1_open_whole_and_once(tab):
    page, asked = tab.page, {"opening": "O", "isInstruction": False}
    reply = [{"text": "<think>\nHm\n</think>\n\nA"}, TOKEN]
    tab.open_with_draft(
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
    expect(page.locator("#show-entropy")).not_to_be_checked()
    tab.mode("compare")
    expect(page.locator("#opening")).to_have_value("O")
    expect(page.get_by_label("Your settings")).to_have_value(" b")
    tab.mode("write")
    expect(tab.editor).to_have_value("a b")
    expect(page.locator("#write .token")).to_have_count(1)
    page.keyboard.type("c")
    tab.set(alpha="0.1")
    tab.reload()
    assert sorted(stories(tab)) == ["A b", "O", "a bc"]
    expect(page.locator("#set-alpha")).to_have_value("0.1")


def test_a_damaged_draft_is_kept(tab):
    tab.open_with_draft(write=3, message="Hi")
    expect(tab.error).to_contain_text("damaged")
    assert stories(tab) == ["Hi"]
    assert tab.page.evaluate(f"localStorage['{DRAFT}.write.damaged']") == "3"


def test_the_stored_names_are_those_of_format_2(tab):
    tab.write()
    tab.page.fill("#name", "Mine")
    tab.reload()
    tab.page.click("#show-stories")
    records = json.loads(tab.download("#back-up")[1])["records"]
    fields = {}
    for record in records:
        fields.setdefault(record["type"], set()).update(record.keys() - {"type", "id", "story"})
    assert fields == {
        "story": {"kind", "name", "time"},
        "bookmark": {"trail", "title", "time"},
        "version": {"parent", "base", "patches", "cause", "words", "time", "isOpen", "place"},
    }
    keys = tab.page.evaluate("[...Object.keys(localStorage), ...Object.keys(sessionStorage)]")
    names = ["shown.kind", "shown.tint", "shown.worn", "place.kind", "place.write", "place.caret"]
    assert set(keys) == {f"entropy-sampler.desk.2.{name}" for name in names}
