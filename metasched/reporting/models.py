"""The page about a model's graph: where its time goes, and what was left to PyTorch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from metasched.reporting.markup import Content, document, table, tag
from metasched.units import duration
from metasched.vendor import ORIGINS
from metasched.version import VERSION

_PYTORCH = "pytorch"


class PieceTimes(NamedTuple):
    """A distinct piece. Times are of one use."""

    name: str
    uses: int
    origin: str  # of its slowest kernel
    latency_us: float  # as it was tuned, with its inputs not in cache
    floor_us: float
    trial_us: float | None  # the next two are from the same race. None if it had none
    pytorch_us: float | None  # of the calls that it replaces, on the device
    pytorch_host_us: float | None
    is_taken: bool

    @property
    def total_us(self) -> float:
        """Of all its uses, by whatever runs them."""
        return self.uses * (self.latency_us if self.is_taken else self.pytorch_us or 0)


def model_page(title: str, device: str, pieces: Sequence[PieceTimes], left: Mapping[str, int]) -> str:
    ranked, total_us = sorted(pieces, key=lambda each: -each.total_us), sum(each.total_us for each in pieces)
    taken = [each for each in pieces if each.is_taken]
    floor_us, uses = sum(each.uses * each.floor_us for each in taken), sum(each.uses for each in taken)
    own_us, origins = sum(each.total_us for each in taken), (*ORIGINS, _PYTORCH)
    summary = f"{len(taken)} pieces, used {uses:,} times, take {duration(own_us)} one by one."
    return document(
        f"metasched: {title}",
        tag("h1", title.capitalize()),
        tag("p", f"On {device}, by metasched {VERSION}" if device else f"By metasched {VERSION}", kind="quiet"),
        tag("p", f"{summary} Their floors add up to {duration(floor_us)}." if taken else "No piece was taken."),
        tag("section", tag("h2", "Where the time goes"), *_times(ranked, total_us, origins)) if pieces else None,
        tag("section", tag("h2", "Left to PyTorch"), _left(left)),
    )


def _times(pieces: Sequence[PieceTimes], total_us: float, origins: Sequence[str]) -> list[Element]:
    def row(piece: PieceTimes) -> list[Content]:
        width, origin = piece.total_us / (pieces[0].total_us or 1), piece.origin if piece.is_taken else _PYTORCH
        return [
            piece.name.replace("+", " + "),
            f"{piece.uses:,}",
            tag("div", kind=f"bar {origin}", style=f"width:{width:.1%}", title=origin),
            f"{piece.total_us / (total_us or 1):.1%}",
            duration(piece.latency_us),
            f"{piece.floor_us / piece.latency_us:.0%}",
            *(duration(us) if us else "" for us in (piece.pytorch_us, piece.pytorch_host_us)[: 1 + has_host]),
            f"{piece.pytorch_us / piece.trial_us:.2f}×" if piece.pytorch_us and piece.trial_us else "",
        ]

    has_host = any(piece.pytorch_us != piece.pytorch_host_us for piece in pieces)
    heads = "piece", "uses", "", "share", "time", "of the floor", "PyTorch", *["its host"] * has_host, "speed"
    notes = (
        "A time is of one use, as it was tuned. The floor is an estimate: its arithmetic at the peak rate, masked or"
        " not, or on a GPU its bytes at memory's. PyTorch's times and the speed against it are from the piece's trial,"
        " in which inputs may stay in cache. On a GPU, pieces overlap, so the whole can be faster than the sum."
    )
    keys = tag("p", *(tag("span", origin, kind=f"key {origin}") for origin in origins))
    return [table(heads, map(row, pieces), "pieces"), keys, tag("p", notes, kind="quiet")]


def _left(left: Mapping[str, int]) -> Element:
    def row(call: str, count: int) -> list[Content]:
        name, _, reason = call.partition(" (")
        return [name, f"{count:,}", reason.removesuffix(")") or "no piece takes it"]

    return (
        table(("call", "count", "why"), (row(*each) for each in left.items()), "left") if left else tag("p", "Nothing.")
    )
