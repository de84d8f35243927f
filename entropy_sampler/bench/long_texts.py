"""What the rolling window and cache reuse cost and save."""

import statistics
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count, islice
from typing import Any

from entropy_sampler.bench.common import PROMPTS, describe_setup, log_entry
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.errors import SettingsError
from entropy_sampler.events import Finished, Result, Token
from entropy_sampler.prompt.tokenizer import PromptTokenizer
from entropy_sampler.runtime.models import open_model
from entropy_sampler.sampler import EntropySampler
from entropy_sampler.terminal import progress

_MANUSCRIPT_WORDS = 500_000
_CONTEXTS = 5
_TURN_TOKENS = 8
_CHAT_TURNS = 20
_REPLY_TOKENS = 48
_SHORTEST_RUN = 32
_LEAST_CONTEXT = 256


def manuscript(options: LoadOptions, text: str | None, repeats: int) -> dict[str, Any]:
    """The time from the call to the first token, for a whole manuscript and the part that fits."""
    if text is None:
        log = "".join(map(log_entry, range(_MANUSCRIPT_WORDS // 5)))
        text = " ".join(log.split(" ")[:_MANUSCRIPT_WORDS])
    settings: dict[str, Any] = {"raw": True, "context_shift": True, "ignore_eos": True, "seed": 0}
    with EntropySampler(**vars(options)) as sampler, open_model(options) as model:
        fitted = _result(sampler, text, max_tokens=0, **settings)
        part = PromptTokenizer(model.vocab, sampler.max_length).decode(fitted.prompt_token_ids)
        times: dict[str, list[float]] = {"the part that fits": [], "the whole manuscript": []}
        with progress("Timing") as show:
            for repeat in range(repeats):
                for taken, prompt in zip(times.values(), (part, text), strict=True):
                    started = time.perf_counter()
                    sampler.generate(prompt, 1, **settings)
                    taken.append(time.perf_counter() - started)
                show((repeat + 1) / repeats)
        setup = describe_setup(model, options)
    setup |= {"words": len(text.split()), "tokens_read": len(fitted.prompt_token_ids)}
    medians = [statistics.median(taken) for taken in times.values()]
    results = [
        {"prompt": name, "seconds": seconds, "overhead": seconds / medians[0]}
        for name, seconds in zip(times, medians, strict=True)
    ]
    return {"setup": setup, "results": results}


def rolling(options: LoadOptions, changes: dict[str, Any]) -> dict[str, Any]:
    """One text of five contexts, by turns with five texts that each fill one."""
    # A text that loops needs no look-ahead, and would flatter the longer one.
    settings: dict[str, Any] = vars(options) | {"ignore_eos": True, "dry_multiplier": 0.8} | changes
    with EntropySampler(**settings) as short, EntropySampler(**settings) as long:
        size = _context_of(long)
        writers = [_tokens_of(short, context_shift=False), _tokens_of(long, context_shift=True)]
        seconds, results, turns = [0.0, 0.0], [], size // _TURN_TOKENS
        with closing(writers[0]), closing(writers[1]), progress("Writing") as show:
            for turn in range(1, _CONTEXTS * turns + 1):
                for number, writer in enumerate(writers):
                    started = time.perf_counter()
                    list(islice(writer, _TURN_TOKENS))
                    seconds[number] += time.perf_counter() - started
                show(turn / (_CONTEXTS * turns))
                if turn % turns == 0:
                    tokens = turn * _TURN_TOKENS
                    results.append(
                        {
                            "tokens": tokens,
                            "milliseconds": 1000 * seconds[1] / tokens,
                            "overhead": seconds[1] / seconds[0],
                            "peak_memory_mb": peak_megabytes(),
                        }
                    )
    return {"setup": _setup(options, size), "results": results}


def trimmed_chat(options: LoadOptions) -> dict[str, Any]:
    """A client that drops its oldest messages to fit the context, with and without cache reuse."""
    results = []
    for shortest in (0, _SHORTEST_RUN):
        settings: dict[str, Any] = {"n_cache_reuse": shortest, "seed": 0, "ignore_eos": True}
        with EntropySampler(prompt_cache=True, **vars(options), **settings) as sampler:
            size, turns = _context_of(sampler), []
            with progress(f"Chatting with n_cache_reuse {shortest}") as show:
                for result in islice(_trimmed_turns(sampler), 1, _CHAT_TURNS + 1):
                    turns.append(result)
                    show(len(turns) / _CHAT_TURNS)
        cached = sum(turn.stats.cached_tokens for turn in turns)
        results.append(
            {
                "n_cache_reuse": shortest,
                "reused": cached / sum(len(turn.prompt_token_ids) for turn in turns),
                "seconds": statistics.mean(turn.stats.prefill_seconds for turn in turns),
            }
        )
    return {"setup": _setup(options, size) | {"turns": _CHAT_TURNS}, "results": results}


def _trimmed_turns(sampler: EntropySampler) -> Iterator[Result]:
    """The chat is full from its first turn, which has nothing cached."""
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
    """Text after text, without end."""
    for seed in count():
        prompt = PROMPTS[seed % len(PROMPTS)]
        events = sampler.stream(prompt, candidates=False, seed=seed, context_shift=context_shift)
        yield from (event for event in events if isinstance(event, Token))


def _result(sampler: EntropySampler, prompt: Any, **options: Any) -> Result:
    *_, last = sampler.stream(prompt, candidates=False, **options)
    assert isinstance(last, Finished)
    return last.result


def _context_of(sampler: EntropySampler) -> int:
    if sampler.max_length < _LEAST_CONTEXT:
        raise SettingsError(f"this benchmark needs a --ctx-size of {_LEAST_CONTEXT} or more.")
    return sampler.max_length


def _setup(options: LoadOptions, context: int) -> dict[str, Any]:
    with open_model(options) as model:
        return describe_setup(model, options) | {"context": context}
