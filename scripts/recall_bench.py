"""Counts the facts that a model recalls from beyond its window: recall_bench.py BOOKS [THREADS]

BOOKS is a folder with Standard Ebooks' checkouts of the novels in study/facts.toml. The names are
changed, and each fact's cue is put at the end of the book. It also counts the reused prompt tokens.
"""

import json
import os
import re
import sys
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from entropy_sampler import Settings
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.engine.request import Request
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


def ask(runtime: Runtime, engine: Any, text: str, settings: Settings) -> tuple[str, str]:
    """The prompt that the model got, and its completion."""
    tokens, layout = runtime.encoder.encode(RawPrompt([text]), settings)
    ((_, result, _),) = run_batch(engine, [(0, Request(tokens, settings, layout=layout))])
    return runtime.encoder.tokenizer.decode(tokens), result.text


def main(books: str, threads: str = "0") -> None:
    counts = Counter[str]()
    options = LoadOptions(threads=int(threads), reasoning="off", date="2026-01-01")
    with Runtime(options, Capacity(cached_prefixes=1)) as runtime:
        engine = runtime.open_engine()
        for book in tomllib.loads(FACTS.read_text("utf-8"))["book"]:
            (folder,) = Path(books).glob(f"*{book['folder']}")
            whole = renamed("\n\n".join(map("\n\n".join, read_book(folder))), book["names"])
            print(f"{folder.name}: {reused_share(whole, runtime.encoder):.0%} reused", flush=True)
            text = with_short_window(whole, runtime.encoder)
            start = runtime.encoder.encode(RawPrompt([text]), RECALL).layout.window_start
            for name, kept, recall in (("recall", text, True), ("none", text[start:], False)):
                for fact in book["facts"]:
                    source, cue = (renamed(fact[key], book["names"]) for key in ("source", "cue"))
                    if source not in text[:start]:
                        sys.exit(f"error: {source!r} does not come before the window.")
                    settings = RECALL.updated({"recall": recall})
                    prompt, answer = ask(runtime, engine, f"{kept}\n\n{cue}", settings)
                    pattern = rf"(?i)\b(?:{'|'.join(map(re.escape, fact['answers']))})(?:e?s)?\b"
                    marks = {"asked": 1, "found": source in prompt}
                    marks["right"] = bool(re.search(pattern, answer))
                    counts.update({f"{name}: {key}": int(mark) for key, mark in marks.items()})
                    print(json.dumps([name, marks, fact["answers"], answer]), flush=True)
    print(json.dumps(counts, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:3])
