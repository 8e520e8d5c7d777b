"""Loads a compiled CUDA kernel, and launches it on raw memory."""

import ctypes
import weakref
from collections.abc import Sequence
from functools import cache

from metasched.codegen.source import Binary, Launch
from metasched.hardware.target import cuda_driver
from metasched.runtime.driver import beside_captures, call_driver, current_device, on_device
from metasched.runtime.graphs import graphed
from metasched.runtime.launcher import Call, Entry, Launcher, alone
from metasched.runtime.routines import cublas_entry, cutlass_entry
from metasched.vendor import CUBLAS

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class CudaExecutable:
    """Belongs to the device that is current when it is made."""

    def __init__(self, binary: Binary) -> None:
        self.source, self._module, images = binary.source, ctypes.c_void_p(), iter(binary.libraries)
        self._device = device = current_device()
        if binary.image:
            call_driver("cuModuleLoadData", ctypes.byref(self._module), binary.image)
            weakref.finalize(self, cuda_driver().cuModuleUnload, self._module).atexit = False

        def entry(launch: Launch) -> Entry:
            if not launch.library:
                return self._kernel_entry(launch)
            return cublas_entry(launch, device) if launch.library == CUBLAS else cutlass_entry(launch, next(images))

        self.entries = list(map(entry, self.source.launches))
        self.launches = alone(self.source, self.entries, device)

    def __call__(self, bases: Sequence[int], stream: int) -> None:
        """The values of its formulas, and then the 16-byte aligned addresses of inputs, outputs and scratch buffers."""
        self.launches(bases, stream)

    def launcher(self, calls: Sequence[Call]) -> Launcher:
        """What runs any table of this device's launches."""
        return graphed(calls, self._device)

    def _kernel_entry(self, launch: Launch) -> Entry:
        function = ctypes.c_void_p()
        call_driver("cuModuleGetFunction", ctypes.byref(function), self._module, launch.function.encode())
        call_driver("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch.requested_bytes)
        return Entry(launch, function.value or 0)


@cache
def loaded(binary: Binary, device: int) -> CudaExecutable:
    """It is never unloaded, since a graph that the user has captured may launch it at any time."""
    with on_device(device), beside_captures():
        return CudaExecutable(binary)
