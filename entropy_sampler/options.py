"""What is fixed when a model is loaded."""

from dataclasses import dataclass

from entropy_sampler.declared import Declared, declare

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_VARIABLE = "ENTROPY_SAMPLER_MODEL"
LIBRARY_VARIABLE = "LLAMA_CPP_LIB"


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Declared):
    model: str | None = declare(
        None,
        "A GGUF file, a folder of safetensors, owner/repo or owner/repo:QUANT. "
        f"Default: ${MODEL_VARIABLE}, else {DEFAULT_MODEL}.",
        flags=("--model", "-m"),
    )
    lib: str | None = declare(
        None, f"libllama, or its folder. Default: ${LIBRARY_VARIABLE}, else one is found or set up."
    )
    n_ctx: int = declare(
        4096,
        "Tokens of context, shared by all requests; 0 is the model's own length.",
        ge=0,
        le=1 << 22,
        flags=("--ctx-size", "-c"),
    )
    threads: int = declare(
        0,
        "Threads to compute with; 0 is the cores that this process may use.",
        ge=0,
        le=512,
        flags=("--threads", "-t"),
    )
    n_gpu_layers: int = declare(
        -1,
        "Layers to run on the GPU, if there is one; -1 is all.",
        ge=-1,
        le=100_000,
        flags=("--n-gpu-layers", "-ngl"),
    )
