"""Puts an engine together for an open model: its small models, its sizes and its round costs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

from entropy_sampler.engine.cursor import can_run_ahead, needs_snapshots
from entropy_sampler.engine.lane import Lane, Lanes
from entropy_sampler.engine.request import Limits
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import ModelError, SettingsError
from entropy_sampler.options import LoadOptions
from entropy_sampler.profiles import find_profile
from entropy_sampler.settings import Settings
from entropy_sampler.startup.calibration import StoredCosts
from entropy_sampler.startup.loading import (
    BATCH_SIZE,
    max_length,
    model_name,
    open_context,
    open_model,
    uses_gpu,
)
from entropy_sampler.startup.sizes import FORK_CELLS, Load
from entropy_sampler.terminal import notice
from llama_capi import MAX_SEQUENCES, Model
from llama_capi.windows import SharedWindows

_SPARE_TOKENS = 256  # The sizes of one family pad the same vocabulary differently.
_MOST_ROWS = 256  # libllama reserves memory for this many rows of logits, on the GPU too.
_BEARING_ON_SPEED = {
    "n_gpu_layers", "split_mode", "main_gpu", "tensor_split", "flash_attn", "cache_type_k",
    "cache_type_v",
}  # fmt: skip
# These count only when they are given, so that the first release's round costs stay valid.
_BEARING_IF_GIVEN = ("device", "n_cpu_moe", "override_tensor", "attention", "lora", "lora_scaled")


def open_engine(
    model: Model,
    options: LoadOptions,
    *,
    fork_width: int = 0,
    parallel: int = 1,
    cached_prefixes: int = 0,
    is_shared: bool = False,
    needs_costs: bool = False,
) -> Engine:
    """With sequence ids for `parallel` requests of `fork_width`. `is_shared` is for many texts.

    With `needs_costs`, rounds are timed now, before the caches take their memory. Otherwise that
    waits for the first request that plans by them. Closing its context, or the model,
    closes the scout and the draft model too.
    """
    profile = cache(partial(find_profile, options.profile, model_name(model)))
    if options.profile:
        profile()  # A faulty file is reported now, and not at the first request.
    with ExitStack() as on_failure:
        if scout := open_scout(model, options):
            on_failure.enter_context(scout)
        if draft := _open_draft_model(model, options):
            on_failure.enter_context(draft)
        is_recurrent = any(needs_snapshots(each) for each in (model, scout) if each)
        load = Load(parallel, cached_prefixes, fork_width)
        cached_prefixes = load.prefixes(is_recurrent=is_recurrent)
        cells = (options.n_ctx or model.n_ctx_train) + FORK_CELLS
        sequences = load.sequences(is_recurrent=is_recurrent)
        if any(each.sliding_window for each in (model, scout, draft) if each):
            sequences = min(sequences, MAX_SEQUENCES - SharedWindows.SPARE_IDS)

        def open_lane(reader: Model) -> Lane:
            own = options if reader is model else options.for_other_model(None)
            context_of = partial(open_context, reader, own, is_shared=is_shared)
            costs = StoredCosts(reader, _setup(own, is_shared), partial(context_of, FORK_CELLS))
            if needs_costs or options.most_guesses:
                _load_costs(costs, in_own_thread=is_shared)
            architecture = reader.metadata("general.architecture")
            windows = load.windows(architecture, reader.sliding_window, cells, own)
            windows = windows and min(windows, sequences)
            context = context_of(cells, sequences, windows=windows, max_rows=_MOST_ROWS)
            return Lane(on_failure.enter_context(context), costs, cached_prefixes)

        limits = Limits(
            max_length=max_length(model, options),
            parallel=parallel,
            prefill_slice=max(BATCH_SIZE, options.ubatch_size) if uses_gpu(model, options) else 128,
            most_guesses=options.most_guesses,
            most_prefixes=load.cached_prefixes,
        )
        small_lanes = (open_lane(small) if small else None for small in (scout, draft))
        lanes = Lanes(open_lane(model), *small_lanes)
        engine = Engine(lanes, limits, profile)
        for small in filter(None, (scout, draft)):
            engine.context.on_close(small.close)
        on_failure.pop_all()
    return engine


def _load_costs(costs: StoredCosts, *, in_own_thread: bool) -> None:
    """OpenMP keeps a team for each thread that has decoded, until that thread ends.

    With more such threads than cores, every team sleeps between steps and runs at half speed. A
    server decodes in another thread than this one, so it leaves no team behind here.
    """
    if not in_own_thread:
        costs.load()
        return
    with ThreadPoolExecutor(1) as thread:
        thread.submit(costs.load).result()


def open_scout(model: Model, options: LoadOptions) -> Model | None:
    name = options.scout_model
    return _open_small_model(model, options, name, "scout", "scout") if name else None


def _open_draft_model(model: Model, options: LoadOptions) -> Model | None:
    if not options.most_guesses:
        return None
    if not can_run_ahead(model):
        notice(f"warning: drafting is off, since {model.path.name} cannot take tokens back.")
        return None
    if not options.draft_model:
        return None
    draft = _open_small_model(model, options, options.draft_model, "draft", "draft model")
    if not can_run_ahead(draft):
        draft.close()
        raise ModelError(
            f"{draft.path.name} cannot take tokens back, so it cannot be a draft model."
        )
    return draft


def _open_small_model(model: Model, options: LoadOptions, name: str, verb: str, role: str) -> Model:
    with ExitStack() as on_refusal:
        small = on_refusal.enter_context(open_model(options.for_other_model(name), model.library))
        if reason := _vocabulary_mismatch(model, small):
            raise ModelError(
                f"{small.path.name} cannot {verb} for {model.path.name}: {reason}. Give a {role} "
                "with the same vocabulary, such as a smaller model of the same family."
            )
        if (length := max_length(small, options.for_other_model(name))) < max_length(
            model, options
        ):
            raise SettingsError(
                f"the {role} {small.path.name} reads at most {length} tokens. "
                "Lower --ctx-size to that."
            )
        on_refusal.pop_all()
    return small


def warn_of_idle_settings(settings: Settings, options: LoadOptions) -> None:
    if options.profile and not settings.profile_strength:
        notice("warning: --profile has no effect while profile_strength is 0.")
    if settings.scout_veto and settings.use_scout and not options.scout_model:
        notice("warning: scout_veto has no effect without --scout-model.")


def _vocabulary_mismatch(writer: Model, small: Model) -> str | None:
    """Tokens without text, such as control tokens, may differ in name."""
    ours, theirs = writer.vocab, small.vocab
    if abs(len(ours) - len(theirs)) > _SPARE_TOKENS:
        return f"it has {len(theirs):,} tokens, and the writer {len(ours):,}"
    for token, (one, other) in enumerate(zip(ours.entries(), theirs.entries(), strict=False)):
        if one != other and ours.piece(token) != theirs.piece(token):
            found, wanted = theirs.text(token), ours.text(token)
            return f"its token {token} is {found!r}, and the writer's is {wanted!r}"
    return None


def _setup(options: LoadOptions, is_shared: bool) -> object:
    """What decides a decode's speed, beside the model and the library."""
    values = {name: getattr(options, name) for name in _BEARING_ON_SPEED}
    given = {name: value for name in _BEARING_IF_GIVEN if (value := getattr(options, name))}
    return sorted(
        (values | given | {"threads": options.thread_count, "is_shared": is_shared}).items()
    )
