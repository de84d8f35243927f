"""Contrasts, and choices that steer away from each other."""

import numpy as np
import pytest
from support.architectures import write_model
from support.driving import CHEAP_ROWS, Run, alone, drain, feed
from support.serving import serving

from entropy_sampler import EntropySampler, PromptError, Settings, SettingsError
from entropy_sampler.chat.reasoning import THINK
from entropy_sampler.chat.replies import Reply
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import ChatPrompt
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.tuning.texts import overlap
from llama_capi import Context, Model

PROMPT = "It rained. We left"
ALL = {"contrast_premise": 0.5, "negative_prompt": "Be dull."}
NEWLINE = 10


@pytest.fixture(scope="module")
def sampler(tiny):
    with EntropySampler(tiny.path, seed=1, ignore_eos=True, n_ctx=512) as sampler:
        yield sampler


def result_of(sampler, prompt, count, **options):
    *_, last = sampler.stream(prompt, count, **options)
    return last.result


@pytest.mark.parametrize("kind", ["premise", "negative"])
def test_each_draw_follows_the_formula(sampler, tiny, kind):
    settings = {f"contrast_{kind}": 0.8, "negative_prompt": "Be dull." * (kind == "negative")}
    plain = {"raw": True, "preset": "plain", "temperature": 0, "min_p": 0, "top_k": 5}
    plain |= {"logit_bias": {ord("."): 3} | dict.fromkeys(range(256, 320), -100)}
    result = result_of(sampler, PROMPT, 40, **plain, **settings)
    prompt, written = result.prompt_token_ids, result.token_ids
    assert written != result_of(sampler, PROMPT, 40, **plain).token_ids
    with Context(tiny, cache_type="f32", flash_attn=False, n_threads=1) as context:

        def log_p(tokens):
            context.remove_sequence(0)
            row = feed(context, tokens).astype(float)
            return row - np.logaddexp.reduce(row)

        for at, token in enumerate(written):
            other = {
                "premise": [NEWLINE, *written[:at]],
                "negative": [*tiny.vocab.tokenize("Be dull.\n\n"), *prompt, *written[:at]],
            }[kind]
            p, q = log_p(prompt + written[:at]), log_p(other)
            biased = p[:256] + 3 * (np.arange(256) == ord("."))
            top = np.argsort(-biased)[:5]
            assert token == top[np.argmax(biased[top] + 0.8 * np.clip(p[top] - q[top], -3, 3))]


def test_a_negative_prompt_does_not_read_again_what_it_shares_with_the_prompt(sampler):
    opening = "A long opening that both have. " * 3
    apart, shared = (
        result_of(sampler, opening, 5, raw=True, alpha=-1, negative_prompt=negative).stats.rows
        for negative in ("B" + opening[1:], opening)
    )
    assert apart - shared >= len(sampler.encode(opening, raw=True)) - 2


def test_a_contrast_s_rows_share_the_text_s_decodes(sampler):
    plain = result_of(sampler, PROMPT, 50, alpha=-1, contrast_premise=1).stats
    assert plain.rows <= 2 * 50
    assert plain.decodes <= 50
    ahead, without = (
        result_of(sampler, PROMPT, 100, contrast_premise=weight, fork_width=1).stats
        for weight in (1e-9, 0)
    )
    assert ahead.decodes < without.decodes + 50


@pytest.mark.parametrize("kind", ["tiny", "mamba", "gemma3"])
def test_contrasts_work_in_a_batch_with_bans_a_draft_model_and_the_window(
    library, tiny, make_engine, tmp_path, kind
):
    model = tiny if kind == "tiny" else Model(library, write_model(tmp_path / "m.gguf", kind))
    engine = make_engine(model, 96, model.path, CHEAP_ROWS, parallel=3, cached_prefixes=2)
    settings = ALL | {"layout": PromptLayout(negative=(100, 103)), "banned_strings": ["a", "e "]}
    settings |= {"context_shift": True, "ignore_eos": True, "max_tokens": 150}
    runs = [Run(engine, [100, 101, 102], choice=choice, **settings) for choice in range(3)]
    for _ in range(100):
        engine.step()
    engine.cancel(runs.pop().job)
    drain(engine)
    for run in runs:
        assert len(run.result.token_ids) == 150
        assert "a" not in run.result.text


def test_a_batch_gives_the_texts_that_each_gets_alone(sampler):
    prompts = [f"Story {number}" for number in range(4)]
    together = dict(sampler.generate_many(prompts, 40, **ALL))
    assert [together[i].text for i in range(4)] == [sampler.generate(p, 40, **ALL) for p in prompts]


def test_a_full_context_leaves_room_for_the_contrasts(tiny):
    with EntropySampler(tiny.path, n_ctx=1024, ignore_eos=True, seed=1, **ALL) as sampler:
        result = result_of(sampler, PROMPT, -1)
        assert result.finish_cause == "context"
        assert len(result.token_ids) > 400
        assert len(result_of(sampler, "x" * 2000, 900, context_shift=True).token_ids) == 900
        with pytest.raises(PromptError, match="The contrasts take the rest"):
            sampler.stream("x" * 800)
        with pytest.raises(PromptError, match="negative prompt comes to"):
            sampler.stream("Hi", negative_prompt="x" * 600)


def test_a_contrast_keeps_to_its_cells_after_long_reasoning(tiny, make_engine):
    layout = PromptLayout(is_chat=True, reply=Reply(THINK, "reasoning"))
    settings = {"alpha": -1, "reasoning_budget": 900, "max_tokens": 950, "ignore_eos": True}
    run = alone(make_engine(tiny, 1024), [100], layout=layout, contrast_premise=1, **settings)
    assert len(run.result.token_ids) == 950
    assert run.result.stats.rows <= 950 + 256 + 50


def test_too_many_contrasts_for_the_context_are_refused(library, make_engine, tmp_path):
    engine = make_engine(Model(library, write_model(tmp_path / "m.gguf", "mamba")))
    with pytest.raises(SettingsError, match="fewer contrasts"):
        alone(engine, [100], **ALL)


def test_a_chat_s_negative_prompt_and_style_take_the_system_prompt_s_place(tiny):
    encoder = PromptEncoder(tiny, 512)
    settings = Settings(negative_prompt="Be dull.", style="Be plain.")
    messages = [{"role": "system", "content": "Be a cook."}, {"role": "user", "content": "Hi"}]
    tokens, layout = encoder.encode(ChatPrompt(messages), settings)
    assert "system\nBe a cook.\n\nBe plain.<" in encoder.tokenizer.decode(tokens)
    assert list(layout.negative) == encoder.tokenize(
        ChatPrompt([{"role": "system", "content": "Be dull."}, messages[1]])
    )
    assert "system\nBe plain.<" in encoder.tokenizer.decode(
        encoder.encode(ChatPrompt(messages[1:]), settings).tokens
    )


def test_overlap_counts_triples_openings_and_names():
    texts = ["One day old Ann met Bo", "One day old Ann saw Cy", "Then came a Tom and Cy"]
    assert overlap(texts, "About Tom") == pytest.approx((4 / 24, 2 / 6, 4 / 10))
    assert overlap(texts[:1], "") == (None, None, None)


def test_the_choices_of_a_request_and_a_retry_steer_apart(smol):
    with serving(smol.path, "-c", 1024) as server:

        def choices(**fields):
            body = {"prompt": "Once upon a time, there was a girl named", "max_tokens": 12} | fields
            reply = server.post("/v1/completions", seed=1, temperature=0.3, **body)
            return [choice["text"] for choice in reply["choices"]]

        same, apart = choices(n=4), choices(n=4, divergence=2)
        assert len({text.split()[0].strip(".,") for text in same}) < 4
        assert len({text.split()[0].strip(".,") for text in apart}) == 4
        assert overlap(apart, "").trigrams < overlap(same, "").trigrams / 2
        assert choices(divergence=2) == choices(earlier_texts=same) == same[:1]
        assert choices(divergence=2, earlier_texts=same)[0][:4] not in {text[:4] for text in same}
