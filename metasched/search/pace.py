"""How fast machines choose, build and measure, and so how far each may run ahead of the next."""

import statistics
import time
from collections import deque

_REMEMBERED, _FEWEST, _MOST_ENDS = 32, 8, 256
_CATCH_UP_SECONDS, _MOST_ROUNDS = 4.0, 12


class Pace:
    def __init__(self) -> None:
        self.build_seconds, self.run_seconds = deque[float](maxlen=_REMEMBERED), deque[float](maxlen=_REMEMBERED)
        self.search_seconds = deque[float](maxlen=_FEWEST)  # from an order to its batch
        self.run_ends = deque[float](maxlen=_MOST_ENDS)

    @property
    def thinking_seconds(self) -> float:
        return statistics.median(list(self.search_seconds) or [0])

    @property
    def runs_per_second(self) -> float:
        ends = list(self.run_ends)
        return len(ends) / (time.monotonic() - ends[0]) if len(ends) >= _FEWEST else 0

    def backlog(self, slots: int, stations: int) -> int:
        """The binaries that stations could soon catch up with, while builds go on. Zero if building is the quicker.

        So much may pile up while a station replaces a runner, or waits out an endless kernel.
        """
        if min(len(self.build_seconds), len(self.run_seconds)) < _FEWEST:
            return 0
        build, run = (max(statistics.median(each), 1e-6) for each in (self.build_seconds, self.run_seconds))
        return int(min(max(0, stations / run - slots / build) * _CATCH_UP_SECONDS, slots * _MOST_ROUNDS))
