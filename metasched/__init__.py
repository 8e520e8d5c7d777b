"""metasched: from the definition of a tensor operation to the fastest correct kernel."""

import os as _os

# A checkout keeps space/, cost_model/, runners/ and workloads/ beside this package; a wheel has them inside.
_root = _os.path.dirname(__path__[0])
if not _os.path.isdir(_os.path.join(__path__[0], "space")) and _os.path.isdir(_os.path.join(_root, "space")):
    __path__.append(_root)

from metasched import extend
from metasched.building import build, lowered
from metasched.compute.functions import (
    abs,
    cast,
    ceil,
    cos,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from metasched.compute.reductions import argmax, argmin, max, min, reducer, sum
from metasched.compute.reference import reference
from metasched.compute.size import Size
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.workload import Workload
from metasched.errors import (
    ArgumentError,
    BuildError,
    DatabaseError,
    DefinitionError,
    Error,
    ParseError,
    ProgramError,
    ScheduleError,
    TargetError,
    TuningError,
    TuningWarning,
)
from metasched.ir.stmt import Module, Program
from metasched.runtime.function import Function
from metasched.runtime.kernel import Kernel
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace
from metasched.space import sketches
from metasched.text import first_difference, parse, structural_equal, unparse, verify
from metasched.tuning import load, tune, tune_all
from metasched.version import VERSION as __version__
from metasched.workloads import workload
from metasched.workloads.quantize import Quantized, quantize

__all__ = [
    "ArgumentError",
    "BuildError",
    "DatabaseError",
    "DefinitionError",
    "Error",
    "Function",
    "Kernel",
    "Module",
    "ParseError",
    "Program",
    "ProgramError",
    "Quantized",
    "Schedule",
    "ScheduleError",
    "Size",
    "Sketch",
    "TargetError",
    "Tensor",
    "Trace",
    "TuningError",
    "TuningWarning",
    "Workload",
    "__version__",
    "abs",
    "argmax",
    "argmin",
    "build",
    "cast",
    "ceil",
    "compute",
    "cos",
    "erf",
    "exp",
    "extend",
    "first_difference",
    "floor",
    "load",
    "log",
    "lowered",
    "max",
    "maximum",
    "min",
    "minimum",
    "parse",
    "placeholder",
    "quantize",
    "reduce_axis",
    "reducer",
    "reference",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sketches",
    "sqrt",
    "structural_equal",
    "sum",
    "tanh",
    "tune",
    "tune_all",
    "unparse",
    "verify",
    "where",
    "workload",
]
