"""Opens a model, and sizes an engine for it."""

import llama_capi
from entropy_sampler import machine
from entropy_sampler.engine.scheduler import Engine, Limits
from entropy_sampler.errors import LibraryError, ModelError
from entropy_sampler.options import LoadOptions
from entropy_sampler.provision.libraries import open_library
from entropy_sampler.provision.models import resolve_model
from llama_capi import MAX_SEQUENCES, Context, Model

_FORK_CELLS = 256  # libllama sizes its cache in steps of 256 anyway.
_BATCH_SIZE = 512
_ROOMY_WIDTH = 8
_ALL_F32 = "0"


def open_model(options: LoadOptions) -> Model:
    # A mistyped model or --lib should be reported before minutes of work on the other.
    library = open_library(options.lib) if options.lib else None
    path = resolve_model(options.model)
    try:
        return Model(library or open_library(), path, n_gpu_layers=options.n_gpu_layers)
    except llama_capi.ModelError as error:
        raise ModelError(f"{error}. {_cure(str(error))}") from error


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
    try:
        return Context(
            model,
            n_ctx=cells,
            n_batch=_BATCH_SIZE,
            n_seq_max=sequences,
            n_threads=options.threads or machine.usable_cores(),
            flash_attn=None if may_flash and not is_exact else False,
            cache_type="f32" if is_exact else "f16",
        )
    except llama_capi.ContextError as error:
        raise ModelError(f"{error}. Lower --ctx-size or --n-gpu-layers.") from error
    except llama_capi.ModelError as error:
        raise ModelError(f"{error}. Use a decoder-only language model.") from error
    except llama_capi.LibraryError as error:
        raise LibraryError(f"{error}. `entropy-sampler setup` gets a tested one.") from error


def open_engine(
    model: Model,
    options: LoadOptions,
    *,
    fork_width: int = 0,
    parallel: int = 1,
    cached_prefixes: int = 0,
    is_shared: bool = False,
) -> Engine:
    """With sequence ids for `parallel` requests of `fork_width`. `is_shared` is for many texts."""
    on_gpu = uses_gpu(model, options)
    device_width = _ROOMY_WIDTH if on_gpu else 1
    sequences = parallel * (2 + 2 * (fork_width or device_width))
    if model.has_recurrent_state:  # Every id costs a whole state.
        cached_prefixes = min(cached_prefixes, 2 * parallel)
    else:
        sequences = max(sequences, 2 + 2 * _ROOMY_WIDTH)

    pool = options.n_ctx or model.n_ctx_train
    sequences = min(sequences + cached_prefixes, MAX_SEQUENCES)
    limits = Limits(
        max_length=max_length(model, options),
        parallel=parallel,
        cached_prefixes=cached_prefixes,
        fork_width=device_width,
        prefill_slice=_BATCH_SIZE if on_gpu else 128,
    )
    cells = pool + _FORK_CELLS
    context = open_context(model, options, cells, sequences, is_shared=is_shared)
    return Engine(context, limits)


def _cure(reason: str) -> str:
    if "unknown model architecture" in reason or "unknown pre-tokenizer" in reason:
        return "It may need a newer libllama: pass one with --lib."
    if "alloc" in reason:
        return "Lower --n-gpu-layers, or use a smaller model."
    if reason.startswith("cannot load"):
        return "The file may be truncated or damaged: download it again."
    return "Give a language model's GGUF file, a folder of safetensors, or owner/repo."
