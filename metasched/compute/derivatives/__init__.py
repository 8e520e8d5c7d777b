"""The gradient of a workload, derived from its definition."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from metasched.compute.definition import Definition
from metasched.compute.derivatives.fields import Field, with_fields
from metasched.compute.derivatives.reverse import is_free_shift, pulled_back
from metasched.compute.derivatives.scaling import Response, finite_case, responses
from metasched.compute.derivatives.slopes import ONE
from metasched.compute.separation import written_out
from metasched.compute.tensor import Tensor, placeholder
from metasched.compute.workload import Workload, check_workload
from metasched.errors import ArgumentError, Mismatch, NoDerivative
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, cast, walk


def gradient(workload: Workload, inputs: Sequence[Tensor] | None = None) -> Workload:
    """The workload that gives the gradients of these inputs, or of all that are float32, float16 or bfloat16.

    It takes the workload's inputs, then its outputs, and then the gradient of each output that has such a dtype.
    """
    check_workload(workload, may_be_dynamic=True)
    wanted = list(filter(is_differentiable, workload.inputs)) if inputs is None else inputs
    if not isinstance(wanted, list | tuple) or not all(any(x is own for own in workload.inputs) for x in wanted):
        raise ArgumentError(f"inputs must list some of the workload's own, {list(workload.inputs)}, not {inputs!r:.80}")
    for tensor in (each for each in wanted if not is_differentiable(each)):
        raise NoDerivative(f"the input {tensor.name} of {workload} is {tensor.dtype}, and so has no gradient")
    for side, tensors in ("input", wanted), ("output", workload.outputs):
        if not any(map(is_differentiable, tensors)):
            raise NoDerivative(f"{workload} has no gradient, since no {side} of it is float32, float16 or bfloat16")
    return derived(workload, wanted)


def is_differentiable(tensor: Buffer) -> bool:
    return tensor.dtype is FLOAT32 or tensor.dtype.is_half


def derived(workload: Workload, wanted: Sequence[Tensor], trusts_logarithms: bool = False) -> Workload:
    """With `trusts_logarithms`, a log-sum-exp stands for its softmax even if a huge bias may have rounded it off."""
    outputs = {x: placeholder(x.shape, x.dtype, x.name) for x in workload.outputs}
    seeds = {x: placeholder(x.shape, x.dtype, f"{x.name}_gradient") for x in workload.outputs if is_differentiable(x)}
    known: dict[Buffer, Field] = {}
    for output, given in outputs.items():
        with suppress(Mismatch):  # it is too long to tell
            known |= _told_by(output.definition, Field.reading(given), workload, trusts_logarithms)
    known |= {output: Field.reading(given) for output, given in outputs.items()}
    fields = pulled_back(workload.stages, {x: Field.reading(seed) for x, seed in seeds.items()}, wanted, known)
    results = [Field(x.axes, cast(x.value, y.dtype)).stored(f"{y.name}_gradient") for x, y in zip(fields, wanted)]
    inputs = *workload.inputs, *outputs.values(), *seeds.values()
    liberties = "+".join(word for word in workload.math if word != "permutes") or "ieee"
    return Workload(inputs, with_fields(Workload(inputs, results), known), f"gradient of {workload}", math=liberties)


def _told_by(
    output: Definition, given: Field, workload: Workload, trusts_logarithms: bool
) -> Iterator[tuple[Buffer, Field]]:
    """The reductions that an output spares computing again, each with what stands for it."""
    stages = {stage.buffer: stage for stage in workload.stages}

    def stage_read(read: Expr) -> Definition | None:
        is_aligned = isinstance(read, Access) and read.buffer.shape == output.buffer.shape
        own = [(x, y) for x, y, size in zip(read.children, output.indices, output.buffer.shape) if size != 1]
        return (
            stages.get(read.buffer) if isinstance(read, Access) and is_aligned and all(x is y for x, y in own) else None
        )

    match None if output.reducer else finite_case(written_out(output.body, workload.stages)):
        case Op("cast", (read,), dtype) if dtype.is_half and (product := stage_read(read)) and product.is_product:
            yield product.buffer, Field(given.axes, cast(given.value, FLOAT32))
        case Access() as read if product := stage_read(read):
            yield product.buffer, given
        case Op("add", (first, Op("log", (second,)))) if (peak := stage_read(first)) and (total := stage_read(second)):
            # Any shift gives the same softmax, and under this one its sum is 1.
            response = responses(peak, False, workload.stages).get(total.buffer)
            is_its_sum = isinstance(response, Response) and response[:2] == (True, -1)
            is_exact = trusts_logarithms or not _may_be_shifted(written_out(peak.body, workload.stages))
            if is_its_sum and is_exact and is_free_shift(peak, workload.stages, workload.outputs):
                yield from ((peak.buffer, given), (total.buffer, Field(given.axes, ONE)))


def _may_be_shifted(score: Expr) -> bool:
    """Whether a bias, or a mask that is not -∞, may make a whole row so large that its logarithm is lost."""
    nodes = [node for node in walk(score) if isinstance(node, Op) and node.dtype.is_float]
    fills = (x for node in nodes if node.name == "select" for x in node.args[1:] if isinstance(x, Const))
    return any(node.name in ("add", "sub") for node in nodes) or any(math.isfinite(fill.value) for fill in fills)
