"""Measures candidates' futures in forks of one model's trunk."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.cursor import Cursor
from entropy_sampler.engine.work import Chain, Decoding, Round
from entropy_sampler.sampling.query import Query
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.widths import costs_by_width
from entropy_sampler.settings import Settings
from entropy_sampler.text.words import continues_word


@dataclass(slots=True)
class Fork:
    """A candidate that has been decoded after the text."""

    index: int
    cursor: Cursor
    branch: Branch
    """The trunk plus the candidate. It becomes the trunk if the candidate wins."""
    row: Row
    """The logits after the candidate."""
    text: bytes
    word: Branch | None = None
    """A second fork, which follows the word, since a recurrent state could not be cut back."""

    def adopt(self) -> None:
        self.cursor.adopt(self.branch, self.row)

    def release_word(self) -> None:
        if self.word is not None:
            self.word.release()

    def release(self) -> None:
        self.release_word()
        self.branch.release()


@dataclass(frozen=True, slots=True)
class LookAhead:
    cursor: Cursor
    settings: Settings
    width: int
    """The candidates in every round if `fork_width` is set, and otherwise the most."""
    max_length: int

    def find_winner(self, search: Search) -> Decoding[list[Fork]]:
        """Runs `search` to its end. The caller adopts or releases the winner's fork, if any."""
        winner = yield from self.answer(Query(search))
        return [winner] if winner else []

    def answer(self, query: Query, leader: Fork | None = None) -> Decoding[Fork | None]:
        """Measures what `query` asks for, and returns the fork of the candidate that leads.

        `leader` is what an earlier call returned for the same search. It is released if it loses.
        """
        cursor, piece = self.cursor, self.cursor.lane.model.vocab.piece
        ending = b"".join(map(piece, cursor.trunk.tokens(cursor.trunk.length - 4)))
        with ExitStack() as leases:

            def held(fork: Branch) -> Branch:
                leases.callback(fork.release)
                return fork

            while indices := query.next_round(self.width, self._costs()):
                tokens = cursor.readable(query.search.candidates.tokens[indices].tolist())
                chains: list[Chain] = [(held(cursor.fork()), [token]) for token in tokens]
                rows = yield Round(chains)
                forks = [
                    Fork(index, cursor, branch, row, ending + piece(token))
                    for index, (branch, (token,)), row in zip(indices, chains, rows, strict=True)
                ]
                while forks:
                    leader, following = self._measure(query, forks, rows, leader)
                    forks, chains = [], []
                    for fork, token in following:
                        if query.is_needed(fork.index):
                            fork.word = fork.word or held(fork.branch.fork())
                            fork.text += piece(token)
                            forks.append(fork)
                            chains.append((fork.word, [token]))
                        else:
                            fork.release()
                    if chains:
                        rows = yield Round(chains)
            leases.pop_all()  # Only the leader's is still held.
        return leader

    def _costs(self) -> Sequence[float]:
        if self.settings.fork_width:
            return ()
        return costs_by_width(self.cursor.lane.costs, self.width, self.cursor.lane.texts)

    def _measure(
        self, query: Query, forks: list[Fork], rows: list[Row], leader: Fork | None
    ) -> tuple[Fork | None, list[tuple[Fork, int]]]:
        """Returns the new leader, and the forks whose word goes on, each with its next token."""
        following = []
        for fork, row in zip(forks, rows, strict=True):
            if not query.is_needed(fork.index):
                fork.release()
                continue
            if fork.word is None:
                fork.row = row.copy()
            if (likeliest := self._rest_of_word(fork, row)) is None:
                measured = query.search.score.measure(row)
            elif (known := query.reach_mid_word(fork.index)) is not None:
                measured = known
            else:
                following.append((fork, likeliest))
                continue
            fork.release_word()
            loser: Fork | None = fork
            if query.search.report(fork.index, measured):
                leader, loser = fork, leader
            if loser is not None:
                loser.release()
        return leader, following

    def _rest_of_word(self, fork: Fork, row: Row) -> int | None:
        """The likeliest next token, if it goes on with the fork's word and may be followed."""
        length = (fork.word or fork.branch).length
        if length >= min(fork.branch.length + self.settings.word_depth, self.max_length):
            return None
        likeliest = int(row.argmax())
        piece = self.cursor.lane.model.vocab.piece(likeliest)
        return likeliest if continues_word(fork.text, piece) else None
