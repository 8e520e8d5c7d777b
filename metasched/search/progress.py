"""How far a workload's search has come."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

INTERRUPTED = "interrupted"


@dataclass
class Progress:
    started: float
    earlier_trials: int = 0  # those in the database that this run did not make
    trials: int = 0  # of this run
    best_us: float | None = None
    failures: Counter[str] = field(default_factory=Counter)
    stopped_because: str = ""
    is_stored: bool = True  # whether the database has all that was found
    unbuilt: Counter[str] = field(default_factory=Counter)  # the candidates of each library that are not yet built

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def account(self) -> dict[str, float]:
        """As commands print it."""
        return {"trials": self.trials, "failed": self.failures.total(), "seconds": round(self.seconds, 3)}

    @staticmethod
    def total(parts: Sequence["Progress"]) -> "Progress":
        """The last of them, with the counts of all."""
        return replace(
            parts[-1],
            earlier_trials=sum(part.earlier_trials for part in parts),
            trials=sum(part.trials for part in parts),
            failures=sum((part.failures for part in parts), Counter()),
            is_stored=all(part.is_stored for part in parts),
            unbuilt=sum((part.unbuilt for part in parts), Counter()),
        )
