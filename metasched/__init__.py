"""metasched: from the definition of a tensor operation to the fastest correct kernel."""

import os as _os

# A checkout keeps space/, cost_model/, runners/ and workloads/ beside this package; a wheel has them inside.
_root = _os.path.dirname(__path__[0])
if not _os.path.isdir(_os.path.join(__path__[0], "space")) and _os.path.isdir(_os.path.join(_root, "space")):
    __path__.append(_root)

from metasched.compute.functions import (
    abs,
    cast,
    ceil,
    cos,
    erf,
    exp,
    floor,
    log,
    max,
    maximum,
    min,
    minimum,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sum,
    tanh,
    where,
)
from metasched.compute.reference import reference
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.workload import Workload
from metasched.errors import (
    ArgumentError,
    BuildError,
    DatabaseError,
    DefinitionError,
    Error,
    ParseError,
    ScheduleError,
    TargetError,
    TuningError,
    TuningWarning,
)
from metasched.ir.equal import structural_equal
from metasched.ir.parser import parse
from metasched.ir.stmt import Program
from metasched.runtime.kernel import Kernel
from metasched.schedule.schedule import Schedule
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace
from metasched.space import sketches
from metasched.tuning import load, tune
from metasched.version import VERSION as __version__
from metasched.workloads import workload

__all__ = [
    "ArgumentError",
    "BuildError",
    "DatabaseError",
    "DefinitionError",
    "Error",
    "Kernel",
    "ParseError",
    "Program",
    "Schedule",
    "ScheduleError",
    "Sketch",
    "TargetError",
    "Tensor",
    "Trace",
    "TuningError",
    "TuningWarning",
    "Workload",
    "__version__",
    "abs",
    "cast",
    "ceil",
    "compute",
    "cos",
    "erf",
    "exp",
    "floor",
    "load",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "parse",
    "placeholder",
    "reduce_axis",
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
    "where",
    "workload",
]
