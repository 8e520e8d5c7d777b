"""Calls a kernel as an operator, where autograd or a tracer must see it: a raw address tells PyTorch nothing."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch.autograd import forward_ad

from metasched.compute.derivatives import gradient, is_differentiable
from metasched.compute.dimensions import dimensions_of
from metasched.errors import ArgumentError, Error, NoDerivative
from metasched.runtime.arguments import Signature
from metasched.runtime.function import Function
from metasched.runtime.recipe import Recipe


class _Gradient:
    """Its kernel is made at the first call. A tracer needs only the signature."""

    def __init__(self, of: "Function | _Gradient", wanted: Sequence[int]) -> None:
        if not of._recipe:
            raise NoDerivative(f"{of!r} has no gradient, since it was not made from a definition; detach its inputs")
        forward = of._recipe.workload
        for output in (x for x in forward.outputs if x.dtype.is_float and not is_differentiable(x)):
            raise NoDerivative(f"{forward} has no gradient, since it rounds to {output.dtype}; detach its inputs")
        workload = gradient(forward, [forward.inputs[number] for number in wanted])
        self._recipe: Recipe = of._recipe._replace(workload=workload)
        self._signature = Signature.of(workload)
        self._key: str = f"{of._key}/{' '.join(map(str, wanted))}"
        self.reads = [any(x in stage.reads for stage in workload.stages) for x in workload.inputs]

    @cached_property
    def _function(self) -> Function:
        return self._recipe.make(self._recipe.workload)

    def _call(self, arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
        return self._function._call(arrays, given)


# A graph names its function by a hash of the code, and a gradient by one of the definition, so that in another process
# it cannot meet a different one. It may outlive every other reference to the function, so none is ever removed.
_functions: dict[str, Function] = {}


def dispatched(function: Function, arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
    signature = function._signature
    if not signature.inputs:
        raise ArgumentError(f"{function!r} has no inputs, so PyTorch cannot trace it; call it beforehand")
    tensors = [x if isinstance(x, torch.Tensor) else torch.as_tensor(x) for x in arrays]
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NoDerivative(f"{function!r} has no derivative in forward mode, so it takes no tensor with a tangent")
    if given is not None and not (len(given) == len(signature.outputs) and all(map(torch.is_tensor, given))):
        raise ArgumentError(f"where PyTorch traces or differentiates, out must be {len(signature.outputs)} tensors")
    updated = dict(signature.in_place)
    old = [x.clone() if n in updated.values() and torch.is_grad_enabled() else x for n, x in enumerate(tensors)]
    results = _call(_registered(function), old, list(given) if given and signature.updates_outputs else [])
    results = [tensors[updated[n]].copy_(result) if n in updated else result for n, result in enumerate(results)]
    for tensor, place, result in zip(signature.outputs, given or (), results):
        if (place.shape, place.dtype, place.device) != (result.shape, result.dtype, result.device):
            raise ArgumentError(
                f"the output {tensor.name} must have the shape {tuple(result.shape)} and the dtype {tensor.dtype},"
                f" and be on {result.device}"
            )
        place.copy_(result)
    results = given or results
    return results[0] if len(results) == 1 else tuple(results)


def empty_results(signature: Signature, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What a tracer takes for the results."""
    sizes = {symbol: inputs[number].shape[dim] for symbol, (number, dim) in dimensions_of(signature.inputs).items()}
    return [inputs[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in signature.at(sizes).outputs]


def register(function: Function) -> str:
    _functions[function._digest] = _functions[function._key] = function
    return function._digest


def save_for_gradients(ctx: Any, key: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Keeps only the tensors that the gradients read."""
    tensors = [*inputs, *outputs]
    ctx.likes, ctx.needs = [(x.shape, x.dtype) for x in tensors], [x.requires_grad for x in inputs]
    wanted = " ".join(str(number) for number, is_needed in enumerate(ctx.needs) if is_needed)
    try:
        derived = _gradient(_function(key), wanted)
    except Error as error:  # the forward pass can do without
        ctx.refusal = str(error)
        return
    ctx.refusal, ctx.key = None, derived._key
    ctx.save_for_backward(*(x if is_read else None for x, is_read in zip(tensors, derived.reads)))


def gradients_of(ctx: Any, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Of the inputs, from those of the outputs."""
    seeds = [x for x, (_, dtype) in zip(given, ctx.likes[len(ctx.needs) :]) if dtype.is_floating_point]
    if ctx.refusal:
        return [
            _missing(seeds, *like, ctx.refusal) if is_needed else None for like, is_needed in zip(ctx.likes, ctx.needs)
        ]
    assert seeds[0] is not None
    pairs = zip(ctx.saved_tensors, ctx.likes)
    saved = [seeds[0].new_empty(shape, dtype=dtype) if x is None else x for x, (shape, dtype) in pairs]
    found = iter(_call(ctx.key, [*saved, *seeds], []))
    return [next(found) if is_needed else None for is_needed in ctx.needs]


def _function(key: str) -> Function | _Gradient:
    """A gradient is derived when it is first named, which a graph from PyTorch's cache may be the first to do."""
    forward, _, wanted = key.rpartition("/")
    if forward:
        return _gradient(_function(forward), wanted)
    if key not in _functions:
        raise ArgumentError(
            "this graph calls a kernel that another process traced; to save a graph, trace an operator"
            " from metasched.pytorch.register_operator"
        )
    return _functions[key]


@cache
def _gradient(of: Function | _Gradient, wanted: str) -> _Gradient:
    return _Gradient(of, list(map(int, wanted.split())))


def _run(key: str, inputs: list[torch.Tensor], updated: list[torch.Tensor]) -> list[torch.Tensor]:
    in_place = dict(_function(key)._signature.in_place).values()
    inputs = [each.clone() if number in in_place else each for number, each in enumerate(inputs)]
    results = _function(key)._call(inputs, [each.clone() for each in updated] or None)
    return list(results) if isinstance(results, tuple) else [results]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[torch.Tensor]) -> None:
    key, own, updated = inputs
    ctx.count = len(own)
    save_for_gradients(ctx, key, [*own, *updated], output)


def _backward(ctx: Any, given: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    found = gradients_of(ctx, given)
    return None, found[: ctx.count], found[ctx.count :]


def _refuse(gradients: list[torch.Tensor], shape: list[int], dtype: torch.dtype, reason: str) -> torch.Tensor:
    raise NoDerivative(reason)


_registered = torch.compiler.assume_constant_result(register)
_call = torch.library.custom_op(
    "metasched::call", _run, mutates_args=(), schema="(str key, Tensor[] inputs, Tensor[] updated) -> Tensor[]"
)
_call.register_fake(lambda key, inputs, updated: empty_results(_function(key)._signature, inputs))
_call.register_autograd(_backward, setup_context=_setup_context)
# An operator, so that a backward pass can be traced, as `torch.compile` does at once, and raises only if it is run.
_missing = torch.library.custom_op("metasched::missing_gradient", _refuse, mutates_args=())
_missing.register_fake(lambda gradients, shape, dtype, reason: gradients[0].new_empty(shape, dtype=dtype))
