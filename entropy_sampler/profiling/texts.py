"""Has a model write the texts that its profile is made from, and keeps each as it finishes."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from entropy_sampler.engine.request import Request
from entropy_sampler.options import LoadOptions
from entropy_sampler.provision.cache import cache_home, storage_errors
from entropy_sampler.provision.identity import adaptation_fingerprint, model_fingerprint
from entropy_sampler.settings import Settings
from entropy_sampler.terminal import notice, progress
from entropy_sampler.text.fitting import PromptFitter
from entropy_sampler.text.prompt_files import Prompt
from entropy_sampler.text.prompts import PromptEncoder
from entropy_sampler.tuning.batches import Task, open_batch_engine, run_tasks
from entropy_sampler.tuning.store import Key
from llama_capi import Model

FORMAT_VERSION = 1
_FORMS = (
    "Write a short story about {}.",
    "Write the opening of a novel about {}.",
    "Write a scene, with dialogue, about {}.",
    "Write a story in the first person about {}.",
    "Write the last paragraphs of a story about {}.",
)
_PARALLEL = 16


def built_in_prompts() -> list[Prompt]:
    """No subject comes twice, so a word that recurs is the model's own. None is one of `tune`'s."""
    subjects = Path(__file__).with_name("subjects.txt").read_text("utf-8").splitlines()
    return [Prompt(_FORMS[n % len(_FORMS)].format(subject)) for n, subject in enumerate(subjects)]


def write_texts(
    model: Model, options: LoadOptions, settings: Settings, prompts: Sequence[Prompt], count: int
) -> list[tuple[Prompt, str]]:
    """`count` texts, for the prompts in turn. Those that an earlier run wrote are read back."""
    wanted = [(prompts[n % len(prompts)], n // len(prompts)) for n in range(count)]
    keys = [_digest(prompt.text, prompt.raw, repeat) for prompt, repeat in wanted]
    changed = {name: v for name, v in vars(settings).items() if v != getattr(Settings(), name)}
    name = _digest(
        model_fingerprint(model.path),
        options.reasoning + adaptation_fingerprint(options),
        sorted(changed.items()),
    )
    path = cache_home() / "profile-texts" / f"{name}.jsonl"
    texts = _read_stored(path)
    missing = [n for n, key in enumerate(keys) if key not in texts]
    notice(
        f"{count:,} texts of up to {settings.max_tokens} tokens, {count - len(missing):,} stored."
    )
    if missing:
        engine = open_batch_engine(model, options, _PARALLEL)
        encoder = PromptEncoder(model, engine.limits.max_length, options=options)
        fitter = PromptFitter(encoder, settings)

        def task(number: int) -> Task:
            tokens, framing = fitter.listed(wanted[number][0])
            seeded = replace(settings, seed=int(_digest(settings.seed, keys[number])[:8], 16))
            return Key(0, number, 0), Request(
                tokens, seeded, lists_candidates=False, framing=framing
            )

        tasks = [task(number) for number in missing]  # A faulty prompt is reported now.
        with storage_errors(path.parent), progress("Writing", time_left=True) as show:
            path.parent.mkdir(parents=True, exist_ok=True)
            for done, outcome in enumerate(run_tasks(engine, tasks), 1):
                key, text = keys[outcome.sample.key.prompt], outcome.sample.text
                texts[key] = text
                with path.open("a", encoding="ascii") as file:
                    # The line break comes first, since a kill may have torn the last line.
                    file.write(
                        "\n" + json.dumps({"version": FORMAT_VERSION, "key": key, "text": text})
                    )
                show(done / len(tasks))
    return [(prompt, texts[key]) for (prompt, _), key in zip(wanted, keys, strict=True)]


def _read_stored(path: Path) -> dict[str, str]:
    texts = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            if (record := json.loads(line))["version"] == FORMAT_VERSION:
                texts[record["key"]] = str(record["text"])
    return texts


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
