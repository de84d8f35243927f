"""Parses a Hugging Face model name: owner/repo, owner/repo:QUANT, a file in it, or a URL."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from entropy_sampler.errors import ModelError

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_SHORT = re.compile(rf"(?P<repository>{_REPOSITORY})/?(?::(?P<quant>[^:]*))?", re.ASCII)
_FILE = re.compile(rf"(?P<repository>{_REPOSITORY})/(?P<quant>[^:]+\.gguf)", re.ASCII)
_URL = re.compile(r"https?://|hf://|(www\.)?(hf|huggingface)\.co/", re.I)
_TAGGED = re.compile(r"(?P<address>.*/[^/:]*):(?P<quant>[^/:]*)")


class HubName(NamedTuple):
    repository: str
    quant: str | None = None
    """A quantisation, or a file name."""
    revision: str | None = None

    @property
    def folder(self) -> str:
        """The model's folder name in our cache."""
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return self.repository.replace("/", "--") + revision


def parse_hub_name(text: str) -> HubName | None:
    """None if `text` can only be a local path."""
    text = text.strip()
    if not unquote(text).isprintable():
        return None
    if _URL.match(text):
        return _from_url(text)
    text = text.removeprefix("hf:")
    if short := _SHORT.fullmatch(text):
        is_path = short["repository"].endswith((".gguf", ".safetensors"))
        return None if is_path else HubName(short["repository"], _quant(short["quant"]))
    if (file := _FILE.fullmatch(text)) and not Path(text.partition("/")[0][:255]).exists():
        return HubName(file["repository"], file["quant"])
    return None


def _from_url(text: str) -> HubName:
    from huggingface_hub import constants, parse_hf_uri

    tagged = _TAGGED.fullmatch(text)
    address, tag = tagged.groups() if tagged else (text, None)
    address = re.sub(r"^(https?://)?www\.", r"\1", address)
    try:
        uri = parse_hf_uri(address, constants.ENDPOINT)
        shown = parse_qs(urlsplit(address).query).get("show_file_info", [""])[0]
    except ValueError:
        uri = None
    if uri is None or uri.type != "model":
        raise ModelError(
            f"{text[:200]} is not the address of a model on the Hugging Face Hub. Give its page, "
            "its GGUF's link, or owner/repo. From anywhere else, download the file first."
        )
    file = uri.path_in_repo or shown
    if "/" not in file and file.endswith((".safetensors", ".json", ".md")):
        file = ""  # Part of a checkpoint, which is converted whole.
    return HubName(uri.id, _quant(tag) or file or None, _unless(uri.revision, "main"))


def _quant(tag: str | None) -> str | None:
    return _unless(tag, "latest")  # Ollama's word for the default.


def _unless(given: str | None, default: str) -> str | None:
    return given if given and given != default else None
