"""Results that stay in registers, for the other members of a kernel."""

from collections.abc import Mapping
from typing import NamedTuple

from metasched.ir.expr import ZERO, Access, Buffer, Expr, Var, ravel
from metasched.plan.counters import Counters, axis_value
from metasched.stages.masks import Masks
from metasched.stages.sharing import paired_axes
from metasched.stages.state import Digit, Loop
from metasched.stages.steps import Step
from metasched.stages.tree import KernelTree


class Kept(NamedTuple):
    storage: Buffer
    producer: Step
    digits: list[list[Digit]]  # of each spatial axis of its member, those along which it has elements

    def at(self, values: Mapping[Var, Expr]) -> Access:
        """The element for these values of the producer's axes."""
        counts = ([values.get(d.axis, ZERO) // d.stride % d.extent for d in ds] for ds in self.digits)
        return self.storage.at(*(ravel(each, [d.extent for d in ds]) for each, ds in zip(counts, self.digits)))

    def read_by(self, reader: KernelTree, read: Access, counters: Counters) -> Access:
        pairs = paired_axes(self.producer, reader, read) or {}
        return self.at({theirs: axis_value(own, counters, counters) for theirs, own in pairs.items()})


class Shared(NamedTuple):
    """What the members of a kernel offer each other, by the buffers of their definitions, and where masks are."""

    kept: dict[Buffer, Kept]  # results
    drops: dict[Buffer, Kept]  # by how much each running maximum has just fallen
    late_drops: set[Buffer]  # the maxima that fall once more after their loop
    tiles: dict[Buffer, Buffer]
    masks: Masks
    last_steps: dict[Loop, Expr]  # of the loops that have masks
