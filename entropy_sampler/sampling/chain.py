"""Builds the sampler chain: the stages that the settings turn on, in the order of `samplers`."""

from collections.abc import Callable, Sequence

from entropy_sampler.config.settings import Settings
from entropy_sampler.config.stages import MAX_CANDIDATES, STAGES
from entropy_sampler.sampling import filters
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.penalties import Dry, penalise_repeats
from entropy_sampler.sampling.pool import Pool
from entropy_sampler.text.vocabulary import Vocabulary

# The arguments are the pool, all tokens so far, and the draw's random numbers.
Stage = Callable[[Pool, Sequence[int], Noise], None]

# llama.cpp's clients know only these stages, so our others run even if `samplers` omits them.
_LLAMA_CPP_STAGES = (
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature",
)  # fmt: skip


def stage_order(settings: Settings) -> list[str]:
    order = list(settings.samplers)
    index = next((i for i, name in enumerate(order) if name in ("top_p", "min_p")), len(order))
    order[index:index] = [name for name in STAGES if name not in (*_LLAMA_CPP_STAGES, *order)]
    return order


def build_chain(settings: Settings, vocab: Vocabulary) -> list[Stage]:
    order = stage_order(settings)
    is_greedy = settings.temperature == settings.dynatemp_range == 0 and not settings.looks_ahead
    if is_greedy and "temperature" in order:
        del order[order.index("temperature") + 1 :]
    return [stage for name in order if (stage := _stage(name, settings, vocab))]


def _stage(name: str, s: Settings, vocab: Vocabulary) -> Stage | None:
    top_k = s.top_k if s.top_k > 0 else len(vocab)
    top_k = min(top_k, MAX_CANDIDATES) if s.looks_ahead else top_k
    penalises = (s.repeat_penalty, s.frequency_penalty, s.presence_penalty) != (1, 0, 0)

    def ends_line(token: int) -> bool:
        return token in vocab.end_tokens or b"\n" in vocab.piece(token)

    def xtc(pool: Pool, _history: Sequence[int], noise: Noise) -> None:
        if noise.xtc_uniform < s.xtc_probability:
            filters.xtc(pool, s.xtc_threshold, s.min_keep, is_spared=ends_line)

    match name:
        case "penalties" if penalises and s.repeat_last_n:
            return lambda pool, history, _: penalise_repeats(pool, history, s)
        case "dry" if s.dry_multiplier and s.dry_base >= 1 and s.dry_penalty_last_n:
            dry = Dry(s, vocab)
            return lambda pool, history, _: dry.apply(pool, history)
        case "top_n_sigma" if s.top_n_sigma > 0:
            return lambda pool, *_: filters.top_n_sigma(pool, s.top_n_sigma)
        case "top_k" if top_k < len(vocab):
            return lambda pool, *_: pool.keep_top(top_k)
        case "tfs_z" if s.tfs_z < 1:
            return lambda pool, *_: filters.tail_free(pool, s.tfs_z, s.min_keep)
        case "top_h" if s.top_h < 1:
            return lambda pool, *_: filters.top_h(pool, s.top_h, s.min_keep)
        case "typ_p" if s.typical_p < 1:
            return lambda pool, *_: filters.typical(pool, s.typical_p, s.min_keep)
        case "top_p" if s.top_p < 1:
            return lambda pool, *_: filters.top_p(pool, s.top_p, s.min_keep)
        case "min_p" if s.min_p > 0:
            return lambda pool, *_: filters.min_p(pool, s.min_p, s.min_keep)
        case "xtc" if s.xtc_probability > 0 and s.xtc_threshold <= 0.5:
            return xtc
        case "temperature":
            spread, exponent = s.dynatemp_range, s.dynatemp_exponent
            return lambda pool, *_: filters.temperature(pool, s.temperature, spread, exponent)
    return None
