"""The callable that users get: it hands the compiled kernel dense, aligned memory on its device."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from metasched.codegen.compilers import compile_source
from metasched.codegen.source import Binary, Numbers, Source
from metasched.errors import ArgumentError
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.target import Target, local_gpus, resolve_target
from metasched.ir.caching import Caching
from metasched.ir.dtype import DType
from metasched.ir.expr import Buffer
from metasched.runtime.arguments import (
    Signature,
    checked_arguments,
    given_outputs,
    in_order,
    returned,
    with_numbers_as_arrays,
)
from metasched.runtime.arrays import NUMPY, Argument, Library, cupy_library, is_watched
from metasched.runtime.cpu import CpuExecutable
from metasched.runtime.cuda import CudaExecutable, loaded
from metasched.runtime.direct import DirectCall, direct_call
from metasched.runtime.driver import on_device
from metasched.runtime.recipe import Recipe
from metasched.runtime.threads import load_openmp


class Function(Caching):
    """Compiled code. `function(*inputs)` returns the result, or a tuple; `out=` takes arrays to fill."""

    _recipe: Recipe | None = None

    def __init__(self, signature: Signature, target: Target, code: Binary | Source) -> None:
        """Nothing is compiled or loaded before the first call."""
        self._signature: Signature = signature
        self._code, self._has_scalars = code, not all(tensor.shape for tensor in signature.inputs)
        self.target, self.source = target, self._source.listing
        self._on_gpu: dict[int, CudaExecutable] = {}
        self._direct: DirectCall | None = None  # for arrays like those of the last call
        self._direct_library: Library | None = None
        if not target.is_gpu:
            load_openmp()

    def __getstate__(self) -> dict[str, object]:
        """A copy loads the code for itself. C is compiled again too, since it is built for the processor at hand."""
        code = vars(self).get("_binary", self._code) if self.target.is_gpu else self._source
        return super().__getstate__() | {"_code": code, "_on_gpu": {}, "_direct": None, "_direct_library": None}

    @property
    def _source(self) -> Source:
        return self._code.source if isinstance(self._code, Binary) else self._code

    @cached_property
    def _numbers(self) -> Numbers:
        return self._source.numbers_at()

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr(self._identity()).encode()).hexdigest()

    @property
    def _key(self) -> str:
        """All that decides its gradients."""
        return f"{self._recipe.workload.key} on {self.target.name}" if self._recipe else self._digest

    def _identity(self) -> object:
        """All that decides what a call gives."""
        inputs, outputs, updates, in_place = self._signature
        return (
            self._source,
            [(x.shape, x.dtype) for x in inputs],
            [(x.shape, x.dtype) for x in outputs],
            updates,
            *in_place,
        )

    @cached_property
    def _binary(self) -> Binary:
        return self._code if isinstance(self._code, Binary) else compile_source(self._code)

    @cached_property
    def _cpu(self) -> CpuExecutable | None:
        return None if self.target.is_gpu else CpuExecutable(self._binary)

    def __repr__(self) -> str:
        return f"<Function on {self.target}>"

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        given = given_outputs(out)
        if self._has_scalars:
            arrays = tuple(with_numbers_as_arrays(self._signature, arrays))
        if is_watched((*arrays, *given) if given else arrays):
            from metasched.runtime.dispatch import dispatched

            return dispatched(self, arrays, given)
        return self._call(arrays, given)

    def _call(self, arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
        if self._direct and (result := self._direct(arrays, given)) is not None:
            return result
        inputs, outputs = checked_arguments(self._signature, self.target, arrays, given)
        first = (*inputs, *outputs, Argument(None, NUMPY))[0]
        if self._cpu:
            results = self._run(first.library, inputs, outputs)
        else:
            resolve_target("cuda", present=True)
            with on_device(first.library.device or 0):
                run = self._run_with_copies if first.library.device is None else self._run
                results = run(first.library, inputs, outputs)
        if first.library is not self._direct_library and (self._cpu or first.library.device is not None):
            self._direct, self._direct_library = self._direct_call(first.library), first.library
        return returned(given, first, [each.array for each in outputs] or results)

    def _direct_call(self, library: Library) -> DirectCall:
        if not (cpu := self._cpu):
            return direct_call(self._signature, library, self._executable(library.device or 0).launches, self._numbers)
        numbers = self._numbers  # a CPU's executable adds the sizes and its own scratch memory
        return direct_call(self._signature, library, lambda pointers, _: cpu(pointers, numbers), Numbers((), ()))

    def _run(self, library: Library, inputs: list[Argument], outputs: list[Argument]) -> list[Any]:
        """Runs where the arrays are. A view that the kernel cannot use as it is goes through a copy."""
        sources = [self._dense(each, tensor, read=True) for each, tensor in zip(inputs, self._signature.inputs)]
        updates = self._signature.reads_outputs
        results = [self._dense(each, tensor, read=updates) for each, tensor in zip(outputs, self._signature.outputs)]
        results = results or [Argument(self._fresh(library, tensor), library) for tensor in self._signature.outputs]
        pointers = [each.library.address(each.array) for each in sources + results]
        if self._cpu:
            self._cpu(pointers, self._numbers)
        else:
            # The library's allocator is ordered by stream, so no other stream gets this memory meanwhile.
            scratch = [library.empty((size,), DType.UINT8) for size in self._numbers.scratch_bytes]
            launch, stream = self._executable(library.device or 0), library.stream()
            with in_order(library, inputs + outputs):
                launch([*self._numbers.values, *pointers, *map(library.address, scratch)], stream)
            copies = [used.array for used, given in zip(sources + results, inputs + outputs) if used is not given]
            if copies or scratch:
                library.keep_for_graph(copies + scratch)
        for given, result in zip(outputs, results):
            if result is given:
                given.library.mark_written(given.array)
            else:
                with in_order(given.library, [given]):
                    given.library.assign(given.array, result.array)
        return [result.array for result in results]

    def _fresh(self, library: Library, tensor: Buffer) -> Any:
        array = library.empty(tensor.shape, tensor.dtype)
        if self._signature.updates_outputs:
            library.clear(array)
        return array

    def _dense(self, argument: Argument, tensor: Buffer, read: bool) -> Argument:
        array, library, _ = argument
        alignment = tensor.dtype.itemsize if library.device is None else VECTOR_BYTES
        if library.is_contiguous(array) and library.address(array) % alignment == 0:
            return argument
        copy = library.empty(tensor.shape, tensor.dtype)
        if read:
            library.assign(copy, array)
        return Argument(copy, library)

    def _run_with_copies(self, library: Library, inputs: list[Argument], outputs: list[Argument]) -> list[Any]:
        """Runs a GPU kernel on arrays in the host's memory."""
        import cupy

        gpu, stream = cupy_library(0), cupy.cuda.get_current_stream()
        tensors = self._signature.inputs + self._signature.outputs
        uploaded = [Argument(gpu.empty((x.nbytes,), DType.UINT8), gpu) for x in tensors]  # CuPy lacks some dtypes
        for argument, tensor, on_gpu in zip(inputs + outputs * self._signature.reads_outputs, tensors, uploaded):
            array, owner, _ = self._dense(argument, tensor, read=True)
            on_gpu.array.data.copy_from_host_async(owner.address(array), tensor.nbytes)
            stream.synchronize()
        for fresh in uploaded[len(inputs) :] if self._signature.updates_outputs and not outputs else ():
            gpu.clear(fresh.array)
        owners = [output.library for output in outputs] or [library] * len(self._signature.outputs)
        results = [owner.empty(tensor.shape, tensor.dtype) for owner, tensor in zip(owners, self._signature.outputs)]
        written = self._run(gpu, uploaded[: len(inputs)], uploaded[len(inputs) :])
        for made, owner, result in zip(written, owners, results):
            made.data.copy_to_host_async(owner.address(result), made.nbytes)
        stream.synchronize()
        for output, result in zip(outputs, results):
            output.library.assign(output.array, result)
        return results

    def _loaded(self, device: int | None) -> CpuExecutable | CudaExecutable:
        return self._cpu or self._executable(device or 0)

    def _executable(self, device: int) -> CudaExecutable:
        if device not in self._on_gpu:
            if (arch := local_gpus()[device].arch) != self.target.arch:
                raise ArgumentError(f"the device cuda:{device} is {arch}, but the kernel was built for {self.target}")
            self._on_gpu[device] = loaded(self._binary, device)
        return self._on_gpu[device]
