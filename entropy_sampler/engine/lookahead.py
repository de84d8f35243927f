"""Measures candidates' futures in forks of the trunk."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.work import Round, Strategy
from entropy_sampler.sampling.rows import Row, Tokens, future_entropy
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.widths import costs_by_width
from entropy_sampler.settings import Settings
from entropy_sampler.text.words import continues_word


@dataclass(slots=True)
class Fork:
    """A candidate that is being measured."""

    index: int
    branch: Branch
    """The trunk plus the candidate: what is adopted if it wins."""
    row: Row
    """The logits after the candidate."""
    text: bytes
    word: Branch | None = None
    """A second fork, which follows the word. Recurrent state could not be wound back from it."""

    def release_word(self) -> None:
        if self.word is not None:
            self.word.release()

    def release(self) -> None:
        self.release_word()
        self.branch.release()


@dataclass(frozen=True, slots=True)
class LookAhead:
    lane: Lane
    settings: Settings
    width: int
    """Of every round if `fork_width` pins it, and else the most."""
    max_length: int

    def find_winner(
        self, search: Search, tokens: Tokens, trunk: Branch, text: bytes, leader: Fork | None = None
    ) -> Strategy[Fork | None]:
        """Runs `search` to its end. The caller owns the winner's fork, if one was needed.

        `leader` is what an earlier call returned for this search. It is released if it loses.
        """
        piece = self.lane.model.vocab.piece
        with ExitStack() as leases:

            def fork_of(branch: Branch) -> Branch:
                fork = branch.fork()
                leases.callback(fork.release)
                return fork

            while indices := search.next_round(self.width, self._costs()):
                moves = [(fork_of(trunk), int(tokens[index])) for index in indices]
                rows = yield Round(moves)
                forks = [
                    Fork(index, branch, row, text + piece(token))
                    for index, (branch, token), row in zip(indices, moves, rows, strict=True)
                ]
                while forks:
                    leader, following = self._measure(search, forks, rows, leader)
                    forks, moves = [], []
                    for fork, token in following:
                        if search.is_needed(fork.index):
                            fork.word = fork.word or fork_of(fork.branch)
                            fork.text += piece(token)
                            forks.append(fork)
                            moves.append((fork.word, token))
                        else:
                            fork.release()
                    if moves:
                        rows = yield Round(moves)
            leases.pop_all()  # Only the leader's is still held.
        return leader

    def _costs(self) -> Sequence[float]:
        if self.settings.fork_width:
            return ()
        return costs_by_width(self.lane.costs, self.width, self.lane.texts)

    def _measure(
        self, search: Search, forks: list[Fork], rows: list[Row], leader: Fork | None
    ) -> tuple[Fork | None, list[tuple[Fork, int]]]:
        """The leader after these, and the forks whose word goes on, each with its next token."""
        following = []
        for fork, row in zip(forks, rows, strict=True):
            if not search.is_needed(fork.index):
                fork.release()
                continue
            if fork.word is None:
                fork.row = row.copy()
            entropy, likeliest = future_entropy(row, self.settings.top_n_future)
            if self._word_goes_on(fork, likeliest):
                if (stand_in := search.reach_mid_word(fork.index)) is None:
                    following.append((fork, likeliest))
                    continue
                entropy = stand_in
            fork.release_word()
            loser: Fork | None = fork
            if search.report(fork.index, entropy):
                leader, loser = fork, leader
            if loser is not None:
                loser.release()
        return leader, following

    def _word_goes_on(self, fork: Fork, likeliest: int) -> bool:
        length = (fork.word or fork.branch).length
        has_room = length < min(fork.branch.length + self.settings.word_depth, self.max_length)
        return has_room and continues_word(fork.text, self.lane.model.vocab.piece(likeliest))
