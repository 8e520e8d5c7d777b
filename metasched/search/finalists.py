"""The candidates that may still win: the fastest few, and the best of each origin."""

from collections.abc import Iterable
from typing import NamedTuple

from metasched.codegen.source import Binary
from metasched.database import Winner
from metasched.schedule.trace import Trace

_FINALISTS, _MARGIN = 6, 1.15


class Finalist(NamedTuple):
    latency_us: float
    trace: Trace
    binary: Binary

    @property
    def winner(self) -> Winner:
        return Winner(self.trace, self.latency_us, self.binary.source, self.trace.origin)


def shortlist(candidates: Iterable[Finalist]) -> list[Finalist]:
    """The fastest first."""
    ranked = _ranked(candidates)
    return ranked[:_FINALISTS] + [each for each in champions(ranked) if each in ranked[_FINALISTS:]]


def champions(candidates: Iterable[Finalist]) -> list[Finalist]:
    """The best of each origin, the fastest first."""
    best: dict[str, Finalist] = {}
    for finalist in _ranked(candidates):
        best.setdefault(finalist.trace.origin, finalist)
    return list(best.values())


def worth_racing(finalists: list[Finalist]) -> list[Finalist]:
    most_us, best = finalists[0].latency_us * _MARGIN, champions(finalists)
    return [each for each in finalists if each.latency_us <= most_us or each in best]


def _ranked(candidates: Iterable[Finalist]) -> list[Finalist]:
    return sorted(candidates, key=lambda each: each.latency_us)
