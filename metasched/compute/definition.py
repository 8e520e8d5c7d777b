"""One stage as the compiler sees it. A definition is immutable, so each analysis is done once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from metasched.compute.forms import Scan, Scatter, Segments
from metasched.compute.size import as_extent
from metasched.ir.affine import Affine, affine
from metasched.ir.caching import Caching
from metasched.ir.dtype import BOOL, INDEX
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import (
    ZERO,
    Access,
    Buffer,
    Expr,
    Op,
    Var,
    accesses,
    flattened,
    op,
    rewrite,
    row_major_strides,
    substitute,
    uncast,
    variables,
    walk,
)
from metasched.ir.extent import is_fixed
from metasched.ir.loads import loaded_indices
from metasched.ir.ranges import Ranges
from metasched.ir.reducer import Reducer
from metasched.ir.symbols import at_samples

_LONGEST_ROW, _LONGEST_COLUMN = 2**16, 2**11
COSTLY = ("exp", "log", "tanh", "erf", "sin", "cos", "pow")
_FEW_ROWS = 8


@dataclass(frozen=True, eq=False)
class Axis(Var):
    extent: int = 1
    reduces: bool = False
    serial: int = field(default_factory=itertools.count().__next__, repr=False, compare=False)  # the order of creation


@dataclass(frozen=True, eq=False)
class Definition(Caching):
    """`buffers[n][indices]` is `values[n]`, combined by `reducer` over the reduce axes, for all spatial axes."""

    buffers: tuple[Buffer, ...]  # several only for a reducer over tuples
    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    body: Expr  # the value, or a `tuple` of them
    reducer: Reducer | None = None
    DECLARES = ("buffers", "axes")

    @property
    def buffer(self) -> Buffer:
        """The first result. All have the same shape and scope."""
        return self.buffers[0]

    @property
    def values(self) -> tuple[Expr, ...]:
        return self.body.children if len(self.buffers) > 1 else (self.body,)

    @property
    def reducer_name(self) -> str | None:
        return self.reducer.name if self.reducer else None

    @cached_property
    def spatial_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduces)

    @cached_property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.reduces)

    @cached_property
    def is_dynamic(self) -> bool:
        return not is_fixed(*(axis.extent for axis in self.axes))

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges.of_extents({axis: as_extent(axis.extent) for axis in self.axes})

    @cached_property
    def operands(self) -> tuple[Access, ...]:
        return tuple(accesses(self.body))

    @property
    def has_own_reducer(self) -> bool:
        """Whether it reduces by something other than a sum, a maximum or a minimum."""
        return self.reducer is not None and self.reducer.name is None

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(operand.buffer for operand in self.operands)

    @cached_property
    def is_product(self) -> bool:
        """Whether it multiplies two factors that move along different axes, as matrices do."""
        return len(self.factors) == len(set(self.operand_axes)) == 2

    @cached_property
    def outgrows_a_block(self) -> bool:
        """Whether it reduces more terms than a block could hold for what needs the result, as a batch norm does."""
        terms = math.prod(axis.extent for axis in self.reduce_axes)
        if not (self.operands and is_fixed(terms)) or self.is_product:
            return False
        steps = max(self.operand_steps, key=len)
        moving = sorted((x for x in self.axes if steps.get(x) and x.extent > 1), key=lambda x: -abs(steps[x]))
        are_rows = moving == sorted(moving, key=lambda axis: axis.reduces)
        return terms > (_LONGEST_ROW if are_rows else _LONGEST_COLUMN)

    @cached_property
    def unpacks(self) -> bool:
        """Whether it takes fields out of words, as of quantised weights."""
        return any(isinstance(node, Op) and node.name == "shr" for node in walk(self.body))

    @cached_property
    def operand_axes(self) -> tuple[frozenset[Var], ...]:
        return tuple(frozenset(variables(operand)) for operand in self.operands)

    @cached_property
    def operand_forms(self) -> tuple[tuple[Affine, ...] | None, ...]:
        """Each operand's indices as linear forms of the axes; None if one is not linear."""
        all_forms = (tuple(map(affine, operand.indices)) for operand in self.operands)
        return tuple(forms if all(form.is_linear for form in forms) else None for forms in all_forms)

    @cached_property
    def operand_steps(self) -> tuple[dict[Expr, int], ...]:
        """How many elements each operand moves in memory with the first step of each of its axes."""
        return tuple(map(_steps, self.operands))

    @cached_property
    def result_steps(self) -> dict[Expr, int]:
        return _steps(self.buffer.at(*self.indices))

    @cached_property
    def crops(self) -> tuple[Expr, ...]:
        """The tests that a result passes unless it is dropped: `slide` makes a sum's indices run past their ends."""
        dims = zip(self.indices, self.buffer.shape) if self.reducer and not self.is_dynamic else ()
        return tuple(op("lt", x, n) for x, n in dims if not isinstance(x, Axis) and self.ranges.of(x)[1] >= n)

    @cached_property
    def meaning(self) -> object:
        """The same for stages that compute the same, as the maxima of a softmax and of a log-sum-exp do."""
        numbers: dict[Var, Expr] = {axis: _numbered(dim) for dim, axis in enumerate(self.axes)}
        extents = tuple((axis.extent, axis.reduces) for axis in self.axes)
        return extents, self.reducer_name or self.reducer, *(substitute(x, numbers) for x in (*self.indices, self.body))

    def value_at(self, read: Expr) -> Expr | None:
        """What a read of an elementwise stage gives, if it is one."""
        if isinstance(read, Access) and read.buffer is self.buffer:
            return substitute(self.body, dict(zip(variables(*self.indices), read.indices)))
        return None

    def linear_read(self, buffer: Buffer) -> tuple[Affine, ...] | None:
        """The indices at which `buffer` is read, if it is read at just one place and they are linear."""
        found = [forms for operand, forms in zip(self.operands, self.operand_forms) if operand.buffer is buffer]
        return found[0] if len(found) == 1 else None

    @cached_property
    def products(self) -> tuple[tuple[Access, ...], ...]:
        """The factors of each result, if each is a sum of products of operands and nothing else; otherwise none."""
        parts = [[uncast(factor) for factor in flattened(value, "mul")] for value in self.values]
        plain = tuple(tuple(part for part in each if isinstance(part, Access)) for each in parts)
        return plain if self.reducer and self.reducer.is_sums and list(map(list, plain)) == parts else ()

    @cached_property
    def factors(self) -> tuple[Access, ...]:
        """Those of its product, if it has just one."""
        return self.products[0] if len(self.products) == 1 else ()

    @cached_property
    def scan(self) -> Scan | None:
        return Scan.of(self)

    @cached_property
    def scatter(self) -> Scatter | None:
        return Scatter.of(self)

    @cached_property
    def segments(self) -> Segments | None:
        return Segments.of(self)

    @property
    def terms_per_result(self) -> int:
        """As it is written."""
        return math.prod(as_extent(axis.extent) for axis in self.reduce_axes)

    @cached_property
    def points(self) -> int:
        """How often its body must be evaluated."""
        spared = self.reduce_axes if self.scan else self.scatter.places if self.scatter else ()
        spared = (self.segments.axis,) if self.segments else spared
        return math.prod(as_extent(axis.extent) for axis in self.axes if axis not in spared)

    @cached_property
    def key_of_rows(self) -> Expr | None:
        """In a product, the loaded index that picks a matrix for each row or few rows, as an expert's number does."""
        factors = flattened(self.body, "mul") if self.reducer_name == "sum" else []
        for matrix, other in (factors, factors[::-1]) if len(factors) == 2 else ():
            for key in loaded_indices(matrix):
                rest = set(variables(rewrite(matrix, {key: ZERO}.get)))
                rows, columns = set(variables(key)), rest.difference(variables(other))
                sharers = math.prod(axis.extent for axis in self.spatial_axes if axis not in rows | rest)
                if rows and columns and rows.isdisjoint({*rest, *self.reduce_axes}) and sharers <= _FEW_ROWS:
                    return key
        return None

    @cached_property
    def nodes(self) -> int:
        return sum(1 for _ in walk(self.body))

    @cached_property
    def instructions(self) -> int:
        """Roughly what the body's arithmetic takes. That on indices is mostly shared or hoisted, so it is left out."""
        on_data = {node for node in walk(self.body) if isinstance(node, Op) and node.args[0].dtype is not INDEX}
        return sum(8 if node.name in COSTLY else node.dtype is not BOOL for node in on_data)

    @cached_property
    def special_functions(self) -> int:
        """The operations of its body that a GPU has few units for."""
        return len({node for node in walk(self.body) if isinstance(node, Op) and node.name in (*COSTLY, "sqrt")})


def follows_elementwise(consumer: Definition, produced: Buffer) -> bool:
    """Whether `consumer` has one element for each of `produced`, and reads no other of them for it."""
    reads = [operand for operand in consumer.operands if operand.buffer is produced]
    if consumer.reducer or len(reads) != 1:
        return False
    used = [(index, extent) for index, extent in zip(reads[0].indices, produced.shape) if extent > 1]
    own = [(axis, axis.extent) for axis in consumer.axes if axis.extent > 1]
    return len(used) == len(own) and set(used) == set(own)


@cache
def _numbered(dim: int) -> Var:
    return Var(f"i{dim}")


def _steps(access: Access) -> dict[Expr, int]:
    steps: dict[Expr, int] = {}
    scattered: list[Var] = []
    for index, stride in zip(access.indices, row_major_strides(access.buffer.shape)):
        for term, scale in affine(index).terms.items():
            axes = variables(term)
            # At the origin, and then one step from it along each axis.
            values = evaluate(at_samples(term), dict(zip(axes, np.eye(len(axes), len(axes) + 1, 1, np.int64))))
            if values is None:
                scattered += axes
            else:
                for n, axis in enumerate(axes, 1):
                    steps[axis] = steps.get(axis, 0) + int(values[n] - values[0]) * scale * stride
    return steps | dict.fromkeys(scattered, access.buffer.size)  # data decides, so they may go anywhere


def joined(values: Sequence[Expr]) -> Expr:
    """The body of a stage with these values."""
    return values[0] if len(values) == 1 else op("tuple", *values)


def downstream(stages: Sequence[Definition], buffers: Iterable[Buffer]) -> set[Buffer]:
    """Those tensors, and all that are computed from them. Producers come first in `stages`."""
    found = set(buffers)
    for stage in stages:
        found.update(stage.buffers if stage.reads & found else ())
    return found
