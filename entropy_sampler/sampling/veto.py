"""A search in which a scout measures H, and the writer may overrule it."""

from collections.abc import Iterator

from entropy_sampler.sampling.search import Search


def scouted_turns(search: Search, veto: float) -> Iterator[Search]:
    """Run each to its end: `search` on the scout, any other on the writer. `search` has the draw.

    The writer measures the scout's pick, whose row it needs anyway. It then measures each rival
    that would take the lead if its H were `veto` times the scout's.
    """
    yield search
    if not veto or not search.entropies:
        return
    check = search.second_opinion()
    check.force(search.winner)
    yield check
    for index in check.by_bound:
        if not check.would_lead(index, veto):  # No H is above 1.
            break
        if index not in search.entropies:
            search.force(index)
            yield search
        if index not in check.entropies and check.would_lead(index, veto * search.entropies[index]):
            check.force(index)
            yield check
    search.winner = check.winner
    search.entropies |= check.entropies
