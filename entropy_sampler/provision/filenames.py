"""The names of the files that make up a model."""

import re
from collections.abc import Collection, Iterator

from entropy_sampler.errors import ModelError

# The files that the converter reads, besides the weights.
CONFIG_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
_PART = re.compile(r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
# Speculative-decoding heads and importance matrices. Case-sensitive: `MTP-` names a full model.
_COMPANION = re.compile(r"mtp-|eagle3-|dflash-|dspark-|imatrix")
_QUANT = re.compile(r"[IT]?Q\d|F16|F32|FP4", re.I)


def parts_of(name: str) -> list[str]:
    """Every file of the model that `name` belongs to, first part first."""
    return list(_parts(name))


def _parts(name: str) -> Iterator[str]:
    part = _PART.fullmatch(name)
    if part is None or int(part["count"]) == 0:
        yield name
        return
    for index in range(1, int(part["count"]) + 1):
        yield f"{part['stem']}-{index:05d}-of-{part['count']}{part['suffix']}"


def list_ggufs(names: Collection[str]) -> list[str]:
    """One name per GGUF, the first part of a split one. Vision projectors are omitted."""
    ggufs = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({next(_parts(name)) for name in ggufs if "mmproj" not in name.lower()})


def list_models(names: Collection[str]) -> list[str]:
    """The GGUFs that are full models, not companions such as draft heads."""
    ggufs = list_ggufs(names)
    models = [name for name in ggufs if not looks_like_companion(name)]
    if models or any(name.endswith(".safetensors") for name in names):
        return models
    # With no other model present, `story-imatrix-Q4_K_M.gguf` is the model.
    files = {name: name.rpartition("/")[2] for name in ggufs}
    return [n for n, file in files.items() if _QUANT.search(file) and not _COMPANION.match(file)]


def looks_like_companion(name: str) -> bool:
    return _COMPANION.search(name.rpartition("/")[2]) is not None


def choose_model(models: list[str], quant: str | None, where: str) -> str | None:
    """The model that matches `quant`, which is a quantisation or a file name."""
    if quant and (first_part := next(_parts(quant))) in models:
        return first_part
    for wanted in [quant] if quant else _PREFERRED_QUANTS:
        # Whole words only: F16 is not BF16, and Q4_K is not Q4_K_M.
        word = re.compile(rf"(^|[-./]|(?<!\d)_|\db_){re.escape(wanted)}($|[-./])", re.I)
        matches = [name for name in models if word.search(name)]
        if len(matches) > 1:
            raise ModelError(
                f"{where} has several models for {wanted}: {', '.join(matches)}. "
                f"Name one, as in {where}:{matches[0]}"
            )
        if matches:
            return matches[0]
    return models[0] if quant is None and len(models) == 1 else None
