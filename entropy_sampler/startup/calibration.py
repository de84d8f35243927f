"""Times rounds of each width. The times are stored, so that a seed repeats its text."""

import hashlib
import math
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from entropy_sampler import machine
from entropy_sampler.engine.cursor import needs_snapshots
from entropy_sampler.errors import ModelError, StorageError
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
_NOISY = 1.3  # A round's median time over its least.
_DISAGREEMENT = 1.3
_MOST_RETRIES = 3
_OBSERVED_ROUNDS = 32
_FEW_CELLS = 512  # With more, attention makes a round slower than it was timed.
ROW_BY_ROW = RoundCosts((1, 2), (1.0, 2.0))


class _Timing(NamedTuple):
    costs: RoundCosts
    is_noisy: bool


class StoredCosts:
    """One model's round costs, timed when first needed, and again if they are in doubt.

    `setup` is whatever else decides the speed. `open_context` takes a number of sequences.
    """

    def __init__(self, model: Model, setup: object, open_context: Callable[[int], Context]) -> None:
        self._model = model
        self._setup = setup
        self._open_context = open_context
        self._lock = threading.Lock()
        self._loaded: RoundCosts | None = None
        self._watched: tuple[Path, RoundCosts] | None = None
        self._observed: defaultdict[int, list[float]] = defaultdict(list)

    def load(self) -> RoundCosts:
        with self._lock:
            self._loaded = self._loaded or self._load(self._path())
            return self._loaded

    def observe(self, rows: int, cells: int, seconds: float) -> None:
        """Marks the stored costs for the next start if real rounds are far from them."""
        if self._watched is None or rows > self._watched[1].rows[-1]:
            return
        (path, costs), observed = self._watched, self._observed[rows]
        ratio = seconds / costs.of(rows)
        observed.append(ratio if cells <= _FEW_CELLS else min(1.0, ratio))
        if len(observed) >= _OBSERVED_ROUNDS:
            ratio = statistics.median(self._observed.pop(rows))
            # Rounds in use are slower than the best of a few, so it takes more to doubt that way.
            is_slower = ratio > _DISAGREEMENT**3 and _count(path, "retimed") < _MOST_RETRIES
            if is_slower or ratio < 1 / _DISAGREEMENT:
                self._watched = None
                with suppress(StorageError, OSError):
                    _write(path, costs, retries=1, retimed=_count(path, "retimed"))

    def _path(self) -> Path:
        model, library = self._model, self._model.library
        devices = [machine.processor_name(), *(device.description for device in library.devices)]
        identity = (model_fingerprint(model.path), library_fingerprint(library), library.features)
        name = hashlib.sha256(repr((identity, devices, self._setup)).encode()).hexdigest()[:32]
        return cache_home() / "costs" / f"{name}.json"

    def _load(self, path: Path) -> RoundCosts:
        def make(draft: Path, _scratch: Path) -> None:
            costs, is_noisy = self._time()
            _write(draft, costs, retries=_MOST_RETRIES * is_noisy, retimed=0)

        try:
            if stored := _read(path):
                self._settle_doubt(path, stored)
            else:
                with suppress(OSError):
                    path.unlink()
                make_once(path, make)
        except (StorageError, OSError, DecodeError, ModelError) as error:
            notice(
                f"warning: the fork width could not be tuned, so it is 1 unless set, and "
                f"nothing is drafted: {error}"
            )
        if (costs := _read(path)) is None:
            return ROW_BY_ROW
        if costs.seconds[0] >= _QUICK_ROW_SECONDS and not _count(path, "retries"):
            self._watched = (path, costs)
        return costs

    def _settle_doubt(self, path: Path, stored: RoundCosts) -> None:
        """The stored costs stay unless the new ones differ, so that seeds keep their texts."""
        if (retries := _count(path, "retries")) < 1:
            return
        costs, is_noisy = self._time()
        pairs = zip(costs.seconds, stored.seconds, strict=False)
        ratios = [new / old for new, old in pairs]
        # Other work only ever adds time, so a noisy timing can only prove the old one too slow.
        if min(ratios) < 1 / _DISAGREEMENT or (max(ratios) > _DISAGREEMENT and not is_noisy):
            notice("The stored round costs were wrong and are replaced. Seeded texts may change.")
            stored = costs
        _write(path, stored, retries=(retries - 1) * is_noisy, retimed=_count(path, "retimed") + 1)

    def _time(self) -> _Timing:
        rows = _RECURRENT_ROWS if needs_snapshots(self._model) else _ROWS[-1]
        with self._open_context(rows) as context:
            return _measure(context)


def _write(path: Path, costs: RoundCosts, *, retries: int, retimed: int) -> None:
    """`retries` is how many later starts may time them again, and `retimed` how many have."""
    seconds = list(zip(costs.rows, costs.seconds, strict=True))
    write_record(path, seconds=seconds, retries=retries, retimed=retimed)


def _count(path: Path, key: str) -> int:
    return count if isinstance(count := read_record(path, key), int) else 0


def _read(path: Path) -> RoundCosts | None:
    try:
        points = {int(rows): float(seconds) for rows, seconds in read_record(path, "seconds")}
    except (TypeError, ValueError, OverflowError):
        return None
    is_sound = len(points) > 1 and tuple(points) == _ROWS[: len(points)]
    if is_sound and all(0 < seconds < math.inf for seconds in points.values()):
        return RoundCosts(tuple(points), tuple(points.values()))
    return None


def _measure(context: Context) -> _Timing:
    """The least time of a few passes, since whatever else the machine does only adds."""
    times: defaultdict[int, list[float]] = defaultdict(list)
    _time_round(context, 1)  # The first decode pages the weights in.
    is_quick = _time_round(context, 1) < _QUICK_ROW_SECONDS
    label = f"Timing {context.model.path.name}, to plan its rounds"
    with nullcontext(lambda _: None) if is_quick else progress(label) as show:
        started = time.perf_counter()
        for done in range(1, _PASSES + 1):
            _time_round(context, 1)  # Single rows mostly follow each other, and reuse the graph.
            for rows in (rows for rows in _ROWS if rows <= context.n_seq_max):
                times[rows].append(_time_round(context, rows))
                if rows >= 4 and min(times[rows]) > _NEVER_PAYS * min(times[1]):
                    break
            show(done / _PASSES)
            if done >= 3 and time.perf_counter() - started > _PATIENCE_SECONDS:
                break
    spread = statistics.mean(statistics.median(each) / min(each) for each in times.values())
    costs = RoundCosts(tuple(times), tuple(map(min, times.values())))
    return _Timing(costs, is_noisy=spread > _NOISY and not is_quick)


def _time_round(context: Context, rows: int) -> float:
    batch = Batch(rows)
    for sequence in range(rows):  # Other tokens wake other experts.
        batch.add(len(context.model.vocab) * sequence // _ROWS[-1], 0, sequence)
    started = time.perf_counter()
    context.decode(batch)
    for sequence in range(rows):
        context.remove_sequence(sequence)
    return time.perf_counter() - started
