"""Turns a row of logits into a step's candidates, by one request's settings."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.config.settings import BAN, Settings
from entropy_sampler.config.stages import MAX_CANDIDATES, STAGES_OFF
from entropy_sampler.errors import SettingsError
from entropy_sampler.events import Attention, Mode
from entropy_sampler.sampling import entropix
from entropy_sampler.sampling.attention import choose_draw
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.chain import Stage, build_chain
from entropy_sampler.sampling.entropix import Entropix, Uncertainty
from entropy_sampler.sampling.feedback import Feedback, start_feedback
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.pool import Pool
from entropy_sampler.sampling.rows import Floats, Row, log_probabilities
from entropy_sampler.text.vocabulary import Vocabulary, text_of, tokenize_continuation
from entropy_sampler.text.words import splits_text


@dataclass(frozen=True, slots=True)
class State:
    """All that sampling carries from token to token. A rewind goes back to an earlier one."""

    feedback: Feedback | None
    entropix: Entropix | None
    generated: int = 0


@dataclass(frozen=True, slots=True)
class Selection:
    candidates: Candidates
    state: State
    uncertainty: Uncertainty | None
    feedback_log_p: Floats | None = None

    def state_after(self, token: int) -> State:
        feedback = self.state.feedback
        if feedback is not None and self.feedback_log_p is not None:
            index = int((self.candidates.tokens == token).argmax())
            feedback = feedback.after(self.feedback_log_p.item(index))
        return State(feedback, self.state.entropix, self.state.generated + 1)


class Selector:
    """Without `reports_p`, `log_p` is computed only if the confidence threshold needs it."""

    def __init__(self, settings: Settings, vocab: Vocabulary, *, reports_p: bool = True) -> None:
        self.settings = settings
        self._vocab = vocab
        self._reports_p = reports_p
        self._chains: dict[tuple[str | None, float], list[Stage]] = {}
        is_entropix = settings.strategy != "standard"
        self.start = State(start_feedback(settings), Entropix() if is_entropix else None)
        self.is_end = np.zeros(len(vocab), dtype=bool)
        self.is_end[list(vocab.end_tokens)] = True

        if outside := [token for token in settings.logit_bias if not 0 <= token < len(vocab)]:
            raise SettingsError(
                f"logit_bias names token {outside[0]}, but ids run from 0 to {len(vocab) - 1}."
            )
        biases = {t: -math.inf if bias <= BAN else bias for t, bias in settings.logit_bias.items()}
        biases = dict.fromkeys(vocab.suppressed_tokens, -math.inf) | biases
        if settings.ignore_eos:
            biases |= dict.fromkeys(vocab.end_tokens, -math.inf)
        self._biased = np.array(list(biases), dtype=np.intp)
        self._biases = np.array(list(biases.values()), dtype=np.float32)
        if np.isinf(self._biases).sum() == len(vocab):
            raise SettingsError("logit_bias bans every token. Leave at least one.")

    def prepare(
        self,
        row: Row,
        allowed: NDArray[np.bool_] | None = None,
        forbidden: Collection[int] = (),
        penalties: Mapping[int, float] | None = None,
    ) -> Pool:
        """Applies the biases and masks, which come before every stage."""
        pool = Pool(row)
        if allowed is not None:
            pool.set_row(np.where(allowed, row, np.float32(-np.inf)))
        elif forbidden or penalties or len(self._biased):
            pool.set_row(row.copy())
        if len(self._biased):
            pool.row[self._biased] += self._biases
        if penalties:
            pool.row[list(penalties)] -= np.array(list(penalties.values()), dtype=np.float32)
        if forbidden:
            pool.row[list(forbidden)] = -np.inf
        return pool

    def select(
        self,
        pool: Pool,
        history: Sequence[int],
        state: State,
        noise: Noise,
        boost: float = 0,
        attention: Attention | None = None,
    ) -> Selection:
        """Runs the sampler chain. `boost` is added to the temperature when a token is redrawn."""
        uncertainty, modes, chain = None, state.entropix, None
        pool.generated = state.generated
        if modes is not None:
            uncertainty = entropix.measure_uncertainty(pool.row, pool.peak)
            if attention is None:
                modes = modes.after(uncertainty, self.settings)
            elif not modes.inserting:
                mode, chosen = choose_draw(uncertainty, attention, self.settings)
                chain = self._build_chain(chosen, boost)
                modes = Entropix(mode=mode, has_inserted=self._ends_in_think_text(history))
            modes = self._insert_think_text(modes, pool, history)
            state = replace(state, entropix=replace(modes, inserting=modes.inserting[1:]))
            if modes.inserting:
                pool.keep(np.array(modes.inserting[:1]))
                return Selection(self._candidates(pool, pool.logits(), 1), state, uncertainty)
        if boost:
            pool.set_row(pool.row + noise.normal(len(pool.row)) * np.float32(entropix.REDRAW_NOISE))

        for stage in self._chain(modes.mode if modes else None, boost) if chain is None else chain:
            stage(pool, history, noise)
        if self.settings.looks_ahead:
            pool.keep_top(MAX_CANDIDATES)
        if state.feedback is not None:
            if pool.temperature == 0:
                pool.keep_top(1)
            weights = state.feedback.shape(pool) if pool.temperature else np.zeros(1)
            candidates = self._candidates(pool, weights, 1)
            return Selection(candidates, state, uncertainty, pool.log_probabilities())
        logits = pool.logits()
        if modes is not None and modes.mode == "adaptive":
            chances = entropix.likeliest_of_draws(pool.log_probabilities(), entropix.ADAPTIVE_DRAWS)
            logits = chances * pool.scale
        return Selection(self._candidates(pool, logits, pool.temperature), state, uncertainty)

    def _candidates(self, pool: Pool, logits: Floats, temperature: float) -> Candidates:
        log_p = None
        if self._reports_p or self._may_be_confident(pool):
            log_p = log_probabilities(pool.row, pool.tokens)
        return Candidates(pool.tokens, logits, temperature, log_p)

    def _may_be_confident(self, pool: Pool) -> bool:
        """The top token's share of the candidates bounds its p, and needs no pass over the row."""
        threshold = self.settings.confidence_threshold
        has_gate = threshold < 1 and self.settings.looks_ahead
        return has_gate and threshold * float(np.exp(pool.logits()).sum()) <= 1.001

    def _chain(self, mode: Mode | None, boost: float) -> list[Stage]:
        if (mode, boost) not in self._chains:
            settings = self.settings
            if mode is not None:
                settings = settings.updated(entropix.MODES[mode])
            self._chains[mode, boost] = self._build_chain(settings, boost)
        return self._chains[mode, boost]

    def _build_chain(self, settings: Settings, boost: float) -> list[Stage]:
        if settings.mirostat:  # Mirostat replaces the other stages, as in llama.cpp.
            off: dict[str, Any] = STAGES_OFF | {"temperature": settings.temperature}
            settings = replace(settings, samplers=("temperature",), **off)
        return build_chain(replace(settings, temperature=settings.temperature + boost), self._vocab)

    def _ends_in_think_text(self, history: Sequence[int]) -> bool:
        text = self.settings.think_text
        return bool(text) and text_of(self._vocab, history[-len(text.encode()) :]).endswith(text)

    def _insert_think_text(self, modes: Entropix, pool: Pool, history: Sequence[int]) -> Entropix:
        """Starts `think_text` between words, once each time the think mode begins.

        The insertion stops early if its next token is masked.
        """
        text = self.settings.think_text
        if text and modes.mode == "think" and not modes.has_inserted:
            ending = b"".join(map(self._vocab.piece, history[-4:]))
            if not splits_text(ending, self._vocab.piece(int(pool.row.argmax()))):
                needs_space = ending[-1:].strip() and not text[0].isspace()
                tokens = tokenize_continuation(self._vocab, f" {text}" if needs_space else text)
                modes = replace(modes, inserting=tuple(tokens), has_inserted=True)
        if modes.inserting and pool.row[modes.inserting[0]] == -np.inf:
            return replace(modes, inserting=())
        return modes
