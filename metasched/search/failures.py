"""Counts the failures of one workload's candidates, and tells the user of those that matter."""

import warnings
from collections import Counter

from metasched.compute.workload import Workload
from metasched.errors import TuningWarning
from metasched.search.interfaces import Failure, FailureKind
from metasched.search.progress import Progress


class Failures:
    def __init__(self, workload: Workload, progress: Progress) -> None:
        self._workload, self._progress = workload, progress
        self._last, self._said = "", set[str]()

    def note(self, failure: Failure, which: str) -> None:
        self._progress.failures[failure.kind] += 1
        self._last = f"{failure.kind}: {failure.detail}"
        if self._progress.failures[failure.kind] > 1:
            return
        if failure.kind is FailureKind.WRONG:
            warn(
                f"compiler fault: a candidate ({which}) for {self._workload} gave a wrong result"
                f" ({failure.detail}) and was rejected; please report this, with its trace from the database"
            )
        elif failure.kind is FailureKind.LOST:
            warn(f"a candidate for {self._workload} was given up after several tries: {failure.detail}")

    def note_blameless(self, failure: Failure, which: str) -> None:
        if failure.kind is FailureKind.LOST:
            self.note(failure, which)
        elif failure.kind is FailureKind.UNAVAILABLE and failure.detail not in self._said:
            self._said.add(failure.detail)
            warn(f"{failure.detail}. Tuning goes on without it")

    @property
    def summary(self) -> str:
        """Empty if there were none."""
        if self._progress.failures:
            return f"{counted(self._progress.failures)}. The last was {self._last}"
        return "; ".join(sorted(self._said))


def counted(reasons: Counter[str]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in reasons.most_common(4))


def warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=2)
