"""Epilogues: ordinary elementwise stages after a contraction."""

import math
from collections.abc import Callable

from metasched.compute.functions import cast, erf, maximum, minimum, sigmoid, tanh
from metasched.compute.tensor import Tensor, compute, placeholder
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.errors import DefinitionError
from metasched.ir.dtype import DType
from metasched.workloads.parameters import choice

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "hardswish": lambda x: x * minimum(maximum(x + 3, 0), 6) * (1 / 6),
}
STEPS = ("bias", *_ACTIVATIONS, "add_residual", "mul_residual")


def epilogue_steps(epilogue: object) -> list[str]:
    text = "" if epilogue is None else str(epilogue).strip()
    return [choice("epilogue step", step.strip(), STEPS) for step in text.split("+")] if text else []


def with_epilogue(operands: list[Tensor], result: Tensor, steps: list[str], dtype: DType, channel: int) -> Workload:
    """The workload that applies `steps` to `result` and stores `dtype`. A bias runs along `channel`."""
    inputs = list(operands)
    for step in steps:
        if step in _ACTIVATIONS and step != "relu" and not dtype.is_float:
            raise DefinitionError(f"the epilogue step {step} gives floats; set out_dtype to a float type")
        result = _apply(step, result, inputs, dtype, channel)
    return stored_as(inputs, result, dtype)


def stored_as(inputs: list[Tensor], result: Tensor, dtype: DType) -> Workload:
    if result.dtype is dtype:
        return Workload(inputs, [result])
    return Workload(inputs, [compute(result.shape, lambda *index: cast(result[index], dtype), "out")])


def _apply(step: str, x: Tensor, inputs: list[Tensor], dtype: DType, channel: int) -> Tensor:
    if step in _ACTIVATIONS:
        return compute(x.shape, lambda *index: _ACTIVATIONS[step](x[index]), step)
    if step == "bias":
        inputs.append(bias := placeholder(x.shape[channel], dtype, "bias"))
        return compute(x.shape, lambda *index: x[index] + bias[index[channel]], "biased")
    inputs.append(residual := placeholder(x.shape, dtype, "residual"))
    combine = Value.__add__ if step == "add_residual" else Value.__mul__
    return compute(x.shape, lambda *index: combine(x[index], residual[index]), step)
