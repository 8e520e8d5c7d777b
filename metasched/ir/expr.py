"""Expressions: immutable trees that every level of the compiler shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from operator import is_
from typing import NamedTuple

import numpy as np

from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType

SCOPES = ("global", "shared", "local", "fragment")
MAX_ELEMENTS, MAX_RANK, MAX_SYMBOL = 2**48, 16, 2**31 - 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense row-major array. A `fragment` is spread over the registers of a warpgroup."""

    name: str = field(compare=False)
    shape: tuple[int, ...]
    dtype: DType
    scope: str = "global"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def at(self, *indices: Expr | int) -> Access:
        return Access(self, tuple(as_expr(index) for index in indices))

    def reshaped(self, shape: Iterable[int]) -> Buffer:
        """Another buffer of the same name, dtype and scope."""
        return Buffer(self.name, tuple(shape), self.dtype, self.scope)


class Expr:
    """A scalar, or a vector of `lanes` scalars. `==` compares trees; it builds none."""

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def lanes(self) -> int:
        return 1

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def __add__(self, other: Expr | int) -> Expr:
        return op("add", self, other)

    def __sub__(self, other: Expr | int) -> Expr:
        return op("sub", self, other)

    def __mul__(self, other: Expr | int) -> Expr:
        return op("mul", self, other)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return op("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return op("mod", self, other)


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A variable. Two are equal only if they are the same object."""

    name: str = field(compare=False)
    dtype: DType = INDEX
    lanes: int = 1


@dataclass(frozen=True)
class Symbol(Expr):
    """A size that a kernel gets as an argument. It is from `least` to `MAX_SYMBOL`, and is tuned at `samples`."""

    name: str
    samples: tuple[int, ...]
    least: int = 1
    unit: int = 0  # in an instance of a workload, the size is so many times the symbol
    dtype: DType = field(default=INDEX, init=False, repr=False)

    @property
    def sample(self) -> int:
        return self.samples[-1]


class Formula(int):
    """An integer that stands for an expression of symbols. `ir/extent.py` gives it its arithmetic."""

    expr: Expr


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """Two are equal if they are the same value of one dtype: NaN equals NaN, and -0.0 is not 0.0."""

    value: float
    dtype: DType = INDEX

    def __post_init__(self) -> None:
        assert not isinstance(self.value, Formula), "a dynamic extent is no constant"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Const) or self.dtype is not other.dtype:
            return False
        if self.value == other.value:
            return self.value != 0 or self.is_zero == other.is_zero
        return self.value != self.value and other.value != other.value

    def __hash__(self) -> int:
        return hash(self.value) if self.value == self.value else 0

    @property
    def is_zero(self) -> bool:
        """Whether all its bits are clear, which those of -0.0 are not."""
        return self.value == 0 and math.copysign(1, self.value) > 0


@dataclass(frozen=True)
class Access(Expr):
    """An element of a buffer, or a run of elements if the last index is a `ramp`."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def lanes(self) -> int:
        return self.indices[-1].lanes if self.indices else 1

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices


@dataclass(frozen=True)
class Op(Expr):
    """An operation of `OPERATIONS`, or a `cast` to `dtype`. Build one with `op` or `cast`."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType = INDEX
    lanes: int = 1

    def __hash__(self) -> int:
        """Kept, since analyses look up every part of a tree. It is not pickled: it holds only in this process."""
        if (known := self.__dict__.get("_hash")) is None:
            known = self.__dict__["_hash"] = hash((self.name, self.args))
        return known

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Op, (self.name, self.args, self.dtype, self.lanes)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args


class Operation(NamedTuple):
    arity: int | None  # None: any number
    result: DType | None = None  # None: that of the arguments


MATH_FUNCTIONS = ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "floor", "ceil", "round")
OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("neg", "abs"), Operation(1)),
    **dict.fromkeys(("add", "sub", "mul", "div", "floordiv", "mod", "min", "max", "xor"), Operation(2)),
    **dict.fromkeys(("truncdiv", "truncmod", "bitand", "bitor"), Operation(2)),
    **dict.fromkeys(("shl", "shr"), Operation(2)),  # the count is taken modulo the width, and shr keeps the sign
    **dict.fromkeys(("lt", "le", "eq", "ne", "and", "or"), Operation(2, BOOL)),
    **dict.fromkeys(MATH_FUNCTIONS, Operation(1, FLOAT32)),
    "pow": Operation(2, FLOAT32),
    "pivot": Operation(2, FLOAT32),  # the number between the two that is nearest to 0, but no further off than 2⁶⁴
    "not": Operation(1, BOOL),
    "select": Operation(3),  # evaluates only the branch that it takes
    "tuple": Operation(None),  # the body of a stage with several results
    # Vectors: ramp(first, lanes), broadcast(scalar, lanes), pack(*scalars), lane(vector, position).
    "ramp": Operation(2),
    "broadcast": Operation(2),
    "pack": Operation(None),
    "lane": Operation(2),
    # Hardware.
    "address": Operation(1, DType.POINTER),
    "thread_slot": Operation(0, INDEX),  # which CPU thread of a parallel loop this is
    "warp_uniform": Operation(1),  # its argument, with a promise that a warp's threads agree on it
    "shuffle": Operation(2),  # (value, lane): the value of that thread of the warp
    "shuffle_xor": Operation(2),  # (value, bits): the value of the warp's thread whose number differs in these bits
    "matrix_descriptor": Operation(4, DType.INT64),  # (address, leading bytes, stride bytes, swizzle bytes)
    "image_patch": Operation(3),  # (origin, row, column): an element of the matrix that its stage's attributes describe
    "exp2": Operation(1, FLOAT32),  # off by two ulps, and 0 where it would be subnormal
    # (x, most, scale): scale · (x - most) for an x <= most, plus at most 4 that depend on the last two alone.
    "scaled_gap": Operation(3, FLOAT32),
    "bit_field": Operation(5, FLOAT32),  # (word, shift, mask, flip, offset): (word >> shift & mask ^ flip) - offset
    # (scale, term, those five, is_apart): scale · field + term, in their half precision. The last is only a hint.
    "scaled_field": Operation(8),
}
TRUE, FALSE, ZERO = Const(True, BOOL), Const(False, BOOL), Const(0)


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else value.expr if isinstance(value, Formula) else Const(value)


def as_int(expr: Expr) -> int:
    """The value of an expression that is known to be a constant."""
    assert isinstance(expr, Const), expr
    return int(expr.value)


def op(name: str, *operands: Expr | int) -> Expr:
    args = tuple(as_expr(operand) for operand in operands)
    dtype = OPERATIONS[name].result or args[1 if name == "select" else 0].dtype
    if name in ("ramp", "broadcast"):
        lanes = as_int(args[1])
    elif name == "pack":
        lanes = len(args)
    elif name in ("lane", "address"):
        lanes = 1
    else:
        lanes = args[-1].lanes if args else 1
    return Op(name, args, dtype, lanes)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Op("cast", (value,), dtype, value.lanes)


def constant(number: float, dtype: DType) -> Const:
    """`number` rounded to `dtype`."""
    rounded = dtype.converted(np.array(number))
    return Const(float(rounded) if dtype.is_float else rounded.item(), dtype)


def zero(dtype: DType) -> Const:
    return Const(0.0 if dtype.is_float else False if dtype is BOOL else 0, dtype)


def is_zero(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.is_zero


def unmasked(value: Expr) -> tuple[Expr, Expr]:
    """The condition without which it is zero, and what it is otherwise."""
    if isinstance(value, Op) and value.name == "select" and _is_all_zero(value.args[2]):
        inner, rest = unmasked(value.args[1])
        return value.args[0] if inner == TRUE else op("and", value.args[0], inner), rest
    return TRUE, value


def _is_all_zero(value: Expr) -> bool:
    return is_zero(value.args[0] if isinstance(value, Op) and value.name == "broadcast" else value)


def total(terms: Iterable[Expr]) -> Expr:
    return sum(terms, ZERO)


def all_of(conditions: Iterable[Expr]) -> Expr:
    listed = list(conditions)
    return reduce(lambda a, b: op("and", a, b), listed) if listed else TRUE


def flattened(expr: Expr, name: str) -> list[Expr]:
    """The operands of a chain of one associative operation, such as the factors of a product."""
    if isinstance(expr, Op) and expr.name == name:
        return [leaf for arg in expr.args for leaf in flattened(arg, name)]
    return [expr]


def uncast(expr: Expr) -> Expr:
    """`expr` without the cast around it, if there is one."""
    return expr.args[0] if isinstance(expr, Op) and expr.name == "cast" else expr


def first_lane(index: Expr) -> Expr:
    return index.args[0] if isinstance(index, Op) and index.name == "ramp" else index


def in_bounds(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    return all_of(test for i, n in zip(indices, shape) for test in (op("le", 0, i), op("lt", i, n)))


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def ravel(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major position of `indices` in `shape`."""
    if indices and indices[-1].lanes > 1:
        return op("ramp", ravel([*indices[:-1], first_lane(indices[-1])], shape), indices[-1].lanes)
    return total(index * stride for index, stride in zip(indices, row_major_strides(shape)))


def unravel(position: Expr, shape: Sequence[int]) -> list[Expr]:
    """The inverse of `ravel`. The first index does not wrap, so a position past the end stays past it."""
    quotients = [position // stride for stride in row_major_strides(shape)]
    return quotients[:1] + [quotient % n for quotient, n in zip(quotients[1:], shape[1:])]


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node, parents first and left to right."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        pending += node.children[::-1]


def depth(expr: Expr) -> int:
    level, count = [expr], 0
    while level:
        level, count = [child for node in level for child in node.children], count + 1
    return count


def variables(*exprs: Expr) -> list[Var]:
    """The distinct variables, in order of appearance."""
    return list(dict.fromkeys(chain.from_iterable(map(_variables, exprs))))


def _variables(expr: Expr) -> tuple[Var, ...]:
    """An operation keeps them, as it does its hash."""
    if isinstance(expr, Access):
        return tuple(variables(*expr.indices))
    if not isinstance(expr, Op):
        return (expr,) if isinstance(expr, Var) else ()
    if (known := expr.__dict__.get("_variables")) is None:
        known = expr.__dict__["_variables"] = tuple(variables(*expr.args))
    return known


def accesses(expr: Expr) -> list[Access]:
    """The distinct accesses, in order of appearance."""
    return list(dict.fromkeys(node for node in walk(expr) if isinstance(node, Access)))


def map_children(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """A node whose children stay is kept, with what is known of it."""
    if not (before := expr.children) or all(map(is_, after := tuple(map(change, before)), before)):
        return expr
    if isinstance(expr, Op):
        return Op(expr.name, after, expr.dtype, expr.lanes)
    assert isinstance(expr, Access)
    return Access(expr.buffer, after)


def rewrite(expr: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuilds `expr` from the leaves up. `change` returns a node's replacement, or None to keep it."""

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        return change(node) or node

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return rewrite(expr, lambda node: values.get(node) if isinstance(node, Var) else None)
