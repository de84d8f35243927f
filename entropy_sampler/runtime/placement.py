"""Chooses the GPU layers and context size from the free GPU memory, unless the user gave them."""

from dataclasses import replace

import llama_capi
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.runtime.footprint import Footprint
from entropy_sampler.runtime.models import find_model, gpus_in_use
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.terminal import notice

_GIB = 2**30
_MARGIN = 3 * _GIB // 2  # On each GPU, for the computation's buffers and for the desktop.
_LARGER_CONTEXTS = (32_768, 16_384, 8192)


def place_on_gpus(options: LoadOptions, capacity: Capacity) -> LoadOptions:
    """Returns the options with the choice filled in, and prints it. No GPU means no change."""
    library, path = find_model(options)
    gpus = gpus_in_use(library, options)
    if options.fit == "off" or not any(gpu.memory_bytes for gpu in gpus):
        return options
    try:
        target = Footprint(library, path)
        others = [options.draft_model] if options.draft_model else []
        drafts = [Footprint(library, resolve_model(name, options.lib)) for name in others]
    except llama_capi.LlamaError:
        return options  # Loading the model will report the error.
    free = sum(gpu.free_bytes for gpu in gpus)
    room = sum(max(0, gpu.free_bytes - _MARGIN) for gpu in gpus)

    def needs(choice: LoadOptions) -> int:
        whole = replace(choice, n_gpu_layers=-1, n_cpu_moe=0)
        for_drafts = sum(_on_gpu(each, whole, capacity) for each in drafts)
        return _on_gpu(target, choice, capacity) + for_drafts

    choices = _choices(options, capacity, target, min(m.trained_length for m in (target, *drafts)))
    chosen = next((choice for choice in choices if needs(choice) <= room), choices[-1])
    count = len(target.layers(chosen, capacity)) + 1
    layers = "all" if chosen.n_gpu_layers < 0 else f"{chosen.n_gpu_layers} of"
    experts = f", with the experts of {chosen.n_cpu_moe} on the CPU" if chosen.n_cpu_moe else ""
    notice(
        f"{free / _GIB:.1f} GiB is free on {', '.join(gpu.name for gpu in gpus)}. Using {layers} "
        f"{count} layers there{experts}, and a context of {chosen.n_ctx or target.trained_length}."
    )
    if chosen.n_gpu_layers >= 0 or chosen.n_cpu_moe:
        notice(
            f"The whole model needs about {(needs(options) + free - room) / _GIB:.1f} GiB, so the "
            "rest runs more slowly on the CPU. A smaller quantisation, a lower --ctx-size or "
            "--cache-type-k q8_0 needs less. --n-gpu-layers overrides this choice."
        )
    return replace(chosen, fit="off")


def _choices(
    options: LoadOptions, capacity: Capacity, target: Footprint, trained_length: int
) -> list[LoadOptions]:
    """Best first: larger contexts, then experts on the CPU, then fewer layers on the GPU."""
    layers = target.layers(options, capacity)
    larger = [n for n in _LARGER_CONTEXTS if options.fit == "on" and n <= trained_length]
    choices = [*(replace(options, n_ctx=size) for size in larger), options]
    if any(layer.experts for layer in layers):
        choices += [replace(options, n_cpu_moe=count + 1) for count in range(len(layers))]
    last = choices[-1]
    return choices + [replace(last, n_gpu_layers=n) for n in range(len(layers), -1, -1)]


def _on_gpu(model: Footprint, options: LoadOptions, capacity: Capacity) -> int:
    """libllama puts the output layer on the GPU first, and then the layers from the last."""
    layers = model.layers(options, capacity)
    count = len(layers) + 1 if options.n_gpu_layers < 0 else options.n_gpu_layers
    return (model.output if count else 0) + sum(
        layer.weights + layer.cache - (layer.experts if number < options.n_cpu_moe else 0)
        for number, layer in enumerate(layers)
        if number > len(layers) - count
    )
