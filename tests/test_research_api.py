"""A caller's own score, and many prompts at once."""

import json

import numpy as np
import pytest
from support.driving import assert_refused, cli

from entropy_sampler import EntropySampler, GenerationError, PromptError, SettingsError, Token
from entropy_sampler.sampling.rows import future_entropy

PROMPTS = [f"Story number {number}" for number in range(10)]


@pytest.fixture(scope="module")
def sampler(tiny):
    with EntropySampler(tiny.path, seed=3, max_tokens=30, ignore_eos=True) as sampler:
        yield sampler


def doubt(row):
    return 1 - 1 / np.exp(row - row.max()).sum()


def test_entropy_as_a_caller_s_score_gives_the_usual_text(sampler):
    own = sampler.generate("Hi", future_score=lambda row: future_entropy(row, 20))
    assert own == sampler.generate("Hi", future_score="entropy")


@pytest.mark.parametrize("score", [doubt, lambda row: row[97] > 0, lambda row: 0])
@pytest.mark.parametrize("alpha", [-0.5, 1])
def test_the_lazy_search_is_exact_for_any_score(sampler, score, alpha):
    *_, lazy = sampler.stream("Hi", future_score=score, alpha=alpha)
    *_, full = sampler.stream("Hi", future_score=score, alpha=alpha, exhaustive=True)
    assert lazy.result.token_ids == full.result.token_ids
    assert lazy.result.stats.rows <= full.result.stats.rows


def test_the_score_is_reported_and_may_keep_or_change_its_row(sampler):
    def spoil(row):
        row[:] = np.nan
        return 0.25

    events = sampler.stream("Hi", future_score=spoil)
    steps = [event.step for event in events if isinstance(event, Token)]
    assert {c.future_entropy for step in steps for c in step.candidates} - {None} == {0.25}
    assert [step.token_id for step in steps] == [step.plain_token_id for step in steps]


@pytest.mark.parametrize("value", [1.01, -0.1, float("nan"), None, "1", np.zeros(2)])
def test_a_value_out_of_range_is_an_error_that_says_so(sampler, value):
    with pytest.raises(GenerationError, match="future_score must return a number from 0 to 1"):
        sampler.generate("Hi", future_score=lambda row: value)
    assert sampler.generate("Hi")


def test_a_faulty_score_keeps_its_cause(sampler):
    with pytest.raises(GenerationError, match="ZeroDivisionError") as caught:
        sampler.generate("Hi", future_score=lambda row: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(SettingsError, match="must be a function"):
        sampler.stream("Hi", future_score=0.5)


def test_many_prompts_share_decodes_and_give_their_own_texts(sampler, monkeypatch):
    context, calls = sampler._engine.context, []
    decode = context.decode
    monkeypatch.setattr(context, "decode", lambda batch: calls.append(decode(batch)))
    results = dict(sampler.generate_many(iter(PROMPTS)))
    assert len(calls) < sum(result.stats.decodes for result in results.values()) / 3
    assert [results[i].text for i in range(10)] == [sampler.generate(p) for p in PROMPTS]


def test_a_prompt_given_twice_gets_two_texts(sampler):
    results = dict(sampler.generate_many(["Hi"] * 3, raw=[False, False, True]))
    assert sampler.generate("Hi") == results[0].text != results[1].text
    assert results[2].text == sampler.generate("Hi", raw=True)


def test_raw_may_be_a_column_of_a_table(sampler):
    results = dict(sampler.generate_many(["Hi"] * 2, 1, raw=np.array([False, True])))
    prompts = [results[index].prompt_token_ids for index in range(2)]
    assert prompts == [sampler.encode("Hi"), sampler.encode("Hi", raw=True)]


def test_a_chat_template_s_path_is_refused(tiny, tmp_path):
    with pytest.raises(SettingsError, match="Jinja source"):
        EntropySampler(tiny.path, chat_template=tmp_path / "chat.jinja")


def test_every_prompt_is_checked_first_and_closing_frees_the_rest(sampler):
    with pytest.raises(PromptError, match="prompt 2 of 2: the prompt has 5000 tokens"):
        sampler.generate_many(["Hi", "x" * 5000], raw=True)
    with pytest.raises(PromptError, match=r"prompt 2 of 2: .* The contrasts take the rest"):
        sampler.generate_many(["Hi", "x" * sampler.max_length], raw=True, contrast_premise=1)
    with pytest.raises(PromptError, match="a list of prompts"):
        sampler.generate_many("Hi")
    assert list(sampler.generate_many([])) == []
    results = sampler.generate_many(PROMPTS)
    next(results)
    results.close()
    sampler.generate("Hi", 1)
    assert not sampler._engine.has_work


def test_the_command_writes_a_line_for_each_prompt(sampler, tiny, tmp_path):
    file = tmp_path / "prompts.csv"
    file.write_text("Prompt;Raw\r\nOne;\r\nTwo;yes\r\n", "utf-8-sig")
    command = (
        "generate",
        "-m",
        tiny.path,
        "--prompts",
        file,
        "--seed",
        3,
        "-n",
        30,
        "--ignore-eos",
    )
    outcome = cli(*command, "--json")
    lines = {line["prompt"]: line for line in map(json.loads, outcome.stdout.split("\n")[:-1])}
    assert lines["One"]["text"] == sampler.generate("One")
    assert (lines["Two"]["index"], lines["Two"]["text"]) == (1, sampler.generate("Two", raw=True))
    assert "2 of 2" in outcome.stderr
    assert f"## 1. One\n\n{lines['One']['text']}\n" in cli(*command).stdout
    assert_refused(cli(*command, "Hi"), "--prompts")
