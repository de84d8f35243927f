"""Chooses the GPU layers and context size from the free GPU memory, unless the user gave them."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate

import llama_capi
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.runtime.footprint import Footprint, Layer
from entropy_sampler.runtime.models import find_model, gpus_in_use
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.terminal import notice

_GIB = 2**30
_MARGIN = 3 * _GIB // 2  # On each GPU, for the computation's buffers and for the desktop.
_LARGER_CONTEXTS = (32_768, 16_384, 8192)
_MAX_LOSS = 0.15  # The share of the GPU's weights that a larger context may push to the CPU.


@dataclass(frozen=True)
class _Sizes:
    """What a choice of options puts on the GPUs, and whether that fits."""

    target: Footprint
    drafts: list[Footprint]
    capacity: Capacity
    rooms: list[int]
    """The bytes that each GPU can take."""

    def layers(self, model: Footprint, options: LoadOptions) -> list[Layer]:
        """The layers on the GPUs. libllama moves the output layer first, then the last layers."""
        layers = [
            replace(layer, weights=layer.weights - layer.experts)
            if n < options.n_cpu_moe
            else layer
            for n, layer in enumerate(model.layers(options, self.capacity))
        ]
        layers.append(Layer(model.output, 0, 0))
        return layers if options.n_gpu_layers < 0 else layers[::-1][: options.n_gpu_layers][::-1]

    def weights(self, options: LoadOptions) -> int:
        return sum(layer.weights for layer in self.layers(self.target, options))

    def total(self, options: LoadOptions) -> int:
        layers = self.layers(self.target, options)
        return sum(layer.size for layer in layers) + self._for_drafts(options)

    def split(self, options: LoadOptions) -> list[int] | None:
        """How many layers each GPU takes, filling them in order. None if they do not fit."""
        waiting, counts = self.layers(self.target, options), []
        for room in self.rooms:
            # A draft model follows the same split, so any GPU may get all of it.
            totals = accumulate(layer.size for layer in waiting)
            counts.append(bisect_right(list(totals), room - self._for_drafts(options)))
            waiting = waiting[counts[-1] :]
        return None if waiting else counts

    def _for_drafts(self, options: LoadOptions) -> int:
        whole = replace(options, n_gpu_layers=-1, n_cpu_moe=0)
        return sum(layer.size for each in self.drafts for layer in self.layers(each, whole))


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
    sizes = _Sizes(target, drafts, capacity, [max(0, gpu.free_bytes - _MARGIN) for gpu in gpus])
    chosen = _choose(options, sizes, min(each.trained_length for each in (target, *drafts)))
    shares = sizes.split(chosen) or []
    if len(gpus) > 1 and options.split_mode == "layer" and not options.tensor_split and any(shares):
        # libllama would split by the number of layers, as if they were all the same size.
        chosen = replace(chosen, tensor_split=",".join(map(str, shares)))
    count = len(target.layers(chosen, capacity)) + 1
    layers = "all" if chosen.n_gpu_layers < 0 else f"{chosen.n_gpu_layers} of"
    experts = f", with the experts of {chosen.n_cpu_moe} on the CPU" if chosen.n_cpu_moe else ""
    notice(
        f"{free / _GIB:.1f} GiB is free on {', '.join(gpu.name for gpu in gpus)}. Using {layers} "
        f"{count} layers there{experts}, and a context of {chosen.n_ctx or target.trained_length}."
    )
    if chosen.n_gpu_layers >= 0 or chosen.n_cpu_moe:
        needed = sizes.total(options) + len(gpus) * _MARGIN
        notice(
            f"The whole model needs about {needed / _GIB:.1f} GiB, so the "
            "rest runs more slowly on the CPU. A smaller quantisation, a lower --ctx-size or "
            "--cache-type-k q8_0 needs less. --n-gpu-layers overrides this choice."
        )
    return replace(chosen, fit="off")


def _choose(options: LoadOptions, sizes: _Sizes, trained_length: int) -> LoadOptions:
    """The largest context that costs no speed, or little if the model does not fit anyway."""
    smallest = _most_on_gpu(options, sizes)
    loss = 0 if smallest == options else _MAX_LOSS
    needed = max(1, (1 - loss) * sizes.weights(smallest))
    larger = [n for n in _LARGER_CONTEXTS if options.fit == "on" and n <= trained_length]
    choices = (_most_on_gpu(replace(options, n_ctx=size), sizes) for size in larger)
    return next((choice for choice in choices if sizes.weights(choice) >= needed), smallest)


def _most_on_gpu(options: LoadOptions, sizes: _Sizes) -> LoadOptions:
    """Moves experts to the CPU until the rest fits, and then whole layers."""
    layers, choices = sizes.target.layers(options, sizes.capacity), [options]
    if any(layer.experts for layer in layers):
        choices += [replace(options, n_cpu_moe=count + 1) for count in range(len(layers))]
    choices += [replace(choices[-1], n_gpu_layers=n) for n in range(len(layers), -1, -1)]
    return next(choice for choice in choices if sizes.split(choice) is not None)
