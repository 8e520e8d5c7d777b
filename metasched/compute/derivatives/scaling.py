"""How stages respond if a statistic of each row is shifted or scaled. A softmax's gradient gets cheap by this."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from metasched.compute.definition import Definition
from metasched.errors import Mismatch
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, Var, accesses, is_zero, substitute, variables
from metasched.ir.simplify import simplify


class Response(NamedTuple):
    """With a number t for each element of the statistic, a value gains rate · t, or is multiplied by exp(rate · t)."""

    is_factor: bool
    rate: float
    place: tuple[Expr, ...]  # of that element

    def times(self, scale: float) -> "Response":
        return self._replace(rate=self.rate * scale)


Responses = Mapping[Buffer, Response | Mismatch]  # of the stages that change at all


def responses(statistic: Definition, is_factor: bool, readers: Iterable[Definition]) -> Responses:
    """`readers` has producers first. A stage that changes in any other way has a `Mismatch`."""
    found: dict[Buffer, Response | Mismatch] = {statistic.buffer: Response(is_factor, 1, statistic.indices)}
    stages = {statistic.buffer: statistic}
    for stage in readers:
        if stage.buffer is statistic.buffer or stage.reads.isdisjoint(found):
            continue
        found |= dict.fromkeys(stage.buffers, Mismatch(f"{stage.buffer.name} changes"))
        stages[stage.buffer] = stage
        with suppress(Mismatch):
            if response := _Stage(stage, found, stages).response():
                found[stage.buffer] = response
            else:
                del found[stage.buffer]
    return found


def finite_case(expr: Expr) -> Expr:
    """Without a choice that only takes care of infinities."""
    match expr:
        case Op("select", (Op("eq", (_, Const(bound))), _, other)) if math.isinf(bound):
            return finite_case(other)
    return expr


class _Stage:
    def __init__(self, stage: Definition, found: Responses, stages: Mapping[Buffer, Definition]) -> None:
        self._stage, self._found, self._stages = stage, found, stages

    def response(self) -> Response | None:
        stage = self._stage
        if not (each := self._of(stage.body)) or not stage.reducer:
            return each
        is_kept = stage.reducer_name in ("max", "min") or (stage.reducer_name == "sum" and each.is_factor)
        if not (is_kept and set(stage.reduce_axes).isdisjoint(variables(*each.place))):
            raise Mismatch("its terms change in different ways")
        return each

    def _of(self, expr: Expr) -> Response | None:
        if all(read.buffer not in self._found for read in accesses(expr)):
            return None
        match expr:
            case Access(buffer, indices) if isinstance(own := self._found.get(buffer), Response):
                at = dict[Var, Expr](zip(self._stages[buffer].spatial_axes, indices))
                return own._replace(place=tuple(simplify(substitute(x, at), self._stage.ranges) for x in own.place))
            case Op("select", (test, *_)) if not self._is_steady(test) and finite_case(expr) is not expr:
                return self._of(finite_case(expr))
            case Op("select", (test, taken, other)) if self._is_steady(test):
                return self._of_choice(taken, other)
            case Op("cast", (inner,)) if expr.dtype.is_float:
                return self._of(inner)
            case Op(name, args) if expr.dtype.is_float:
                return _applied(name, args, list(map(self._of, args)))
        raise Mismatch("it is no arithmetic on floats")

    def _is_steady(self, test: Expr) -> bool:
        return all(read.buffer not in self._found for read in accesses(test))

    def _of_choice(self, *branches: Expr) -> Response | None:
        """Zero is the same at any scale, and an infinity after any shift."""
        first, second = map(self._of, branches)
        for own, other in (first, branches[1]), (second, branches[0]):
            if own and isinstance(other, Const) and (math.isinf(other.value) or (own.is_factor and is_zero(other))):
                return own
        if first != second:
            raise Mismatch("its branches change in different ways")
        return first


def _applied(name: str, args: tuple[Expr, ...], parts: list[Response | None]) -> Response | None:
    kinds = {part.is_factor for part in parts if part}
    first, second = parts[0], parts[-1]
    if not kinds:
        return None
    if (name, kinds) in (("mul", {True}), ("div", {True}), ("add", {False}), ("sub", {False})):
        return _added(first, second and second.times(1 if name in ("mul", "add") else -1))
    match name, first, args[-1]:
        case "mul", None, _ if second and isinstance(args[0], Const):
            return second.times(args[0].value)
        case "mul" | "div", Response(False) as shift, Const(by) if by:
            return shift.times(by if name == "mul" else 1 / by)
        case ("exp", Response(False) as own, _) | ("log", Response(True) as own, _):
            return own._replace(is_factor=not own.is_factor)
        case "neg", Response(is_factor) as own, _:
            return own.times(1 if is_factor else -1)
        case "add" | "sub", Response(True), _ if first == second:
            return first
    raise Mismatch(f"{name} changes in another way")


def _added(first: Response | None, second: Response | None) -> Response | None:
    if not (first and second):
        return first or second
    if first.place != second.place:
        raise Mismatch("it mixes rows")
    return first._replace(rate=first.rate + second.rate) if first.rate + second.rate else None
