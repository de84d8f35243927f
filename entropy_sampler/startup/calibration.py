"""Times rounds of each width, once. The times are stored, so that a seed repeats its text."""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from entropy_sampler import machine
from entropy_sampler.engine.cursor import needs_snapshots
from entropy_sampler.errors import StorageError
from entropy_sampler.provision.cache import cache_home, make_once, read_record, write_record
from entropy_sampler.provision.identity import library_fingerprint, model_fingerprint
from entropy_sampler.sampling.widths import RoundCosts
from entropy_sampler.terminal import notice, progress
from llama_capi import Batch, Context, DecodeError, Model

_ROWS = (1, 2, 3, 4, 8, 16, 32, 64)
_RECURRENT_ROWS = 4  # Each costs such a model a whole state.
_PASSES = 5
_PATIENCE_SECONDS = 4
_QUICK_ROW_SECONDS = 0.01
_NEVER_PAYS = 3  # Single rows. No round that costs this much is worth decoding.
ROW_BY_ROW = RoundCosts((1, 2), (1.0, 2.0))


def round_costs(model: Model, setup: object, open_context: Callable[[int], Context]) -> RoundCosts:
    """`setup` is whatever else decides the speed. `open_context` takes a number of sequences."""
    library = model.library
    devices = [machine.processor_name(), *(device.description for device in library.devices)]
    identity = (model_fingerprint(model.path), library_fingerprint(library), library.features)
    name = hashlib.sha256(repr((identity, devices, setup)).encode()).hexdigest()[:32]
    path = cache_home() / "costs" / f"{name}.json"

    def make(draft: Path, _scratch: Path) -> None:
        with open_context(_RECURRENT_ROWS if needs_snapshots(model) else _ROWS[-1]) as context:
            write_record(draft, seconds=list(_measure(context).items()))

    try:
        with suppress(OSError):
            if path.exists() and not _read(path):
                path.unlink()
        make_once(path, make)
    except (StorageError, OSError, DecodeError) as error:
        notice(f"warning: the fork width could not be tuned, so it is 1 unless set: {error}")
    return _read(path) or ROW_BY_ROW


def _read(path: Path) -> RoundCosts | None:
    try:
        points = {int(rows): float(seconds) for rows, seconds in read_record(path, "seconds")}
    except (TypeError, ValueError, OverflowError):
        return None
    is_sound = len(points) > 1 and tuple(points) == _ROWS[: len(points)]
    if is_sound and all(0 < seconds < math.inf for seconds in points.values()):
        return RoundCosts(tuple(points), tuple(points.values()))
    return None


def _measure(context: Context) -> dict[int, float]:
    """The least time of a few passes, since whatever else the machine does only adds."""
    least: dict[int, float] = {}
    _time_round(context, 1)  # The first decode pages the weights in.
    is_quick = _time_round(context, 1) < _QUICK_ROW_SECONDS
    label = f"Timing {context.model.path.name}, once, to tune the fork width"
    with nullcontext(lambda _: None) if is_quick else progress(label) as show:
        started = time.perf_counter()
        for done in range(1, _PASSES + 1):
            _time_round(context, 1)  # Single rows mostly follow each other, and reuse the graph.
            for rows in (rows for rows in _ROWS if rows <= context.n_seq_max):
                least[rows] = min(least.get(rows, math.inf), _time_round(context, rows))
                if rows >= 4 and least[rows] > _NEVER_PAYS * least[1]:
                    break
            show(done / _PASSES)
            if done >= 2 and time.perf_counter() - started > _PATIENCE_SECONDS:
                break
    return least


def _time_round(context: Context, rows: int) -> float:
    batch = Batch(rows)
    for sequence in range(rows):  # Other tokens wake other experts.
        batch.add(len(context.model.vocab) * sequence // _ROWS[-1], 0, sequence)
    started = time.perf_counter()
    context.decode(batch)
    for sequence in range(rows):
        context.remove_sequence(sequence)
    return time.perf_counter() - started
