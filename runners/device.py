"""What the measurer needs of a device: arrays with known right results, and ways to run things on them."""

import pickle
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metasched.codegen.source import Binary
from metasched.compute.arrays import Array
from metasched.compute.workload import Workload
from metasched.runners.check import Checker, to_host
from metasched.runners.hard_inputs import HardInputs, hard_inputs
from metasched.runners.other_sizes import Sizes, other_sizes

POISON = 0xFF  # NaN in every float type
_MARGIN_BYTES = 4096


class Contender(NamedTuple):
    """A kernel or a library call that is ready to run."""

    once: Callable[[], float]  # runs it on the checked arrays, and gives a rough time in microseconds
    sampler: Callable[[float], Callable[[], float]]  # from the rough time, makes a function that times it well


class Expected(NamedTuple):
    """Inputs with their right results."""

    ordinary: Checker
    hard: list[HardInputs]
    elsewhere: Sequence[tuple[Sizes, Workload, Checker]] = ()  # at other values of its dynamic sizes

    @staticmethod
    def of(workload: Workload, is_strict: bool = False, inputs: Sequence[Array] = ()) -> "Expected":
        """The user's `inputs` take the place of the random ones, if they are of its sizes."""
        if inputs and [x.shape for x in inputs] == [x.shape for x in workload.fixed.inputs]:
            ordinary = Checker(workload.fixed, list(inputs), is_strict)
        else:
            ordinary = Checker.with_random_inputs(workload.fixed, is_strict)
        elsewhere = [(sizes, fixed, Checker.with_random_inputs(fixed)) for sizes, fixed in other_sizes(workload)]
        return Expected(ordinary, hard_inputs(workload.fixed, ordinary), elsewhere)

    def write(self) -> Path:
        """Into a temporary file: a pipe would take the arrays through the process that searches."""
        with tempfile.NamedTemporaryFile(prefix="expected-", delete=False) as file:
            pickle.dump(self, file, pickle.HIGHEST_PROTOCOL)
        return Path(file.name)

    @staticmethod
    def read(path: Path) -> "Expected":
        with path.open("rb") as file:
            expected: Expected = pickle.load(file)
        return expected


class Device(ABC):
    """Its inputs and outputs are flat arrays of bytes."""

    baseline_name: str

    def __init__(self, workload: Workload, expected: Expected, allocate: Callable[[int], Any]) -> None:
        self.workload, self.checker, self.hard_inputs = workload, expected.ordinary, expected.hard
        self.inputs = [allocate(tensor.nbytes) for tensor in workload.inputs]
        self.fill(self.checker.inputs)
        # Each output has margins, in which a stray write shows.
        self.blocks = [allocate(tensor.nbytes + 2 * _MARGIN_BYTES) for tensor in workload.outputs]
        self.outputs = [block[_MARGIN_BYTES:-_MARGIN_BYTES] for block in self.blocks]

    @abstractmethod
    def load(self, binary: Binary, sizes: Sizes | None = None) -> Contender:
        """`sizes` are the values of its symbols that the arrays are of, if not their samples."""

    @abstractmethod
    def baseline(self) -> Contender | None:
        """One call of a library that does the whole workload. It may also raise `ScheduleError` if there is none."""

    @abstractmethod
    def poison(self) -> None:
        """Fills the blocks with `POISON`."""

    def reset(self) -> None:
        """Makes the outputs ready for a checked run."""
        self.poison()
        for output, number in self.workload.updates:
            self.copy(self.outputs[output], self.inputs[number])

    @abstractmethod
    def copy(self, destination: Any, source: Any) -> None:
        """From an array of its own, or from NumPy's."""

    def fill(self, patterns: Sequence[Array]) -> None:
        """Repeats each pattern through its input."""
        for array, pattern in zip(self.inputs, patterns):
            self.copy(array[: pattern.nbytes], pattern.reshape(-1).view(np.uint8))
            done = pattern.nbytes
            while more := min(done, array.size - done):
                self.copy(array[done : done + more], array[:more])
                done += more

    def is_surely_right(self) -> bool:
        """A quick test of the outputs, where the device has one."""
        return False

    def fault(self) -> str | None:
        margins = (part for block in self.blocks for part in (block[:_MARGIN_BYTES], block[-_MARGIN_BYTES:]))
        if any((to_host(margin) != POISON).any() for margin in margins):
            return "it wrote outside its output"
        return None if self.is_surely_right() else self.checker.fault(self.outputs)
