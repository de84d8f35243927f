"""Token healing, and writing in the middle of a text."""

import json
import re

import numpy as np
import pytest
from support import tiny as tiny_models
from support.architectures import write_model
from support.driving import SMOL, alone, drain, feed

from entropy_sampler import EntropySampler, Settings
from entropy_sampler.chat.reasoning import THINK
from entropy_sampler.chat.replies import Reply
from entropy_sampler.config.presets import build_settings
from entropy_sampler.engine.request import Request
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import RawPrompt
from entropy_sampler.prompt.layout import PromptLayout
from llama_capi import Context, Model


@pytest.fixture(scope="module")
def sampler(smol):
    with EntropySampler(SMOL, n_ctx=512, seed=1) as sampler:
        yield sampler


def write(sampler, prompt, count=None, **options):
    *events, last = sampler.stream(prompt, count, **{"raw": True} | options)
    assert "".join(event.text for event in (*events, last)) == last.result.text
    return last.result


def test_a_last_space_does_not_break_the_first_word(sampler):
    prompt, greedy = "The capital of France is", {"preset": "plain", "temperature": 0}
    whole, healed = write(sampler, prompt, 6, **greedy), write(sampler, f"{prompt} ", 6, **greedy)
    assert f" {healed.text}" == whole.text
    assert healed.text.startswith("Paris")
    assert (healed.prompt_token_ids, healed.token_ids) == (whole.prompt_token_ids, whole.token_ids)
    unhealed = write(sampler, f"{prompt} ", 6, token_healing=False, **greedy)
    assert unhealed.prompt_token_ids == sampler.encode(f"{prompt} ", raw=True)
    assert not unhealed.text.startswith("Paris")
    assert write(sampler, unhealed.prompt_token_ids, 6, **greedy).text == unhealed.text


def test_any_last_token_can_be_healed(sampler):
    result = write(sampler, "The capital of France is Par", 1, token_healing="any", temperature=0)
    assert result.text == "is"


@pytest.mark.parametrize("mode", ["space", "any"])
@pytest.mark.parametrize(
    "prompt", ["a ", "a   ", "a\n ", " ", "wor", "日本語 ", "a🙂", "a<|im_end|>"]
)
def test_prompt_and_reply_spell_what_the_model_saw(sampler, smol, prompt, mode):
    result = write(sampler, prompt, 3, token_healing=mode, ignore_eos=True)
    seen = b"".join(map(smol.vocab.piece, result.prompt_token_ids + result.token_ids))
    assert seen.decode(errors="replace") == prompt.removesuffix("<|im_end|>") + result.text


def test_a_grammar_describes_the_reply_and_not_the_healed_space(sampler, smol):
    result = write(sampler, "Is snow white? Answer: ", grammar='root ::= "Yes" | "No"')
    assert smol.vocab.text(result.token_ids[0]) == f" {result.text}"
    assert (result.finish_reason, result.finish_cause) == ("stop", "grammar")
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    text = write(sampler, "Two flags: ", json_schema=schema).text
    assert text == json.dumps(json.loads(text))


def test_one_token_is_still_one_token_of_reply(sampler, smol):
    assert write(sampler, "Score: ", 1, grammar="root ::= [0-9]").text.isdigit()
    assert write(sampler, "Answer: ", 1, logit_bias={smol.vocab.tokenize("A")[0]: 100}).text == "A"


def test_a_ban_on_the_first_word_keeps_the_healing(sampler, smol):
    result = write(sampler, "The capital of France is ", 3, banned_strings=["Paris"], temperature=0)
    assert "Paris" not in result.text
    assert smol.vocab.text(result.token_ids[0]).startswith(" ")


@pytest.mark.parametrize("kind", ["tiny", "mamba", "jamba"])
@pytest.mark.parametrize("seed", range(3))
def test_the_text_ends_at_the_best_join(library, tiny, tmp_path, kind, seed):
    path = tiny.path if kind == "tiny" else write_model(tmp_path / "model.gguf", kind)
    grammar = {"grammar": 'root ::= ([a-z]{2,5} ".")+', "ignore_eos": True, "seed": seed}
    with EntropySampler(path, **grammar) as sampler:
        joined = write(sampler, "once", 60, suffix="\nThen it was over, at last.")
        unaware = write(sampler, joined.prompt_token_ids, 60)
    with Model(library, path) as model, Context(model, cache_type="f32") as context:
        suffix = model.vocab.tokenize("\nThen it was over, at last.")[kind != "tiny" :][:12]

        def score(count):
            context.remove_sequence(0)
            row, total = feed(context, unaware.prompt_token_ids + unaware.token_ids[:count]), 0
            for token in suffix:
                total += row[token] - np.logaddexp.reduce(row)
                row = feed(context, [token])
            return total

        ends = [n for n, t in enumerate(unaware.token_ids, 1) if model.vocab.text(t) == "."]
        assert len(ends) > 5
        assert joined.token_ids == unaware.token_ids[: max(ends, key=score)]
    assert (joined.finish_reason, joined.finish_cause) == ("stop", "end")


def test_a_real_gap_is_filled_with_whole_sentences_and_its_spaces(sampler):
    before = "The storm broke at midnight. Anna lit the lamp and listened. "
    text = write(sampler, before, raw=False, suffix="In the morning the sea was calm.").text
    assert re.fullmatch(r"\S.*[.!?\"](\s+)", text, re.S)
    text = write(sampler, "She put the", suffix=" on the table and left.").text
    assert re.fullmatch(r" .*\S", text, re.S)


def test_a_suffix_ends_a_text_that_would_roll_for_ever(tiny):
    settings = {"grammar": 'root ::= ([a-z]{2,5} ".")+', "banned_strings": [".a", ".b", ".c"]}
    with EntropySampler(tiny.path, n_ctx=200, context_shift=True, ignore_eos=True) as sampler:
        result = write(sampler, "x" * 900, suffix=" The end.", seed=1, **settings)
    assert result.text.endswith(".")
    assert not re.search(r"\.[abc]", result.text)
    assert result.stats.dropped_tokens > 800


@pytest.mark.parametrize("preset", ["default", "plain"])
def test_an_engine_for_one_text_has_an_id_for_joins(tiny, make_engine, preset):
    engine, events = make_engine(tiny, parallel=1), []
    settings = build_settings(preset, {"max_tokens": 20, "go_back": True, "seed": 1})
    request = Request([97], settings, layout=PromptLayout(suffix=" and so on"))
    job = engine.submit(engine.prepare(request, events.append))
    assert job.plan.seq_ids <= engine.context.n_seq_max
    drain(engine)
    assert events[-1].result.finish_cause == "end"


def test_the_search_for_a_join_ends_at_a_stop_string(tiny):
    grammar = 'root ::= "ab." (" cd#" ([a-z]{2} ".")+)?'
    with EntropySampler(tiny.path, ignore_eos=True, grammar=grammar, seed=1) as sampler:
        assert "#" in write(sampler, "x", 99, suffix="\nThe end.").text
        result = write(sampler, "x", 99, suffix="\nThe end.", stop="#")
    assert (result.text, result.finish_cause) == ("ab.", "end")


def test_the_search_for_a_join_ends_where_a_rewritten_passage_does(tiny, make_engine):
    settings = {"grammar": 'root ::= "ab." (" cd#" ([a-z]{2} ".")+)?', "ignore_eos": True}
    layout = PromptLayout(suffix="\nThe end.", endings=("#",))
    result = alone(make_engine(tiny), b"x", layout=layout, max_tokens=99, **settings).result
    assert (result.text, result.finish_cause) == ("ab.", "end")


def test_the_suffix_is_never_joined_to_the_reasoning(tiny, make_engine):
    layout = PromptLayout(suffix=" and so on", is_chat=True, reply=Reply(THINK, "reasoning"))
    settings = {"reasoning_budget": 200, "max_tokens": 300, "ignore_eos": True}
    result = alone(make_engine(tiny), b"x", layout=layout, **settings).result
    assert result.text.partition("</think>")[2].strip()


def test_without_a_sentence_end_the_text_is_kept(tiny):
    with EntropySampler(tiny.path, ignore_eos=True) as sampler:
        result = write(sampler, "x", 9, suffix="The end.", grammar="root ::= [a-z]+")
    assert (len(result.text), result.finish_cause) == (9, "max_tokens")


def test_fill_in_the_middle_tokens_are_used_where_a_model_has_them(library, tiny, tmp_path):
    ids = {"pre": 300, "suf": 301, "mid": 302, "sep": 303}
    with Model(library, tiny_models.with_fim_tokens(tiny.path, tmp_path / "f.gguf", ids)) as model:
        settings = Settings(context_shift=True)
        encoder, suffix = PromptEncoder(model, 100), "<|im_end|>"
        tokens, layout = encoder.encode(RawPrompt(["A "], suffix), settings)
        assert tokens == [300, *b"A ", 301, *b"<|im_end|>", 302]
        assert (layout.suffix, layout.healing.text) == ("", b"")
        tokens, layout = encoder.encode(
            RawPrompt(["1" * 500 + "2"], suffix, [("n", "T")]), settings
        )
        opening = [303, *b"n\nT", 303, *b"current\n", 300]
        assert tokens[: len(opening)] == opening
        assert tokens[-14:] == [*b"12", 301, *b"<|im_end|>", 302]
        assert len(tokens) <= 100 < layout.dropped


def test_fill_in_the_middle_warns_of_what_it_cannot_use(tiny, tmp_path):
    ids = {"pre": 300, "suf": 301, "mid": 302}
    with EntropySampler(tiny_models.with_fim_tokens(tiny.path, tmp_path / "f.gguf", ids)) as fim:
        result = write(fim, "A", 3, suffix="B", preset="prose", profile_strength=0)
        assert [warning.split()[0] for warning in result.warnings] == ["style"]
        prompt = RawPrompt(["A"], "B", files=[])
        tokens, layout = fim._runtime.encoder.encode(prompt, Settings(rewrite="C"))
    assert (tokens, layout.endings) == ([300, *b"A", 301, *b"B", 302], ())
