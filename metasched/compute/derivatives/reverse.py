"""Reverse-mode differentiation of stages. From the last to the first, each passes its gradient on to what it reads."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from metasched.compute import reductions
from metasched.compute.definition import Axis, Definition, joined
from metasched.compute.derivatives.fields import Field
from metasched.compute.derivatives.recurrences import through_reduction, through_scan
from metasched.compute.derivatives.scaling import Response, responses
from metasched.compute.derivatives.slopes import Use, guarded, slopes, times, total
from metasched.compute.derivatives.transposition import ranges_of, readers_of
from metasched.compute.size import as_extent
from metasched.compute.value import Value
from metasched.errors import DefinitionError
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.expr import (
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    accesses,
    as_expr,
    cast,
    constant,
    flattened,
    op,
    ravel,
    rewrite,
    substitute,
    uncast,
    variables,
)
from metasched.ir.reducer import built_in_reducer
from metasched.ir.simplify import simplify


def pulled_back(
    stages: Sequence[Definition], seeds: Mapping[Buffer, Field], wanted: Sequence[Buffer], known: Collection[Buffer]
) -> list[Field]:
    """The float32 gradients of the `wanted` inputs, given those of some stages. The `known` ones are free to read."""
    sweep = _Sweep(_without_copies(stages, seeds), seeds, wanted, known)
    for stage in reversed(sweep.stages):
        sweep.pass_on(stage)
    return list(map(sweep.gradient_of, wanted))


def is_free_shift(stage: Definition, stages: Sequence[Definition], results: Collection[Buffer]) -> bool:
    """Whether it is a maximum that only keeps exponentials in range, so that any other value gives the same results."""
    return stage.reducer_name == "max" and responses(stage, False, stages).keys().isdisjoint(results)


class _Sweep:
    def __init__(
        self,
        stages: list[Definition],
        seeds: Mapping[Buffer, Field],
        wanted: Sequence[Buffer],
        known: Collection[Buffer],
    ) -> None:
        self.stages, self._active = stages, set(wanted)
        for stage in stages:
            if not (stage.reads.isdisjoint(self._active) or is_free_shift(stage, stages, seeds)):
                self._active.update(buffer for buffer in stage.buffers if buffer.dtype.is_float)
        self._parts = defaultdict[Buffer, list[Field]](list, {buffer: [seed] for buffer, seed in seeds.items()})
        # By stage: the divisors that get no gradient through its reads, and those that get one from its result.
        self._passed_over, self._divisors = defaultdict[Buffer, set[Buffer]](set), defaultdict[Buffer, list[Use]](list)
        for stage in (each for each in stages if each.buffer in self._active and each.reducer_name == "sum"):
            self._note_divisor(stage, seeds, known)

    def _note_divisor(self, divisor: Definition, seeds: Collection[Buffer], known: Collection[Buffer]) -> None:
        """If it only divides the terms of known sums, its gradient comes from those and not from their many terms."""
        reached = [divisor]
        for stage in self.stages:
            if any(each.buffer in stage.reads for each in reached if each is divisor or not each.reducer):
                reached.append(stage)
        ends, between = [stage for stage in reached[1:] if stage.reducer], list[Definition]()
        for stage in reversed(reached[1:]):
            if not stage.reducer and any(stage.buffer in reader.reads for reader in ends + between):
                between.insert(0, stage)
        made = {stage.buffer for stage in between}
        others = (stage for stage in reached[1:] if stage not in ends + between)
        if not made.isdisjoint(seeds) or any(made & stage.reads for stage in others):
            return
        found = [responses(divisor, True, [*between, end]).get(end.buffer) for end in ends]
        divided = [x for x, end in zip(found, ends) if isinstance(x, Response) and x.rate == -1 and end.buffer in known]
        if len(divided) == len(ends) and all(each.is_factor for each in divided):
            for stage in between + ends:
                self._passed_over[stage.buffer].add(divisor.buffer)
            for end, response in zip(ends, divided):
                self._divisors[end.buffer].append(Use(divisor.buffer.at(*response.place)))

    def gradient_of(self, tensor: Buffer) -> Field:
        parts = self._parts[tensor]
        return Field.of(tensor.shape, lambda *index: total(cast(x.at(*index), FLOAT32) for x in parts))

    def pass_on(self, stage: Definition) -> None:
        if not any(self._parts[buffer] and buffer in self._active for buffer in stage.buffers):
            return
        name, result = f"{stage.buffer.name}_gradient", stage.buffer.at(*stage.indices)
        fields = [_cheap_to_read(self.gradient_of(buffer), name) for buffer in stage.buffers]
        for use in self._divisors[stage.buffer]:
            slope = op("neg", op("div", result, use.source))
            self._add(use, stage.spatial_axes, times(fields[0].at(*stage.indices), slope))
        if half := _dtype_of_factors(stage):  # so that the gradients are products of halves too
            fields = [_cheap_to_read(Field(fields[0].axes, _rounded(fields[0].value, half)), f"rounded_{name}")]
        gradients = [cast(field.at(*stage.indices), FLOAT32) for field in fields]
        axes, own = stage.spatial_axes if stage.scan else stage.axes, {} if stage.reducer else {stage.body: result}
        for term, guards, gradient in _gradients_of_terms(stage, gradients):
            for (source, inner), slope in slopes(term, partial(self._is_source, stage)).items():
                slope = slope if isinstance(stage.body, Access) else rewrite(slope, own.get)
                self._add(Use(source, (*guards, *inner)), axes, times(gradient, slope), stage.is_product)

    def _is_source(self, reader: Definition, node: Expr) -> bool:
        is_active = isinstance(node, Access) and node.buffer in self._active
        return is_active and isinstance(node, Access) and node.buffer not in self._passed_over[reader.buffer]

    def _add(self, use: Use, axes: Sequence[Axis], term: Expr, is_product: bool = False) -> None:
        """Each element of the tensor that is used gets the terms of all iterations that use it."""
        read = use.source
        assert isinstance(read, Access)
        element, name = Field.reading(read.buffer).axes, f"{read.buffer.name}_gradient"
        over, values, guards = readers_of(element, read.indices, axes, use.guards)
        term, ranges = substitute(term, values), ranges_of([*element, *over])
        used = [axis for axis in over if axis in variables(simplify(guarded(guards, term), ranges))]
        term, *guards = (substitute(x, {axis: ZERO for axis in over if axis not in used}) for x in (term, *guards))
        part, by = Field(element, guarded(guards, term)), built_in_reducer("sum", FLOAT32)
        if used:
            made = None
            if is_product and isinstance(term, Op) and term.name == "mul" and not any(map(accesses, guards)):
                with suppress(DefinitionError):  # the other factor needs the guards too
                    made = Field(element, guarded(guards, term.args[0]) * term.args[1]).stored(name, used, by)
            part = Field.reading(made or part.stored(name, used, by))
        if (repeats := math.prod(as_extent(axis.extent) for axis in over if axis not in used)) != 1:
            count = constant(repeats, FLOAT32) if type(repeats) is int else cast(as_expr(repeats), FLOAT32)
            part = Field(part.axes, part.value * count)
        self._parts[read.buffer].append(part)


def _gradients_of_terms(stage: Definition, gradients: list[Expr]) -> Iterator[tuple[Expr, tuple[Expr, ...], Expr]]:
    """Each of its terms, the condition under which that counts, and its gradient."""
    if stage.scan:
        yield from ((term, (), x) for term, x in zip(stage.scan.terms, through_scan(stage, gradients)))
    elif stage.reducer_name in ("max", "min"):
        # To compare each term with the result would find none, if another kernel rounded the terms otherwise.
        position = reductions.argmax if stage.reducer_name == "max" else reductions.argmin
        winner = position(Value(stage.body), list(map(Value, stage.reduce_axes))).expr
        place = ravel(stage.reduce_axes, [as_extent(axis.extent) for axis in stage.reduce_axes])
        yield stage.body, (), guarded([op("eq", cast(place, DType.INT64), winner)], gradients[0])
    else:
        is_linear = not stage.reducer or stage.reducer.is_sums
        yield from (
            (x, (), y) for x, y in zip(stage.values, gradients if is_linear else through_reduction(stage, gradients))
        )


def _dtype_of_factors(stage: Definition) -> DType | None:
    """That of a product of two matrices of halves."""
    factors = flattened(stage.body, "mul") if stage.reducer_name == "sum" else []
    dtype, *others = {uncast(factor).dtype for factor in factors} or [FLOAT32]
    are_matrices = len(factors) == len({frozenset(variables(factor)) for factor in factors}) == 2
    return dtype if are_matrices and dtype.is_half and not others else None


def _rounded(value: Expr, dtype: DType) -> Expr:
    return uncast(value) if uncast(value).dtype is dtype else cast(value, dtype)


def _cheap_to_read(field: Field, name: str) -> Field:
    inner = uncast(value := simplify(field.value, ranges_of(field.axes)))
    is_cheap = isinstance(inner, Const) or (isinstance(inner, Access) and _widens(value))
    return Field(field.axes, value) if is_cheap else Field.reading(field.stored(name))


def _widens(expr: Expr) -> bool:
    return expr.dtype.itemsize >= uncast(expr).dtype.itemsize


def _without_copies(stages: Sequence[Definition], seeds: Collection[Buffer]) -> list[Definition]:
    """Their readers read through them. The gradient of padding, say, then needs no tensor of its own."""
    copies: dict[Buffer, Definition] = {}

    def through(node: Expr) -> Expr | None:
        return copies[node.buffer].value_at(node) if isinstance(node, Access) and node.buffer in copies else None

    kept = []
    for stage in stages:
        if not (stage.reads.isdisjoint(copies)):
            stage = replace(stage, body=joined([rewrite(value, through) for value in stage.values]))
        if not stage.reducer and stage.buffer not in seeds and _only_copies(stage.body):
            copies[stage.buffer] = stage
        else:
            kept.append(stage)
    return kept


def _only_copies(expr: Expr) -> bool:
    match expr:
        case Op("select", (test, inner, fill)):
            return isinstance(fill, Const) and fill.is_zero and not accesses(test) and _only_copies(inner)
    return isinstance(expr, Access) and not any(map(accesses, expr.indices))
