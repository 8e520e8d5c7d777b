"""Finds an operator by name and checks its keys."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from metasched.compute.size import PREFIX, Size
from metasched.compute.workload import Workload
from metasched.errors import DefinitionError, unknown
from metasched.workloads.classic import FAMILIES, Family
from metasched.workloads.conv import conv2d
from metasched.workloads.conv_gradients import conv2d_backward_weight, conv2d_transpose
from metasched.workloads.gemm import gemm, scaled_gemm
from metasched.workloads.norms import layer_norm, rms_norm, softmax
from metasched.workloads.parameters import dtypes, integer
from metasched.workloads.pooling import pool2d
from metasched.workloads.quantized import quantized_gemm

# An operator gives its workload, and the value that it took for each key.
Operator = Callable[..., tuple[Workload, dict[str, object]]]


class Description(NamedTuple):
    """A workload, and how its description was read."""

    workload: Workload
    op: str
    parameters: dict[str, object]  # every key, with defaults filled in
    given: tuple[str, ...] = ()  # the keys that the user set
    uses: int = 1  # its `count`: how often it runs, which weighs it against others
    label: str = ""  # its name in a file
    group: str = ""  # those that a benchmark sums up together

    @property
    def title(self) -> str:
        return self.label or self.workload.name


def _classic(
    family: Family, sizes: tuple[int, ...], *, dtype: object = "float32", out_dtype: object = None
) -> tuple[Workload, dict[str, object]]:
    named, (operand, result) = dict(zip(family.keys.split(), sizes)), dtypes(dtype, out_dtype)
    return family.define(operand, result, **named), {**named, "dtype": operand, "out_dtype": result}


OPERATORS: dict[str, Operator] = {
    "gemm": gemm,
    "scaled_gemm": scaled_gemm,
    "quantized_gemm": quantized_gemm,
    "conv2d": conv2d,
    "conv2d_transpose": conv2d_transpose,
    "conv2d_backward_weight": conv2d_backward_weight,
    "softmax": softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "max_pool2d": partial(pool2d, False),
    "avg_pool2d": partial(pool2d, True),
}
OPERATORS |= {
    f"{name}:{number}": partial(_classic, family, sizes)
    for name, family in FAMILIES.items()
    for number, sizes in enumerate(family.configurations)
}


def workload(op: str, /, **parameters: object) -> Workload:
    """A built-in operator such as `"gemm"`, or a classic workload such as `"C2D:0"`."""
    return describe(op, parameters).workload


def is_operator(name: str) -> bool:
    return name.lower() in map(str.lower, OPERATORS)


def _spelled(op: str) -> str:
    name = next((name for name in OPERATORS if name.lower() == str(op).lower()), None)
    if name is None:
        raise DefinitionError(unknown("operator", op, OPERATORS))
    return name


def keys_of(op: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(OPERATORS[_spelled(op)]).parameters


def uses_of(count: str) -> int:
    if count.startswith(PREFIX):
        raise DefinitionError("count cannot be dynamic")
    return integer("count", count)


def describe(op: str, given: Mapping[str, object]) -> Description:
    name, keys = _spelled(op), keys_of(op)
    for key in given:
        if key not in (*keys, "math"):
            raise DefinitionError(unknown(f"{name} key", key, (*keys, "math")))
    if missing := [key for key, spec in keys.items() if spec.default is spec.empty and key not in given]:
        raise DefinitionError(f"{name} needs {', '.join(missing)}: add {' '.join(f'{key}=…' for key in missing)}")
    plain, parameters = OPERATORS[name](**{key: value for key, value in given.items() if key != "math"})
    result = Workload(plain.inputs, plain.outputs, math=str(given.get("math", "ieee")))
    parameters = {key: str(value) if isinstance(value, Size) else value for key, value in parameters.items()}
    parameters["math"] = "+".join(result.math) or "ieee"
    shown = tuple(key for key in (*keys, "math") if key in given and parameters[key] != "")
    result.name = " ".join([name, *(f"{key}={parameters[key]}" for key in shown)])
    return Description(result, name, parameters, shown)
