"""A search in which a scout measures H, and the writer may overrule it."""

from collections.abc import Iterator

from entropy_sampler.sampling.query import Query
from entropy_sampler.sampling.search import Search


def scouted_queries(search: Search, veto: float) -> Iterator[Query]:
    """Answer each before taking the next: those of `search` by the scout, others by the writer.

    The writer measures the scout's pick, whose row it needs anyway. It then measures each rival
    that would take the lead if its H were `veto` times the scout's. `search` ends with the draw.
    """
    yield Query(search)
    if not veto or not search.measured:
        return
    check = search.restarted()
    yield Query(check, only=search.winner, word_scores=search.measured)
    for index in check.by_bound:
        if not check.would_lead(index, veto):  # No H is above 1.
            break
        if index not in search.measured:
            yield Query(search, only=index)
        if index not in check.measured and check.would_lead(index, veto * search.measured[index]):
            yield Query(check, only=index, word_scores=search.measured)
    search.winner = check.winner
    search.measured |= check.measured
