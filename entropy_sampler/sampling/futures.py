"""Scores a candidate by the logits that follow it."""

import inspect
import pkgutil
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np

from entropy_sampler.config.method import BUILT_IN_SCORES
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import GenerationError, SettingsError
from entropy_sampler.sampling.rows import Row, collision_entropy, future_entropy
from entropy_sampler.text.vocabulary import Vocabulary, text_of

ScoreFunction = Callable[[Row], float] | Callable[[Row, str, str], float]
"""A user's score, of the logits alone or of the logits, the candidate and the text before it."""


@dataclass(frozen=True, slots=True)
class FutureScore:
    measure: Callable[[Row, Sequence[int], Sequence[int]], float]
    """Gives H, from 0 to 1, for a row, the candidate's tokens before it, and those before them."""
    weight: Callable[[float], float]
    """Gives F, the future's factor in a candidate's score, for its H."""
    bound: float
    """F is at most this, which lets a search skip candidates that cannot win."""


def future_weight(settings: Settings, measured: float) -> float:
    """F for a candidate's H. Certainty is the chance that two draws after it are the same."""
    is_certainty = settings.future_score == "certainty"
    weight: float = settings.top_n_future**-measured if is_certainty else measured
    return min(weight, settings.entropy_ceiling)


def future_score(
    settings: Settings, vocab: Vocabulary, function: ScoreFunction | None = None
) -> FutureScore:
    """The caller's function, or else the score that the settings name."""
    name, top_n, bound = settings.future_score, settings.top_n_future, settings.entropy_ceiling
    if function is None and name in BUILT_IN_SCORES:
        entropy = collision_entropy if name == "certainty" else future_entropy
        weight = partial(future_weight, settings)
        return FutureScore(lambda row, *_: entropy(row, top_n), weight, bound)
    function = function or _import_function(name)
    call: Callable[..., object] = function
    sees_text = not _takes_logits_alone(function)

    def measure(row: Row, candidate: Sequence[int], history: Sequence[int]) -> float:
        texts = (text_of(vocab, candidate), text_of(vocab, history)) if sees_text else ()
        value = call(row.copy(), *texts)  # The next decode overwrites the row itself.
        # The lazy search relies on this range.
        if not (isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1):
            raise GenerationError(
                f"future_score must return a number from 0 to 1, not {reprlib.repr(value)}."
            )
        return float(value)

    return FutureScore(measure, partial(min, bound), bound)


def _takes_logits_alone(function: ScoreFunction) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # A function that is written in C has no signature.
        pass
    return True


def _import_function(name: str) -> ScoreFunction:
    try:
        function: ScoreFunction = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise SettingsError(
            f"cannot import the future_score {name}: {error}. Give certainty, entropy, or "
            "MODULE:FUNCTION with the module's folder on PYTHONPATH."
        ) from error
    if not callable(function):
        raise SettingsError(f"the future_score {name} is not a function.")
    return function
