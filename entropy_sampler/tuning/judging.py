"""LLM-as-judge on blind pairs, after checking that the judge can tell prose from shuffled words."""

import hashlib
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from entropy_sampler.sampling.rows import Floats
from entropy_sampler.terminal import progress
from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.frontier import Estimate, mean_over_prompts
from entropy_sampler.tuning.store import Key, Store

PASS_MARK = 0.75
_CONTROL_PAIRS = 12
_MIN_WORDS = 8
_QUESTION = """\
Two writers were given this task:

{task}

Text A:
{first}

Text B:
{second}

Either text may be cut off at the end; ignore that. Which is the better piece of writing: \
coherent, vivid and original? Reply with one letter, A or B."""
_PRAISE = r"(?:is |seems |reads )?(?:the )?(?:better|stronger|best|wins|more (?:coh|viv|ori))"
_VERDICTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\A\W*(?:text )?([AB])(?:[^\w\n]*(?:$|\n)|[.:)])",
        rf"\A\W*(?:text )?([AB])\W+{_PRAISE}",
        r"(?:answer|choose|prefer|pick|better(?: \w+){0,3} is)(?: is)?\W+"
        r"(?:text )?((?-i:[AB])\b|b$)",
    )
]

Ask = Callable[[str], str]


@dataclass(frozen=True, slots=True)
class Pair:
    prompt: int
    ours: str
    theirs: str


@dataclass(frozen=True, slots=True)
class Match:
    rival: str
    pairs: int
    preferred: Estimate
    """The share of verdicts for the user's family. Each pair is asked in both orders."""


@dataclass(frozen=True, slots=True)
class Judgement:
    judge: str
    control_pairs: int
    control_passed: int
    """Pairs in which the judge preferred a text to its scrambled copy in both orders."""
    is_trusted: bool
    verdicts: int
    unreadable: int
    first_place_share: float | None
    """The share of readable verdicts for text A. It is a half if there is no position bias."""
    matches: Sequence[Match]
    labelling: str = "model-labelled"


class _NotAskedError(Exception):
    pass


def judge(findings: Findings, store: Store, name: str, ask: Ask | None) -> Judgement | None:
    """Reuses stored replies. Without `ask`, returns None if any reply is missing."""
    session = _Session(findings, store, name, ask)
    reference, ours, *rivals = findings.best
    try:
        controls = session.points("Checking the judge", _control_pairs(findings))
        passed = int((controls.sum(axis=1) == 2).sum())
        is_trusted = passed >= max(1, PASS_MARK * len(controls))
        matches = [session.match(ours, row) for row in rivals or [reference]] if is_trusted else []
    except _NotAskedError:
        return None
    readable = [letter for letter in session.letters if letter]
    return Judgement(
        judge=name,
        control_pairs=len(controls),
        control_passed=passed,
        is_trusted=is_trusted,
        verdicts=len(session.letters),
        unreadable=len(session.letters) - len(readable),
        first_place_share=readable.count("A") / len(readable) if readable else None,
        matches=matches,
    )


def read_letter(reply: str) -> str | None:
    """Only a clear verdict counts: "Text A is dull" mentions A, but does not choose it."""
    answer = reply.rpartition("</think>")[2].strip()[-2000:]
    found = next(filter(None, (verdict.search(answer) for verdict in _VERDICTS)), None)
    return found[1].upper() if found else None


def scramble(text: str) -> str:
    words = text.split()
    random.Random(text).shuffle(words)
    return " ".join(words)


def _control_pairs(findings: Findings) -> list[Pair]:
    """Texts and their scrambled copies. Both lose their line breaks, so only word order differs."""
    pairs = [
        Pair(prompt, " ".join(words), scramble(text))
        for repeat in range(findings.plan.seeds)
        for prompt in (*findings.choosing, *findings.reporting)
        if (text := findings.samples[Key(findings.rows[0].settings_id, prompt, repeat)].text)
        and len(set(words := text.split())) >= _MIN_WORDS
    ]
    return pairs[:_CONTROL_PAIRS]


class _Session:
    def __init__(self, findings: Findings, store: Store, name: str, ask: Ask | None) -> None:
        self.letters: list[str | None] = []
        self._findings, self._store, self._name, self._ask = findings, store, name, ask
        self._replies = store.verdicts(name)

    def match(self, ours: Row, rival: Row) -> Match:
        findings, family = self._findings, rival.configuration.family
        pairs = [
            Pair(
                prompt,
                *(findings.samples[Key(r.settings_id, prompt, n)].text for r in (ours, rival)),
            )
            for prompt in findings.reporting
            for n in range(findings.plan.scored_seeds)
        ]
        points = self.points(f"Judging against {family}", pairs)
        by_prompt = points.reshape(len(findings.reporting), -1)
        readable = [each[~np.isnan(each)].tolist() for each in by_prompt]
        return Match(family, len(pairs), mean_over_prompts(readable))

    def points(self, label: str, pairs: Sequence[Pair]) -> Floats:
        """For each pair and order: 1 if ours won, 0 if not, NaN if the reply was unreadable."""
        prompts = self._findings.plan.prompts
        questions = [
            _QUESTION.format(task=prompts[pair.prompt].task, first=first, second=second)
            for pair in pairs
            for first, second in ((pair.ours, pair.theirs), (pair.theirs, pair.ours))
        ]
        self._ask_missing(label, questions)
        letters = [read_letter(self._replies[_digest(question)]) for question in questions]
        self.letters += letters
        won = [np.nan if x is None else x == "AB"[index % 2] for index, x in enumerate(letters)]
        return np.array(won, dtype=float).reshape(-1, 2)

    def _ask_missing(self, label: str, questions: Sequence[str]) -> None:
        if not (missing := {d: q for q in questions if (d := _digest(q)) not in self._replies}):
            return
        if self._ask is None:
            raise _NotAskedError
        with progress(label, time_left=True) as show:
            for done, (digest, question) in enumerate(missing.items(), 1):
                self._replies[digest] = self._ask(question)
                self._store.add_verdict(self._name, digest, self._replies[digest])
                show(done / len(missing))


def _digest(question: str) -> str:
    return hashlib.sha256(question.encode()).hexdigest()
