"""Options that are fixed when a model is loaded."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, Self

from entropy_sampler.config.declared import Declared, declare
from entropy_sampler.errors import SettingsError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_K_M"
MODEL_VARIABLE = "ENTROPY_SAMPLER_MODEL"
LIBRARY_VARIABLE = "LLAMA_CPP_LIB"
ADAPTATION = (
    "lora", "lora_scaled", "rope_scaling", "rope_scale", "rope_freq_base", "rope_freq_scale",
    "yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip
"""The options that change the model's logits: LoRA adapters and RoPE scaling."""
_PLACEMENT = {"n_gpu_layers", "n_cpu_moe", "override_tensor", "tensor_split"}
_OVERRIDE = r"([^=]+)=(\w+)(?:,|$)"

CacheType = Literal["auto", "f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Declared):
    model: str | None = declare(
        None,
        "A GGUF file, a folder of safetensors, a Hugging Face owner/repo or owner/repo:QUANT, or "
        "the name of a model in Ollama or LM Studio. "
        f"Default: ${MODEL_VARIABLE}, else {DEFAULT_MODEL}.",
        flags=("--model", "-m"),
    )
    draft_model: str | None = declare(
        None,
        "A small model with the same vocabulary, for speculative decoding. Affects speed only. "
        "Implies --draft-lookup.",
        flags=("--draft-model", "--model-draft", "-md"),
    )
    draft_lookup: bool = declare(
        False,
        "Speculative decoding without a draft model: draft tokens by n-gram lookup, and from text "
        "that a grammar forces.",
    )
    draft_max: int = declare(
        8, "Maximum number of draft tokens per decode; 0 turns drafting off.", ge=0, le=16
    )
    reasoning: Literal["auto", "on", "off"] = declare(
        "auto",
        "Whether a reasoning model thinks before it answers. auto follows its chat template, but "
        "is off for the default model.",
    )
    date: str | None = declare(
        None,
        "Today's date for the chat template, as 2026-01-31, so that a seed gives the same output "
        "on any day.",
    )
    profile: str | None = declare(
        None,
        "A file of over-used words and phrases, for --profile-strength. Default: the one that the "
        "`profile` command saved for this model, else a built-in one.",
    )
    lib: str | None = declare(
        None,
        f"Path to libllama or its folder. Default: ${LIBRARY_VARIABLE}, else one is found or "
        "installed.",
    )
    n_ctx: int = declare(
        4096,
        "Context size in tokens, shared by all requests; 0 is the model's training length. The "
        "default grows if the GPU has free memory.",
        ge=0,
        le=1 << 22,
        flags=("--ctx-size", "-c"),
    )
    threads: int = declare(
        0,
        "Number of CPU threads; 0 is one per physical core, leaving out efficiency cores.",
        ge=0,
        le=512,
        flags=("--threads", "-t"),
    )
    n_gpu_layers: int = declare(
        -1,
        "Number of layers to offload to the GPU; -1 is all. Default: as many as fit.",
        ge=-1,
        le=100_000,
        flags=("--n-gpu-layers", "-ngl"),
    )
    fit: Literal["on", "layers", "off"] = declare(
        "on",
        "Fit the GPU layers and the context size to free memory; layers fits only the layers. "
        "--ctx-size implies layers, and -ngl, -ncmoe, -ot or -ts implies off.",
    )
    device: str = declare(
        "",
        "The GPUs to use, such as CUDA0,CUDA1, or none. `doctor` lists them.",
        flags=("--device", "-dev"),
    )
    n_cpu_moe: int = declare(
        0,
        "Keep the MoE expert weights of this many layers on the CPU.",
        ge=0,
        le=1024,
        flags=("--n-cpu-moe", "-ncmoe"),
    )
    override_tensor: tuple[str, ...] = declare(
        (),
        "Put tensors whose names match in a buffer type, as PATTERN=BUFFER: for example "
        "ffn_.*_exps=CPU.",
        flags=("--override-tensor", "-ot"),
        max_items=1024,
        max_characters=4096,
    )
    split_mode: Literal["none", "layer", "row"] = declare(
        "layer",
        "How to split the model across GPUs; none uses only the main GPU.",
        flags=("--split-mode", "-sm"),
    )
    main_gpu: int = declare(0, "Index of the main GPU.", ge=0, le=127, flags=("--main-gpu", "-mg"))
    tensor_split: str = declare(
        "",
        "Each GPU's share of the model, such as 3,1. Default: proportional to free memory.",
        flags=("--tensor-split", "-ts"),
    )
    flash_attn: Literal["auto", "on", "off"] = declare(
        "auto",
        "Flash attention. auto turns it on for a GPU, for the patched CPU build, and for many "
        "concurrent requests.",
        flags=("--flash-attn", "-fa"),
    )
    cache_type_k: CacheType = declare(
        "auto",
        "KV cache type for keys; auto is f16, or f32 for an F32 model.",
        flags=("--cache-type-k", "-ctk"),
    )
    cache_type_v: CacheType = declare(
        "auto",
        "KV cache type for values. A quantised type turns flash attention on.",
        flags=("--cache-type-v", "-ctv"),
    )
    swa_full: bool = declare(
        False,
        "Use a full-size KV cache for sliding-window attention, so that any prefix can be reused.",
    )
    ubatch_size: int = declare(
        512,
        "Physical batch size. Smaller saves memory; larger speeds up prefill on a GPU.",
        ge=16,
        le=16_384,
        flags=("--ubatch-size", "-ub"),
    )
    mmap: bool = declare(True, "Memory-map the model file instead of reading it all at start-up.")
    mlock: bool = declare(False, "Lock the model in RAM, so that it is never swapped out.")
    attention: bool = declare(
        False, "Capture attention weights, for entropix-attention. Turns flash attention off."
    )

    lora: tuple[str, ...] = declare((), "A LoRA adapter's GGUF file.", max_items=64)
    lora_scaled: tuple[str, ...] = declare(
        (), "A LoRA adapter's GGUF file with a scale, as FILE:0.5.", max_items=64
    )
    rope_scaling: Literal["auto", "none", "linear", "yarn"] = declare(
        "auto", "RoPE scaling method; auto is the model's own, else linear."
    )
    rope_scale: float = declare(
        0.0, "RoPE context scaling factor; 0 uses the model's.", ge=0, le=1024
    )
    rope_freq_base: float = declare(0.0, "RoPE base frequency; 0 uses the model's.", ge=0, le=1e12)
    rope_freq_scale: float = declare(
        0.0, "RoPE frequency scale, the inverse of --rope-scale; 0 uses the model's.", ge=0, le=1024
    )
    yarn_orig_ctx: int = declare(
        0, "YaRN: original context size; 0 uses the model's.", ge=0, le=1 << 22
    )
    yarn_ext_factor: float = declare(
        -1.0, "YaRN: extrapolation factor; below 0 uses the model's.", ge=-1, le=1024
    )
    yarn_attn_factor: float = declare(
        -1.0, "YaRN: attention scale. Applies only if --yarn-ext-factor is 0.", ge=-1, le=1024
    )
    yarn_beta_fast: float = declare(
        -1.0, "YaRN: low correction dimension; below 0 uses the model's.", ge=-1, le=1024
    )
    yarn_beta_slow: float = declare(
        -1.0, "YaRN: high correction dimension; below 0 uses the model's.", ge=-1, le=1024
    )

    def updated(self, changes: Mapping[str, Any]) -> Self:
        checked = super().updated(changes)
        try:
            datetime.fromisoformat(checked.date or "2026-01-31")
        except ValueError:
            raise SettingsError(
                f"date is written as 2026-01-31, not {checked.date!r:.40}."
            ) from None
        if checked.rope_scale and checked.rope_freq_scale:
            raise SettingsError("rope_scale and rope_freq_scale are one setting. Give one of them.")
        if checked.attention and checked.flash_attn == "on":
            raise SettingsError(
                "attention weights cannot be captured with flash attention on. Drop one of them."
            )
        checked.adapters, checked.tensor_overrides  # noqa: B018 - these raise if malformed
        given = {name for name, value in changes.items() if value is not None}
        if "fit" not in given and given & _PLACEMENT:
            return replace(checked, fit="off")
        if "fit" not in given and "n_ctx" in given and checked.fit == "on":
            return replace(checked, fit="layers")
        return checked

    def cache_types(self, *, has_f32_weights: bool) -> list[str]:
        """The key and value types. F32 weights get an f32 cache, to keep the results exact."""
        default = "f32" if has_f32_weights else "f16"
        return [
            default if kind == "auto" else kind for kind in (self.cache_type_k, self.cache_type_v)
        ]

    def for_other_model(self, name: str | None) -> Self:
        """Options for a draft model or a scorer, without those specific to the target model."""
        own = (*ADAPTATION, "attention", "n_cpu_moe", "override_tensor")
        return replace(self, model=name, **{key: getattr(LoadOptions, key) for key in own})

    @property
    def adapters(self) -> list[tuple[str, float]]:
        """Each LoRA adapter's file and scale."""
        scaled = [entry.rpartition(":") for entry in self.lora_scaled]
        if malformed := [e for e in scaled if not (e[0] and re.fullmatch(r"-?\d*\.?\d+", e[2]))]:
            raise SettingsError(
                f"lora_scaled is written as FILE:0.5, not {''.join(malformed[0])!r}."
            )
        return [(path, 1.0) for path in self.lora] + [(path, float(s)) for path, _, s in scaled]

    @property
    def tensor_overrides(self) -> list[tuple[str, str]]:
        """Each pattern with its buffer type. As in llama.cpp, commas separate several."""
        entries = ",".join(self.override_tensor)
        if entries and not re.fullmatch(rf"({_OVERRIDE})+", entries):
            raise SettingsError(f"override_tensor is written as PATTERN=CPU, not {entries!r:.80}.")
        return re.findall(_OVERRIDE, entries)

    @property
    def rope_factor(self) -> float | None:
        """The RoPE context scaling factor, if the user gave one."""
        return self.rope_scale or (1 / self.rope_freq_scale if self.rope_freq_scale else None)

    @property
    def max_draft_tokens(self) -> int:
        return self.draft_max if self.draft_model or self.draft_lookup else 0

    @property
    def has_explicit_model(self) -> bool:
        return bool(self.model or os.environ.get(MODEL_VARIABLE))

    @property
    def effective_reasoning(self) -> Literal["auto", "on", "off"]:
        """The reasoning mode to use. `auto` means off for the default model."""
        return "off" if self.reasoning == "auto" and not self.has_explicit_model else self.reasoning
