"""Times decodes of each batch size. The timings are stored, so that a seed repeats its text."""

import hashlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from entropy_sampler.errors import ModelError, StorageError
from entropy_sampler.provision import machine
from entropy_sampler.provision.cache import cache_home, make_once, read_record, write_record
from entropy_sampler.provision.identity import library_fingerprint, model_fingerprint
from entropy_sampler.sampling.fork_width import DecodeCosts
from entropy_sampler.terminal import notice, progress
from llama_capi import Batch, Context, DecodeError, Model

_ROWS = (1, 2, 3, 4, 8, 16, 32, 64)
_RECURRENT_ROWS = 4  # Each row needs a whole recurrent state.
_PASSES = 5
_PATIENCE_SECONDS = 4
_QUICK_ROW_SECONDS = 0.01
_MAX_COST_RATIO = 3  # A batch that takes this many times as long as one row is never chosen.
LINEAR_COSTS = DecodeCosts((1, 2), (1.0, 2.0))


class StoredCosts:
    """One model's decode costs, timed once, when they are first needed.

    `setup` is whatever else affects the speed. `open_context` takes a number of sequences.
    """

    def __init__(self, model: Model, setup: object, open_context: Callable[[int], Context]) -> None:
        self._model = model
        self._setup = setup
        self._open_context = open_context
        self._lock = threading.Lock()
        self._loaded: DecodeCosts | None = None

    def load(self) -> DecodeCosts:
        with self._lock:
            self._loaded = self._loaded or self._load(self._path())
            return self._loaded

    def _path(self) -> Path:
        model, library = self._model, self._model.library
        devices = [machine.processor_name(), *(device.description for device in library.devices)]
        identity = (model_fingerprint(model.path), library_fingerprint(library), library.features)
        name = hashlib.sha256(repr((identity, devices, self._setup)).encode()).hexdigest()[:32]
        return cache_home() / "costs" / f"{name}.json"

    def _load(self, path: Path) -> DecodeCosts:
        if stored := _read(path):
            return stored
        try:
            with suppress(OSError):
                path.unlink()
            make_once(path, lambda temporary, _scratch: self._time_into(temporary))
        except (StorageError, OSError, DecodeError, ModelError) as error:
            notice(
                f"warning: the fork width could not be tuned, so it is 1 unless set, and "
                f"nothing is drafted: {error}"
            )
        return _read(path) or LINEAR_COSTS

    def _time_into(self, path: Path) -> None:
        rows = _RECURRENT_ROWS if self._model.has_recurrent_state else _ROWS[-1]
        with self._open_context(rows) as context:
            costs = _measure(context)
        write_record(path, seconds=list(zip(costs.rows, costs.seconds, strict=True)))


def _read(path: Path) -> DecodeCosts | None:
    try:
        points = {int(rows): float(seconds) for rows, seconds in read_record(path, "seconds")}
    except (TypeError, ValueError, OverflowError):
        return None
    is_sound = len(points) > 1 and tuple(points) == _ROWS[: len(points)]
    if is_sound and all(0 < seconds < math.inf for seconds in points.values()):
        return DecodeCosts(tuple(points), tuple(points.values()))
    return None


def _measure(context: Context) -> DecodeCosts:
    """The minimum of a few passes, since other load on the machine only adds time."""
    times: defaultdict[int, list[float]] = defaultdict(list)
    _time_decode(context, 1)  # The first decode pages the weights in.
    is_quick = _time_decode(context, 1) < _QUICK_ROW_SECONDS
    label = f"Timing {context.model.path.name}, to choose its batch sizes"
    with nullcontext(lambda _: None) if is_quick else progress(label) as show:
        started = time.perf_counter()
        for done in range(1, _PASSES + 1):
            _time_decode(context, 1)  # Single rows mostly follow each other, and reuse the graph.
            for rows in (rows for rows in _ROWS if rows <= context.n_seq_max):
                times[rows].append(_time_decode(context, rows))
                if rows >= 4 and min(times[rows]) > _MAX_COST_RATIO * min(times[1]):
                    break
            show(done / _PASSES)
            if done >= 3 and time.perf_counter() - started > _PATIENCE_SECONDS:
                break
    return DecodeCosts(tuple(times), tuple(map(min, times.values())))


def _time_decode(context: Context, rows: int) -> float:
    batch = Batch(rows)
    for sequence in range(rows):  # Different tokens use different experts.
        batch.add(len(context.model.vocab) * sequence // _ROWS[-1], 0, sequence)
    started = time.perf_counter()
    context.decode(batch)
    for sequence in range(rows):
        context.remove_sequence(sequence)
    return time.perf_counter() - started
