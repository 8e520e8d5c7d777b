"""The user's arrays for a search to check and time on."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from metasched.compute.workload import Workload, check_workload
from metasched.errors import ArgumentError
from metasched.hardware.target import Target
from metasched.runtime.arguments import Signature, matching, with_numbers_as_arrays
from metasched.search.interfaces import Runner

MakeRunner = Callable[[Workload, Target], Runner]


def with_examples(runner: MakeRunner, workload: Workload, arrays: Sequence[Any]) -> MakeRunner:
    """The runner gets copies in the host's memory. With dynamic sizes, they are those of one sample."""
    check_workload(workload, may_be_dynamic=True)
    if not isinstance(arrays, list | tuple):
        raise ArgumentError(f"inputs must be a list with an array for each input, not {arrays!r:.80}")
    if not callable(runner) or "inputs" not in inspect.signature(runner).parameters:
        raise ArgumentError("with inputs, a runner of your own must take them by the keyword inputs")
    arrays = with_numbers_as_arrays(Signature.of(workload), arrays)
    shapes = [tuple(getattr(array, "shape", ())) for array in arrays]
    at_samples = [workload.at(**sample).inputs for sample in workload.samples]
    tensors = next((each for each in at_samples if [x.shape for x in each] == shapes), at_samples[-1])
    if workload.sizes and [x.shape for x in tensors] != shapes:
        raise ArgumentError(f"inputs must have the sizes of one of the samples {workload.samples}, not {shapes}")
    pairs = zip(matching(arrays, tensors, "input"), tensors)
    copies = [given.library.copy_on_host(given.array, tensor.dtype) for given, tensor in pairs]
    return partial(runner, inputs=copies)  # type: ignore[call-arg]
