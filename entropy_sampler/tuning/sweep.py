"""Writes and scores the samples that a run still lacks."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, partial
from typing import Any, NamedTuple

from entropy_sampler.engine.request import Request, check_settings
from entropy_sampler.errors import PromptError, PromptTooLongError, SettingsError
from entropy_sampler.machine import user_path
from entropy_sampler.options import FIRST_DEFAULT_MODEL, LoadOptions
from entropy_sampler.presets import build_settings, model_defaults
from entropy_sampler.profiles import Profile, find_profile, read_profile
from entropy_sampler.provision.identity import adaptation_fingerprint, model_fingerprint
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.sampling.vocabulary import tokenize_continuation
from entropy_sampler.settings import Settings
from entropy_sampler.startup.assembly import open_scout
from entropy_sampler.startup.fitting import fit_to_gpus
from entropy_sampler.startup.loading import max_length, model_name, open_model
from entropy_sampler.startup.sizes import Load
from entropy_sampler.terminal import counted, notice, progress
from entropy_sampler.text.fitting import Fitted, PromptFitter
from entropy_sampler.text.prompts import PromptEncoder
from entropy_sampler.tuning.batches import Outcome, Task, open_batch_engine, run_tasks
from entropy_sampler.tuning.cluster import assign, run_on_cluster
from entropy_sampler.tuning.grid import Axes, plan_configurations
from entropy_sampler.tuning.options import TuneOptions
from entropy_sampler.tuning.plan import Plan
from entropy_sampler.tuning.prompts import Prompt
from entropy_sampler.tuning.store import Identity, Key, Store
from llama_capi import Model

DEFAULT_TOKENS = 100
MAX_SAMPLES = 1_000_000
_SCORING_PARALLEL = 4
_ON_BY_DEFAULT = {"loop_guard", "plain_reasoning"}  # The first release had neither.
_FIRST_DEFAULT_FILE = "SmolLM2-360M-Instruct-Q8_0.gguf"


class _PromptSettings(NamedTuple):
    """The settings that change a sweep's prompts."""

    style: str
    negative_prompt: str

    @classmethod
    def of(cls, settings: Settings) -> "_PromptSettings":
        return cls(settings.style, settings.negative_prompt if settings.has_negative else "")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    options: LoadOptions
    tuning: TuneOptions
    prompts: Sequence[Prompt]
    preset: str | None
    changes: Mapping[str, Any]
    axes: Axes
    rivals: Sequence[str]
    client: Any = None
    """Dask's, to run on a cluster."""

    def run(self, store: Store) -> None:
        """What the command leaves out stays as it was when the run began."""
        options, began_on = self.options, (store.fact("model") or {}).get("name")
        if began_on == _FIRST_DEFAULT_FILE and not options.names_model:
            options = replace(options, model=FIRST_DEFAULT_MODEL)
        options = replace(options, date=options.date or store.fact("date") or str(date.today()))
        if self.client is None:  # The context stays as it is, since the samples may depend on it.
            options = replace(options, fit="layers" if options.fit == "on" else options.fit)
            options = fit_to_gpus(options, Load(self.tuning.parallel))
        replace(self, options=options)._run_with(store)

    def _run_with(self, store: Store) -> None:
        if not self.options.scout_model and {"use_scout", "scout_veto"} & self.axes.keys():
            raise SettingsError("the grid sweeps a scout, but there is none. Give --scout-model.")
        scorer_name = self.tuning.scorer or self.options.model
        scorer = self.options.for_other_model(scorer_name) if self.tuning.scorer else self.options
        scorer = replace(scorer, scout_model=None, draft_model=None, attention=False)
        # A mistyped scorer is reported before hours pass.
        scorer_path = resolve_model(scorer.model, scorer.lib)
        with self._open(self.options) as model:
            store.claim(_identify(model), self._identify_scout(model), self.prompts)
            store.keep_to("date", self.options.date or "", "--date")
            store.keep_to("reasoning", self.options.reasoning_in_force, "--reasoning")
            store.keep_to("adaptation", adaptation_fingerprint(self.options), "--lora or RoPE flag")
            plan = self._plan(store, model, scorer_path.name, model_fingerprint(scorer_path))
            self._write(store, plan, model)
        with self._open(scorer) as model:
            self._score(store, plan, model, scorer)

    def _open(self, options: LoadOptions) -> Model:
        """With a cluster, the model here only tokenizes."""
        return open_model(replace(options, n_gpu_layers=0) if self.client else options)

    def _identify_scout(self, model: Model) -> Identity | None:
        if (scout := open_scout(model, replace(self.options, n_gpu_layers=0))) is None:
            return None
        with scout:
            return _identify(scout)

    def _plan(self, store: Store, model: Model, scorer: str, fingerprint: str) -> Plan:
        # The rivals have no loop guard, and look-ahead must not get the credit for one.
        usual = {"max_tokens": DEFAULT_TOKENS, "seed": 0, **dict.fromkeys(_ON_BY_DEFAULT, False)}
        start = model_defaults(model.metadata).updated(usual)
        base = build_settings(self.preset, self.changes, start)
        configurations = plan_configurations(base, self.axes, self.rivals)
        if store.predates_loop_guard:
            off = dict.fromkeys(_ON_BY_DEFAULT - {*self.changes, *self.axes}, False)
            configurations = [
                replace(each, settings=each.settings.updated(off)) for each in configurations
            ]
        if (size := len(configurations) * len(self.prompts) * self.tuning.seeds) > MAX_SAMPLES:
            raise SettingsError(f"the sweep has {size:,} samples; the limit is {MAX_SAMPLES:,}.")
        if any(configuration.settings.max_tokens < 1 for configuration in configurations):
            raise SettingsError("a sweep needs a max_tokens of 1 or more.")
        if any(each.settings.divergence for each in configurations):
            raise SettingsError(
                "a sweep writes each sample alone, so divergence would do nothing. "
                "`bench choices` measures it."
            )
        is_avoiding = any(each.settings.profile_strength for each in configurations)
        slop_list, is_avoided = self._slop_list(store, model, is_avoiding)
        numbers = store.number_settings([each.settings for each in configurations])
        scored_seeds = min(self.tuning.scored_seeds or self.tuning.seeds, self.tuning.seeds)
        return Plan(
            configurations,
            numbers,
            store.prompts(),
            store.halves(),
            self.tuning.seeds,
            scored_seeds,
            scorer,
            fingerprint,
            slop_list,
            is_avoided,
        )

    def _slop_list(self, store: Store, model: Model, is_avoiding: bool) -> tuple[Profile, bool]:
        """The list to count slop by, and whether the sampler is given that same list."""
        given = read_profile(user_path(self.tuning.slop_list)) if self.tuning.slop_list else None
        if given and not is_avoiding:
            return given, False
        profile = find_profile(self.options.profile, model_name(model))
        if is_avoiding:
            store.keep_to("profile", profile.fingerprint, "profile")
        return given or profile, given is None or given.entries == profile.entries

    def _write(self, store: Store, plan: Plan, model: Model) -> None:
        settings = {n: c.settings for n, c in zip(plan.numbers, plan.configurations, strict=True)}
        longest = max(each.max_tokens for each in settings.values())
        for each in settings.values():
            check_settings(each, model.vocab)
        fitted = cache(partial(_fit, model, self.options, plan.prompts, longest))
        prompts = {n: fitted(_PromptSettings.of(each)) for n, each in settings.items()}
        plan.save(store)  # Only now, so that a refused sweep leaves the last one to report on.
        stored, wanted = store.keys(), plan.keys_to_write()
        missing = [key for key in wanted if key not in stored]
        notice(
            f"{len(plan.configurations)} configurations x {len(plan.prompts)} prompts x "
            f"{counted(plan.seeds, 'seed')}: "
            f"{len(wanted):,} samples, {len(wanted) - len(missing):,} stored."
        )

        def task(key: Key) -> Task:
            seed = sample_seed(settings[key.settings].seed, plan.prompts[key.prompt], key.repeat)
            seeded = replace(settings[key.settings], seed=seed)
            tokens, framing = prompts[key.settings][key.prompt]
            return key, Request(tokens, seeded, lists_candidates=False, framing=framing)

        outcomes = self._run(model, self.options, self.tuning.parallel, map(task, missing))
        for outcome in _with_progress("Writing", outcomes, len(missing)):
            store.add_sample(outcome.sample)

    def _score(self, store: Store, plan: Plan, model: Model, options: LoadOptions) -> None:
        scored, samples = store.scores(plan.scorer_fingerprint), store.samples()
        missing = [key for key in plan.keys_to_score() if key not in scored]
        prompts = _fit(model, options, plan.prompts, 1, _PromptSettings.of(Settings()))
        limit, no_text = max_length(model, options), Settings(alpha=-1, max_tokens=0, seed=0)
        cut: list[Key] = []

        def task(key: Key) -> Task:
            prompt = prompts[key.prompt].tokens
            tokens = prompt + tokenize_continuation(model.vocab, samples[key].text)
            if len(tokens) > limit:
                cut.append(key)
            return key, Request(tokens[:limit], no_text, scores_from=len(prompt))

        outcomes = self._run(model, options, _SCORING_PARALLEL, map(task, missing))
        for outcome in _with_progress("Scoring", outcomes, len(missing)):
            store.add_score(plan.scorer_fingerprint, outcome.sample.key, outcome.score)
        if cut:
            notice(f"warning: {len(cut):,} samples were scored only up to the context's end.")

    def _run(
        self, model: Model, options: LoadOptions, parallel: int, tasks: Iterable[Task]
    ) -> Iterator[Outcome]:
        if self.client is None:
            yield from run_tasks(open_batch_engine(model, options, parallel), tasks)
        else:
            yield from run_on_cluster(self.client, assign(options, model.path, parallel), tasks)


def _identify(model: Model) -> Identity:
    return {"name": model.path.name, "fingerprint": model_fingerprint(model.path)}


def sample_seed(seed: int, prompt: Prompt, repeat: int) -> int:
    """Configurations share it, which pairs their texts. Prompts do not, or their draws would."""
    digest = hashlib.sha256(f"{max(seed, 0)}:{repeat}:{prompt.text}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def _fit(
    model: Model, options: LoadOptions, prompts: Sequence[Prompt], room: int, given: _PromptSettings
) -> list[Fitted]:
    """Prompts are never cut or healed, so that every configuration continues the same text."""
    limit = max_length(model, options)
    encoder = PromptEncoder(model, limit, options=options)
    fitter = PromptFitter(encoder, Settings(token_healing="off").updated(given._asdict()))
    fitted = []
    for prompt in prompts:
        needs = f"needs {room} more, but the context of {model.path.name} holds {limit}"
        cure = "Shorten it, lower --max-tokens, or raise --ctx-size."
        try:
            fitted.append(fitter.listed(prompt))
            length: int | str = len(fitted[-1].tokens)
        except PromptTooLongError as error:
            length = error.args[0]
        if isinstance(length, str) or length + room > limit:
            raise PromptError(
                f"the prompt {prompt.text[:40]!r} has {length} tokens and {needs}. {cure}"
            )
    return fitted


def _with_progress(verb: str, outcomes: Iterator[Outcome], count: int) -> Iterator[Outcome]:
    if count:
        with progress(f"{verb} {count:,} samples", time_left=True) as show:
            for done, outcome in enumerate(outcomes, 1):
                yield outcome
                show(done / count)
