"""A kernel for dynamic sizes. The kernel of one sample covers each call, so none needs code that was not checked."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from metasched.compute.separable import sizes_of_arrays
from metasched.compute.size import Size, shape_at
from metasched.compute.workload import Workload
from metasched.export import Export
from metasched.ir.expr import Buffer
from metasched.runtime.arguments import Signature, checked_arguments, in_order, returned
from metasched.runtime.arrays import Argument, Library
from metasched.runtime.kernel import Kernel

Sizes = Mapping[str, int]
_CALL_US = 20.0  # roughly what a further launch or copy costs the host


class DynamicKernel(Kernel):
    """`kernels` has one for each of `workload.samples`. Its other attributes are those of the last, the largest."""

    def __init__(self, workload: Workload, kernels: Sequence[Kernel]) -> None:
        last, not_ready = kernels[-1], sorted({library for kernel in kernels for library in kernel.not_ready})
        super().__init__(
            workload, last.target, last._code, last.trace, last.latency_us, last.origin, last.best_us, not_ready
        )
        self.kernels, self._samples = tuple(kernels), workload.samples

    def _identity(self) -> object:
        return super()._identity(), [kernel._digest for kernel in self.kernels]

    def _call(self, arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
        tensors, results = self.workload.inputs, self.workload.outputs
        sizes = sizes_of_arrays(tensors, [Argument.of(array, "an input").array.shape for array in arrays])
        if sizes in self._samples:
            return self.kernels[self._samples.index(sizes)]._call(arrays, given)
        taken, made = (tuple(x.reshaped(shape_at(x.shape, sizes)) for x in side) for side in (tensors, results))
        inputs, outputs = checked_arguments(Signature(taken, made), self.target, arrays, given)
        sample, kernel = min(zip(self._samples, self.kernels), key=lambda pair: _cost(sizes, *pair))
        with inputs[0].library.selected(), in_order(inputs[0].library, inputs + outputs):
            filled = _Cover(sizes, sample).run(kernel, tensors, results, inputs, outputs)
        return returned(given, inputs[0], filled)

    def _exports(self, name: str) -> list[Export]:
        """A function for each sample, whose sizes follow `name`, as in `gemm_16`."""
        names = ("_".join(map(str, [name, *sample.values()])) for sample in self._samples)
        return [export for kernel, each in zip(self.kernels, names) for export in kernel._exports(each)]


def _cost(sizes: Sizes, sample: Sizes, kernel: Kernel) -> float:
    calls = math.prod(-(-sizes[name] // size) for name, size in sample.items())
    is_padded = any(sizes[name] < size for name, size in sample.items())
    return calls * (kernel.latency_us + _CALL_US) + is_padded * _CALL_US


class _Cover:
    """A size under the sample's is padded. A larger one is done in pieces, the last of which overlaps its neighbour."""

    def __init__(self, sizes: Sizes, sample: Sizes) -> None:
        self.sizes, self.sample = sizes, sample
        self.room = {name: max(sizes[name], size) for name, size in sample.items()}
        self.temporaries: list[Any] = []

    def run(
        self,
        kernel: Kernel,
        tensors: Sequence[Buffer],
        results: Sequence[Buffer],
        inputs: list[Argument],
        outputs: list[Argument],
    ) -> list[Any]:
        library = inputs[0].library
        given: Sequence[Argument | None] = outputs if outputs else [None] * len(results)
        sources = [self.roomy(tensor, each, library, read=True) for tensor, each in zip(tensors, inputs)]
        places = [self.roomy(tensor, each, library, read=False) for tensor, each in zip(results, given)]
        starts = ([*range(0, self.room[name] - n, n), self.room[name] - n] for name, n in self.sample.items())
        for corner in product(*starts):
            piece = {name: slice(start, start + n) for (name, n), start in zip(self.sample.items(), corner)}
            parts = [_part(array, tensor, piece) for array, tensor in zip(sources + places, (*tensors, *results))]
            kernel._call(parts[: len(sources)], parts[len(sources) :])
        filled = [self.cropped(*each, library) for each in zip(results, places, given)]
        library.keep_for_graph(self.temporaries)
        return filled

    def roomy(self, tensor: Buffer, argument: Argument | None, library: Library, read: bool) -> Any:
        """The argument itself if it has room for the sample."""
        shape = shape_at(tensor.shape, self.room)
        if argument and tuple(argument.array.shape) == shape:
            return argument.array
        library = argument.library if argument else library
        array = library.empty(shape, tensor.dtype)
        if argument:
            self.temporaries.append(array)
        if argument and read:
            if library.device is None:  # leftovers in the padding change no result, but a CPU is slow on some
                library.clear(array)
            library.assign(self.exact(array, tensor), argument.array)
        return array

    def cropped(self, tensor: Buffer, place: Any, argument: Argument | None, library: Library) -> Any:
        if argument and argument.array is place:
            return place
        part = self.exact(place, tensor)
        if argument is None and library.is_contiguous(part):
            return part
        self.temporaries.append(place)
        result = argument or Argument(library.empty(tuple(part.shape), tensor.dtype), library)
        result.library.assign(result.array, part)
        return result.array

    def exact(self, array: Any, tensor: Buffer) -> Any:
        return _part(array, tensor, {name: slice(size) for name, size in self.sizes.items()})


def _part(array: Any, tensor: Buffer, slices: Mapping[str, slice]) -> Any:
    return array[*(slices[extent.name] if isinstance(extent, Size) else slice(None) for extent in tensor.shape), ...]
