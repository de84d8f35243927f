"""Measures candidates' futures in forks of one model's trunk."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.cursor import Ahead, Cursor, keep_ahead
from entropy_sampler.engine.drafting import Drafter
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
    """The text and the candidate. It becomes the trunk if the candidate wins."""
    row: Row
    """The logits after the candidate."""
    text: bytes
    ahead: list[Ahead]
    """What has been decoded after the candidate: guesses, or the rest of its word."""
    followed: int = 0
    """How many of those belong to its word."""

    @property
    def last_row(self) -> Row:
        """The logits after as much of its word as has been followed."""
        return self.ahead[self.followed - 1].row if self.followed else self.row

    def follow(self, token: int) -> bool:
        """Goes on with its word, if that token has been decoded there."""
        if self.followed == len(self.ahead) or self.ahead[self.followed].token != token:
            return False
        self.followed += 1
        self.text += self.cursor.lane.model.vocab.piece(token)
        return True

    def end_of_word(self) -> Branch:
        """The branch in which to decode the word's next token."""
        self.branch.cut(len(self.ahead) - self.followed)
        del self.ahead[self.followed :]
        return self.branch

    def adopt(self) -> None:
        """A recurrent model cannot cut the word off again, and so decodes the candidate anew."""
        if self.cursor.runs_ahead:
            self.cursor.adopt(self.branch, self.row, self.ahead)
        elif self.branch.truncate(self.branch.length - len(self.ahead)):
            self.cursor.adopt(self.branch, self.row)
        else:
            self.release()

    def release(self) -> None:
        self.branch.release()


@dataclass(frozen=True, slots=True)
class LookAhead:
    cursor: Cursor
    settings: Settings
    width: int
    """The candidates in every round if `fork_width` is set, and otherwise the most."""
    max_length: int
    drafter: Drafter | None = None

    def find_winner(self, search: Search) -> Decoding[list[Fork]]:
        """Runs `search` to its end. The caller adopts or releases the winner's fork, if any."""
        winner = yield from self.answer(Query(search))
        return [winner] if winner else []

    def answer(self, query: Query, leader: Fork | None = None) -> Decoding[Fork | None]:
        """Measures what `query` asks for, and returns the fork of the candidate that leads.

        `leader` is what an earlier call returned for the same search. It is released if it loses.
        """
        with ExitStack() as leases:
            while query.first is not None:
                yield from self.cursor.prepare_to_fork()
                forks = yield from self._fork_round(query, leases, may_draft=leader is None)
                while forks:
                    leader, following = self._measure(query, forks, leader)
                    forks = yield from self._follow_words(query, following)
            leases.pop_all()  # Only the leader's is still held.
        return leader

    def _fork_round(
        self, query: Query, leases: ExitStack, *, may_draft: bool
    ) -> Decoding[list[Fork]]:
        """Decodes the next candidates, and guesses after the first. Their rows are still views."""
        cursor, piece = self.cursor, self.cursor.lane.model.vocab.piece
        candidates, known = query.search.candidates.tokens, cursor.ahead[:1]
        ending = b"".join(
            map(piece, cursor.trunk.tokens(cursor.length - 4)[: min(4, cursor.length)])
        )
        assert query.first is not None
        first = candidates.item(query.first)
        if known and known[0].token == first:  # It costs nothing, and may settle the draw alone.
            (index,), branch = query.next_round(1), cursor.trunk.fork()
            leases.callback(branch.release)
            text = ending + piece(first)
            return [Fork(index, cursor, branch, known[0].row, text, cursor.ahead[1:])]

        draft = self.drafter.offer([first]) if self.drafter and may_draft else None
        first_cost = (lambda width: draft.depth(width).seconds) if draft else None
        indices = query.next_round(self.width, self._costs(), first_cost)
        chains: list[Chain] = []
        for token in cursor.readable(candidates[indices].tolist()):
            chains.append((cursor.fork(), [token]))
            leases.callback(chains[-1][0].release)
        if self.drafter and draft:
            guesses = yield from self.drafter.guess(draft, len(indices))
            chains[0] = (chains[0][0], [first, *guesses])
        rows, forks = iter((yield Round(chains))), []
        for index, (branch, (token, *guesses)) in zip(indices, chains, strict=True):
            row, ahead = next(rows), keep_ahead(guesses, list(islice(rows, len(guesses))))
            forks.append(Fork(index, cursor, branch, row, ending + piece(token), ahead))
        return forks

    def _follow_words(
        self, query: Query, following: list[tuple[Fork, int]]
    ) -> Decoding[list[Fork]]:
        """Decodes the next token of each word whose candidate can still win."""
        forks: list[Fork] = []
        chains: list[Chain] = []
        for fork, token in following:
            if query.is_needed(fork.index):
                forks.append(fork)
                chains.append((fork.end_of_word(), [token]))
            else:
                fork.release()
        rows = (yield Round(chains)) if chains else []
        for fork, (_, (token,)), row in zip(forks, chains, rows, strict=True):
            fork.ahead += keep_ahead([token], [row])
            fork.follow(token)
        return forks

    def _costs(self) -> Sequence[float]:
        if self.settings.fork_width:
            return ()
        lane = self.cursor.lane
        costs = lane.costs_after(self.cursor.length) if self.drafter else lane.costs
        return costs_by_width(costs, self.width, lane.texts)

    def _measure(
        self, query: Query, forks: list[Fork], leader: Fork | None
    ) -> tuple[Fork | None, list[tuple[Fork, int]]]:
        """Returns the new leader, and the forks whose word goes on, each with its next token."""
        following = []
        for fork in forks:
            if not query.is_needed(fork.index):
                fork.release()
                continue
            if not fork.followed:
                fork.row = fork.row.copy()
            likeliest = self._rest_of_word(fork)
            measured = None if likeliest is None else query.reach_mid_word(fork.index)
            if measured is None:
                while likeliest is not None and fork.follow(likeliest):
                    likeliest = self._rest_of_word(fork)
                if likeliest is not None:
                    following.append((fork, likeliest))
                    continue
                measured = query.search.score.measure(fork.last_row)
            loser: Fork | None = fork
            if query.search.report(fork.index, measured):
                leader, loser = fork, leader
            if loser is not None:
                loser.release()
        return leader, following

    def _rest_of_word(self, fork: Fork) -> int | None:
        """The likeliest next token, if it goes on with the fork's word and may be followed."""
        room = min(self.settings.word_depth, self.max_length - self.cursor.length - 1)
        if fork.followed >= room:
            return None
        likeliest = int(fork.last_row.argmax())
        piece = self.cursor.lane.model.vocab.piece(likeliest)
        return likeliest if continues_word(fork.text, piece) else None
