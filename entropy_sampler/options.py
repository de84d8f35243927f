"""What is fixed when a model is loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from entropy_sampler import machine
from entropy_sampler.declared import Declared, declare
from entropy_sampler.errors import SettingsError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_K_M"
FIRST_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # Stored tuning runs may be on it.
MODEL_VARIABLE = "ENTROPY_SAMPLER_MODEL"
LIBRARY_VARIABLE = "LLAMA_CPP_LIB"

CacheType = Literal["auto", "f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Declared):
    model: str | None = declare(
        None,
        "A GGUF file, a folder of safetensors, owner/repo or owner/repo:QUANT. "
        f"Default: ${MODEL_VARIABLE}, else {DEFAULT_MODEL}.",
        flags=("--model", "-m"),
    )
    scout_model: str | None = declare(
        None,
        "A small model with the same vocabulary, to measure H in the writer's place. "
        "Faster, but not exact.",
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

    def updated(self, changes: Mapping[str, Any]) -> Self:
        checked = super().updated(changes)
        try:
            datetime.fromisoformat(checked.date or "2026-01-31")
        except ValueError:
            raise SettingsError(
                f"date is written as 2026-01-31, not {checked.date!r:.40}."
            ) from None
        return checked

    @property
    def most_guesses(self) -> int:
        return self.draft_max if self.draft_model or self.draft_lookup else 0

    @property
    def names_model(self) -> bool:
        return bool(self.model or os.environ.get(MODEL_VARIABLE))

    @property
    def reasoning_in_force(self) -> Literal["auto", "on", "off"]:
        """Whoever names no model wants a text, and not the model's notes for one."""
        return "off" if self.reasoning == "auto" and not self.names_model else self.reasoning

    @property
    def thread_count(self) -> int:
        return self.threads or machine.usable_cores()
