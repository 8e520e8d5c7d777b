"""Checks the arrays of a call against what the code expects, and keeps their owners' streams in order."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from metasched.compute.size import as_extent
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError
from metasched.hardware.target import Target
from metasched.ir.expr import Buffer, Symbol
from metasched.ir.extent import shape_at
from metasched.runtime.arrays import NUMPY, Argument, Library
from metasched.runtime.driver import is_capturing, wait_for


class Signature(NamedTuple):
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    updates_outputs: bool = False  # it may read them, or leave some elements as they were
    in_place: tuple[tuple[int, int], ...] = ()  # the positions of each output that is an input too, and of that input

    @staticmethod
    def of(workload: Workload) -> "Signature":
        return Signature(workload.inputs, workload.outputs, in_place=workload.updates)

    @property
    def reads_outputs(self) -> bool:
        return self.updates_outputs or bool(self.in_place)

    def at(self, values: Mapping[Symbol, Any]) -> "Signature":
        """With a value for each dynamic size."""

        def fixed(tensors: Sequence[Buffer]) -> tuple[Buffer, ...]:
            return tuple(x.reshaped(shape_at(map(as_extent, x.shape), values)) for x in tensors)

        return self._replace(inputs=fixed(self.inputs), outputs=fixed(self.outputs))


def with_numbers_as_arrays(signature: Signature, arrays: Sequence[Any]) -> Sequence[Any]:
    """A Python number may stand for an input of no dimensions. It goes where the other inputs are, with no wait."""
    numbers = [isinstance(array, int | float) for array in arrays]
    if not any(numbers) or len(arrays) != len(signature.inputs):
        return arrays
    like = next((array for array, is_number in zip(arrays, numbers) if not is_number), np.empty(()))
    pairs = enumerate(zip(arrays, signature.inputs))
    return [_as_array(x, tensor, like) if numbers[n] and not tensor.shape else x for n, (x, tensor) in pairs]


def _as_array(number: float, tensor: Buffer, like: Any) -> Any:
    least, most = tensor.dtype.limits
    if not tensor.dtype.is_float and (isinstance(number, float) or not least <= number <= most):
        raise ArgumentError(f"the input {tensor.name} must be an integer from {least} to {most}, not {number!r}")
    if (torch := sys.modules.get("torch")) and isinstance(like, torch.Tensor):  # in a way that it can trace
        return like.new_full((), number, dtype=getattr(torch, tensor.dtype.value))
    library = Argument.of(like, "an input").library
    with library.selected():
        (array := library.empty((), tensor.dtype)).fill(number)
    return array


def given_outputs(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, tuple | list) else (out,)


def returned(given: Sequence[Any] | None, first: Argument, results: Sequence[Any]) -> Any:
    """What a call gives: the caller's own outputs, or else `results` as arrays of the first argument's kind."""
    arrays = list(given or ()) or [first.like_given(result) for result in results]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def checked_arguments(
    signature: Signature, target: Target, arrays: Sequence[Any], out: Sequence[Any] | None
) -> tuple[list[Argument], list[Argument]]:
    """The inputs, and the outputs if the caller gave any or some are inputs."""
    inputs = matching(arrays, signature.inputs, "input")
    outputs = [] if out is None else matching(out, signature.outputs, "output")
    devices = [argument.library.device for argument in inputs + outputs]
    if not target.is_gpu and any(device is not None for device in devices):
        raise ArgumentError("an array is on a GPU device, but the kernel was tuned for the CPU; move it")
    if len(set(devices)) > 1:
        places = ", ".join("cpu" if device is None else f"cuda:{device}" for device in devices)
        raise ArgumentError(f"the arrays are on different devices ({places}); move them to one")
    if signature.in_place:
        outputs = _with_updated(signature, inputs, outputs)
    if outputs:
        _check_writable(signature, inputs, outputs)
    return inputs, outputs


@contextmanager
def in_order(library: Library, arguments: Sequence[Argument]) -> Iterator[None]:
    """For work on the stream of `library`. An owner with another stream may still write an array, or soon reuse it.

    DLPack does not tell which stream that is, so the call waits.
    """
    if library.device is None:
        yield
        return
    stream = library.stream()
    others = {each.library.stream() for each in arguments} - {stream}
    must_wait = (others or any(each.foreign is not None for each in arguments)) and not is_capturing(stream)
    if must_wait:
        wait_for(library.device, *others)
    try:
        yield
    finally:
        if must_wait:
            wait_for(library.device, stream)


def matching(arrays: Sequence[Any], tensors: Sequence[Buffer], role: str) -> list[Argument]:
    if len(arrays) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        raise ArgumentError(f"the kernel takes {len(tensors)} {role} arrays ({names}), but got {len(arrays)}")
    arguments = []
    for array, tensor in zip(arrays, tensors):
        label = f"the {role} {tensor.name}"
        argument = Argument.of(array, label)
        if (shape := tuple(argument.array.shape)) != tensor.shape:
            raise ArgumentError(f"{label} must have the shape {tensor.shape}, not {shape}; tune for that shape")
        if (dtype := argument.library.dtype_name(argument.array)) != tensor.dtype:
            raise ArgumentError(f"{label} must have the dtype {tensor.dtype}, not {dtype}; convert it")
        arguments.append(argument)
    return arguments


def _with_updated(signature: Signature, inputs: list[Argument], given: list[Argument]) -> list[Argument]:
    library, own = inputs[0].library, {output: inputs[number] for output, number in signature.in_place}
    for output, (array, owner, _) in own.items() if given else ():
        other, its_owner, _ = given[output]
        if (its_owner.address(other), its_owner.byte_strides(other)) != (
            owner.address(array),
            owner.byte_strides(array),
        ):
            raise ArgumentError(f"the output {signature.outputs[output].name} updates an input, so out must have that")
    with library.selected():
        tensors = enumerate(signature.outputs)
        return given or [own[n] if n in own else Argument(library.empty(x.shape, x.dtype), library) for n, x in tensors]


def _check_writable(signature: Signature, inputs: list[Argument], outputs: list[Argument]) -> None:
    updated, pairs = {number for _, number in signature.in_place}, enumerate(zip(signature.inputs, inputs))
    earlier = [(tensor, each.library.byte_range(each.array)) for n, (tensor, each) in pairs if n not in updated]
    for tensor, (array, library, _) in zip(signature.outputs, outputs):
        if library is NUMPY and not array.flags.writeable:
            raise ArgumentError(f"the output {tensor.name} is read-only")
        if tensor.size and any(n > 1 and not stride for n, stride in zip(array.shape, library.byte_strides(array))):
            raise ArgumentError(f"the output {tensor.name} is a broadcast view, whose elements overlap each other")
        own = library.byte_range(array)
        for other, theirs in earlier:
            if tensor.size and other.size and own.start < theirs.stop and theirs.start < own.stop:
                raise ArgumentError(f"the output {tensor.name} overlaps {other.name}; pass separate memory")
        earlier.append((tensor, own))
