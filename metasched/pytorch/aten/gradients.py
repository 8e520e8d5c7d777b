"""The meaning of a backward call, derived from the definition of its forward call."""

from collections.abc import Sequence

from metasched.compute.derivatives import derived
from metasched.compute.derivatives.fields import Field, with_fields
from metasched.compute.functions import cast
from metasched.compute.tensor import Tensor
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.ir.expr import Buffer, Expr, zero
from metasched.pytorch.aten.terms import Order, Term, placed

Given = tuple[Term, Order] | None  # a term, and the order in which the workload has its dimensions; or zeros


def derived_gradients(forward: Workload, wanted: Sequence[int], given: Sequence[Given]) -> list[Tensor]:
    """Of these inputs. `given` stands for all its inputs, its outputs, and the gradients of its outputs."""
    backward = derived(forward, [forward.inputs[number] for number in wanted], trusts_logarithms=True)
    return with_fields(backward, {x: _as_field(each, x) for x, each in zip(backward.inputs, given, strict=True)})


def _as_field(given: Given, like: Buffer) -> Field:
    """The two may differ by dimensions of one element."""

    def element(*index: Expr) -> Expr:
        if not given:
            return zero(like.dtype)
        (term, order), long = given, (Value(x) for x, extent in zip(index, like.shape) if extent != 1)
        at = [0 if term.shape[dim] == 1 else next(long) for dim in order]
        return cast(cast(term[placed(at, order)], term.dtype), like.dtype).expr

    return Field.of(like.shape, element)
