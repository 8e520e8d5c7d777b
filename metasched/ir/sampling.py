"""Follows a program's integers through many of its iterations at once, without running it.

What holds at a sampled point is certain, so a fault that is found this way is a real one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metasched.ir.evaluate import Points, evaluate
from metasched.ir.expr import Expr, Op, Var, op, variables
from metasched.ir.stmt import Block, Body, For, If, Init, Let, Stmt, While

_POINTS = 512


class Visit(NamedTuple):
    """The sampled iterations at one place in a program."""

    known: dict[Var, Points]
    reached: Points  # which of the points surely get here

    def where(self, condition: Expr, holds: bool = True) -> "Visit":
        value = evaluate(condition, self.known)
        return Visit(self.known, self.reached & (False if value is None else value == holds))

    def example(self, faulty: Points, *about: Expr) -> str | None:
        """The variables of `about` at a point where there is a fault, if there is one."""
        if not (faulty := self.reached & faulty).any():
            return None
        values = {var.name: self.known[var][faulty.argmax()] for var in variables(*about) if var in self.known}
        return " when " + ", ".join(f"{name} = {value}" for name, value in values.items()) if values else ""


def visits(body: Body) -> Iterator[tuple[Stmt, Visit]]:
    """Every statement, parents first. The first and last iterations of loops are favoured, as faults are there."""
    rng, known = np.random.default_rng(0), dict[Var, Points]()
    to_last, to_first = rng.dirichlet((1, 1, 1), _POINTS).T[:2]
    to_last[:2], to_first[:2] = (1, 0), (0, 1)

    def enter(loop: For, visit: Visit) -> Visit:
        extent, draw = evaluate(loop.extent, known), rng.random(_POINTS)
        if extent is None:
            return Visit(known, visit.reached & False)
        last = np.broadcast_to(np.maximum(extent, 1) - 1, _POINTS)
        anywhere = rng.integers(0, last, endpoint=True)
        known[loop.var] = np.where(draw < to_last, last, np.where(draw >= 1 - to_first, 0, anywhere))
        return Visit(known, visit.reached & (extent > 0))

    def each(body: Body, visit: Visit) -> Iterator[tuple[Stmt, Visit]]:
        for stmt in body:
            yield stmt, visit
            match stmt:
                case Let() if (value := evaluate(stmt.value, known)) is not None:
                    known[stmt.var] = np.broadcast_to(value, _POINTS)
                case For():
                    yield from each(stmt.body, enter(stmt, visit))
                case While(condition=condition) | If(condition=condition) | Block(predicate=condition):
                    yield from each(stmt.body, visit.where(condition))
                    yield from each(stmt.orelse, visit.where(condition, False)) if isinstance(stmt, If) else ()
                case Init():
                    inside = visit
                    for counter in stmt.counters:
                        inside = inside.where(op("eq", counter, 0))
                    yield from each(stmt.body, inside)

    return each(body, Visit(known, np.ones(_POINTS, bool)))


def evaluated_nodes(expr: Expr, visit: Visit) -> Iterator[tuple[Expr, Visit]]:
    """Every node of `expr`, with the points at which it is surely evaluated."""
    pending = [(expr, visit)]
    while pending:
        node, here = pending.pop()
        yield node, here
        if isinstance(node, Op) and node.name in ("select", "and", "or"):
            test, second, *third = node.args
            pending += [(test, here), (second, here.where(test, node.name != "or"))]
            pending += [(other, here.where(test, False)) for other in third]
        else:
            pending += [(child, here) for child in node.children]
