"""Look-ahead in which a small model, the scout, measures H in the writer's place."""

from dataclasses import dataclass

from entropy_sampler.engine.lookahead import Fork, LookAhead
from entropy_sampler.engine.work import Decoding
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.veto import scouted_queries


@dataclass(frozen=True)
class ScoutedLookAhead:
    """After the prompt, the scout reads the text only when it has something to measure."""

    scout: LookAhead
    writer: LookAhead

    def find_winner(self, search: Search) -> Decoding[list[Fork]]:
        """Runs `search` to its end, and returns the winner's fork in each model that has one."""
        if not search.by_bound:
            return []
        yield from self.scout.cursor.sync()
        scouts: Fork | None = None
        writers: Fork | None = None
        try:
            for query in scouted_queries(search, self.scout.settings.scout_veto):
                if query.search is search:
                    scouts = yield from self.scout.answer(query, scouts)
                else:
                    writers = yield from self.writer.answer(query, writers)
        except BaseException:
            for fork in filter(None, (scouts, writers)):
                fork.release()
            raise
        if scouts is not None and scouts.index != search.winner:
            scouts.release()
            scouts = None
        return [fork for fork in (scouts, writers) if fork]
