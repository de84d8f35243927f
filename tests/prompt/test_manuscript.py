"""How a style, a direction and a suffix reach a chat model that continues a raw prompt."""

import pytest
from support.scripted import write_speaker
from support.templates import PLAIN, REPLY, STRICT

from entropy_sampler import EntropySampler, Settings
from entropy_sampler.config.presets import BUILT_IN
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import ChatPrompt, RawPrompt
from llama_capi import Model

EARLIER = "Anna lit the lamp.\n\nThe wind had dropped."
ENDING = '"Who is there? Speak up," she called into the'
STORY = f"{EARLIER} {ENDING}"
ASKED = "Write a whole chapter of a book, at least 5,000 words long. Write only its text."
TOLD = "In the next two or three sentences, this must happen: She runs."


def seen(model, prompt, limit=2048, template=PLAIN + REPLY, **settings):
    """The text that the model gets, that of its negative prompt, and the layout."""
    encoder = PromptEncoder(model, limit, template)
    prompt = RawPrompt([prompt]) if isinstance(prompt, str) else prompt
    tokens, layout = encoder.encode(prompt, Settings().updated(settings))
    healed, decode = layout.healing.text.decode(), encoder.tokenizer.decode
    return (
        decode(tokens) + healed,
        decode(layout.negative) + healed if layout.negative else "",
        layout,
    )


def test_a_raw_prompt_without_instructions_stays_as_it_is(tiny):
    assert seen(tiny, STORY, negative_prompt="Dull.", profile_strength=1)[0] == STORY
    for prompt in (RawPrompt([STORY], is_scored=True), RawPrompt([*STORY.encode()])):
        text, _, layout = seen(tiny, prompt, style="Plain.", direction="She runs.")
        assert (text, layout.has_instructions) == (STORY, False)


def test_with_a_style_the_manuscript_is_the_assistants_own_reply(tiny):
    text, negative, layout = seen(tiny, STORY, style="Plain.", negative_prompt="Dull.")
    assert text == f"<system>Plain.<user>{ASKED}<assistant>{STORY}"
    assert negative == text.replace("Plain.", "Dull.")
    assert (layout.is_chat, layout.reply.answer_so_far) == (False, "")


def test_the_model_chooses_again_how_the_manuscript_s_last_token_goes_on(tiny):
    assert seen(tiny, "He left.", style="Plain.")[2].healing.text == b"."
    assert seen(tiny, "He left.", style="Plain.", token_healing="off")[2].healing.text == b""
    assert seen(tiny, "So he", style="Plain.")[2].healing.text == b""
    assert seen(tiny, "He left.")[2].healing.text == b""


def test_prose_has_no_negative_prompt_where_the_manuscript_sets_the_voice(tiny):
    prose = BUILT_IN["prose"]
    formatted = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert seen(tiny, STORY, **prose)[1] == seen(tiny, STORY, **prose | {"style": ""})[1] == ""
    for prompt, changes in [
        (STORY, {"direction": "She runs."}),
        (STORY, {"contrast_manuscript": True}),
        (formatted, {}),
        (ChatPrompt([{"role": "user", "content": "Hi"}]), {}),
    ]:
        assert prose["negative_prompt"] in seen(tiny, prompt, **prose | changes)[1]


def test_a_direction_comes_before_the_last_sentence_and_not_within_a_quotation(tiny):
    text, negative, _ = seen(tiny, STORY, direction="She runs.", negative_prompt="Dull.")
    assert f"<assistant>{EARLIER}<user>" in text
    assert text.endswith(f"{TOLD}<assistant>{ENDING}")
    assert "runs" not in negative


@pytest.mark.parametrize("story", ["Once", "word " * 300, "雨が降った。" * 200, STORY + ".\n\n"])
def test_no_word_of_the_manuscript_is_lost_around_a_direction(tiny, story):
    text = seen(tiny, story, limit=8192, direction="She runs.", token_healing="off")[0]
    replies = [turn.partition("<user>")[0] for turn in text.split("<assistant>")[1:]]
    assert "".join("".join(replies).split()) == "".join(story.split())
    assert story.endswith(replies[-1])
    assert len(text) - text.index(TOLD) < 1200


def test_a_gap_shows_the_model_what_follows(tiny):
    text, _, layout = seen(tiny, RawPrompt([STORY], " dark. Nobody came."))
    assert text.endswith(f"like this:\n\ndark. Nobody came.<assistant>{ENDING}")
    assert layout.suffix == " dark. Nobody came."


def test_a_base_model_sees_what_follows_as_an_epigraph(tiny, monkeypatch):
    monkeypatch.setattr(Model, "chat_template", None)

    def text(suffix, limit=2048, story=STORY, **settings):
        return seen(tiny, RawPrompt([story], suffix), limit, None, **settings)[0]

    assert text(" dark. Nobody came.") == f"“dark. Nobody came.”\n\n{STORY}"
    assert text("\n", style="Plain.") == STORY
    assert text("x" * 400, 256) == f"“{'x' * 12}”\n\n{STORY}"
    nearly_full = len(tiny.vocab.tokenize(STORY)) + 20
    assert text(" dark.", nearly_full) == STORY
    assert text(" dark.", nearly_full, context_shift=True, n_keep=-1) == STORY
    cut = text(" dark.", 256, STORY * 9, context_shift=True)
    assert (cut.startswith("“dark.”\n\n"), cut.endswith(ENDING)) == (True, True)


def test_a_chat_gets_the_direction_in_its_last_user_message(tiny):
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("user", "Go"), ("assistant", "So")]
    chat = ChatPrompt([{"role": role, "content": content} for role, content in turns])
    text = seen(tiny, chat, direction="She runs.")[0]
    assert text == f"<user>Hi<assistant>Yes?<user>Go\n\n{TOLD}<assistant>So"


def test_a_chat_that_the_client_formatted_keeps_its_turns(tiny):
    def chat(system, user):
        turns = f"system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n"
        return f"<|im_start|>{turns}<|im_start|>assistant\nMara:"

    text = seen(tiny, chat("Be Mara.", "Hi"), style="Plain.", direction="She runs.")[0]
    assert text == chat("Be Mara.\n\nPlain.", f"Hi\n\n{TOLD}")


@pytest.mark.parametrize("ending", ["Mara:", "Mara: ", "Mara:\n\n"])
def test_a_formatted_chat_s_negative_prompt_has_neither_style_nor_direction(tiny, ending):
    chat = f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{ending}"
    negative = seen(tiny, chat, style="Plain.", direction="She runs.", negative_prompt="Dull.")[1]
    assert negative == f"Dull.\n\n{chat}"


@pytest.mark.parametrize("reply", ["", "So"])
def test_a_chat_s_negative_prompt_has_the_user_s_turn_though_a_system_message_follows(tiny, reply):
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("user", "Go"), ("system", "Be brief.")]
    turns += [("assistant", reply)] if reply else []
    chat = ChatPrompt([{"role": role, "content": content} for role, content in turns])
    negative = seen(tiny, chat, negative_prompt="Dull.")[1]
    assert negative == f"<system>Dull.<user>Go<assistant>{reply}"


@pytest.mark.parametrize(("n_keep", "kept"), [(-2, ""), (0, ""), (6, "NOTES.")])
def test_truncation_keeps_the_header_and_what_n_keep_counts(tiny, n_keep, kept):
    story = "NOTES." + " It rained." * 200
    text = seen(tiny, story, 300, style="Plain.", context_shift=True, n_keep=n_keep)[0]
    assert text.startswith(f"<system>Plain.<user>{ASKED}<assistant>{kept} It")
    assert 150 < len(text) <= 300


def test_truncation_keeps_the_header_where_the_system_prompt_is_in_the_last_turn(tiny):
    asked = {"style": "Plain.", "direction": "She runs.", "context_shift": True}
    text = seen(tiny, "It rained. " * 200, 512, STRICT["system in the last turn"], **asked)[0]
    assert text.startswith(f"<user>{ASKED}<assistant>")


def test_a_model_that_would_end_its_reply_at_once_writes_on(library, tmp_path):
    path = write_speaker(tmp_path, PLAIN + REPLY, [["?", "Yes"]])
    with Model(library, path), EntropySampler(path, seed=1, loop_guard=False) as sampler:
        assert sampler.generate("?", 20, raw=True) == "Yes"
        *_, last = sampler.stream("?", 20, raw=True, style="Plain.")
    assert (last.result.finish_cause, last.result.warnings) == ("max_tokens", ())


def test_a_grammar_decides_for_itself_how_soon_the_text_may_end(tiny):
    assert seen(tiny, STORY, style="Plain.")[2].min_tokens > 0
    assert seen(tiny, STORY, style="Plain.", grammar="root ::= [0-9]+")[2].min_tokens == 0


def test_a_rewrite_that_cannot_be_shown_changes_nothing(tiny):
    prompt = RawPrompt([*STORY.encode()], "Then he left.")
    asked = {"negative_prompt": "Dull."}
    assert seen(tiny, prompt, rewrite="He was sad.", **asked) == seen(tiny, prompt, **asked)


def test_a_rewrite_says_that_it_drops_the_negative_prompt(tiny):
    with EntropySampler(tiny.path, rewrite="He was sad.", profile_strength=0) as sampler:
        *_, own = sampler.stream("So", 1, raw=True, negative_prompt="Dull.")
        *_, prose = sampler.stream("So", 1, raw=True, preset="prose", profile_strength=0)
    assert own.result.warnings == ("negative_prompt is not used, since a passage is rewritten.",)
    assert prose.result.warnings == ()


def test_a_blank_line_before_a_rewritten_paragraph_does_not_end_it(library, tmp_path):
    script = ["?", "\n\n", "Short.", " \n\n", "More."]
    with EntropySampler(write_speaker(tmp_path, PLAIN + REPLY + "?", [script])) as sampler:
        assert sampler.generate("Hi", rewrite="A.") == "\n\nShort. "


def test_a_gap_never_ends_inside_a_quotation(library, tmp_path):
    path = write_speaker(tmp_path, PLAIN + REPLY, [["?", "“No", " way"]])
    with EntropySampler(path, seed=1) as sampler:
        assert sampler.generate("?", suffix="Then") == "“No way” "
        assert sampler.generate("?", suffix="”, I said.") == "“No way"


@pytest.mark.parametrize("turn_break", ["<|im_start|>", "{{ '\\n' }}"])
def test_a_quotation_that_opens_in_the_suffix_does_not_count_for_the_gap(
    library, tmp_path, turn_break
):
    template = (PLAIN + REPLY).replace("<{{", turn_break + "<{{")
    path = write_speaker(tmp_path, template, [["?", "No."], ["!", "“No", " way"]])
    with EntropySampler(path, seed=1) as sampler:
        assert sampler.generate("?", suffix="Then he spoke.\n“Go on") == "No. "
        assert sampler.generate("!", suffix=f"I said, “{'no, ' * 150}never.”") == "“No way” "


def test_a_gap_does_not_copy_the_words_that_follow_it(library, tmp_path):
    path = write_speaker(tmp_path, PLAIN + REPLY, [["?", "Philip struck out", " with all", "."]])
    suffix = "\n\nPhilip struck out with all his strength."
    with EntropySampler(path, seed=1) as sampler:
        assert sampler.generate("?", 9, suffix="\n\nNo.") == "Philip struck out with all."
        assert "struck out with" not in sampler.generate("?", 9, suffix=suffix)
