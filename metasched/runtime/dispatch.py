"""Calls a kernel as an operator, where autograd or a tracer must see it: a raw address tells PyTorch nothing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.autograd import forward_ad

from metasched.compute.dimensions import dimensions_of
from metasched.errors import ArgumentError, NoDerivative
from metasched.runtime.arguments import Signature

if TYPE_CHECKING:
    from metasched.runtime.function import Function

# A graph names its function by a hash of the code, so that in another process it cannot meet a different one.
# It may outlive every other reference to the function, so none is ever removed.
_functions: dict[str, "Function"] = {}


def dispatched(function: "Function", arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
    signature = function._signature
    if not signature.inputs:
        raise ArgumentError(f"{function!r} has no inputs, so PyTorch cannot trace it; call it beforehand")
    tensors = [x if isinstance(x, torch.Tensor) else torch.as_tensor(x) for x in arrays]
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NoDerivative(f"{function!r} has no derivative, so it cannot take a tensor that has a tangent")
    if given is not None and not (len(given) == len(signature.outputs) and all(map(torch.is_tensor, given))):
        raise ArgumentError(f"where PyTorch traces or differentiates, out must be {len(signature.outputs)} tensors")
    results = _call(_registered(function), tensors, list(given) if given and signature.updates_outputs else [])
    updated = dict(signature.in_place)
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


def _register(function: "Function") -> str:
    _functions[function._digest] = function
    return function._digest


def _function(key: str) -> "Function":
    if key not in _functions:
        raise ArgumentError(
            "this graph calls a kernel that another process traced; to save a graph, trace an operator"
            " from metasched.pytorch.register_operator"
        )
    return _functions[key]


def _run(key: str, inputs: list[torch.Tensor], updated: list[torch.Tensor]) -> list[torch.Tensor]:
    in_place = dict(_function(key)._signature.in_place).values()
    inputs = [each.clone() if number in in_place else each for number, each in enumerate(inputs)]
    results = _function(key)._call(inputs, [each.clone() for each in updated] or None)
    return list(results) if isinstance(results, tuple) else [results]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.key = inputs[0]


def _backward(ctx: Any, *gradients: object) -> NoReturn:
    raise NoDerivative(
        f"{_function(ctx.key)!r} has no gradient; detach its inputs, or give it one with"
        " metasched.pytorch.register_operator(...).register_autograd"
    )


_registered = torch.compiler.assume_constant_result(_register)
_call = torch.library.custom_op(
    "metasched::call", _run, mutates_args=(), schema="(str key, Tensor[] inputs, Tensor[] updated) -> Tensor[]"
)
_call.register_fake(lambda key, inputs, updated: empty_results(_function(key)._signature, inputs))
_call.register_autograd(_backward, setup_context=_remember)
