"""The judge: against scripted servers, and against our own."""

import re

import pytest
from support.serving import serving
from support.tuning import completion, fill, findings_of, mock_judge, words_with_variety

from entropy_sampler.errors import TuningError
from entropy_sampler.tuning import judge_client, summary
from entropy_sampler.tuning.judge_client import JudgeClient
from entropy_sampler.tuning.judging import judge, read_letter
from entropy_sampler.tuning.reporting import report
from entropy_sampler.tuning.store import open_store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(judge_client, "_MAX_WAIT_SECONDS", 0)
    with open_store(tmp_path) as opened:
        starts = {"reference": 100, "look-ahead": 200, "min-p": 300}
        fill(opened, lambda family, _, p: (words_with_variety(20 + p, starts[family]), -1))
        yield opened


def prefers_order_then_low_numbers(question):
    pair = [text.split() for text in re.findall(r"Text [AB]:\n(.*)", question)]
    first, second = ((words != sorted(words), words) for words in pair)
    return "A" if first < second else "**Text B** is better."


def test_a_sound_judge_sees_blind_pairs_in_both_orders_once(store):
    with mock_judge(
        lambda body: completion(prefers_order_then_low_numbers(body["messages"][0]["content"]))
    ) as (url, seen):
        client = JudgeClient(url.replace("//", "//me:secret@"), None, None)
        found = judge(findings_of(store), store, client.name, client.ask)
        assert judge(findings_of(store), store, client.name, client.ask) == found
    assert len(seen) == found.verdicts == 2 * (12 + 6)
    assert (found.control_passed, found.is_trusted, found.first_place_share) == (12, True, 0.5)
    assert [(m.rival, m.pairs, m.preferred.value) for m in found.matches] == [("min-p", 6, 1)]
    assert not any(re.search("look-ahead|min-p|alpha", str(r["messages"])) for r in seen)
    assert {(r["path"], r["model"]) for r in seen} == {("/v1/chat/completions", "arbiter")}
    assert "secret" not in found.judge
    assert "Model-labelled" in summary.describe_judgement("look-ahead", found)[-1]
    assert judge(findings_of(store), store, client.name, None) == found
    assert judge(findings_of(store), store, "another", None) is None


@pytest.mark.parametrize(("reply", "bias", "unreadable"), [("A", 1, 0), ("Both!", None, 24)])
def test_a_judge_that_fails_the_scramble_is_reported_and_not_used(store, reply, bias, unreadable):
    found = judge(findings_of(store), store, "fool", lambda _: reply)
    assert (found.is_trusted, found.matches, found.verdicts) == (False, [], 24)
    assert (found.first_place_share, found.unreadable) == (bias, unreadable)
    assert "so it was not used" in summary.describe_judgement("look-ahead", found)[0]


def test_retries_are_bounded_and_a_failed_judge_costs_no_report(store):
    judge(findings_of(store), store, "earlier", lambda _: "B")
    store.set_fact("judge", "earlier")
    replies = iter([(429, {}), (503, {}), completion("A")])
    with mock_judge(lambda _: next(replies, (500, {"error": {"message": "on fire"}}))) as (
        url,
        seen,
    ):
        client = JudgeClient(f"{url}/v1/", "big", "sk-1")
        with pytest.raises(TuningError, match="answered 500: on fire"):
            report(store, 2, client)
    assert len(seen) == 3 + 1 + judge_client.RETRIES
    assert {(r["key"], r["model"]) for r in seen} == {("Bearer sk-1", "big")}
    assert list(store.verdicts(client.name).values()) == ["A"]
    assert "The judge, earlier," in (store.folder / "report.html").read_text("utf-8")
    findings, judgement, _ = report(store, None, None)
    assert (findings.max_loss, judgement.judge) == (2, "earlier")


@pytest.mark.parametrize("brief", [(400, {"error": "no max_tokens"}), completion("<think>Hm")])
def test_a_reasoning_model_gets_room(brief):
    full = completion("<think>Text A? No.</think>\nB")
    with mock_judge(lambda body: brief if "max_tokens" in body else full) as (url, seen):
        client = JudgeClient(url, None, None)
        assert [read_letter(client.ask("?")) for _ in range(2)] == ["B", "B"]
    assert len(seen) == 3


def test_a_judge_that_is_not_there_is_refused_at_once(store, dead_url):
    with pytest.raises(TuningError, match=r"cannot reach the judge .*refused"):
        JudgeClient(dead_url, None, None)
    with pytest.raises(TuningError, match="takes a URL"):
        JudgeClient("127.0.0.1:8080", None, None)
    with mock_judge(lambda _: (200, [])) as (url, _), pytest.raises(TuningError, match="not send"):
        JudgeClient(url, None, None).ask("?")


def test_our_own_server_can_judge(tiny):
    with serving(tiny.path, "--api-key", "k") as server:
        with pytest.raises(TuningError, match="ENTROPY_SAMPLER_JUDGE_KEY"):
            JudgeClient(server.url, None, None)
        client = JudgeClient(server.url, None, "k")
        body = {"messages": [{"role": "user", "content": "A or B?"}], "model": "plain"}
        body |= {"temperature": 0, "max_tokens": 8}
        likeliest = server.send("/v1/chat/completions", body, headers={"Authorization": "Bearer k"})
        assert client.ask("A or B?") == likeliest.json()["choices"][0]["message"]["content"]


def test_replies_are_read_strictly():
    readable = {"A": "A", " b.": "B", "A is better": "A", "The answer is: B": "B", "(A)": "A"}
    readable |= {"I would choose A over B.": "A", "B wins": "B", "Answer: b": "B", "Text B.": "B"}
    assert {reply: read_letter(reply) for reply in readable} == readable
    unreadable = ["", "A good question", "Both", "a tie", "AB", "A or B", "Text A and Text B are"]
    unreadable += ["Text A is incoherent, while the", "I prefer a longer text"]
    assert [reply for reply in unreadable if read_letter(reply)] == []
