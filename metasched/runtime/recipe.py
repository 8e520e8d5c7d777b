"""What a kernel knows so that it can be differentiated."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from metasched.compute.workload import Workload

if TYPE_CHECKING:
    from metasched.runtime.function import Function


class Recipe(NamedTuple):
    workload: Workload
    make: Callable[[Workload], "Function"]  # gives the kernel of a gradient, as this one was made
