"""Random numbers as a function of (seed, choice, draw number, token id).

Keying by token id, not by rank, keeps rounding in the logits from handing near-equal candidates
each other's noise.
"""

import hashlib
import struct

import numpy as np

from entropy_sampler.sampling.rows import Floats, Row, Tokens


class Noise:
    """The random numbers of one draw."""

    def __init__(self, seed: int, choice: int, draw: int) -> None:
        digest = hashlib.blake2b(struct.pack("<3Q", seed, choice, draw), digest_size=24).digest()
        self._key, stop_bits, xtc_bits = struct.unpack("<3Q", digest)
        self.stop_uniform: float = (stop_bits >> 11) / 2**53
        self.xtc_uniform: float = (xtc_bits >> 11) / 2**53

    def normal(self, size: int) -> Row:
        return np.random.default_rng(self._key).standard_normal(size, dtype=np.float32)

    def gumbel(self, tokens: Tokens) -> Floats:
        # SplitMix64, jumped to each token's position in the stream.
        bits = tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self._key)
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> 31
        uniform = ((bits >> 12).astype(np.float64) + 0.5) / 2**52  # Never 0 or 1.
        gumbel: Floats = -np.log(-np.log(uniform))
        return gumbel
