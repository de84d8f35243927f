"""Measures the future entropy of candidates, by decoding each in a fork of the main sequence."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.cursor import Ahead, Cursor, keep_ahead
from entropy_sampler.engine.drafting import Drafter
from entropy_sampler.engine.kv_cache import KvSequence
from entropy_sampler.engine.plan import Plan
from entropy_sampler.engine.steering import Steering
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Chain, Decode, Decoding, batched
from entropy_sampler.sampling.fork_width import costs_by_width
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.search import Search
from entropy_sampler.text.words import continues_word


@dataclass(slots=True)
class Fork:
    """A candidate that has been decoded after the transcript."""

    index: int
    cursor: Cursor
    sequence: KvSequence
    """The transcript and the candidate. It becomes the main sequence if the candidate wins."""
    row: Row
    """The logits after the candidate."""
    text: bytes
    ahead: list[Ahead]
    """What has been decoded after the candidate: draft tokens, or its likeliest path."""
    followed: int = 0
    """How many of `ahead` are on the candidate's likeliest path."""
    scores: list[float] = field(default_factory=list)
    """H at the end of the candidate's word, and after each further token up to `depth`."""

    @property
    def last_row(self) -> Row:
        """The logits after the tokens that have been followed."""
        return self.ahead[self.followed - 1].row if self.followed else self.row

    def follow(self, token: int) -> bool:
        """Extends the path with `token`. Returns False if that has not been decoded here."""
        if self.followed == len(self.ahead) or self.ahead[self.followed].token != token:
            return False
        self.followed += 1
        self.text += self.cursor.runner.model.vocab.piece(token)
        return True

    def end_of_path(self) -> KvSequence:
        """The sequence in which to decode the path's next token."""
        self.sequence.cut(len(self.ahead) - self.followed)
        del self.ahead[self.followed :]
        return self.sequence

    def adopt(self) -> None:
        """Makes this the main sequence.

        A recurrent model cannot remove the path, so it decodes the winner again.
        """
        if self.cursor.runs_ahead:
            self.cursor.adopt(self.sequence, self.row, self.ahead)
        elif self.sequence.truncate(self.sequence.length - len(self.ahead)):
            self.cursor.adopt(self.sequence, self.row)
        else:
            self.release()

    def release(self) -> None:
        self.sequence.release()


@dataclass(frozen=True, slots=True)
class LookAhead:
    cursor: Cursor
    transcript: Transcript
    settings: Settings
    plan: Plan
    steering: Steering
    drafter: Drafter | None

    def find_winner(self, search: Search) -> Decoding[Fork | None]:
        """Runs `search` to its end. The caller adopts or releases the winner's fork, if any."""
        best: Fork | None = None
        with ExitStack() as leases:
            while search.next_needed is not None:
                yield from self.cursor.prepare_to_fork()
                forks = yield from self._decode_candidates(search, leases, is_first=best is None)
                while forks:
                    best, unfinished = self._measure(search, forks, best)
                    forks = yield from self._follow_paths(search, unfinished)
            leases.pop_all()  # Only the winner's sequence is still leased.
        return best

    def _decode_candidates(
        self, search: Search, leases: ExitStack, *, is_first: bool
    ) -> Decoding[list[Fork]]:
        """Decodes the next few candidates. The first decode also has the draft and contrasts."""
        cursor, piece = self.cursor, self.cursor.runner.model.vocab.piece
        recent = cursor.sequence.tokens(cursor.length - 4)[: min(4, cursor.length)]
        ending = b"".join(map(piece, recent))
        assert search.next_needed is not None
        first = search.candidates.tokens.item(search.next_needed)
        if cursor.ahead and cursor.ahead[0].token == first:  # Its logits are already there.
            (index,), sequence = search.take_next(1), cursor.sequence.fork()
            leases.callback(sequence.release)
            text = ending + piece(first)
            return [Fork(index, cursor, sequence, cursor.ahead[0].row, text, cursor.ahead[1:])]

        source = self.drafter.best_source([first]) if self.drafter and is_first else None
        first_cost = (lambda width: source.best_length(width).seconds) if source else None
        indices = search.take_next(self.plan.fork_width, self._costs(), first_cost)
        draft = (yield from self.drafter.propose(source, len(indices))) if self.drafter else []
        chains: list[Chain] = []
        for token in search.candidates.tokens[indices].tolist():
            chains.append((cursor.fork(), [token] if chains else [token, *draft]))
            leases.callback(chains[-1][0].release)
        forks: list[Fork] = []

        def decode_forks() -> Decoding[None]:
            rows = iter((yield Decode(chains)))
            for index, (sequence, (token, *rest)) in zip(indices, chains, strict=True):
                row, ahead = next(rows), keep_ahead(rest, list(islice(rows, len(rest))))
                forks.append(Fork(index, cursor, sequence, row, ending + piece(token), ahead))

        contrasts = self.steering.active_contrasts if is_first else []
        followers = [contrast.decode_ahead(chains[0][1]) for contrast in contrasts]
        yield from batched([*followers, decode_forks()])
        return forks

    def _follow_paths(
        self, search: Search, unfinished: list[tuple[Fork, int]]
    ) -> Decoding[list[Fork]]:
        """Decodes the next token of each path whose candidate can still win."""
        forks: list[Fork] = []
        chains: list[Chain] = []
        for fork, token in unfinished:
            if search.is_needed(fork.index):
                forks.append(fork)
                chains.append((fork.end_of_path(), [token]))
            else:
                fork.release()
        rows = (yield Decode(chains)) if chains else []
        for fork, (_, (token,)), row in zip(forks, chains, rows, strict=True):
            fork.ahead += keep_ahead([token], [row])
            fork.follow(token)
        return forks

    def _costs(self) -> Sequence[float]:
        if self.settings.fork_width:
            return ()
        runner = self.cursor.runner
        costs = runner.costs_after(self.cursor.length) if self.drafter else runner.costs
        return costs_by_width(costs, self.plan.fork_width, runner.running)

    def _measure(
        self, search: Search, forks: list[Fork], best: Fork | None
    ) -> tuple[Fork | None, list[tuple[Fork, int]]]:
        """Returns the best fork so far, and those whose path goes on, each with its next token."""
        unfinished = []
        for fork in forks:
            if not search.is_needed(fork.index):
                fork.release()
                continue
            likeliest = self._advance(search, fork)
            while likeliest is not None and fork.follow(likeliest):
                likeliest = self._advance(search, fork)
            if likeliest is not None:
                unfinished.append((fork, likeliest))
                continue
            loser: Fork | None = fork
            if search.report(fork.index, fmean(fork.scores)):
                best, loser = fork, best
            if loser is not None:
                loser.release()
        for kept in [best, *(fork for fork, _ in unfinished)]:
            if kept and not kept.row.flags.owndata:  # The next decode would overwrite it.
                kept.row = kept.row.copy()
        return best, unfinished

    def _advance(self, search: Search, fork: Fork) -> int | None:
        """Measures H once the candidate's word is whole. Returns the token to follow, if any."""
        settings, runner = self.settings, self.cursor.runner
        vocab = runner.model.vocab
        has_room = self.cursor.length + fork.followed + 1 < runner.max_length
        if has_room and not fork.scores and fork.followed < settings.word_depth:
            likeliest = int(fork.last_row.argmax())
            if continues_word(fork.text, vocab.piece(likeliest)):
                return likeliest
        path = [search.candidates.tokens.item(fork.index)]
        path += [each.token for each in fork.ahead[: fork.followed]]
        fork.scores.append(search.score.measure(fork.last_row, path, self.transcript.tokens))
        if not has_room or len(fork.scores) == settings.depth:
            return None
        likeliest = int(fork.last_row.argmax())
        return None if likeliest in vocab.end_tokens else likeliest
