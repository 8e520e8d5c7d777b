"""PyTorch's tensors as expressions of their indices. A term takes no memory until it is stored as a stage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from metasched.compute.definition import COSTLY, Axis, Definition
from metasched.compute.functions import cast
from metasched.compute.tensor import Tensor, compute, reduce_axis
from metasched.compute.value import Operand, Value, as_value, converted
from metasched.ir.dtype import INDEX, DType
from metasched.ir.expr import Access, Buffer, Expr, Op, accesses, depth, ravel, substitute, unravel, walk
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify

Order = tuple[int, ...]  # dimensions from the outermost in memory to the innermost

# Reading a term copies its expression, so that a chain of terms which each use a value twice doubles at every link.
_MOST_NODES, _MOST_LEVELS = 200, 30


@dataclass(frozen=True)
class Term:
    """`dtype` is PyTorch's. The value of a half-precision term may be float32, which is rounded when it is stored."""

    axes: tuple[Axis, ...]
    value: Expr
    dtype: DType

    @staticmethod
    def of(shape: Sequence[int], dtype: DType, element: Callable[..., Operand]) -> "Term":
        axes = tuple(Axis(f"i{dim}", extent=extent) for dim, extent in enumerate(shape))
        value = as_value(element(*map(Value, axes)))
        if not (dtype.is_half and value.dtype is DType.FLOAT32):
            value = cast(value, dtype)
        return Term(axes, simplify(value.expr, Ranges.of_extents({axis: axis.extent for axis in axes})), dtype)

    @staticmethod
    def empty(shape: Sequence[int], dtype: DType) -> "Term":
        """It has no elements, and so reads nothing."""
        return Term.of(shape, dtype, lambda *_: 0)

    @staticmethod
    def in_memory(tensor: Tensor, shape: Sequence[int], order: Order, dtype: DType) -> "Term":
        """The elements of `tensor` as a dense tensor of another shape, whose dimensions lie in this order."""

        def element(*index: Value) -> Value:
            place = ravel([index[dim].expr for dim in order], [shape[dim] for dim in order])
            return Value(tensor.at(*unravel(place, tensor.shape)))

        return Term.of(shape, dtype, element)

    @staticmethod
    def row_major(tensor: Tensor) -> "Term":
        return Term.in_memory(tensor, tensor.shape, tuple(range(len(tensor.shape))), tensor.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Sequence[Operand]) -> Value:
        """It broadcasts: indices of dimensions that it lacks, or has one element of, are passed over."""
        own = (converted(as_value(each), INDEX).expr for each in index[len(index) - len(self.axes) :])
        return Value(substitute(self.value, dict(zip(self.axes, own))))

    def typed(self, dtype: DType) -> "Term":
        return self if dtype is self.dtype else Term.of(self.shape, dtype, lambda *index: self[index])

    @property
    def order(self) -> Order:
        """That in which its largest operand lies. A dimension along which that does not move keeps its place."""
        reader = Definition((Buffer("", self.shape, self.dtype),), self.axes, self.axes, self.value)

        def rank(steps: dict[Expr, int], read: Access) -> tuple[int, bool]:
            reach = math.prod(axis.extent for axis in self.axes if steps.get(axis))
            return reach, isinstance(read.buffer, Tensor) and read.buffer.body is not None

        steps = max(zip(reader.operand_steps, reader.operands), key=lambda x: rank(*x), default=({}, None))[0]
        moving = [dim for dim, axis in enumerate(self.axes) if steps.get(axis)]
        ordered = iter(sorted(moving, key=lambda dim: -abs(steps[self.axes[dim]])))
        return tuple(next(ordered) if dim in moving else dim for dim in range(len(self.axes)))

    @property
    def follows_long_reduction(self) -> bool:
        stages = (x.buffer for x in accesses(self.value) if isinstance(x.buffer, Tensor) and x.buffer.body is not None)
        return any(stage.definition.outgrows_a_block for stage in stages)

    def for_broadcast(self, size: int) -> "Term":
        """What is made of statistics becomes a stage, or the kernel that applies them would work it out many times."""
        is_repeated = self.size < size and not isinstance(self.value, Access) and self.follows_long_reduction
        return self.as_stage("statistic") if is_repeated else self

    def lies_in(self, order: Order) -> Buffer | None:
        """The tensor that holds just its elements, in this order, if there is one."""
        read = self.value
        if not isinstance(read, Access) or (read.buffer.size, read.dtype) != (self.size, self.dtype):
            return None
        own = ravel([self.axes[dim] for dim in order], [self.shape[dim] for dim in order])
        ranges = Ranges.of_extents({axis: axis.extent for axis in self.axes})
        distance = simplify(ravel(read.indices, read.buffer.shape) - own, ranges)
        return read.buffer if ranges.of(distance) == (0, 0) else None

    def stored(self, order: Order, name: str, dtype: DType | None = None) -> Tensor:
        def element(*index: Value) -> Value:
            return cast(self[placed(index, order)], dtype or self.dtype)

        return compute([self.shape[dim] for dim in order], element, name)

    def rounded(self, name: str = "rounded") -> "Term":
        """As a row-major stage of its dtype."""
        order = tuple(range(len(self.shape)))
        rounded = Term.of(self.shape, self.dtype, lambda *index: cast(self[index], self.dtype))
        return Term.in_memory(rounded.stored(order, name), self.shape, order, self.dtype)

    def as_stage(self, name: str) -> "Term":
        return Term.in_memory(self.stored(order := self.order, name, self.value.dtype), self.shape, order, self.dtype)


def placed(values: Sequence[Any], dims: Sequence[int]) -> list[Any]:
    """The values of these dimensions, in the order of the dimensions' numbers."""
    return [value for _, value in sorted(zip(dims, values), key=lambda pair: pair[0])]


def tensors_under(*exprs: Expr) -> list[Tensor]:
    """All that they read, directly or not, in the order in which a reader meets them."""
    found: dict[Tensor, None] = {}
    pending = [read.buffer for expr in reversed(exprs) for read in reversed(accesses(expr))]
    while pending:
        if isinstance(tensor := pending.pop(), Tensor) and tensor not in found:
            found[tensor] = None
            pending += [read.buffer for read in reversed(accesses(tensor.body))] if tensor.body else []
    return list(found)


def computed(name: str, shape: Sequence[int], dtype: DType, element: Callable[..., Operand]) -> Term:
    """One that is large or costly becomes a stage, so that the schedule decides whether to compute it twice."""
    term = Term.of(shape, dtype, element)
    nodes = list(walk(term.value))
    is_costly = any(isinstance(node, Op) and node.name in COSTLY for node in nodes)
    if not is_costly and len(nodes) <= _MOST_NODES and depth(term.value) <= _MOST_LEVELS:
        return term
    return term.as_stage(name)


def mapped(name: str, dtype: DType, function: Callable[..., Operand], *terms: Term) -> Term:
    """Applies the function to each element of terms that broadcast against each other."""
    rank = max(len(term.shape) for term in terms)
    shape = [max(sizes) for sizes in zip(*((1,) * (rank - len(term.shape)) + term.shape for term in terms))]
    return computed(name, shape, dtype, lambda *index: function(*(term[index] for term in terms)))


def reduced(name: str, dtype: DType, reduction: Callable[..., Value], term: Term, dims: Sequence[int]) -> Term:
    """The dimensions stay, with one element each. `reduction` gets its axes in the order of `dims`."""
    (result,) = reduced_together(name, lambda *given: [reduction(*given)], [term], dims, dtype)
    return result


def reduced_together(
    name: str,
    reduction: Callable[..., Sequence[Value]],
    terms: Sequence[Term],
    dims: Sequence[int],
    dtype: DType | None = None,
) -> list[Term]:
    """`reduced`, for a reduction that has several results. It gets an element of each term, and then its axes."""
    order = (term := terms[0]).order
    along = [reduce_axis(term.shape[dim]) for dim in dims] or [reduce_axis(1)]
    kept = [dim for dim in order if dim not in dims]

    def element(*index: Value) -> tuple[Value, ...]:
        return tuple(reduction(*(each[placed([*index, *along], [*kept, *dims])] for each in terms), along))

    shape = [1 if dim in dims else extent for dim, extent in enumerate(term.shape)]
    results = compute([term.shape[dim] for dim in kept], element, name)
    return [Term.in_memory(result, shape, order, dtype or result.dtype) for result in results]
