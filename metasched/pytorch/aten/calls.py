"""An ATen call whose tensors are terms and whose sizes are numbers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from metasched.ir.dtype import DType, as_dtype
from metasched.pytorch.aten.terms import Term
from metasched.pytorch.nodes import Unsupported, aten, named_arguments

_DTYPES = ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
_DTYPES += ["float8_e4m3fn", "float8_e5m2"]


@dataclass(frozen=True)
class AtenCall:
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    shape: tuple[int, ...]  # of the result or, if it has several, of the first that is used
    dtype: DType
    used: Mapping[int, tuple[tuple[int, ...], DType]] = field(default_factory=dict)  # of several results, by number
    # Conditions that eager would raise an error for, if they did not hold. A translation adds to them.
    checks: list[Term] = field(default_factory=list)
    assumptions: list[int] = field(default_factory=list)  # formulas of dynamic sizes, which must be positive
    is_in_range: bool = False  # whether its indices are known to be, and not to be negative

    @cached_property
    def given(self) -> dict[str, Any]:
        return named_arguments(self.target, self.args, self.kwargs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        return str(self.target.__name__).partition(".")[0].strip("_")

    def shaped(self, term: Term) -> Term:
        """Drops dimensions of one element, or adds some, to give it the result's shape."""
        assert term.size == self.size

        def element(*index: Any) -> Any:
            long = (each for each, extent in zip(index, self.shape) if extent > 1)
            return term[[next(long) if extent > 1 else 0 for extent in term.shape]]

        return Term.of(self.shape, term.dtype, element)


Meaning = Callable[[AtenCall], Any]  # gives a term, or a sequence of them


def table(by_names: Mapping[str, Any]) -> dict[Any, Any]:
    """Each key lists calls such as `add.Tensor`, `neg` or `prims::neg`. Those that PyTorch lacks are left out."""
    found = {}
    for name, value in ((name, value) for names, value in by_names.items() for name in names.split()):
        library, _, call = name.rpartition("::")
        packet, _, overload = call.partition(".")
        overloads = getattr(getattr(torch.ops, library) if library else aten, packet, None)
        found[getattr(overloads, overload or "default", None)] = value
    return {call: value for call, value in found.items() if call is not None}


def dtype_for(tensor: torch.Tensor) -> DType:
    name, device = str(tensor.dtype).removeprefix("torch."), tensor.device.type
    if name not in _DTYPES or device not in ("cpu", "cuda") or tensor.layout is not torch.strided:
        raise Unsupported(f"it is {name} on {device}")
    return as_dtype(name)


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.value)
