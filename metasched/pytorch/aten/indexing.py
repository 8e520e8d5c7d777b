"""Calls that make or move elements and compute nothing: constants, joins, padding and gathers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from metasched.compute.functions import cast, where
from metasched.compute.value import Operand, Value, as_value
from metasched.ir.dtype import BOOL, INDEX, DType
from metasched.ir.expr import TRUE, uncast
from metasched.ir.loads import clamped
from metasched.pytorch.aten.calls import AtenCall, Meaning, table
from metasched.pytorch.aten.terms import Term, computed, tensors_under
from metasched.pytorch.nodes import Unsupported

Places = Callable[[Sequence[Operand]], Value]
_MEAN = 1  # among the reductions of a loss


def _filled(key: str, call: AtenCall) -> Term:
    return Term.of(call.shape, call.dtype, lambda *_: cast(call.given[key], call.dtype))


def _counted(call: AtenCall) -> Term:
    return Term.of(call.shape, call.dtype, lambda i: i * call.given["step"] + call.given["start"])


def with_index(index: Sequence[Operand], dim: int, new: Operand) -> list[Operand]:
    return [new if place == dim % len(index) else old for place, old in enumerate(index)]


def _joined(call: AtenCall) -> Term:
    parts, dim = [part for part in call.given["tensors"] if part.size], call.given["dim"]
    starts = [0, *accumulate(part.shape[dim] for part in parts)]

    def chosen(index: Sequence[Value], first: int, end: int) -> Value:
        """By bisection, so that an element of many parts costs few tests."""
        if end - first == 1:
            value = parts[first][with_index(index, dim, index[dim] - starts[first])]
            return value if parts[first].dtype is call.dtype else cast(value, call.dtype)
        middle = (first + end) // 2
        return where(index[dim] < starts[middle], chosen(index, first, middle), chosen(index, middle, end))

    return computed("cat", call.shape, call.dtype, lambda *index: chosen(index, 0, len(parts)))


def inside(index: Sequence[Value], shape: Sequence[int]) -> Value:
    return reduce(Value.__and__, ((i >= 0) & (i < extent) for i, extent in zip(index, shape)), as_value(True))


def _padded(call: AtenCall) -> Term:
    source, margins = call.args[0], list(reversed(call.given["pad"][::2]))
    margins = [0] * (len(call.shape) - len(margins)) + margins

    def element(*index: Value) -> Value:
        at = [i - margin for i, margin in zip(index, margins)]
        return where(inside(at, source.shape), source[at], cast(call.given["value"], call.dtype))

    return computed("padded", call.shape, call.dtype, element)


def _flipped(call: AtenCall) -> Term:
    source, dims = call.args[0], {dim % max(len(call.shape), 1) for dim in call.args[1]}

    def element(*index: Value) -> Any:
        return source[[call.shape[dim] - 1 - i if dim in dims else i for dim, i in enumerate(index)]]

    return Term.of(call.shape, call.dtype, element)


def _rolled(call: AtenCall) -> Term:
    source, places = call.args[0], list(zip(call.given["dims"] or (), call.given["shifts"]))
    if not places or not source.shape:
        raise Unsupported("it rolls a flattened tensor")

    def element(*index: Value) -> Any:
        at = list(index)
        for dim, shift in places:
            at[dim] = (at[dim] + -shift % source.shape[dim]) % source.shape[dim]
        return source[at]

    return Term.of(call.shape, call.dtype, element)


def checked_places(call: AtenCall, indices: Term, extent: int, wraps: bool = False) -> Places:
    """Reads of `indices`. The call is checked for those that are outside the extent."""
    if indices.dtype.is_float or indices.dtype.itemsize < 4:
        raise Unsupported("it has a mask")

    def read(index: Sequence[Operand]) -> Value:
        value = indices[index]
        place = Value(inner) if (inner := uncast(value.expr)).dtype is INDEX else value
        return where(place < 0, place + extent, place) if wraps and not call.is_in_range else place

    valid = Term.of(indices.shape, BOOL, lambda *index: inside([read(index)], [extent]))
    if valid.value != TRUE and "unsafe" not in call.name and not call.is_in_range:
        call.checks.append(valid)
    return read


def _places(call: AtenCall, indices: Term, extent: int, wraps: bool = False) -> Places:
    """They stay within the extent."""
    read = checked_places(call, indices, extent, wraps)
    return lambda index: Value(clamped(read(index).expr, 0, extent - 1))


def in_its_dtype(source: Term) -> Term:
    """A product is stored before it is gathered, and had better be so in PyTorch's dtype than in float32."""
    stages = (tensor.definition for tensor in tensors_under(source.value) if tensor.reducer)
    is_wide = source.dtype.is_half and source.value.dtype is not source.dtype
    return source.rounded() if is_wide and any(stage.key_of_rows for stage in stages) else source


def _taken(call: AtenCall, source: Term, dim: int, indices: Term) -> Term:
    """The dimensions of `indices` take the place of `dim`."""
    if not source.shape:
        raise Unsupported("it indexes a scalar")
    source, dim = in_its_dtype(source), dim % len(source.shape)
    places, end = _places(call, indices, source.shape[dim]), dim + len(call.shape) - len(source.shape) + 1
    return computed(call.name, call.shape, call.dtype, lambda *i: source[[*i[:dim], places(i[dim:end]), *i[end:]]])


def _gathered(call: AtenCall) -> Term:
    source, dim, indices = call.args[:3]
    if not source.shape or not indices.shape:
        raise Unsupported("it indexes a scalar")
    places = _places(call, indices, source.shape[dim])
    return computed("gather", call.shape, call.dtype, lambda *index: source[with_index(index, dim, places(index))])


def indexed_dims(
    places: Mapping[int, Places], rank: int, index_rank: int
) -> tuple[int, Callable[[Sequence[Value]], list[Value]]]:
    """Where the dimensions of the indices start, and the place in the indexed tensor of each element.

    They stand where they index, or first if those dimensions are not neighbours.
    """
    start = min(places) if max(places) - min(places) < len(places) else 0

    def place_of(index: Sequence[Value]) -> list[Value]:
        own, others = index[start : start + index_rank], iter([*index[:start], *index[start + index_rank :]])
        return [places[dim](own) if dim in places else next(others) for dim in range(rank)]

    return start, place_of


def _indexed(call: AtenCall) -> Term:
    source, given = in_its_dtype(call.args[0]), call.args[1]
    places = {dim: _places(call, x, source.shape[dim], wraps=True) for dim, x in enumerate(given) if x is not None}
    _, place_of = indexed_dims(places, len(source.shape), len(call.shape) - len(source.shape) + len(places))
    return computed("index", call.shape, call.dtype, lambda *index: source[place_of(index)])


def _loss_gradient(call: AtenCall) -> Term:
    """Of `nll_loss`, whose forward pass has checked the classes. PyTorch's decomposition scatters."""
    given, is_mean = call.given, call.given["reduction"] == _MEAN

    def element(*index: Value) -> Value:
        *row, column = as_value(0), *index  # a single sample has no row
        target = cast(given["target"][row], DType.INT64)
        slope = -given["grad_output"][row] / (given["total_weight"][[]] if is_mean else 1)
        weighted = slope * given["weight"][[column]] if given["weight"] else slope
        return where((target == column) & (target != given["ignore_index"]), weighted, 0.0)

    return computed(call.name, call.shape, call.dtype, element)


def _repeated(call: AtenCall) -> Term:
    source = call.args[0]
    return Term.of(
        call.shape,
        call.dtype,
        lambda *i: source[[x % n for x, n in zip(i[len(i) - len(source.shape) :], source.shape)]],
    )


MEANINGS: dict[Any, Meaning] = table(
    {
        "full full_like new_full": partial(_filled, "fill_value"),
        "scalar_tensor": partial(_filled, "s"),
        "fill.Scalar": partial(_filled, "value"),
        "prims::iota": _counted,
        "cat": _joined,
        "constant_pad_nd": _padded,
        "flip prims::rev": _flipped,
        "roll": _rolled,
        "repeat": _repeated,
        "embedding": lambda call: _taken(call, call.args[0], 0, call.args[1]),
        "index_select": lambda call: _taken(call, *call.args),
        "gather": _gathered,
        "nll_loss_backward": _loss_gradient,
        "index.Tensor _unsafe_index.Tensor": _indexed,
    }
)
