"""The loop guard: what it breaks, and what it leaves alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.architectures import write_model
from support.driving import SMOL, Run, alone, drain
from support.scripted import END_THINK, write_scripted

from entropy_sampler import EntropySampler, Settings, Token
from entropy_sampler.engine.request import Request
from entropy_sampler.sampling.backtracking import MAX_HELD_TOKENS, Backtracker
from entropy_sampler.sampling.loops import LoopGuard
from entropy_sampler.text.word_history import WordHistory, plain_words
from entropy_sampler.tuning.texts import count_ngrams, split_words
from llama_capi import Model

LINE = "And the river runs on to the sea, and the sea never once runs dry."
VERSES = "".join(f"Verse {word} is here.\n{LINE}\n\n" for word in ("one", "two", "three", "four"))
RUSSIAN = "".join(
    f"Вот {word} куплет,\nИ {word} ответ.\n\nА река всё течёт и течёт до утра,\n"
    "И поёт нам вода, что прощаться пора.\n\n"
    for word in ("первый", "второй", "третий")
)
CODE = "    if value is not None and value not in seen and len(seen) < limit: seen.add(value)\n"
ROW = "| not known | not known | not known | none so far | none so far | none |\n"
# `loopy` adds biases for " a" and " b", with which a tiny model loops at once.
LOOPY = {"ignore_eos": True, "max_tokens": 200, "temperature": 0.5}


def most_repeats(text):
    return max(count_ngrams([split_words(text.casefold())], 12).values(), default=0)


def first_objection(vocab, prompt, text, **options):
    """What the guard would leave of `text`, or None if it would let all of it stand."""
    backtracker = Backtracker(vocab, LoopGuard(vocab.tokenize(prompt), vocab, **options), None)
    tokens, held = vocab.tokenize(text), 0
    for length, token in enumerate(tokens, 1):
        if count := backtracker.read(token, vocab.piece(token), held + 1):
            return b"".join(map(vocab.piece, tokens[: length - count])).decode(errors="replace")
        held = backtracker.at_risk
    return None


@pytest.mark.parametrize("text", [f"Verse one.\nIt is here.\n{LINE}\n\n" * 4, VERSES * 3])
def test_verse_that_brings_nothing_new_is_a_loop(smol, text):
    assert len(first_objection(smol.vocab, "Write a poem.", text)) < 0.7 * len(text)


def test_a_line_that_a_chat_quotes_may_recur_in_prose(smol):
    prompt, text = f"Beende jeden Absatz mit „{LINE}“", " ".join(f"{n}. {LINE}" for n in "ABCD")
    assert first_objection(smol.vocab, prompt, text, is_chat=True) is None
    assert first_objection(smol.vocab, prompt, text) is not None


@given(st.text("aB é'日🙂.\n_", max_size=30), st.data())
def test_a_trail_does_not_depend_on_the_tokens(text, data):
    history, encoded = WordHistory(), text.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(encoded)), max_size=8)))
    for start, stop in zip([0, *cuts], [*cuts, len(encoded)], strict=True):
        history.push(0, b"x\xe6")
        history.rewind(1)
        history.push(0, encoded[start:stop])
    assert history.words.rstrip() == plain_words(text).rstrip()
    assert history.written == encoded


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"{LINE} So it goes. {LINE}", f"{LINE} So it goes."),
        (f"{LINE}\n{LINE.upper().replace(',', ' -')}", f"{LINE}\n"),
        ("It was" + " very," * 30, "It was very,"),
    ],
)
def test_it_goes_back_to_where_the_repeat_began(smol, text, left):
    assert first_objection(smol.vocab, "Write a story.", text) == left


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Write a poem with a refrain.", VERSES),
        (f"Write a poem. End every stanza with: {LINE}", VERSES),
        ("Write a sea song.", VERSES),
        ("Écris un poème dont chaque strophe finit de même.", VERSES),
        ("Andika shairi lenye kibwagizo.", f"{VERSES}{LINE}\n"),
        ("Напиши стихи с припевом.", RUSSIAN),
        (f"Mend the typos:\n{VERSES}", VERSES),
        (f"Quote this, and discuss it: {LINE}", f"{LINE} As I said: {LINE}"),
        ("Write a function.", CODE * 5),
        ("Write a query.", f"```\n{VERSES}"),
        ("Make a table.", ROW * 6),
        ("書いて。", "行かなければなりませんでした。そして食べなければなりませんでした"),
        ("Count.", "0 " * 100),
        ("Write a story.", f"<think>{LINE}</think>{LINE}"),
    ],
)
def test_repetition_that_was_asked_for_stands(smol, prompt, text):
    assert first_objection(smol.vocab, prompt, text) is None


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Write a story.", VERSES.replace("\n", " ")),
        (LINE, VERSES.replace("\n", " ")),
        ("Write a song.", VERSES * 9),
        ("Code.", CODE * 40),
        ("写", "他走进了那间没有人住的老房子。" * 6),
    ],
)
def test_it_does_not_stand_without_end(smol, prompt, text):
    assert first_objection(smol.vocab, prompt, text) is not None


def test_an_answer_may_repeat_reasoning_that_a_control_token_ends(library, tmp_path):
    with Model(library, write_scripted(tmp_path)) as model:
        backtracker = Backtracker(model.vocab, LoopGuard([], model.vocab, (b"</think>",)), None)
        tokens = [*LINE.encode(), END_THINK, *LINE.encode()]
        assert not any(backtracker.read(token, model.vocab.piece(token), 32) for token in tokens)


@pytest.fixture(scope="module")
def sampler(smol):
    with EntropySampler(SMOL, n_ctx=512, seed=1, temperature=0.2, ignore_eos=True) as sampler:
        yield sampler


def test_a_real_loop_is_broken_and_the_text_goes_on(sampler):
    prompt = "The man walked to the door. He"
    looping = {"raw": True, "alpha": -0.5}
    assert most_repeats(sampler.generate(prompt, 120, loop_guard=False, **looping)) >= 3
    *events, last = sampler.stream(prompt, 120, **looping)
    assert most_repeats(last.result.text) == 1
    assert last.result.stats.rewinds > 0
    assert [e.step.token_id for e in events if isinstance(e, Token)] == last.result.token_ids
    assert len(last.result.token_ids) == 120


def test_a_real_model_still_copies_a_passage_and_a_table(sampler):
    assert sampler.generate(f"{VERSES}Once more:\n\nVerse one", 70, raw=True).count(LINE) >= 2
    assert sampler.generate(ROW * 3, 80, raw=True, token_healing="off").count(ROW) >= 3


def loopy(model):
    first, second = (model.vocab.tokenize(f"x {letter}")[-1] for letter in "ab")
    return LOOPY | {"logit_bias": {first: 12, second: 8}}


@pytest.mark.parametrize("kind", ["tiny", "mamba", "gemma3"])
def test_it_works_in_a_batch_with_bans_and_a_rolling_window(
    library, tiny, make_engine, tmp_path, kind
):
    model = tiny if kind == "tiny" else Model(library, write_model(tmp_path / "m.gguf", kind))
    engine = make_engine(model, 96, parallel=2)
    settings = loopy(model) | {"context_shift": True, "banned_strings": ["b b b"]}
    assert most_repeats(alone(engine, [100], loop_guard=False, **settings).result.text) >= 3
    runs = [Run(engine, [100], choice=choice, **settings) for choice in range(2)]
    drain(engine)
    for run in runs:
        assert (len(run.result.token_ids), run.result.finish_cause) == (200, "max_tokens")
        assert most_repeats(run.result.text) == 1
        assert "b b b" not in run.result.text


def test_it_gives_up_rather_than_end_a_text(tiny, make_engine):
    only = dict.fromkeys({*range(320)} - {259, 258}, -100) | {258: -25}
    result = alone(make_engine(tiny), [100], max_tokens=100, logit_bias=only).result
    assert (result.text, result.finish_cause) == (" a" * 100, "max_tokens")
    assert 0 < result.stats.rewinds < 12


@pytest.mark.parametrize(
    "changes", [{"temperature": 0}, {"top_k": 1}, {"grammar": 'root ::= " a"+'}, {"scores_from": 1}]
)
def test_greedy_decoding_grammars_and_scoring_are_left_alone(tiny, make_engine, changes):
    engine, changes = make_engine(tiny), dict(changes)
    scores_from = changes.pop("scores_from", None)
    settings = Settings(seed=1).updated(loopy(tiny) | changes)
    job = engine.submit(engine.prepare(Request([100, 101], settings, scores_from=scores_from), id))
    drain(engine)
    assert (job.stats.rewinds, len(job.output.token_ids)) == (0, 200)


def test_a_stream_is_held_back_by_a_bounded_number_of_words(tiny, make_engine):
    engine = make_engine(tiny)
    run, lags = Run(engine, [100], **loopy(tiny)), []
    while engine.has_work:
        engine.step()
        held = run.job.transcript.tokens[run.job.transcript.committed :]
        assert len(held) <= MAX_HELD_TOKENS
        lags.append(
            len(split_words(b"".join(map(tiny.vocab.piece, held)).decode(errors="replace")))
        )
    assert 0 < max(lags) <= 12
