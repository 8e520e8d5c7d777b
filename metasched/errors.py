"""Every error that metasched raises on purpose. A message names the cause and, if it can, the remedy."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of all metasched errors."""


class DefinitionError(Error):
    """A compute definition or an operator's parameters are not valid."""


class ScheduleError(Error):
    """A schedule primitive, a trace or a decision cannot be applied."""


class Rejection(ScheduleError):
    """A schedule does not fit its target. `reason` holds no figures, so that rejections can be counted."""

    kernel: int = 0  # how many kernels come before the one that does not fit

    def __init__(self, reason: str, detail: str = "", room: float = 1) -> None:
        """`room` is the share of its shared memory that there is room for."""
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason, self.room = reason, room


class Mismatch(ScheduleError):
    """A library's kernel, or a copy engine, does not do what some stages do."""


class ParseError(Error):
    """Text is not a valid program or definition."""


class ProgramError(Error):
    """A program is malformed, or could not be right on its target."""


class TargetError(Error):
    """The target is unknown, or this machine lacks what it needs."""


class LibraryUnavailable(TargetError):
    """This machine lacks what it takes to build or to call a library."""


class BuildError(Error):
    """A program could not be lowered or compiled."""


class ArgumentError(Error):
    """A function or a kernel was called with the wrong arguments."""


class NoDerivative(Error, RuntimeError):
    """A gradient or a tangent is asked of what has none. It is a RuntimeError too, as autograd's own errors are."""


class DatabaseError(Error):
    """A database cannot be used, or does not hold what was asked for."""


class TuningError(Error):
    """A search ended without a correct kernel."""


class TuningWarning(UserWarning):
    """Something that a user should know, which did not stop the work."""


def unknown(kind: str, given: object, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones."""
    names = list(known)
    close = difflib.get_close_matches(str(given), names, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return f"unknown {kind} {given!r}; {hint}choose from {', '.join(names)}"
