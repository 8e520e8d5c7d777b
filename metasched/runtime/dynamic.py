"""A kernel for dynamic sizes. A call picks the tuned kernel that should be fastest at its sizes, and launches that."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from metasched.codegen.source import Binary
from metasched.compute.dimensions import symbol_values
from metasched.compute.emptiness import without_empty_tensors
from metasched.compute.size import as_extent
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError
from metasched.export import Export
from metasched.export.texts import Texts
from metasched.export.variants import Variant
from metasched.ir.expr import MAX_SYMBOL, Symbol
from metasched.ir.extent import is_fixed, shape_at
from metasched.runtime.arguments import Signature, checked_arguments, returned
from metasched.runtime.arrays import Argument
from metasched.runtime.cpu import CpuExecutable
from metasched.runtime.cuda import CudaExecutable
from metasched.runtime.function import Function
from metasched.runtime.kernel import Kernel
from metasched.runtime.untuned import plain_source

Call = Callable[[Sequence[Any], Sequence[Any] | None], Any]
_MOST_KNOWN_SHAPES = 4096


class DynamicKernel(Kernel):
    """`kernels` has one for each of `workload.at_samples`, and then any for sizes between those.

    Its other attributes are those of the largest sample's.
    """

    def __init__(self, workload: Workload, kernels: Sequence[Kernel]) -> None:
        last, not_ready = kernels[len(workload.samples) - 1], sorted({x for each in kernels for x in each.not_ready})
        super().__init__(
            workload, last.target, last._code, last.trace, last.latency_us, last.origin, last.best_us, not_ready
        )
        self._signature, self.kernels = Signature.of(workload), tuple(kernels)

    def _identity(self) -> object:
        return self.workload.key, [kernel._digest for kernel in self.kernels]

    def _call(self, arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
        try:
            call = self._call_for(*[array.shape for array in arrays])
        except (AttributeError, TypeError):  # it may yet be an array, by DLPack
            call = self._call_for(*(tuple(Argument.of(array, "an input").array.shape) for array in arrays))
        return call(arrays, given)

    @cached_property
    def _call_for(self) -> Callable[..., Call]:
        def call_for(*shapes: Sequence[int]) -> Call:
            return self._call_at(symbol_values(self.workload.inputs, shapes))

        return lru_cache(_MOST_KNOWN_SHAPES)(call_for)

    @cached_property
    def _variants(self) -> list[Variant]:
        return [Variant(each._source, each.workload.symbols, each.latency_us) for each in self.kernels]

    @cached_property
    def _extents(self) -> list[int]:
        return [x for x in {as_extent(x) for each in self.workload.extents for x in each} if not is_fixed(x)]

    @cached_property
    def _widened(self) -> list[Function]:
        return [Function(each._signature, self.target, each._source.widened()) for each in self.kernels]

    def _call_at(self, values: Mapping[Symbol, int]) -> Call:
        """What takes the inputs and the outputs, or None for those, at these values of the workload's symbols."""
        sizes, signature = [int(values[symbol]) for symbol in self.workload.symbols], self._signature.at(values)
        if max(sizes) > MAX_SYMBOL:
            raise ArgumentError(f"a dynamic size of {self.workload} must be under 2**31, not {max(sizes):,}")
        is_empty = min(shape_at(self._extents, values), default=1) < 1
        times = [math.inf if is_empty else variant.expected_us(sizes) for variant in self._variants]
        if min(times) == math.inf:
            return _Untuned(self, signature, values)
        variant = self._variants[number := times.index(min(times))]
        code = self.kernels[number] if variant.has_room(sizes) else self._widened[number]
        return _AtSizes(code, signature, variant.symbol_values(sizes))._call

    def _export(self, name: str) -> Export:
        texts = Texts(self.workload, self.target, self._variants, name)
        return Export(texts, lambda: [kernel._binary for kernel in self.kernels])


class _AtSizes(Function):
    """Another function's code, for arrays of other sizes than its sample's."""

    def __init__(self, code: Function, signature: Signature, values: Mapping[Symbol, int]) -> None:
        self._shared, self._signature, self.target = code, signature, code.target
        self._direct = self._direct_library = None
        self._numbers = code._source.numbers_at(values)

    @property
    def _binary(self) -> Binary:
        return self._shared._binary

    @property
    def _cpu(self) -> CpuExecutable | None:
        return self._shared._cpu

    def _executable(self, device: int) -> CudaExecutable:
        return self._shared._executable(device)


class _Untuned:
    """For sizes that no tuned kernel takes: those that leave an axis empty, and those too large for CUTLASS.

    With an empty axis, only a reduction over it leaves anything to compile.
    """

    def __init__(self, kernel: DynamicKernel, signature: Signature, values: Mapping[Symbol, int]) -> None:
        self._signature, self._target = signature, kernel.target
        rest, self._inputs, self._outputs = without_empty_tensors(kernel.workload, values)
        self._rest = rest and Function(Signature.of(rest), kernel.target, plain_source(rest, kernel.target))

    def __call__(self, arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
        inputs, outputs = checked_arguments(self._signature, self._target, arrays, given)
        library = (*inputs, *outputs)[0].library
        with library.selected():
            results = [x.array for x in outputs] or [library.empty(x.shape, x.dtype) for x in self._signature.outputs]
        if self._rest:
            self._rest._call([arrays[n] for n in self._inputs], [(given or results)[n] for n in self._outputs])
        return returned(given, (*inputs, *outputs)[0], results)
