"""Whether a machine should be given work, judged by how its last jobs went."""

import time

from metasched.errors import Error, TuningError
from metasched.search.interfaces import Failure, FailureKind

_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.25, 60.0
_HOPELESS_STRIKES = 6


class Health:
    """A machine that fails rests, each time twice as long. One success clears its name."""

    def __init__(self) -> None:
        self._strikes, self._rests_until = 0, 0.0
        self.verdict: Error | None = None  # why it is not worth waiting for

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def note(self, result: object) -> bool:
        """Takes the result of a job, and gives whether the machine failed at it."""
        if isinstance(result, Error):  # no compiler, say: that does not pass by itself
            self.verdict, self._rests_until = result, time.monotonic() + _LONGEST_REST_SECONDS
            return True
        if not (isinstance(result, Failure) and result.kind is FailureKind.LOST):
            self._strikes, self.verdict = 0, None
            return False
        if not self.is_resting:  # jobs that fail together are one strike
            self._rests_until = time.monotonic() + min(_FIRST_REST_SECONDS * 2**self._strikes, _LONGEST_REST_SECONDS)
            self._strikes += 1
        if self._strikes >= _HOPELESS_STRIKES:
            self.verdict = TuningError(f"the machine keeps failing: {result.detail}")
        return True
