"""Counts the facts that a model recalls from beyond its window, and the reused prompt tokens.

BOOKS is a folder with Standard Ebooks' checkouts of some of the novels in study/facts.toml. The
names are changed, and each fact's cue is put at the end of the book.
"""

import argparse
import json
import os
import re
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from entropy_sampler import Settings
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import RawPrompt
from entropy_sampler.runtime.batches import run_batch
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.tuning.books import read_book

FACTS = Path(__file__).parents[1] / "study/facts.toml"
CONTINUES, CONTINUE_CHARACTERS = 20, 450
RECALL = Settings(recall=True, temperature=0, max_tokens=12)


def renamed(text: str, names: dict[str, str]) -> str:
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"\b(?:{pattern})(?=s?\b)", lambda name: names[name[0]], text)


def with_short_window(text: str, encoder: PromptEncoder) -> str:
    """Ends the text where the window has just moved, since there it takes the least prefill."""
    ends = [found.start() for found in re.finditer("\n\n", text)][-300::5]
    return min(
        (text[:end] for end in ends),
        key=lambda each: len(encoder.encode(RawPrompt([each]), RECALL).tokens),
    )


def reused_share(text: str, encoder: PromptEncoder) -> float:
    """Each Continue adds the book's own next words, and reuses the prompt before it."""
    ends = (len(text) - CONTINUE_CHARACTERS * left for left in range(CONTINUES, -1, -1))
    prompts = [encoder.encode(RawPrompt([text[:end]]), RECALL).tokens for end in ends]
    shared = (os.path.commonprefix(prompts[n : n + 2]) for n in range(CONTINUES))  # noqa: RUF071
    return sum(map(len, shared)) / sum(map(len, prompts[1:]))


def ask_about(
    book: dict[str, Any], whole: str, encoder: PromptEncoder, engine: Engine | None
) -> Iterator[str]:
    """Yields a mark for each fact that was asked, found in the prompt, or completed rightly."""
    text = with_short_window(whole, encoder)
    start = encoder.encode(RawPrompt([text]), RECALL).layout.window_start
    for name, kept, recall in (("recall", text, True), ("none", text[start:], False)):
        settings = RECALL.updated({"recall": recall})
        for fact in book["facts"]:
            source, cue = (renamed(fact[key], book["names"]) for key in ("source", "cue"))
            if source not in text[:start]:
                sys.exit(f"error: {source!r} does not come before the window.")
            tokens, layout = encoder.encode(RawPrompt([f"{kept}\n\n{cue}"]), settings)
            marks = {"asked": True, "found": source in encoder.tokenizer.decode(tokens)}
            if engine:
                request = Request(tokens, settings, layout=layout)
                ((_, result, _),) = run_batch(engine, [(0, request)])
                pattern = rf"(?i)\b(?:{'|'.join(map(re.escape, fact['answers']))})(?:e?s)?\b"
                marks["right"] = bool(re.search(pattern, result.text))
                print(json.dumps([name, marks, fact["answers"], result.text]), flush=True)
            yield from (f"{name}: {key}" for key, mark in marks.items() if mark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", metavar="BOOKS", type=Path)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--ctx-size", type=int, default=4096)
    parser.add_argument("--search-only", action="store_true", help="generate nothing")
    given = parser.parse_args()
    counts = Counter[str]()
    options = LoadOptions(
        threads=given.threads, n_ctx=given.ctx_size, reasoning="off", date="2026-01-01"
    )
    with Runtime(options, Capacity(cached_prefixes=1)) as runtime:
        engine = None if given.search_only else runtime.open_engine()
        for book in tomllib.loads(FACTS.read_text("utf-8"))["book"]:
            for folder in given.books.glob(f"*{book['folder']}"):
                whole = renamed("\n\n".join(map("\n\n".join, read_book(folder))), book["names"])
                print(f"{folder.name}: {reused_share(whole, runtime.encoder):.1%} reused")
                counts.update(ask_about(book, whole, runtime.encoder, engine))
                print("So far:", json.dumps(counts), flush=True)


if __name__ == "__main__":
    main()
