"""What is fixed when a model is loaded."""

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
"""The options that change what a model computes."""
_PLACEMENT = {"n_gpu_layers", "n_cpu_moe", "override_tensor", "tensor_split"}
_OVERRIDE = r"([^=]+)=(\w+)(?:,|$)"

CacheType = Literal["auto", "f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Declared):
    model: str | None = declare(
        None,
        "A GGUF file, a folder of safetensors, owner/repo or owner/repo:QUANT. "
        f"Default: ${MODEL_VARIABLE}, else {DEFAULT_MODEL}.",
        flags=("--model", "-m"),
    )
    draft_model: str | None = declare(
        None,
        "A small model with the same vocabulary, to guess the next tokens. Faster, and exact. "
        "It turns on draft_lookup too.",
        flags=("--draft-model", "--model-draft", "-md"),
    )
    draft_lookup: bool = declare(
        False,
        "Guess the next tokens with no second model: copied passages, and a grammar's own text.",
    )
    draft_max: int = declare(
        8, "The most guesses to check in one decode; 0 turns drafting off.", ge=0, le=16
    )
    reasoning: Literal["auto", "on", "off"] = declare(
        "auto",
        "Whether a thinking model thinks before it answers; auto leaves that to its template, "
        "but is off for the default model.",
    )
    date: str | None = declare(
        None, "The date that a chat template is told, as 2026-01-31, so that a seed repeats."
    )
    profile: str | None = declare(
        None,
        "The file of over-used phrases for --profile-strength. Default: the one that `profile` "
        "saved for this model, else a shipped one.",
    )
    lib: str | None = declare(
        None, f"libllama, or its folder. Default: ${LIBRARY_VARIABLE}, else one is found or set up."
    )
    n_ctx: int = declare(
        4096,
        "Tokens of context, shared by all requests; 0 is the model's own length. "
        "A GPU with room gets more.",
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
        "Layers to run on the GPU, if there is one; -1 is all. Default: as many as fit.",
        ge=-1,
        le=100_000,
        flags=("--n-gpu-layers", "-ngl"),
    )
    fit: Literal["on", "layers", "off"] = declare(
        "on",
        "Choose the GPU layers and the context by free memory. Giving the context makes it "
        "layers, and placing the model yourself turns it off.",
    )
    device: str = declare(
        "",
        "The GPUs to use, such as CUDA0,CUDA1, or none. `doctor` lists them.",
        flags=("--device", "-dev"),
    )
    n_cpu_moe: int = declare(
        0,
        "Keep the experts of this many layers on the CPU.",
        ge=0,
        le=1024,
        flags=("--n-cpu-moe", "-ncmoe"),
    )
    override_tensor: tuple[str, ...] = declare(
        (),
        "PATTERN=BUFFER, such as ffn_.*_exps=CPU: where to keep the tensors whose names match.",
        flags=("--override-tensor", "-ot"),
        most=1024,
        longest=4096,
    )
    split_mode: Literal["none", "layer", "row"] = declare(
        "layer",
        "How a model is spread over GPUs; none keeps it on the main one.",
        flags=("--split-mode", "-sm"),
    )
    main_gpu: int = declare(0, "The main GPU's number.", ge=0, le=127, flags=("--main-gpu", "-mg"))
    tensor_split: str = declare(
        "",
        "Each GPU's share, such as 3,1. Default: by their free memory.",
        flags=("--tensor-split", "-ts"),
    )
    flash_attn: Literal["auto", "on", "off"] = declare(
        "auto",
        "Flash attention. auto uses it on a GPU, with the patched build, and where many texts "
        "share the context.",
        flags=("--flash-attn", "-fa"),
    )
    cache_type_k: CacheType = declare(
        "auto",
        "The type of the cache's keys; auto is f16, or f32 for an F32 model.",
        flags=("--cache-type-k", "-ctk"),
    )
    cache_type_v: CacheType = declare(
        "auto",
        "The same for its values. A quantised type turns flash attention on.",
        flags=("--cache-type-v", "-ctv"),
    )
    swa_full: bool = declare(
        False, "Give a sliding-window model's cache every cell, so that any prefix can be reused."
    )
    ubatch_size: int = declare(
        512,
        "Tokens that are computed at once. Less takes less memory, and more reads faster on a GPU.",
        ge=16,
        le=16_384,
        flags=("--ubatch-size", "-ub"),
    )
    mmap: bool = declare(True, "Map the model's file into memory, and do not read it at the start.")
    mlock: bool = declare(False, "Keep the model in memory, so that it is never swapped out.")
    attention: bool = declare(
        False, "Let texts read attention, for entropix-attention. It turns flash attention off."
    )

    lora: tuple[str, ...] = declare((), "A LoRA adapter's GGUF file.", most=64)
    lora_scaled: tuple[str, ...] = declare((), "The same with a scale, as FILE:0.5.", most=64)
    rope_scaling: Literal["auto", "none", "linear", "yarn"] = declare(
        "auto", "How positions are stretched; auto is as the model says, else linear."
    )
    rope_scale: float = declare(
        0.0, "Stretch the context by this factor; 0 is the model's.", ge=0, le=1024
    )
    rope_freq_base: float = declare(0.0, "RoPE's base frequency; 0 is the model's.", ge=0, le=1e12)
    rope_freq_scale: float = declare(0.0, "One over rope_scale; 0 is the model's.", ge=0, le=1024)
    yarn_orig_ctx: int = declare(
        0, "YaRN: the context that the model was trained on; 0 is the model's.", ge=0, le=1 << 22
    )
    yarn_ext_factor: float = declare(
        -1.0, "YaRN: how much to extrapolate; below 0 is the model's.", ge=-1, le=1024
    )
    yarn_attn_factor: float = declare(
        -1.0, "YaRN: the scale of attention, if --yarn-ext-factor is 0.", ge=-1, le=1024
    )
    yarn_beta_fast: float = declare(
        -1.0, "YaRN: the low correction; below 0 is the model's.", ge=-1, le=1024
    )
    yarn_beta_slow: float = declare(
        -1.0, "YaRN: the high correction; below 0 is the model's.", ge=-1, le=1024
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
                "attention cannot be read with flash attention on. Drop one of them."
            )
        checked.adapters, checked.tensor_overrides  # noqa: B018 - they raise if they are malformed
        given = {name for name, value in changes.items() if value is not None}
        if "fit" not in given and given & _PLACEMENT:
            return replace(checked, fit="off")
        if "fit" not in given and "n_ctx" in given and checked.fit == "on":
            return replace(checked, fit="layers")
        return checked

    def cache_types(self, *, has_f32_weights: bool) -> list[str]:
        """For the keys and the values. Whoever runs F32 weights wants exact results."""
        usual = "f32" if has_f32_weights else "f16"
        return [
            usual if kind == "auto" else kind for kind in (self.cache_type_k, self.cache_type_v)
        ]

    def for_other_model(self, name: str | None) -> Self:
        """The options for a draft model or a scorer, without what fits only the writer."""
        own = (*ADAPTATION, "attention", "n_cpu_moe", "override_tensor")
        return replace(self, model=name, **{key: getattr(LoadOptions, key) for key in own})

    @property
    def adapters(self) -> list[tuple[str, float]]:
        """Each LoRA adapter's file and scale."""
        scaled = [entry.rpartition(":") for entry in self.lora_scaled]
        if faulty := [e for e in scaled if not (e[0] and re.fullmatch(r"-?\d*\.?\d+", e[2]))]:
            raise SettingsError(f"lora_scaled is written as FILE:0.5, not {''.join(faulty[0])!r}.")
        return [(path, 1.0) for path in self.lora] + [(path, float(s)) for path, _, s in scaled]

    @property
    def tensor_overrides(self) -> list[tuple[str, str]]:
        """Each pattern with its buffer type. As in llama.cpp, commas separate several."""
        entries = ",".join(self.override_tensor)
        if entries and not re.fullmatch(rf"({_OVERRIDE})+", entries):
            raise SettingsError(f"override_tensor is written as PATTERN=CPU, not {entries!r:.80}.")
        return re.findall(_OVERRIDE, entries)

    @property
    def stretch(self) -> float | None:
        """The factor by which the user has stretched the context, if at all."""
        return self.rope_scale or (1 / self.rope_freq_scale if self.rope_freq_scale else None)

    @property
    def max_draft_tokens(self) -> int:
        return self.draft_max if self.draft_model or self.draft_lookup else 0

    @property
    def names_model(self) -> bool:
        return bool(self.model or os.environ.get(MODEL_VARIABLE))

    @property
    def reasoning_in_force(self) -> Literal["auto", "on", "off"]:
        """Whoever names no model wants a text, and not the model's notes for one."""
        return "off" if self.reasoning == "auto" and not self.names_model else self.reasoning
