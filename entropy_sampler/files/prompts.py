"""Reads a file of prompts: plain text, CSV, JSON or JSON Lines."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from entropy_sampler.errors import PromptError
from entropy_sampler.files.records import Columns, Place, read_records
from entropy_sampler.terminal import notice

MAX_PROMPTS = 10_000

_COLUMNS = {"prompt": "prompt", "prompts": "prompt", "text": "prompt", "question": "prompt"}
_COLUMNS |= {"kind": "kind", "raw": "raw", "answer": "answer", "answers": "answer"}
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum)\W*+(\d++\W*+)?", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True, order=True)
class Prompt:
    text: str
    kind: str = ""
    raw: bool = False
    """Whether to continue the text as it is, with no chat template."""
    answers: tuple[str, ...] = ()
    """The accepted answers. A prompt that has any is scored for accuracy only."""
    history: tuple[str, ...] = ()
    """The chat before it: a system prompt, and then user and assistant turns in turn."""
    max_tokens: int = 0
    """Its own limit on a sample's length; 0 is none."""

    @property
    def messages(self) -> list[dict[str, str]]:
        roles = chain(["system"] if self.history else [], cycle(["user", "assistant"]))
        turns = zip(roles, (*self.history, self.text), strict=False)
        return [{"role": role, "content": content} for role, content in turns]

    @property
    def task(self) -> str:
        """The prompt as it is shown to a judge."""
        if self.history:
            return "\n\n".join(f"{m['role']}: {m['content']}" for m in self.messages)
        return f"Continue this text: {self.text}" if self.raw else self.text


def read_prompt_file(path: Path, *, raw: bool = False) -> dict[Place, Prompt]:
    """`raw` is the default for prompts that have no `raw` column."""
    prompts: dict[Place, Prompt] = {}
    for place, record in read_records(path, Columns("prompt", _COLUMNS)):
        where = f"{path}, {place.name}"
        try:
            prompts[place] = prompt = _to_prompt(record, raw)
        except ValueError as error:
            raise PromptError(f"{where}: {error}.") from None
        if _TOTAL.fullmatch(prompt.text):
            notice(f"warning: {where} is read as a prompt. If it is a total, delete it.")
        if answer := next(filter(_AMBIGUOUS_NUMBER.fullmatch, prompt.answers), None):
            reading = "thousands" if "," in answer else "decimals"
            notice(f"warning: {where}: {answer} is ambiguous, and is read as {reading}.")
        if len(prompts) > MAX_PROMPTS:
            raise PromptError(f"{path} has more prompts than the limit of {MAX_PROMPTS:,}.")
    if not prompts:
        raise PromptError(f"{path} holds no prompts.")
    return prompts


def _to_prompt(record: Mapping[str, Any], raw: bool) -> Prompt:
    text = record.get("prompt")
    if not isinstance(text, str) or not text.strip():
        raise ValueError("there is no `prompt`, or it is not text")
    given = record.get("raw")
    flag = "" if given is None else re.sub(r"[.,]0+$", "", str(given).strip().lower())
    if flag and flag not in _BOOLEANS:
        raise ValueError(f"`raw` must be true or false, not {flag[:40]!r}")
    answers = record.get("answer")
    if not isinstance(answers, list):
        answers = answers.split("|") if isinstance(answers, str) else [answers]
    if any(isinstance(answer, dict | list) for answer in answers):
        raise ValueError("`answer` must be a text, or a list of texts")
    # pandas writes 4 as 4.0 in a column that has an empty cell.
    answers = [int(a) if isinstance(a, float) and a.is_integer() else a for a in answers]
    texts = tuple(t for answer in answers if answer is not None and (t := str(answer).strip()))
    kind = str(record.get("kind") or "").strip().lower()
    if re.search("[\ud800-\udfff]", "".join([text, kind, *texts])):
        raise ValueError("it is not valid Unicode")
    return Prompt(text.strip(), kind, _BOOLEANS.get(flag, raw), texts)
