"""Scores a candidate by the logits that follow it."""

import inspect
import pkgutil
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import GenerationError, SettingsError
from entropy_sampler.sampling.rows import Row, future_entropy
from entropy_sampler.text.vocabulary import Vocabulary, text_of

ScoreFunction = Callable[[Row], float] | Callable[[Row, str, str], float]
"""A user's score, of the logits alone or of the logits, the candidate and the text before it."""


@dataclass(frozen=True, slots=True)
class FutureScore:
    measure: Callable[[Row, Sequence[int], Sequence[int]], float]
    """Gives H, from 0 to 1, for a row, the candidate's tokens before it, and those before them."""
    bound: float
    """H is capped at this, which lets a search skip candidates that cannot win."""


def future_score(
    settings: Settings, vocab: Vocabulary, function: ScoreFunction | None = None
) -> FutureScore:
    """The caller's function, or else the one that the settings name, or else the entropy."""
    if function is None and settings.future_score:
        function = _import_function(settings.future_score)
    if function is None:
        top_n = settings.top_n_future
        return FutureScore(lambda row, *_: future_entropy(row, top_n)[0], settings.entropy_ceiling)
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

    return FutureScore(measure, settings.entropy_ceiling)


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
            f"cannot import the future_score {name}: {error}. Give it as MODULE:FUNCTION, and put "
            "the module's folder on PYTHONPATH."
        ) from error
    if not callable(function):
        raise SettingsError(f"the future_score {name} is not a function.")
    return function
