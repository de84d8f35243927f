"""Opens a model, and sizes an engine for it."""

import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import llama_capi
from entropy_sampler import machine
from entropy_sampler.engine.calibration import round_costs
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.scheduler import Engine, Limits
from entropy_sampler.engine.scout import check_vocabularies
from entropy_sampler.errors import LibraryError, ModelError, SettingsError
from entropy_sampler.options import LoadOptions
from entropy_sampler.provision.libraries import open_library
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.sampling.widths import WIDEST
from entropy_sampler.terminal import notice
from llama_capi import MAX_SEQUENCES, Context, Library, Model

_FORK_CELLS = 256  # libllama sizes its cache in steps of 256 anyway.
_BATCH_SIZE = 512
_RECURRENT_WIDEST = 2
_ALL_F32 = "0"


def open_model(options: LoadOptions) -> Model:
    # A mistyped model or --lib should be reported before minutes of work on the other.
    library = open_library(options.lib) if options.lib else None
    path = resolve_model(options.model)
    library = library or open_library()
    try:
        return Model(
            library, path, n_gpu_layers=options.n_gpu_layers, **_gpu_choice(library, options)
        )
    except llama_capi.ModelError as error:
        raise ModelError(f"{error}. {_cure(str(error), library.has_gpu)}") from error
    except llama_capi.LibraryError as error:
        raise _unusable_library(error) from error
    except ValueError as error:
        raise SettingsError(f"{error}.") from error


def _gpu_choice(library: Library, options: LoadOptions) -> dict[str, Any]:
    gpus = sum(device.is_gpu for device in library.devices)
    try:
        shares = [float(share) for share in re.findall("[^,/]+", options.tensor_split)]
    except ValueError:
        raise ValueError(
            f"tensor_split takes numbers such as 3,1, not {options.tensor_split!r}"
        ) from None
    if not gpus:
        if shares or options.main_gpu or options.split_mode != LoadOptions.split_mode:
            notice("warning: this libllama sees no GPU, so the choice of GPUs has no effect.")
        return {}
    if max(options.main_gpu + 1, len(shares)) > gpus:
        raise ValueError(
            f"--main-gpu or --tensor-split goes past the {gpus} GPUs that libllama sees. "
            "`entropy-sampler doctor` lists them"
        )
    return {"split_mode": options.split_mode, "main_gpu": options.main_gpu, "tensor_split": shares}


def uses_gpu(model: Model, options: LoadOptions) -> bool:
    return options.n_gpu_layers != 0 and model.library.has_gpu


def max_length(model: Model, options: LoadOptions) -> int:
    """Past its trained length a model with learnt positions aborts, and others babble."""
    return min(options.n_ctx or model.n_ctx_train, model.n_ctx_train or options.n_ctx)


def open_context(
    model: Model, options: LoadOptions, cells: int, sequences: int, *, is_shared: bool = False
) -> Context:
    # On a CPU, ordinary attention is the faster for one text. But it reads every cell in use,
    # while flash attention skips those of other texts.
    may_flash = uses_gpu(model, options) or is_shared
    # Whoever runs F32 weights wants exact results; flash attention and an F16 cache round to F16.
    is_exact = model.metadata("general.file_type") == _ALL_F32
    types = (options.cache_type_k, options.cache_type_v)
    type_k, type_v = (("f32" if is_exact else "f16") if name == "auto" else name for name in types)
    usual = None if (may_flash and not is_exact) or "q" in type_k + type_v else False
    try:
        return Context(
            model,
            n_ctx=cells,
            n_batch=_BATCH_SIZE,
            n_seq_max=sequences,
            n_threads=options.threads or machine.usable_cores(),
            flash_attn={"auto": usual, "on": True, "off": False}[options.flash_attn],
            cache_type=(type_k, type_v),
        )
    except llama_capi.ContextError as error:
        cure = "Lower --ctx-size or --parallel, or give --cache-type-k q8_0 --cache-type-v q8_0."
        if "cache type" in str(error) or "flash" in str(error).lower():
            cure = "Choose other cache types, or --flash-attn auto."
        elif uses_gpu(model, options):
            cure += " If it is the GPU's memory, lower --n-gpu-layers."
        raise ModelError(f"{error}. {cure}") from error
    except ValueError as error:
        raise SettingsError(f"{error}.") from error
    except llama_capi.ModelError as error:
        raise ModelError(f"{error}. Use a decoder-only language model.") from error
    except llama_capi.LibraryError as error:
        raise _unusable_library(error) from error


def open_scout(model: Model, options: LoadOptions) -> Model | None:
    if not options.scout_model:
        return None
    with ExitStack() as on_refusal:
        loading = replace(options, model=options.scout_model, lib=str(model.library.path))
        scout = on_refusal.enter_context(open_model(loading))
        check_vocabularies(model, scout)
        if (length := max_length(scout, loading)) < max_length(model, options):
            raise SettingsError(
                f"the scout {scout.path.name} reads at most {length} tokens. "
                "Lower --ctx-size to that."
            )
        on_refusal.pop_all()
    return scout


def open_engine(
    model: Model,
    options: LoadOptions,
    *,
    fork_width: int = 0,
    parallel: int = 1,
    cached_prefixes: int = 0,
    is_shared: bool = False,
) -> Engine:
    """With sequence ids for `parallel` requests of `fork_width`. `is_shared` is for many texts.

    Closing its context, or the model, closes the scout too.
    """
    widest, checkpoints = WIDEST, 0
    if model.has_recurrent_state:  # Every id costs a whole state.
        widest, checkpoints = _RECURRENT_WIDEST, 1
        cached_prefixes = min(cached_prefixes, 3 * parallel)
    lone_ids = 2 + 2 * widest
    ids_each = (MAX_SEQUENCES - cached_prefixes) // parallel - checkpoints
    widest = max(1, min(widest, ids_each // 2 - 1))
    sequences = max(parallel * (2 + 2 * (fork_width or widest) + checkpoints), lone_ids)
    sequences = min(sequences + cached_prefixes, MAX_SEQUENCES)
    cells = (options.n_ctx or model.n_ctx_train) + _FORK_CELLS
    limits = Limits(
        max_length=max_length(model, options),
        parallel=parallel,
        widest=widest,
        prefill_slice=_BATCH_SIZE if uses_gpu(model, options) else 128,
    )

    def open_lane(reader: Model) -> Lane:
        context_of = partial(open_context, reader, options, is_shared=is_shared)
        threads = options.threads or machine.usable_cores()
        placed = replace(options, model=None, scout_model=None, lib=None, n_ctx=0, threads=threads)
        setup = (sorted(vars(placed).items()), is_shared)
        costs = round_costs(reader, setup, partial(context_of, _FORK_CELLS))
        return Lane(context_of(cells, sequences), costs, cached_prefixes)

    with ExitStack() as on_failure:
        if scout := open_scout(model, options):
            on_failure.enter_context(scout)
        writer = open_lane(model)
        on_failure.enter_context(writer.context)
        engine = Engine(writer, open_lane(scout) if scout else None, limits)
        if scout:
            writer.context.on_close(scout.close)
        on_failure.pop_all()
    return engine


def _unusable_library(error: Exception) -> LibraryError:
    return LibraryError(f"{error}. `entropy-sampler setup` gets a tested one.")


def _cure(reason: str, has_gpu: bool) -> str:
    if "unknown model architecture" in reason or "unknown pre-tokenizer" in reason:
        return "It may need a newer libllama: pass one with --lib."
    if "alloc" in reason or "out of memory" in reason.lower():
        return "Use a smaller model or quantisation." + " Or lower --n-gpu-layers." * has_gpu
    if reason.startswith("cannot load"):
        return "The file may be truncated or damaged: download it again."
    return "Give a language model's GGUF file, a folder of safetensors, or owner/repo."
