"""Reads a Transformers checkpoint's config and tokenizer, and rejects unsupported ones."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from entropy_sampler.errors import ModelError

_Size = Annotated[int, Field(gt=0, le=1 << 24)]
_Float32 = Annotated[float, Field(gt=1e-30, lt=1e30)]

_WEIGHT_FILE = re.compile(r"[^/\\:\0]{1,200}\.safetensors")
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each (splitting steps, ignore_merges).
_PRE_TOKENIZERS = {
    (("gpt2",), False): "gpt-2",
    (("digits", "gpt2"), False): "smollm",
    ((_LLAMA3_PATTERN,), True): "llama-bpe",
    ((_LLAMA3_PATTERN,), False): "smaug-bpe",
    ((_LLAMA3_PATTERN.replace("{1,3}", ""),), False): "qwen2",
}


class Rope(BaseModel):
    rope_type: str = "default"
    type: str = "default"  # The older spelling.
    rope_theta: _Float32 | None = None
    factor: _Float32 = 1.0
    low_freq_factor: _Float32 = 1.0
    high_freq_factor: _Float32 = 4.0
    original_max_position_embeddings: _Size = 8192

    @property
    def kind(self) -> str:
        return self.type if self.rope_type == "default" else self.rope_type


class Config(BaseModel):
    """config.json, with Transformers' defaults for Llama."""

    model_type: Literal["llama", "smollm3"]
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: Annotated[int, Field(gt=0, le=512)]
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    rms_norm_eps: _Float32 = 1e-6
    rope_theta: _Float32 = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    tie_word_embeddings: bool = False

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class Checkpoint:
    """A Llama or SmolLM3 with a byte-level BPE tokenizer. Its weights need not be there yet."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        try:
            self.config = self._read_config()
            self.tokenizer = self._read_json("tokenizer.json")
            self.pre_tokenizer = self._identify_pre_tokenizer()
            self.weight_files = self._list_weight_files()
        except (AttributeError, KeyError, TypeError) as error:
            raise self.damaged(
                f"its JSON files are not laid out as expected ({error!r})"
            ) from error

    def unsupported(self, reason: str) -> ModelError:
        return ModelError(
            f"cannot convert {self.name}: {reason}. The converter takes Llama and SmolLM3 models "
            "with a byte-level BPE tokenizer; use a GGUF of this model."
        )

    def damaged(self, reason: str) -> ModelError:
        return ModelError(
            f"cannot convert {self.name}: {reason}. Download it again, or use a GGUF."
        )

    def _read_json(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            raise self.unsupported(f"it has no {name}") from None
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"{name} is not valid JSON ({error})") from error

    def _read_config(self) -> Config:
        fields = self._read_json("config.json")
        if fields.get("model_type") == "smollm3":
            fields = {"rope_theta": 2e6, "tie_word_embeddings": True} | fields
            self._check_smollm3(fields)
        elif fields.get("model_type") != "llama":
            raise self.unsupported(f"its architecture is {fields.get('model_type')}")
        if fields.get("hidden_act", "silu") != "silu":
            raise self.unsupported(f"its activation is {fields['hidden_act']}")
        for feature in ("quantization_config", "attention_bias", "mlp_bias", "rope_interleaved"):
            if fields.get(feature):
                raise self.unsupported(f"it uses {feature}")
        try:
            config = Config.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise self.damaged(f"config.json, {first['loc'][0]}: {first['msg']}") from error
        if config.rope.kind not in ("default", "linear", "llama3"):
            raise self.unsupported(f"its RoPE scaling is {config.rope.kind}")
        if config.num_attention_heads % config.kv_heads or config.head_size % 2:
            raise self.damaged("the head counts and sizes in config.json do not fit together")
        return config

    def _check_smollm3(self, fields: dict[str, Any]) -> None:
        """SmolLM3 is Llama without RoPE in every fourth layer.

        libllama supports no other pattern.
        """
        has_rope = fields.get("no_rope_layers") or []
        is_usual = all(bool(rope) == (layer % 4 != 3) for layer, rope in enumerate(has_rope))
        if not is_usual or (not has_rope and fields.get("no_rope_layer_interval", 4) != 4):
            raise self.unsupported("its layers without RoPE are not every fourth one")
        if fields.get("use_sliding_window"):
            raise self.unsupported("it uses a sliding window")
        rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
        if "llama3" in (rope.get("rope_type"), rope.get("type")):
            raise self.unsupported("its RoPE scaling is llama3")

    def _identify_pre_tokenizer(self) -> str:
        model, stage = self.tokenizer["model"], self.tokenizer.get("pre_tokenizer") or {}
        stages = stage.get("pretokenizers", [stage])
        is_byte_level = any(stage.get("type") == "ByteLevel" for stage in stages)
        if model.get("type", "BPE") != "BPE" or not is_byte_level:
            raise self.unsupported("its tokenizer is of another kind")
        steps = tuple(step for stage in stages if (step := _describe(stage)))
        name = _PRE_TOKENIZERS.get((steps, bool(model.get("ignore_merges"))))
        if name is None or self.tokenizer.get("normalizer") not in (None, {"type": "NFC"}):
            raise self.unsupported("its tokenizer splits or rewrites text in an unknown way")
        return name

    def _list_weight_files(self) -> list[str]:
        index = "model.safetensors.index.json"
        if not (self.folder / index).exists():
            return ["model.safetensors"]
        names = sorted(set(self._read_json(index)["weight_map"].values()))
        if not names or not all(_WEIGHT_FILE.fullmatch(name) for name in names):
            raise self.damaged(f"{index} must name safetensors files in its own folder")
        return names


def _describe(stage: dict[str, Any]) -> str | None:
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt2" if stage.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"
