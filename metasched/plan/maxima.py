"""A maximum that sums run online against, and the exponentials that they take relative to it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.compute.separation import LOWEST, exponent_of
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Access, Buffer, Expr, Var, accesses, constant, op, rewrite, walk
from metasched.ir.stmt import Body, Let, Store
from metasched.stages.epilogues import PlacedEpilogue
from metasched.stages.steps import Step

_LOG2_E = math.log2(math.e)


class RunningMaximum(NamedTuple):
    """Sums see it as finite until the last step, or terms of -∞ alone would give them NaN.

    With a `rate`, their exponents take one instruction, which leaves all terms of a step too large by the same factor.
    That depends only on the value that they see, so it is taken out whenever they are rescaled, and at the end.
    """

    exact: Buffer
    drop: Buffer  # what they saw before, less what they see now
    rate: float | None

    def start(self, seen: Access) -> Body:
        return Store(self.exact.at(*seen.indices), constant(-math.inf, FLOAT32)), Store(seen, LOWEST)

    def step(self, seen: Access, of_tile: Access, is_last: Expr) -> Body:
        exact, new = self.exact.at(*seen.indices), Var("seen", FLOAT32)
        drop = self._in_own_units(self._gap(seen, new) - self._gap(seen, seen)) if self.rate else seen - new
        return (
            Store(exact, op("max", exact, of_tile)),
            Let(new, op("select", is_last, exact, op("max", exact, LOWEST))),
            Store(self.drop.at(*seen.indices), drop),
            Store(seen, new),
        )

    def end(self, seen: Access) -> Body:
        finite = op("max", seen, LOWEST)
        return (Store(self.drop.at(*seen.indices), self._in_own_units(op("neg", self._gap(finite, finite)))),)

    def _gap(self, value: Expr, most: Expr) -> Expr:
        assert self.rate
        return op("scaled_gap", value, most, constant(self.rate * _LOG2_E, FLOAT32))

    def _in_own_units(self, gap: Expr) -> Expr:
        assert self.rate
        return gap * constant(1 / (self.rate * _LOG2_E), FLOAT32)


def quick_rate(maximum: Step, steps: Sequence[Step]) -> float | None:
    """c, if a tile on tensor cores uses the maximum only in exp(c · (x - maximum)), and that only in online sums.

    The largest such weight is about 1, so those under 2⁻¹²⁶ can be dropped.
    """
    assert maximum.epilogue
    root, element = maximum.member.root, maximum.epilogue.registers[0]
    made, rates = {maximum.nest.buffer}, set[float]()
    for step in steps if root.buffer.scope == "fragment" else ():
        definition = step.nest.definition
        is_own = step.epilogue and step.member.root is root
        if made.isdisjoint(definition.reads) or (step.epilogue and is_own and is_for_rows(step.epilogue, element)):
            continue
        if step.epilogue and not is_own and made.isdisjoint(definition.reads - {maximum.nest.buffer}):
            continue
        if not (step.nest.is_online if definition.reducer else step.nest.buffer not in step.member.results):
            return None
        made.update(() if definition.reducer else definition.buffers)
        if maximum.nest.buffer in definition.reads:
            if not (step.epilogue and is_own):
                return None
            (value,) = step.epilogue.values
            found = [exponent for node in walk(value) if (exponent := exponent_of(node, element))]
            if len(found) != sum(node == element for node in walk(value)):
                return None
            rates.update(rate for _, rate in found)
    is_usual = len(rates) == 1 and 2**-60 < min(rates) < 2**60
    return rates.pop() if is_usual else None


def is_for_rows(epilogue: PlacedEpilogue, maximum: Access) -> bool:
    """Whether it has no more elements to work on than the maximum."""
    return not epilogue.reduce_axes and set(epilogue.axes) <= set(maximum.indices)


def with_quick_weights(value: Expr, maximum: Access, is_running: bool) -> Expr:
    """Only against a `RunningMaximum` may they be off by a common factor."""

    def quick(node: Expr) -> Expr | None:
        if not (found := exponent_of(node, maximum)):
            return None
        term, scale = found[0], constant(found[1] * _LOG2_E, FLOAT32)
        return op("exp2", op("scaled_gap", term, maximum, scale) if is_running else (term - maximum) * scale)

    return rewrite(value, quick) if maximum in accesses(value) else value
