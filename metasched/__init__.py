"""metasched: from the definition of a tensor operation to the fastest correct kernel."""

import os as _os
import typing as _typing
from importlib import import_module as _import
from importlib.util import find_spec as _find

# A checkout keeps space/, cost_model/, runners/ and workloads/ beside this package; a wheel has them inside.
_root = _os.path.dirname(__path__[0])
if not _os.path.isdir(_os.path.join(__path__[0], "space")) and _os.path.isdir(_os.path.join(_root, "space")):
    __path__.append(_root)

from metasched.compute.derivatives import gradient
from metasched.compute.einsum import einsum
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
from metasched.compute.reductions import argmax, argmin, max, min, reducer, scan, sum
from metasched.compute.reference import reference
from metasched.compute.scatters import scatter
from metasched.compute.size import Size
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.workload import Workload
from metasched.errors import (
    ArgumentError,
    BuildError,
    DatabaseError,
    DefinitionError,
    Error,
    NoDerivative,
    ParseError,
    ProgramError,
    ScheduleError,
    TargetError,
    TuningError,
    TuningWarning,
)
from metasched.ir.stmt import Module, Program
from metasched.version import VERSION as __version__
from metasched.workloads import workload
from metasched.workloads.quantize import Quantized, quantize

if _typing.TYPE_CHECKING:
    from metasched import extend
    from metasched.api.building import build, lowered
    from metasched.api.stored import load_workloads
    from metasched.api.text import first_difference, parse, structural_equal, unparse, verify
    from metasched.api.tuning import load, tune, tune_all
    from metasched.reporting import report
    from metasched.runtime.function import Function
    from metasched.runtime.kernel import Kernel
    from metasched.schedule.schedule import Schedule
    from metasched.schedule.sketch import Sketch
    from metasched.schedule.trace import Trace
    from metasched.space import sketches
else:
    # The compiler and the search take longer to import than all of the above, so they wait until they are named.
    _HOMES = {
        "api.building": ("build", "lowered"),
        "reporting": ("report",),
        "runtime.function": ("Function",),
        "runtime.kernel": ("Kernel",),
        "schedule.schedule": ("Schedule", "Trace"),  # a trace knows the primitives once they are imported
        "schedule.sketch": ("Sketch",),
        "space": ("sketches",),
        "api.stored": ("load_workloads",),
        "api.text": ("first_difference", "parse", "structural_equal", "unparse", "verify"),
        "api.tuning": ("load", "tune", "tune_all"),
    }

    def __getattr__(name: str) -> object:
        for home in (home for home, names in _HOMES.items() if name in names):
            return globals().setdefault(name, getattr(_import(f"metasched.{home}"), name))
        if name.isidentifier() and not name.startswith("_") and _find(f"metasched.{name}"):
            return _import(f"metasched.{name}")
        raise AttributeError(f"module 'metasched' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ArgumentError",
    "BuildError",
    "DatabaseError",
    "DefinitionError",
    "Error",
    "Function",
    "Kernel",
    "Module",
    "NoDerivative",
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
    "einsum",
    "erf",
    "exp",
    "extend",
    "first_difference",
    "floor",
    "gradient",
    "load",
    "load_workloads",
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
    "report",
    "round",
    "rsqrt",
    "scan",
    "scatter",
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
