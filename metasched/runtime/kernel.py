"""The callable that users get: it checks their arrays, and hands the kernel dense, aligned memory."""

from collections.abc import Sequence
from typing import Any

from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError
from metasched.ir.dtype import DType
from metasched.ir.expr import Buffer
from metasched.runtime.arrays import NUMPY, Argument, Library, cupy_library
from metasched.runtime.cpu import CpuExecutable
from metasched.schedule.trace import Trace
from metasched.target import Target

_GPU_ALIGNMENT = 16


class Kernel:
    """A tuned kernel. `kernel(*inputs)` returns the result, or a tuple; `out=` takes arrays to fill."""

    def __init__(
        self, workload: Workload, target: Target, binary: Binary, trace: Trace, latency_us: float, origin: str
    ) -> None:
        self.workload, self.target, self.trace = workload, target, trace
        self.source, self.latency_us, self.origin = binary.source.text, latency_us, origin
        self._binary = binary
        self._cpu = None if target.is_gpu else CpuExecutable(binary)
        self._on_gpu: dict[int, Any] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} on {self.target}: {self.latency_us:.4g} µs, {self.origin}>"

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        inputs = self._arguments(arrays, self.workload.inputs, "input")
        given = () if out is None else out if isinstance(out, tuple | list) else (out,)
        outputs = [] if out is None else self._arguments(given, self.workload.outputs, "output")
        self._check_together(inputs, outputs)
        first = (*inputs, *outputs, Argument(None, NUMPY))[0]
        if self._cpu:
            results = self._run(first.library, inputs, outputs)
        else:
            import cupy

            with cupy.cuda.Device(first.library.device or 0):
                run = self._run_with_copies if first.library.device is None else self._run
                results = run(first.library, inputs, outputs)
        results = list(given) or [first.like_given(result) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _arguments(self, arrays: Sequence[Any], tensors: Sequence[Buffer], role: str) -> list[Argument]:
        if len(arrays) != len(tensors):
            names = ", ".join(tensor.name for tensor in tensors)
            raise ArgumentError(
                f"the kernel takes {len(tensors)} {role} arrays ({names}), but got {len(arrays)}"
            )
        arguments = []
        for array, tensor in zip(arrays, tensors):
            label = f"the {role} {tensor.name}"
            argument = Argument.of(array, label)
            if (shape := tuple(argument.array.shape)) != tensor.shape:
                raise ArgumentError(
                    f"{label} must have the shape {tensor.shape}, not {shape}; tune for that shape"
                )
            if (dtype := argument.library.dtype_name(argument.array)) != tensor.dtype:
                raise ArgumentError(f"{label} must have the dtype {tensor.dtype}, not {dtype}; convert it")
            if self._cpu and argument.library.device is not None:
                raise ArgumentError(
                    f"{label} is on a GPU device, but the kernel was tuned for the CPU; move it"
                )
            arguments.append(argument)
        return arguments

    def _check_together(self, inputs: list[Argument], outputs: list[Argument]) -> None:
        devices = [argument.library.device for argument in inputs + outputs]
        if len(set(devices)) > 1:
            places = ", ".join("cpu" if device is None else f"cuda:{device}" for device in devices)
            raise ArgumentError(f"the arrays are on different devices ({places}); move them to one")
        tensors = (*self.workload.inputs, *self.workload.outputs)
        ranges = (
            [argument.library.byte_range(argument.array) for argument in inputs + outputs] if outputs else []
        )
        for position, output in enumerate(outputs, len(inputs)):
            name, own = tensors[position].name, ranges[position]
            if output.library is NUMPY and not output.array.flags.writeable:
                raise ArgumentError(f"the output {name} is read-only")
            if any(
                n > 1 and not step
                for n, step in zip(output.array.shape, output.library.byte_strides(output.array))
            ):
                raise ArgumentError(
                    f"the output {name} is a broadcast view, whose elements overlap each other"
                )
            for tensor, other in zip(tensors, ranges[:position]):
                if own.start < other.stop and other.start < own.stop:
                    raise ArgumentError(
                        f"the output {name} overlaps {tensor.name}; pass separate memory as out"
                    )

    def _run(self, library: Library, inputs: list[Argument], outputs: list[Argument]) -> list[Any]:
        """Runs where the arrays are. A view that the kernel cannot use as it is goes through a copy."""
        pointers, temporaries, results, write_backs = [], [], [], []
        for position, tensor in enumerate((*self.workload.inputs, *self.workload.outputs)):
            is_input = position < len(inputs)
            given = inputs[position] if is_input else outputs[position - len(inputs)] if outputs else None
            array, owner = (given.array, given.library) if given else (None, library)
            alignment = tensor.dtype.itemsize if self._cpu else _GPU_ALIGNMENT
            if not given or not owner.is_contiguous(array) or owner.address(array) % alignment:
                array = owner.empty(tensor.shape, tensor.dtype)
                if given:
                    temporaries.append(array)
                    if is_input:
                        owner.assign(array, given.array)
                    else:
                        write_backs.append((given, array))
            pointers.append(owner.address(array))
            results.append(array)
        if self._cpu:
            self._cpu(pointers)
        else:
            # The library's allocator is ordered by stream, so no other stream gets this memory meanwhile.
            scratch = [library.empty((size,), DType.UINT8) for size in self._binary.source.scratch_bytes]
            self._executable(library.device or 0)(
                [*pointers, *map(library.address, scratch)], library.stream()
            )
            if temporaries or scratch:
                library.keep_for_graph(temporaries + scratch)
        for given, array in write_backs:
            given.library.assign(given.array, array)
        return results[len(inputs) :]

    def _run_with_copies(
        self, library: Library, inputs: list[Argument], outputs: list[Argument]
    ) -> list[Any]:
        """Runs a GPU kernel on arrays in the host's memory."""
        import cupy

        gpu, uploaded = cupy_library(0), []
        for (array, owner, _), tensor in zip(inputs, self.workload.inputs):
            if not owner.is_contiguous(array):
                owner.assign(dense := owner.empty(tensor.shape, tensor.dtype), array)
                array = dense
            uploaded.append(Argument(gpu.empty(tensor.shape, tensor.dtype), gpu))
            uploaded[-1].array.data.copy_from_host_async(owner.address(array), tensor.nbytes)
            cupy.cuda.get_current_stream().synchronize()
        results = []
        for position, (on_gpu, tensor) in enumerate(zip(self._run(gpu, uploaded, []), self.workload.outputs)):
            owner = outputs[position].library if outputs else library
            results.append(owner.empty(tensor.shape, tensor.dtype))
            on_gpu.data.copy_to_host_async(owner.address(results[-1]), tensor.nbytes)
            cupy.cuda.get_current_stream().synchronize()
            if outputs:
                owner.assign(outputs[position].array, results[-1])
        return results

    def _executable(self, device: int) -> Any:
        if device not in self._on_gpu:
            import cupy

            from metasched.runtime.cuda import CudaExecutable

            if (arch := f"sm_{cupy.cuda.Device(device).compute_capability}") != self.target.arch:
                raise ArgumentError(
                    f"the device cuda:{device} is {arch}, but the kernel was tuned for {self.target}"
                )
            self._on_gpu[device] = CudaExecutable(self._binary)
        return self._on_gpu[device]
