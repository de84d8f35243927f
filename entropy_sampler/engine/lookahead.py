"""Measures candidates' futures in forks of the trunk."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.work import Round, Strategy
from entropy_sampler.sampling.rows import Row, Tokens, future_entropy
from entropy_sampler.sampling.search import Search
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


@dataclass(frozen=True, slots=True)
class LookAhead:
    piece: Callable[[int], bytes]
    top_n_future: int
    word_depth: int
    width: int
    max_length: int

    def find_winner(
        self, search: Search, tokens: Tokens, trunk: Branch, text: bytes
    ) -> Strategy[Fork | None]:
        """Runs `search` to its end. The caller owns the winner's fork, if one was needed."""
        leader: Fork | None = None
        with ExitStack() as leases:

            def fork_of(branch: Branch) -> Branch:
                fork = branch.fork()
                leases.callback(fork.release)
                return fork

            while indices := search.next_round(self.width):
                moves = [(fork_of(trunk), int(tokens[index])) for index in indices]
                rows = yield Round(moves)
                forks = [
                    Fork(index, branch, row.copy(), text + self.piece(token))
                    for index, (branch, token), row in zip(indices, moves, rows, strict=True)
                ]
                while forks:
                    following: list[tuple[Fork, int]] = []
                    for fork, row in zip(forks, rows, strict=True):
                        entropy, likeliest = future_entropy(row, self.top_n_future)
                        if self._word_goes_on(fork, likeliest):
                            following.append((fork, likeliest))
                            continue
                        fork.release_word()
                        loser: Fork | None = fork
                        if search.report(fork.index, entropy):
                            leader, loser = fork, leader
                        if loser is not None:
                            loser.branch.release()

                    forks, moves = [], []
                    for fork, token in following:
                        if search.is_needed(fork.index):
                            fork.word = fork.word or fork_of(fork.branch)
                            fork.text += self.piece(token)
                            forks.append(fork)
                            moves.append((fork.word, token))
                        else:
                            fork.release_word()
                            fork.branch.release()
                    if moves:
                        rows = yield Round(moves)
            leases.pop_all()  # Only the leader's is still held.
        return leader

    def _word_goes_on(self, fork: Fork, likeliest: int) -> bool:
        length = (fork.word or fork.branch).length
        has_room = length < min(fork.branch.length + self.word_depth, self.max_length)
        return has_room and continues_word(fork.text, self.piece(likeliest))
