"""A fork of a transcript goes its own way, with the grammar, bans and backtracking that it had."""

import pytest

from entropy_sampler import Settings, Step
from entropy_sampler.engine.transcript import GeneratedToken, Transcript
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.sampling.backtracking import Backtracker
from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.text.profile import Profile


def transcript_for(vocab, backtracker=None, **changes):
    settings = Settings().updated(changes)
    start = Selector(settings, vocab).start
    return Transcript([*b"> "], settings, vocab, start, PromptLayout(), backtracker)


def write(transcript, text):
    """Returns whether all of it stayed."""
    steps = [Step(token_id=token, alpha=-1, candidates=()) for token in text.encode()]
    tokens = (GeneratedToken(s, bytes([s.token_id]), None, transcript.state) for s in steps)
    return all(transcript.append(token) for token in tokens)


def test_each_fork_has_its_own_place_in_the_grammar(tiny):
    first = transcript_for(tiny.vocab, grammar='root ::= "a" ("bc" | "de")')
    write(first, "a")
    second = first.fork()
    write(first, "b")
    write(second, "d")
    assert (bytes(first.tokens.tolist()), bytes(second.tokens.tolist())) == (b"> ab", b"> ad")
    allowed = [[bool(each.allowed()[token]) for token in b"ce"] for each in (first, second)]
    assert allowed == [[True, False], [False, True]]


@pytest.mark.parametrize("is_ban", [True, False])
def test_a_phrase_begun_before_the_fork_is_taken_back_only_where_it_is_finished(tiny, is_ban):
    cliches = ClicheFilter(Profile(phrases=("dark night",)), 1, [], tiny.vocab, "1")
    first = (
        transcript_for(tiny.vocab, banned_strings=["dark night"])
        if is_ban
        else transcript_for(tiny.vocab, Backtracker(tiny.vocab, None, cliches))
    )
    assert write(first, "a dark ni")
    second = first.fork()
    assert not write(second, "ght ")
    assert ord("d") in second.forbidden | second.discouraged
    assert write(first, "che ")
    assert (first.rewinds, bytes(first.tokens.tolist())) == (0, b"> a dark niche ")
