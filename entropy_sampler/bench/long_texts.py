"""The costs and savings of prompt truncation, context shift and cache reuse."""

import re
import statistics
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count, islice
from typing import Any

from entropy_sampler.bench.common import (
    PROMPTS,
    Arguments,
    Report,
    log_entry,
    median_seconds,
    seconds_taken,
)
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.errors import SettingsError
from entropy_sampler.events import Finished, Result, Token
from entropy_sampler.prompt.tokenizer import PromptTokenizer
from entropy_sampler.runtime.models import open_model
from entropy_sampler.sampler import EntropySampler
from entropy_sampler.terminal import with_progress

_MANUSCRIPT_WORDS = 500_000
_PART = "the part that fits"
_CONTEXTS = 5
_TURN_TOKENS = 8
_CHAT_TURNS = 20
_REPLY_TOKENS = 48
_CACHE_REUSE = 32
_MIN_CONTEXT = 256


def manuscript(args: Arguments) -> Report:
    """The time to the first token for a whole manuscript, and for just the part that fits."""
    options, text = args.options, args.text
    if text is None:
        log = "".join(map(log_entry, range(_MANUSCRIPT_WORDS // 5)))
        text = "".join(re.findall(r"\S+\s", log)[:_MANUSCRIPT_WORDS])
    settings: dict[str, Any] = {"raw": True, "context_shift": True, "ignore_eos": True, "seed": 0}
    with EntropySampler(**vars(options)) as sampler, open_model(options) as model:
        kept = _result(sampler, text, max_tokens=0, **settings).prompt_token_ids
        part = PromptTokenizer(model.vocab, sampler.max_length).decode(kept)
        timer = partial(seconds_taken, partial(sampler.generate, **settings))
        timers = {_PART: partial(timer, part, 1), "the whole manuscript": partial(timer, text, 1)}
        times = median_seconds(timers, args.repeats)
    results = [{"prompt": n, "seconds": s, "overhead": s / times[_PART]} for n, s in times.items()]
    return args.report(results, words=len(text.split()), tokens_read=len(kept))


def rolling(args: Arguments) -> Report:
    """One completion five contexts long, timed in turns with five that need no context shift."""
    # DRY prevents loops, which need no look-ahead and would make the long completion look fast.
    settings: dict[str, Any] = {"ignore_eos": True, "dry_multiplier": 0.8, **args.settings}
    settings |= vars(args.options)
    with (
        EntropySampler(**settings) as short,
        EntropySampler(**settings) as long,
        closing(_tokens_of(short, context_shift=False)) as unshifted,
        closing(_tokens_of(long, context_shift=True)) as shifted,
    ):
        size, results = _context_size(long), []
        seconds, turns = dict.fromkeys((unshifted, shifted), 0.0), size // _TURN_TOKENS
        for turn in with_progress("Generating", range(1, _CONTEXTS * turns + 1), _CONTEXTS * turns):
            for stream in seconds:
                seconds[stream] += seconds_taken(list, islice(stream, _TURN_TOKENS))
            if turn % turns == 0:
                tokens = turn * _TURN_TOKENS
                results.append(
                    {
                        "tokens": tokens,
                        "milliseconds": 1000 * seconds[shifted] / tokens,
                        "overhead": seconds[shifted] / seconds[unshifted],
                        "peak_memory_mb": peak_megabytes(),
                    }
                )
    return args.report(results, context=size)


def trimmed_chat(args: Arguments) -> Report:
    """A client that drops its oldest messages to fit the context, with and without cache reuse."""
    results = []
    for reuse in (0, _CACHE_REUSE):
        settings: dict[str, Any] = {"n_cache_reuse": reuse, "seed": 0, "ignore_eos": True}
        with EntropySampler(prompt_cache=True, **vars(args.options), **settings) as sampler:
            size, chat = _context_size(sampler), islice(_trimmed_turns(sampler), 1, _CHAT_TURNS + 1)
            turns = list(with_progress(f"Chatting with n_cache_reuse {reuse}", chat, _CHAT_TURNS))
        cached = sum(turn.stats.cached_tokens for turn in turns)
        reused = cached / sum(len(turn.prompt_token_ids) for turn in turns)
        seconds = statistics.mean(turn.stats.prefill_seconds for turn in turns)
        results.append({"n_cache_reuse": reuse, "reused": reused, "seconds": seconds})
    return args.report(results, context=size, turns=_CHAT_TURNS)


def _trimmed_turns(sampler: EntropySampler) -> Iterator[Result]:
    """An endless chat that fills the context from the start. Its first turn has no cache."""
    system = "You are a ship's cook, who tells long stories about each day of the voyage."
    roles, room = ("user", "assistant"), sampler.max_length - _REPLY_TOKENS
    days = sampler.max_length // 32 * 2
    messages = [{"role": roles[d % 2], "content": log_entry(d).strip() * 2} for d in range(days)]
    for day in count(days):
        messages.append({"role": "user", "content": log_entry(day) + PROMPTS[day % len(PROMPTS)]})
        while len(sampler.encode(messages, system=system)) > room:
            del messages[:2]
        result = _result(sampler, messages, system=system, max_tokens=_REPLY_TOKENS)
        messages.append({"role": "assistant", "content": result.text})
        yield result


def _tokens_of(sampler: EntropySampler, *, context_shift: bool) -> Generator[Token, None, None]:
    """The tokens of an endless series of completions."""
    for seed in count():
        prompt = PROMPTS[seed % len(PROMPTS)]
        events = sampler.stream(prompt, candidates=False, seed=seed, context_shift=context_shift)
        yield from (event for event in events if isinstance(event, Token))


def _result(sampler: EntropySampler, prompt: Any, **options: Any) -> Result:
    *_, last = sampler.stream(prompt, candidates=False, **options)
    assert isinstance(last, Finished)
    return last.result


def _context_size(sampler: EntropySampler) -> int:
    if sampler.max_length < _MIN_CONTEXT:
        raise SettingsError(f"this benchmark needs a --ctx-size of {_MIN_CONTEXT} or more.")
    return sampler.max_length
