"""Compares forks with a fresh prefill, lazy with exhaustive search, and GPU with CPU.

Each check has a control: a comparison that must exceed the limit, to show that the check can fail.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from entropy_sampler import EntropySampler, Token
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.provision.libraries import open_library
from entropy_sampler.runtime.models import open_context, open_model
from entropy_sampler.sampling.rows import Row
from llama_capi import Batch

_PROMPT = [1, *range(260, 300)]
_OTHER_PROMPT = [*_PROMPT[:-2], 301, _PROMPT[-1]]
_SEARCH: dict[str, Any] = {"preset": "article", "top_k": 6, "ignore_eos": True, "raw": True}
# CUDA multiplies F32 matrices in TF32, and quantised ones round the activations to 8 bits.
_MAX_ERROR = {"F32": 1e-4, "Q4_K": 3e-3}
_MAX_CHANGED_DRAWS = {"F32": 0.01, "Q4_K": 0.1}


class Outcome(NamedTuple):
    name: str
    value: float
    limit: float
    control: float

    @property
    def has_passed(self) -> bool:
        return self.value <= self.limit < self.control


def check_models(paths: Sequence[Path], lib: str, *, on_gpu: bool) -> bool:
    if on_gpu and not open_library(lib).has_gpu:
        print(f"error: {lib} sees no GPU.")
        return False
    print(f"{'model':<12}{'check':<42}{'value':>9}{'limit':>9}{'control':>9}")
    has_passed = True
    for path in paths:
        for outcome in _check_model(path, lib, on_gpu):
            figures = "".join(f"{figure:>9.2g}" for figure in outcome[1:])
            verdict = "ok" if outcome.has_passed else "FAILED"
            print(f"{path.stem:<12}{outcome.name:<42}{figures}  {verdict}")
            has_passed &= outcome.has_passed
    return has_passed


def _check_model(path: Path, lib: str, on_gpu: bool) -> list[Outcome]:
    weights = path.stem.partition("-")[2]
    with EntropySampler(path, lib=lib, n_ctx=512, fit="off", fork_width=6) as sampler:
        texts, forked = _fork_rows(sampler)
        changed = [
            _changed_draws(sampler, changes)
            for changes in ({"fork_width": 1}, {"fork_width": 3}, {"alpha": -1})
        ]
    options = LoadOptions(model=str(path), lib=lib)
    fresh = _fresh_rows(options, [_PROMPT + text for text in texts])
    other = _fresh_rows(options, [_OTHER_PROMPT + text for text in texts])
    cpu = options.updated({"device": "none", "n_gpu_layers": 0, "ubatch_size": 16})
    on_cpu = _fresh_rows(cpu, [_PROMPT + text for text in texts])
    devices = "GPU against CPU" if on_gpu else "CPU against CPU in small batches"
    limit, max_changed = _MAX_ERROR[weights], _MAX_CHANGED_DRAWS[weights]
    return [
        Outcome("forks against a prefill, NMSE", _nmse(forked, fresh), limit, _nmse(forked, other)),
        Outcome(
            "lazy against exhaustive, draws changed", max(changed[:2]), max_changed, changed[2]
        ),
        Outcome(f"{devices}, NMSE", _nmse(fresh, on_cpu), limit, _nmse(other, on_cpu)),
    ]


def _fork_rows(sampler: EntropySampler) -> tuple[list[list[int]], list[Row]]:
    """The tokens after the prompt in each fork of one text, and the logits that followed them."""
    rows: dict[float, Row] = {}

    def keep_row(row: Row) -> float:
        rows[score := 1 - len(rows) / 1000] = row  # A unique score identifies the row later.
        return score

    events = sampler.stream(_PROMPT, 12, future_score=keep_row, exhaustive=True, seed=1, **_SEARCH)
    steps = [event.step for event in events if isinstance(event, Token)]
    forks = [
        ([*(step.token_id for step in steps[:index]), each.id], rows[each.future_entropy or 0])
        for index in range(len(steps))
        for each in steps[index].candidates
    ]
    return [tokens for tokens, _ in forks], [row for _, row in forks]


def _changed_draws(sampler: EntropySampler, changes: dict[str, Any]) -> float:
    """The share of tokens that differ from exhaustive search, up to each first difference."""

    def tokens(**settings: Any) -> list[int]:
        settings = {**_SEARCH, "alpha": 0.9, **settings}
        events = sampler.stream(_PROMPT, 24, **settings)
        return [event.step.token_id for event in events if isinstance(event, Token)]

    changed = compared = 0
    for seed in range(12):
        pairs = zip(tokens(seed=seed, exhaustive=True), tokens(seed=seed, **changes), strict=True)
        agreeing = [one == other for one, other in pairs]
        changed += not all(agreeing)
        compared += len(agreeing) if all(agreeing) else agreeing.index(False) + 1
    return changed / compared


def _fresh_rows(options: LoadOptions, texts: Sequence[list[int]]) -> list[Row]:
    rows = []
    with open_model(options) as model, open_context(model, options, 256, 1) as context:
        for tokens in texts:
            batch = Batch(len(tokens))
            for position, token in enumerate(tokens):
                batch.add(token, position, 0, logits=position == len(tokens) - 1)
            context.decode(batch)
            rows.append(context.logits(len(tokens) - 1).copy())
            context.remove_sequence(0)
    return rows


def _nmse(rows: Sequence[Row], expected: Sequence[Row]) -> float:
    """The largest normalised mean squared error of any row."""
    errors = np.square(np.subtract(rows, expected)).sum(axis=1) / np.square(expected).sum(axis=1)
    return float(errors.max())
