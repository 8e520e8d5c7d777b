"""Finds an operator by name and checks its keys."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from metasched.compute.size import PREFIX, Size
from metasched.compute.workload import Workload, liberties
from metasched.errors import DefinitionError, unknown
from metasched.ir.expr import MAX_ELEMENTS
from metasched.workloads.attention import attention
from metasched.workloads.classic import FAMILIES, Family
from metasched.workloads.conv import conv2d
from metasched.workloads.conv3d import conv3d
from metasched.workloads.conv_gradients import conv2d_backward_weight, conv2d_transpose
from metasched.workloads.experts import experts
from metasched.workloads.gemm import gemm, scaled_gemm
from metasched.workloads.norms import layer_norm, rms_norm, softmax
from metasched.workloads.paged_attention import paged_attention
from metasched.workloads.parameters import BadValue, Reading, dtypes, integer
from metasched.workloads.pooling import pool2d
from metasched.workloads.quantized import quantized_gemm


@dataclass(frozen=True)
class Description:
    """How a workload was described. It is defined when it is first needed."""

    op: str
    parameters: dict[str, object]  # every key, with defaults filled in
    name: str
    define: Callable[[], Workload]
    given: tuple[str, ...] = ()  # the keys that the user set
    uses: int = 1  # its `count`: how often it runs, which weighs it against others
    label: str = ""  # its name in a file
    group: str = ""  # those that a benchmark sums up together
    code: tuple[str, ...] = ()  # lines of Python that set `workload`, if it is no built-in operator

    @property
    def workload(self) -> Workload:
        return self.define()

    @property
    def title(self) -> str:
        return self.label or self.name


def _classic(family: Family, sizes: tuple[int, ...], *, dtype: object = "float32", out_dtype: object = None) -> Reading:
    named, (operand, result) = dict(zip(family.keys.split(), sizes)), dtypes(dtype, out_dtype)
    defined = family.define(operand, result, **named)
    return Reading({**named, "dtype": operand, "out_dtype": result}, lambda: defined)


OPERATORS: dict[str, Callable[..., Reading]] = {
    "gemm": gemm,
    "scaled_gemm": scaled_gemm,
    "quantized_gemm": quantized_gemm,
    "conv2d": conv2d,
    "conv2d_transpose": conv2d_transpose,
    "conv2d_backward_weight": conv2d_backward_weight,
    "conv3d": conv3d,
    "attention": attention,
    "paged_attention": paged_attention,
    "experts": experts,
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
_MOST_USES = 10**15
_SPELLINGS = {name.lower(): name for name in OPERATORS}


def workload(op: str, /, **parameters: object) -> Workload:
    """A built-in operator such as `"gemm"`, or a classic workload such as `"C2D:0"`."""
    return describe(op, parameters).workload


def is_operator(name: str) -> bool:
    return name.lower() in _SPELLINGS


def _spelled(op: str) -> str:
    if not is_operator(str(op)):
        raise BadValue("op", unknown("operator", op, OPERATORS))
    return _SPELLINGS[op.lower()]


def keys_of(op: str) -> Mapping[str, bool]:
    """Each of its keys, and whether it must be given."""
    return _keys(_spelled(op))


@cache
def _keys(name: str) -> dict[str, bool]:
    declared = inspect.signature(OPERATORS[name]).parameters
    return {key: each.default is each.empty for key, each in declared.items()} | {"math": False}


def uses_of(count: str) -> int:
    if count.startswith(PREFIX):
        raise BadValue("count", "count cannot be dynamic")
    return integer("count", count, most=_MOST_USES)


def describe(op: str, given: Mapping[str, object], uses: int = 1, label: str = "", group: str = "") -> Description:
    keys = _keys(op := _spelled(op))
    if strays := [key for key in given if key not in keys]:
        raise BadValue(strays[0], unknown(f"{op} key", strays[0], keys))
    if missing := [key for key, is_needed in keys.items() if is_needed and key not in given]:
        blanks = " ".join(f"{key}=…" for key in missing)
        raise BadValue(missing[0], f"{op} needs {', '.join(missing)}: add {blanks}")
    settings = dict(given)
    precision = _math(settings.pop("math")) if "math" in settings else "ieee"
    read, plain = OPERATORS[op](**settings)
    parameters = {**read, "math": precision}
    if is_dynamic := Size in map(type, read.values()):
        parameters |= {key: str(value) for key, value in read.items() if isinstance(value, Size)}
    shown = [key for key in keys if key in given and parameters[key] != ""]
    name = " ".join([op] + [f"{key}={parameters[key]!s}" for key in shown])
    defined: list[Workload] = []

    def define() -> Workload:
        if not defined:
            defined.append(Workload((each := plain()).inputs, each.outputs, name, math=precision))
        return defined[0]

    # Only the definition shows whether a size may be dynamic, or is too large.
    if is_dynamic or math.prod([x for x in read.values() if type(x) is int and x]) > MAX_ELEMENTS:
        define()
    return Description(op, parameters, name, define, tuple(shown), uses, label, group)


def _math(given: object) -> str:
    try:
        return "+".join(liberties(given)) or "ieee"
    except DefinitionError as error:
        raise BadValue("math", str(error)) from None
