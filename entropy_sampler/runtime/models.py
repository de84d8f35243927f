"""Opens a model and its contexts as the options say, and explains what goes wrong."""

import re
from dataclasses import replace
from pathlib import Path
from string import digits
from typing import Any

import llama_capi
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.errors import LibraryError, ModelError, SettingsError
from entropy_sampler.files.paths import user_path
from entropy_sampler.provision.libraries import open_library, start_installing
from entropy_sampler.provision.machine import performance_cores
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.provision.native import PATCH_FEATURE
from entropy_sampler.runtime.footprint import EXPERTS
from entropy_sampler.terminal import notice
from llama_capi import Context, Device, Library, Model, Rope

BATCH_SIZE = 512
_ALL_F32 = "0"


def find_model(options: LoadOptions, library: Library | None = None) -> tuple[Library, Path]:
    # A mistyped model or --lib should be reported before minutes of work on the other.
    if library := library or (open_library(options.lib) if options.lib else None):
        return library, resolve_model(options.model, options.lib)
    path = resolve_model(options.model, on_found=start_installing)
    return open_library(), path


def open_model(options: LoadOptions, library: Library | None = None) -> Model:
    library, path = find_model(options, library)
    experts = [(rf"blk\.{layer}{EXPERTS}", "CPU") for layer in range(options.n_cpu_moe)]
    try:
        model = Model(
            library,
            path,
            n_gpu_layers=options.n_gpu_layers,
            devices=_device_names(options),
            overrides=options.tensor_overrides + experts,
            use_mmap=options.mmap,
            use_mlock=options.mlock,
            **_gpu_choice(library, options),
        )
    except llama_capi.ModelError as error:
        raise ModelError(f"{error}. {_advice(str(error), library.has_gpu)}") from error
    except llama_capi.LibraryError as error:
        raise _unusable_library(error) from error
    except ValueError as error:
        raise SettingsError(f"{error}.") from error
    try:
        for adapter, scale in options.adapters:
            model.add_adapter(user_path(adapter), scale)
    except llama_capi.LlamaError as error:
        model.close()
        raise ModelError(f"{error}. Give a LoRA adapter's GGUF, made for this model.") from error
    return model


def gpus_in_use(library: Library, options: LoadOptions) -> list[Device]:
    """The GPUs that libllama will use. An integrated GPU is used only if there is no other."""
    gpus = [device for device in library.devices if device.is_gpu]
    if (names := _device_names(options)) is None:
        gpus = _each_card_once([gpu for gpu in gpus if not gpu.is_integrated] or gpus)
    else:
        gpus = [gpu for name in names for gpu in gpus if gpu.name.lower() == name.lower()]
    return gpus[options.main_gpu :][:1] if options.split_mode == "none" else gpus


def _each_card_once(gpus: list[Device]) -> list[Device]:
    """A card may be listed by both CUDA and Vulkan. libllama takes its first listing."""
    if gpus and gpus[0].is_integrated:  # For these it takes the first backend's.
        return [gpu for gpu in gpus if gpu.name.rstrip(digits) == gpus[0].name.rstrip(digits)]
    cards: dict[str, Device] = {}
    for gpu in gpus:
        cards.setdefault(gpu.bus_id or gpu.name, gpu)
    return list(cards.values())


def _device_names(options: LoadOptions) -> list[str] | None:
    names = re.findall(r"[^,\s]+", options.device)
    return [name for name in names if name.lower() != "none"] if names else None


def _gpu_choice(library: Library, options: LoadOptions) -> dict[str, Any]:
    gpus = len(gpus_in_use(library, replace(options, split_mode="layer")))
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


def model_name(model: Model) -> str:
    """The name in the metadata, which is the same for every quantisation, or else the file's."""
    return model.metadata("general.name") or model.path.stem


def uses_gpu(model: Model, options: LoadOptions) -> bool:
    return options.n_gpu_layers != 0 and bool(gpus_in_use(model.library, options))


def thread_count(options: LoadOptions) -> int:
    return options.threads or performance_cores()


def max_length(model: Model, options: LoadOptions) -> int:
    """Past its trained length, a model with learnt positions aborts, and others degrade."""
    longest = model.n_ctx_train or options.n_ctx
    if model.has_rope and options.rope_factor:
        longest = max(longest, int((options.yarn_orig_ctx or longest) * options.rope_factor))
    elif model.has_rope and options.rope_freq_base:  # The user decides how far that extends it.
        longest = max(longest, options.n_ctx)
    return min(options.n_ctx or model.n_ctx_train, longest)


def open_context(
    model: Model,
    options: LoadOptions,
    cells: int,
    sequences: int,
    *,
    is_shared: bool = False,
    windows: int | None = None,
    max_rows: int | None = None,
) -> Context:
    # On a CPU without our patch, ordinary attention is faster for one request. But it reads every
    # cell in use, while flash attention skips those of other requests.
    types = (options.cache_type_k, options.cache_type_v)
    has_kernel = PATCH_FEATURE in model.library.features and {*types} <= {"auto", "f16"}
    may_flash = uses_gpu(model, options) or is_shared or has_kernel
    # Flash attention rounds to F16, which would defeat the purpose of F32 weights.
    is_exact = model.metadata("general.file_type") == _ALL_F32
    type_k, type_v = options.cache_types(has_f32_weights=is_exact)
    auto_flash = None if (may_flash and not is_exact) or "q" in type_k + type_v else False
    if options.attention and "q" in type_k + type_v:
        raise SettingsError("attention cannot be read from a quantised cache. Drop one of them.")
    auto_flash = False if options.attention else auto_flash
    try:
        return Context(
            model,
            n_ctx=cells,
            n_batch=max(BATCH_SIZE, options.ubatch_size),
            n_ubatch=options.ubatch_size,
            n_seq_max=sequences,
            n_threads=thread_count(options),
            flash_attn={"auto": auto_flash, "on": True, "off": False}[options.flash_attn],
            cache_type=(type_k, type_v),
            rope=_rope(options),
            windows=windows,
            max_rows=max_rows,
            taps_attention=options.attention,
        )
    except llama_capi.ContextError as error:
        advice = "Lower --ctx-size or --parallel, or give --cache-type-k q8_0 --cache-type-v q8_0."
        if "cache type" in str(error) or "flash" in str(error).lower():
            advice = "Choose other cache types, or --flash-attn auto."
        elif uses_gpu(model, options):
            advice += " If it is the GPU's memory, lower --n-gpu-layers."
        raise ModelError(f"{error}. {advice}") from error
    except ValueError as error:
        raise SettingsError(f"{error}.") from error
    except llama_capi.ModelError as error:
        if "attention" in str(error):
            raise ModelError(f"{error}. Drop --attention.") from error
        raise ModelError(f"{error}. Use a decoder-only language model.") from error
    except llama_capi.LibraryError as error:
        raise _unusable_library(error) from error


def _rope(options: LoadOptions) -> Rope:
    factors = ("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow")
    return Rope(
        rope_scaling_type=None if options.rope_scaling == "auto" else options.rope_scaling,
        rope_freq_base=options.rope_freq_base or None,
        rope_freq_scale=1 / options.rope_factor if options.rope_factor else None,
        yarn_orig_ctx=options.yarn_orig_ctx or None,
        **{name: value for name in factors if (value := getattr(options, name)) >= 0},
    )


def _unusable_library(error: Exception) -> LibraryError:
    return LibraryError(f"{error}. `entropy-sampler setup` gets a tested one.")


def _advice(reason: str, has_gpu: bool) -> str:
    if "unknown model architecture" in reason or "unknown pre-tokenizer" in reason:
        return "It may need a newer libllama: run `entropy-sampler setup`, or give --lib."
    if "split buffers" in reason:
        return "This GPU backend has no --split-mode row. Drop that flag."
    if "regex" in reason or "regular expression" in reason:
        return "Check the pattern of --override-tensor."
    if "alloc" in reason or "out of memory" in reason.lower():
        for_gpu = " Or lower --n-gpu-layers." if has_gpu else ""
        return f"Use a smaller model or quantisation.{for_gpu}"
    if reason.startswith("cannot load"):
        return "The file may be truncated or damaged: download it again."
    return "Give a language model's GGUF file, a folder of safetensors, or owner/repo."
