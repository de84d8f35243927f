"""Generates and scores the samples that a run is missing."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from typing import Any

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import build_settings
from entropy_sampler.config.profiles import find_profile, read_profile
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.errors import PromptError, PromptTooLongError, SettingsError
from entropy_sampler.files.paths import user_path
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.prompt.builder import EncodedPrompt
from entropy_sampler.prompt.inputs import ChatPrompt
from entropy_sampler.provision.identity import adaptation_fingerprint, model_fingerprint
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.runtime.batches import batch_capacity, score_request
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.runtime.models import model_name
from entropy_sampler.terminal import counted, notice, with_progress
from entropy_sampler.text.profile import Profile
from entropy_sampler.tuning.batches import Outcome, Task, run_tasks, tokenize_join
from entropy_sampler.tuning.cluster import assign, run_on_cluster
from entropy_sampler.tuning.grid import Axes, plan_configurations
from entropy_sampler.tuning.options import TuneOptions
from entropy_sampler.tuning.plan import Plan
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts
from entropy_sampler.tuning.store import Key, Store
from entropy_sampler.tuning.suite import parse_jobs, suite_prompts
from llama_capi import Model

DEFAULT_TOKENS = 100
MAX_SAMPLES = 1_000_000
_SCORING_PARALLEL = 4
_Tasks = tuple[int, Iterable[Task]]
"""The number of tasks, and a lazy iterable of them."""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    options: LoadOptions
    tuning: TuneOptions
    prompts: Sequence[Prompt] | None
    """None means the stored run's, or for a new run the suite's or the built-in ones."""
    raw: bool = False
    preset: str | None
    changes: Mapping[str, Any]
    axes: Axes
    rivals: Sequence[str]
    client: Any = None
    """A Dask client, to run on a cluster."""

    def run(self, store: Store) -> None:
        """Begins or resumes a sweep. Its prompts and date are the stored ones, unless given."""
        options, prompts = self.options, self._prompts(store)
        options = replace(
            options,
            model=options.model if options.has_explicit_model else store.default_model(),
            date=options.date or store.fact("date") or str(date.today()),
            # Never shrink the context to fit, since the samples may depend on its size.
            fit="layers" if options.fit == "on" else options.fit,
        )
        scorer = options.for_other_model(self.tuning.scorer) if self.tuning.scorer else options
        is_reasoning_alike = scorer.effective_reasoning == options.effective_reasoning
        scorer = replace(
            scorer, draft_model=None, attention=False, reasoning=options.effective_reasoning
        )
        # Resolve the scorer now, so that a typo fails before hours of generation.
        scorer_path = resolve_model(scorer.model, scorer.lib)
        # Scores that a release stored under the scorer's own reasoning mode are not reused.
        fingerprint = model_fingerprint(scorer_path) + ("" if is_reasoning_alike else "-off")
        with self._open(options, self.tuning.parallel) as runtime:
            path = runtime.model.path
            store.pin_inputs({"name": path.name, "fingerprint": model_fingerprint(path)}, prompts)
            store.pin("date", options.date or "", "--date")
            store.pin("reasoning", options.effective_reasoning, "--reasoning")
            store.pin("adaptation", adaptation_fingerprint(options), "--lora or RoPE flag")
            plan = self._plan(store, runtime, scorer_path.name, fingerprint)
            tasks = _tasks_to_generate(store, plan, runtime)
            for outcome in self._run("Generating", runtime, options, self.tuning.parallel, tasks):
                store.add_sample(outcome.sample)
        with self._open(scorer, _SCORING_PARALLEL) as runtime:
            tasks = _tasks_to_score(store, plan, runtime)
            for outcome in self._run("Scoring", runtime, scorer, _SCORING_PARALLEL, tasks):
                store.add_score(plan.scorer_fingerprint, outcome.sample.key, outcome.score)

    def _prompts(self, store: Store) -> Sequence[Prompt]:
        tuning, stored = self.tuning, store.prompts() if store.keys() else []
        suite = [parse_jobs(tuning.suite), tuning.suite_size] if tuning.suite else None
        if not stored:
            store.set_fact("suite", suite)
        if not suite:
            return (
                self.prompts
                or (not self.raw and stored)
                or read_prompts(BUILT_IN_PROMPTS, raw=self.raw)
            )
        if stored and store.fact("suite") == suite:
            return stored
        books = user_path(tuning.books) if tuning.books else None
        prompts = suite_prompts(parse_jobs(tuning.suite), tuning.suite_size, books)
        if len(prompts) < 2:
            raise SettingsError("a sweep needs at least two prompts. Raise --suite-size.")
        return prompts

    def _open(self, options: LoadOptions, parallel: int) -> Runtime:
        """With a cluster, the local model only tokenizes."""
        here = replace(options, n_gpu_layers=0, fit="off") if self.client else options
        return Runtime(here, batch_capacity(parallel))

    def _run(
        self, verb: str, runtime: Runtime, options: LoadOptions, parallel: int, tasks: _Tasks
    ) -> Iterator[Outcome]:
        count, pending = tasks
        if not count:
            return
        if self.client is None:
            outcomes = run_tasks(runtime.open_engine(), pending)
        else:
            assignment = assign(options, runtime.model.path, parallel)
            outcomes = run_on_cluster(self.client, assignment, pending)
        yield from with_progress(f"{verb} {count:,} samples", outcomes, count)

    def _plan(self, store: Store, runtime: Runtime, scorer: str, fingerprint: str) -> Plan:
        # The rivals have no loop guard, and look-ahead must not get the credit for one.
        unguarded = {"loop_guard": False, "plain_reasoning": False}
        length = max(prompt.max_tokens or DEFAULT_TOKENS for prompt in store.prompts())
        start = runtime.settings.updated({"max_tokens": length, "seed": 0, **unguarded})
        if store.predates("future_score"):  # Then the default was entropy, at this alpha.
            start = start.updated({"alpha": -0.5})
        base = build_settings(self.preset, self.changes, start)
        # The first release had neither, so in its runs a preset does not turn them on.
        unnamed = unguarded.keys() - {*self.changes, *self.axes}
        kept = dict.fromkeys(unnamed if store.predates("loop_guard") else (), False)
        configurations = [
            replace(each, settings=each.settings.updated(kept))
            for each in plan_configurations(base, self.axes, self.rivals)
        ]
        if (size := len(configurations) * len(store.prompts()) * self.tuning.seeds) > MAX_SAMPLES:
            raise SettingsError(f"the sweep has {size:,} samples; the limit is {MAX_SAMPLES:,}.")
        if any(configuration.settings.max_tokens < 1 for configuration in configurations):
            raise SettingsError("a sweep needs a max_tokens of 1 or more.")
        if any(each.settings.divergence for each in configurations):
            raise SettingsError(
                "a sweep generates each sample alone, so divergence would do nothing. "
                "`bench choices` measures it."
            )
        is_avoiding = any(each.settings.profile_strength for each in configurations)
        slop_list, is_avoided = self._slop_list(store, runtime.model, is_avoiding)
        numbers = store.settings_ids([each.settings for each in configurations])
        seeds = self.tuning.seeds
        return Plan(
            configurations,
            numbers,
            store.prompts(),
            store.halves(),
            seeds,
            min(self.tuning.scored_seeds or seeds, seeds),
            scorer,
            fingerprint,
            slop_list,
            is_avoided,
        )

    def _slop_list(self, store: Store, model: Model, is_avoiding: bool) -> tuple[Profile, bool]:
        """The list for the slop measure, and whether the sampler avoids that same list."""
        given = read_profile(user_path(self.tuning.slop_list)) if self.tuning.slop_list else None
        if given and not is_avoiding:
            return given, False
        profile = find_profile(self.options.profile, model_name(model))
        if is_avoiding:
            store.pin("profile", profile.fingerprint, "profile")
        return given or profile, given is None or given.entries == profile.entries


def _sample_seed(seed: int, prompt: Prompt, repeat: int) -> int:
    """The same for all configurations, so that samples are paired, but different per prompt."""
    digest = hashlib.sha256(f"{max(seed, 0)}:{repeat}:{prompt.text}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def _tasks_to_generate(store: Store, plan: Plan, runtime: Runtime) -> _Tasks:
    settings = {n: c.settings for n, c in zip(plan.settings_ids, plan.configurations, strict=True)}
    # A run keeps the layout that it began with, and at first a raw prompt got no style.
    styles_raw = not store.predates("future_score")

    def task(key: Key) -> Task:
        own, prompt = settings[key.settings], plan.prompts[key.prompt]
        length = min(prompt.max_tokens or own.max_tokens, own.max_tokens)
        own = replace(own, seed=_sample_seed(own.seed, prompt, key.repeat), max_tokens=length)
        shown = own if styles_raw or not prompt.raw else replace(own, style="")
        tokens, layout = _encode(runtime, prompt, shown)
        return key, Request(tokens, own, lists_candidates=False, layout=layout)

    stored, wanted = store.keys(), plan.keys_to_generate()
    missing = [key for key in wanted if key not in stored]
    for each in settings.values():
        runtime.check_settings(each)
    for key in missing:
        if key.repeat == plan.seeds - 1:
            task(key)  # A prompt that does not fit is refused before hours of generation.
    plan.save(store)  # After validation, so that a refused sweep does not replace the last plan.
    notice(
        f"{len(plan.configurations)} configurations x {len(plan.prompts)} prompts x "
        f"{counted(plan.seeds, 'seed')}: "
        f"{len(wanted):,} samples, {len(wanted) - len(missing):,} stored."
    )
    return len(missing), map(task, missing)


def _tasks_to_score(store: Store, plan: Plan, runtime: Runtime) -> _Tasks:
    scored, samples = store.scores(plan.scorer_fingerprint), store.samples()
    missing = [key for key in plan.keys_to_score() if key not in scored]
    unsteered, warn_once = Settings(token_healing="off", max_tokens=1), cache(notice)
    prompts = [_encode(runtime, prompt, unsteered).tokens for prompt in plan.prompts]

    def task(key: Key) -> Task:
        vocab, limit = runtime.model.vocab, runtime.encoder.limit
        prompt, completion = tokenize_join(vocab, prompts[key.prompt], samples[key].text)
        if len(completion) > (room := max(0, limit - len(prompt))):
            warn_once("warning: some samples are scored only up to the context's end.")
        return key, score_request(prompt[:limit], completion[:room])

    return len(missing), map(task, missing)


def _encode(runtime: Runtime, prompt: Prompt, settings: Settings) -> EncodedPrompt:
    """No truncation, so that every configuration continues the same text."""
    encoder, room = runtime.encoder, settings.max_tokens
    parsed = encoder.from_text(prompt.text, raw=prompt.raw)
    if prompt.history:
        parsed = ChatPrompt(prompt.messages)
    try:
        encoded = encoder.encode(parsed, replace(settings, context_shift=False))
        if (length := len(encoded.tokens)) + room <= encoder.limit:
            return encoded
    except PromptTooLongError as error:
        length = error.args[0]
    raise PromptError(
        f"the prompt {prompt.text[:40]!r} has {length} tokens and needs {room} more, but "
        f"the context of {runtime.model.path.name} holds {encoder.limit}. "
        "Shorten it, lower --max-tokens, or raise --ctx-size."
    )
