"""Builds an engine for an open model: its draft model, its KV caches and their decode costs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.profiles import find_profile
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.plan import Capabilities
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import ModelError, SettingsError
from entropy_sampler.runtime.calibration import StoredCosts
from entropy_sampler.runtime.models import (
    BATCH_SIZE,
    max_length,
    model_name,
    open_context,
    open_model,
    thread_count,
    uses_gpu,
)
from entropy_sampler.runtime.sizes import FORK_CELLS, Capacity
from llama_capi import MAX_SEQUENCES, Model
from llama_capi.windows import SharedWindows

_PADDING_TOKENS = 256  # The sizes of one model family pad the same vocabulary differently.
_MAX_ROWS = 256  # libllama reserves memory for this many rows of logits, on the GPU too.
_MIN_SLIDING_WINDOW = 64  # It must hold the longest draft with room to spare.
_OPTIONS_FOR_SPEED = (
    "n_gpu_layers", "split_mode", "main_gpu", "tensor_split", "flash_attn", "cache_type_k",
    "cache_type_v", "device", "n_cpu_moe", "override_tensor", "attention", "lora", "lora_scaled",
)  # fmt: skip


def open_engine(
    model: Model, options: LoadOptions, capacity: Capacity, *, needs_costs: bool = False
) -> Engine:
    """Closing its context, or the model, closes the draft model too.

    With `needs_costs`, decodes are timed now, before the caches take their memory. Otherwise that
    waits for the first request that needs the timings.
    """
    profile = cache(partial(find_profile, options.profile, model_name(model)))
    if options.profile:
        profile()  # A faulty file is reported now, and not at the first request.
    with ExitStack() as on_failure:
        draft = None
        if options.max_draft_tokens and options.draft_model and _can_run_ahead(model):
            draft = on_failure.enter_context(_open_draft_model(model, options))
        cells = (options.n_ctx or model.n_ctx_train) + FORK_CELLS
        prefixes = capacity.prefixes(is_recurrent=model.has_recurrent_state)
        seq_ids = capacity.seq_ids(is_recurrent=model.has_recurrent_state)
        if model.sliding_window or (draft and draft.sliding_window):
            seq_ids = min(seq_ids, MAX_SEQUENCES - SharedWindows.SPARE_IDS)

        def open_runner(each: Model, own: LoadOptions) -> ModelRunner:
            context_of = partial(open_context, each, own, is_shared=capacity.is_shared)
            setup = [getattr(own, name) for name in _OPTIONS_FOR_SPEED]
            setup += [thread_count(own), capacity.is_shared]
            costs = StoredCosts(each, setup, partial(context_of, FORK_CELLS))
            if needs_costs or options.max_draft_tokens:
                _load_costs(costs, in_own_thread=capacity.is_shared)
            windows = capacity.windows(
                each.metadata("general.architecture"), each.sliding_window, cells, own
            )
            windows = windows and min(windows, seq_ids)
            context = context_of(cells, seq_ids, windows=windows, max_rows=_MAX_ROWS)
            on_failure.enter_context(context)
            return ModelRunner(context, max_length(model, options), prefixes, costs.load)

        target = open_runner(model, options)
        runners = [target, open_runner(draft, options.for_other_model(None))] if draft else [target]
        capabilities = Capabilities(
            max_length=target.max_length,
            cells=target.context.n_ctx,
            seq_ids=target.context.n_seq_max - prefixes,
            parallel=capacity.parallel,
            windows=min(filter(None, (each.context.windows for each in runners)), default=0),
            prefill_chunk=max(BATCH_SIZE, options.ubatch_size) if uses_gpu(model, options) else 128,
            max_draft_tokens=options.max_draft_tokens,
            is_recurrent=model.has_recurrent_state,
            can_run_ahead=_can_run_ahead(model),
            # A draft model must not decide this, since it would then change the text.
            can_shift=target.context.can_shift,
            has_attention=target.context.attention is not None,
            adds_bos=model.vocab.adds_bos,
        )
        if draft:
            target.context.on_close(draft.close)
        on_failure.pop_all()
    draft_runner = runners[1] if draft else None
    return Engine(target, draft_runner, capabilities, profile, capacity.cached_prefixes)


def _can_run_ahead(model: Model) -> bool:
    return not (model.has_recurrent_state or 0 < model.sliding_window < _MIN_SLIDING_WINDOW)


def _load_costs(costs: StoredCosts, *, in_own_thread: bool) -> None:
    """OpenMP keeps a team of threads for each thread that has decoded, until that thread ends.

    With more such threads than cores, every team sleeps between steps and runs at half speed. A
    server decodes in another thread than this one, so it must leave no team behind here.
    """
    if not in_own_thread:
        costs.load()
        return
    with ThreadPoolExecutor(1) as thread:
        thread.submit(costs.load).result()


def _open_draft_model(target: Model, options: LoadOptions) -> Model:
    own = options.for_other_model(options.draft_model)
    with ExitStack() as on_refusal:
        draft = on_refusal.enter_context(open_model(own, target.library))
        name = draft.path.name
        if reason := _vocabulary_mismatch(target, draft):
            raise ModelError(
                f"{name} cannot draft for {target.path.name}: {reason}. Give a draft model with "
                "the same vocabulary, such as a smaller model of the same family."
            )
        if (length := max_length(draft, own)) < max_length(target, options):
            raise SettingsError(
                f"the draft model {name} takes at most {length} tokens. Lower --ctx-size to that."
            )
        if not _can_run_ahead(draft):
            raise ModelError(
                f"{name} cannot remove tokens from its cache, so it cannot be a draft model."
            )
        on_refusal.pop_all()
    return draft


def _vocabulary_mismatch(target: Model, draft: Model) -> str | None:
    """Tokens without text, such as control tokens, may differ in name."""
    ours, theirs = target.vocab, draft.vocab
    if abs(len(ours) - len(theirs)) > _PADDING_TOKENS:
        return f"it has {len(theirs):,} tokens, and the target model {len(ours):,}"
    for token, (one, other) in enumerate(zip(ours.entries(), theirs.entries(), strict=False)):
        if one != other and ours.piece(token) != theirs.piece(token):
            found, wanted = theirs.text(token), ours.text(token)
            return f"its token {token} is {found!r}, and the target model's is {wanted!r}"
    return None
