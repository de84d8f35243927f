"""Spreads tasks over a Dask cluster. Each worker keeps one model loaded."""

import itertools
import logging
import pickle
import queue
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import EntropySamplerError, TuningError, how_to_install
from entropy_sampler.files.paths import user_path
from entropy_sampler.provision.identity import model_fingerprint
from entropy_sampler.provision.models import portable_name
from entropy_sampler.runtime.batches import batch_capacity
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.terminal import notice
from entropy_sampler.tuning.batches import Outcome, Task, run_tasks
from entropy_sampler.tuning.store import Key

_CONNECT_SECONDS = 10
_BATCHES_PER_CHUNK = 4  # Long chunks waste less, since their last batches are partly empty.
_CHUNKS_PER_WORKER = 2
_POLL_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Assignment:
    """What a worker has to load."""

    options: LoadOptions
    fingerprint: str
    parallel: int


def assign(options: LoadOptions, model: Path, parallel: int) -> Assignment:
    """Resolves paths and defaults, since a worker has its own directory and environment."""

    def absolute(path: str) -> str:
        return str(user_path(path))

    portable = replace(
        options,
        model=portable_name(options.model),
        draft_model=options.draft_model and portable_name(options.draft_model),
        profile=options.profile and absolute(options.profile),
        lora=tuple(map(absolute, options.lora)),
        lora_scaled=tuple(map(absolute, options.lora_scaled)),
        reasoning=options.effective_reasoning,
    )
    return Assignment(portable, model_fingerprint(model), parallel)


@contextmanager
def connect(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise TuningError(f"--scheduler needs Dask. {how_to_install('cluster')}") from None
    # Dask would log a traceback for a lost connection, which we report ourselves.
    if not logging.getLogger("entropy_sampler").isEnabledFor(logging.DEBUG):
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    connect_to: Any = distributed.Client
    try:
        client = connect_to(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TuningError(f"cannot reach a Dask scheduler at {address}: {error}.") from error
    with client:
        yield client


def run_on_cluster(client: Any, assignment: Assignment, tasks: Iterable[Task]) -> Iterator[Outcome]:
    """Yields each outcome once, as it finishes. Dask reassigns the chunks of a lost worker."""
    topic = f"entropy-sampler-{uuid.uuid4().hex}"
    arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
    client.subscribe_topic(topic, lambda event: arrivals.put(pickle.loads(event[1])))
    pending, futures = iter(tasks), set[Any]()
    awaited: set[Key] = set()
    had_workers = True
    while True:
        workers = _count_workers(client)
        if had_workers and not workers:
            notice("Waiting for a worker to join the cluster...")
        had_workers = workers > 0
        while len(futures) < _CHUNKS_PER_WORKER * max(1, workers) and (
            chunk := list(itertools.islice(pending, _BATCHES_PER_CHUNK * assignment.parallel))
        ):
            awaited.update(key for key, _ in chunk)
            # Pickled, or Dask would search the chunk for nested tasks.
            future = client.submit(_run_chunk, pickle.dumps((assignment, chunk)), topic, pure=False)
            future.add_done_callback(arrivals.put)
            futures.add(future)
        if not futures:
            return
        try:
            arrival = arrivals.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        futures.discard(arrival)
        for outcome in [arrival] if isinstance(arrival, Outcome) else _result_of(arrival):
            if outcome.sample.key in awaited:
                awaited.remove(outcome.sample.key)
                yield outcome


def _count_workers(client: Any) -> int:
    with suppress(OSError):
        if client.status == "running":
            return len(client.nthreads())
    raise TuningError("the cluster's scheduler is gone. Repeat the command to resume.")


def _result_of(future: Any) -> list[Outcome]:
    try:
        outcomes: list[Outcome] = future.result()
    except EntropySamplerError as error:
        raise TuningError(f"on a worker: {error}") from error
    except Exception as error:
        cause = " ".join(str(error).split())
        raise TuningError(
            f"the cluster failed ({type(error).__name__}: {cause}). Repeat the command to resume."
        ) from error
    return outcomes


_worker_lock = threading.Lock()
_loaded: dict[Assignment, Engine] = {}


def _run_chunk(work: bytes, topic: str) -> list[Outcome]:
    """Runs on a worker. Outcomes are sent as events, and returned too in case an event is lost."""
    import distributed

    assignment, tasks = pickle.loads(work)
    outcomes = []
    with _worker_lock:
        for outcome in run_tasks(_engine_for(assignment), tasks):
            distributed.get_worker().log_event(topic, pickle.dumps(outcome))
            outcomes.append(outcome)
    return outcomes


def _engine_for(assignment: Assignment) -> Engine:
    if assignment not in _loaded:
        while _loaded:
            _loaded.popitem()[1].context.model.close()
        with ExitStack() as on_failure:
            capacity = batch_capacity(assignment.parallel)
            runtime = on_failure.enter_context(Runtime(assignment.options, capacity))
            if model_fingerprint(path := runtime.model.path) != assignment.fingerprint:
                raise TuningError(f"{path} is not the model that the sweep started with.")
            _loaded[assignment] = runtime.open_engine()
            on_failure.pop_all()
    return _loaded[assignment]
