"""Epilogues: ordinary elementwise stages after a contraction."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metasched.compute.functions import cast, erf, maximum, minimum, sigmoid, tanh
from metasched.compute.tensor import Tensor, compute, placeholder
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.errors import unknown
from metasched.ir.dtype import DType
from metasched.workloads.parameters import BadValue, choice

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "hardswish": lambda x: x * minimum(maximum(x + 3, 0), 6) * (1 / 6),
}
STEPS = ("bias", *ACTIVATIONS, "add_residual", "mul_residual")
_SHAPES, _MOST_STEPS = ("vector", "row", "full"), 32


class Epilogue(NamedTuple):
    steps: tuple[str, ...] = ()
    bias_shape: str = "vector"
    residual_shape: str = "full"

    @staticmethod
    def of(steps: object, bias_shape: object, residual_shape: object, dtype: DType) -> "Epilogue":
        text = "" if steps is None else str(steps).strip()
        if text.count("+") >= _MOST_STEPS:
            raise BadValue("epilogue", f"an epilogue may have at most {_MOST_STEPS} steps")
        listed = tuple(_step(step.strip(), dtype) for step in text.split("+")) if text else ()
        shapes = choice("bias_shape", bias_shape, _SHAPES), choice("residual_shape", residual_shape, _SHAPES)
        return Epilogue(listed, *shapes)

    @property
    def keys(self) -> dict[str, object]:
        return {"epilogue": "+".join(self.steps), "bias_shape": self.bias_shape, "residual_shape": self.residual_shape}

    def after(self, operands: list[Tensor], result: Tensor, dtype: DType, channel: int, row_rank: int) -> Workload:
        """The workload that applies the steps to `result` and stores `dtype`.

        A vector runs along the dimension `channel`, and so does a row, which has `row_rank` dimensions.
        """
        inputs, given = list(operands), DType.BFLOAT16 if dtype.is_float8 else dtype
        for step in self.steps:
            if step in ACTIVATIONS:
                result = _activated(result, step)
                continue
            form, rank = self.bias_shape if step == "bias" else self.residual_shape, len(result.shape)
            row = [dim if dim == channel % rank else None for dim in range(rank - row_rank, rank)]
            dims = [channel] if form == "vector" else row if form == "row" else list(range(rank))
            shape = [1 if dim is None else result.shape[dim] for dim in dims]
            inputs.append(placeholder(shape, given, "bias" if step == "bias" else "residual"))
            result = _combined(result, step, inputs[-1], dims)
        return stored_as(inputs, result, dtype)


def _step(given: str, dtype: DType) -> str:
    if (step := given.lower()) not in STEPS:
        raise BadValue("epilogue", unknown("epilogue step", given, STEPS))
    if step in ACTIVATIONS and step != "relu" and not dtype.is_float:
        raise BadValue("epilogue", f"the epilogue step {step} gives floats; set out_dtype to a float type")
    return step


def stored_as(inputs: list[Tensor], result: Tensor, dtype: DType) -> Workload:
    if result.dtype is dtype:
        return Workload(inputs, [result])
    return Workload(inputs, [compute(result.shape, lambda *index: cast(result[index], dtype), "out")])


def _activated(x: Tensor, step: str) -> Tensor:
    return compute(x.shape, lambda *index: ACTIVATIONS[step](x[index]), step)


def _combined(x: Tensor, step: str, other: Tensor, dims: Sequence[int | None]) -> Tensor:
    """Each dimension of `other` follows one of `dims`, or has a single element."""

    def element(*index: Value) -> Value:
        operand = other[tuple(0 if dim is None else index[dim] for dim in dims)]
        return x[index] * operand if step == "mul_residual" else x[index] + operand

    return compute(x.shape, element, "biased" if step == "bias" else step)
