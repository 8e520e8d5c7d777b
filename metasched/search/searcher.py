"""The part of a search that chooses candidates. It takes orders and gives batches, so it can be in any process."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from metasched.schedule.trace import Trace
from metasched.search.interfaces import Candidate, Strategy
from metasched.search.sampler import Sampler


class SearchSpace(NamedTuple):
    sampler: Sampler
    strategy: Strategy
    vendor_candidates: Iterable[
        Trace
    ] = ()  # candidates that call a library: few, so each is measured, but slow to build


class Opening(NamedTuple):
    """What starts a searcher. It is answered with the vendor candidates, if those are wanted."""

    make_space: Callable[[], SearchSpace]
    suggestions: Sequence[Trace]  # what has won for other workloads
    wants_vendor_candidates: bool


class Order(NamedTuple):
    wanted: int
    times: Sequence[tuple[str, float | None]]  # of traces as JSON, since the last order; None for a failure


class Proposal(NamedTuple):
    trace: Trace
    sketch: str  # its name


class Batch(NamedTuple):
    proposals: list[Proposal]  # none, once the space is exhausted
    rejections: Counter[str]  # why candidates did not fit, so far


class Searchers:
    """One for each workload, by its key."""

    def __init__(self) -> None:
        self._spaces: dict[str, tuple[SearchSpace, dict[str, Candidate]]] = {}  # with the candidates that await times

    def search(self, key: str, request: Opening | Order | None) -> list[Trace] | Batch | None:
        """None ends a search, and is the answer for one that is not here."""
        if isinstance(request, Opening):
            self._spaces[key] = (space := request.make_space()), {}
            space.strategy.suggest(request.suggestions)
            return list(space.vendor_candidates) if request.wants_vendor_candidates else []
        if request is None or key not in self._spaces:
            self._spaces.pop(key, None)
            return None
        (sampler, strategy, _), awaited = self._spaces[key]
        for text, latency_us in request.times:
            if candidate := awaited.pop(text, None) or sampler.recognise(Trace.from_json(text)):
                strategy.observe(candidate, latency_us)
        traced = [(candidate.trace, candidate) for candidate in strategy.propose(request.wanted)]
        awaited |= {trace.to_json(): candidate for trace, candidate in traced}
        return Batch([Proposal(trace, candidate.sketch.name) for trace, candidate in traced], sampler.rejections)
