"""Generates the samples for a model's profile, and saves each one so that a run can resume."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.provision.cache import cache_home, storage_errors
from entropy_sampler.provision.identity import adaptation_fingerprint, model_fingerprint
from entropy_sampler.runtime.batches import run_batch
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.terminal import notice, with_progress

FORMAT_VERSION = 1
_FORMS = (
    "Write a short story about {}.",
    "Write the opening of a novel about {}.",
    "Write a scene, with dialogue, about {}.",
    "Write a story in the first person about {}.",
    "Write the last paragraphs of a story about {}.",
)


def built_in_prompts() -> list[Prompt]:
    """Each subject appears once, so a recurring word comes from the model. `tune` uses others."""
    subjects = Path(__file__).with_name("subjects.txt").read_text("utf-8").splitlines()
    return [Prompt(_FORMS[n % len(_FORMS)].format(subject)) for n, subject in enumerate(subjects)]


def generate_texts(
    runtime: Runtime, prompts: Sequence[Prompt], count: int
) -> list[tuple[str, str]]:
    """`count` (prompt, completion) pairs, cycling through the prompts. Reuses saved samples."""
    options, settings, encoder = runtime.options, runtime.settings, runtime.encoder
    wanted: dict[str, Prompt] = {}
    repeats = Counter[tuple[str, bool]]()  # A prompt that is listed twice gets two texts.
    for prompt in islice(cycle(prompts), count):
        wanted[_digest(prompt.text, prompt.raw, repeats[prompt.text, prompt.raw])] = prompt
        repeats[prompt.text, prompt.raw] += 1
    changed = {name: v for name, v in vars(settings).items() if v != getattr(Settings(), name)}
    changed.pop("future_score", None)  # Nothing looks ahead here, and stored names lack it.
    name = _digest(
        model_fingerprint(runtime.model.path),
        options.reasoning + adaptation_fingerprint(options),
        sorted(changed.items()),
    )
    path = cache_home() / "profile-texts" / f"{name}.jsonl"
    texts = _read_stored(path)
    missing = {key: prompt for key, prompt in wanted.items() if key not in texts}
    stored = count - len(missing)
    notice(f"{count:,} texts of up to {settings.max_tokens} tokens, {stored:,} stored.")
    requests = []
    for key, prompt in missing.items():  # Encode first, so that a bad prompt fails at once.
        tokens, layout = encoder.encode(encoder.from_text(prompt.text, raw=prompt.raw), settings)
        seeded = replace(settings, seed=int(_digest(settings.seed, key)[:8], 16))
        requests.append((key, Request(tokens, seeded, lists_candidates=False, layout=layout)))
    finished = run_batch(runtime.open_engine(), requests)
    with storage_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        for key, result, _ in with_progress("Generating", finished, len(requests)):
            texts[key] = result.text
            record = {"version": FORMAT_VERSION, "key": key, "text": result.text}
            with path.open("a", encoding="ascii") as file:
                # The newline comes first, since a killed run may have left a partial line.
                file.write("\n" + json.dumps(record))
    return [(prompt.text, texts[key]) for key, prompt in wanted.items()]


def _read_stored(path: Path) -> dict[str, str]:
    texts = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            if (record := json.loads(line))["version"] == FORMAT_VERSION:
                texts[record["key"]] = str(record["text"])
    return texts


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
