"""Loads a compiled C kernel and calls it on raw memory."""

import ctypes
import tempfile
import threading
from collections.abc import Sequence
from functools import partial
from itertools import count

import numpy as np

from metasched.codegen.source import Binary
from metasched.errors import TargetError
from metasched.runtime.threads import has_lost_its_pool, most_threads, on_fresh_thread

_CACHE_LINE_BYTES = 64
_LOADS = count()


def load_library(image: bytes) -> ctypes.CDLL:
    # The loader knows a library by its path, so each gets a name that is never used again.
    with tempfile.NamedTemporaryFile(prefix="metasched-", suffix=f"-{next(_LOADS)}.so") as file:
        file.write(image)
        file.flush()
        try:
            return ctypes.CDLL(file.name)
        except OSError as error:
            raise TargetError(f"cannot load a kernel ({error}); set TMPDIR to a folder that may hold code") from None


class CpuExecutable:
    def __init__(self, binary: Binary) -> None:
        self._source, library = binary.source, load_library(binary.image)
        self._calls = [(library[launch.function], launch.buffers) for launch in self._source.launches]
        for function, buffers in self._calls:
            function.argtypes, function.restype = [ctypes.c_void_p] * len(buffers), None
        self._most_threads, self._threads = ctypes.c_int.in_dll(library, "ms_most_threads"), library.ms_threads
        self._own = threading.local()

    def __call__(self, pointers: Sequence[int]) -> None:
        """`pointers` are the addresses of the inputs and the outputs."""
        addresses, self._most_threads.value = [*pointers, *self._scratch()], most_threads()
        if has_lost_its_pool() and (threads := self._threads()) > 1:
            self._most_threads.value = threads  # OpenMP's limit is one thread's own
            on_fresh_thread(partial(self._run, addresses))
        else:
            self._run(addresses)

    def _run(self, addresses: Sequence[int]) -> None:
        for function, buffers in self._calls:
            function(*[addresses[buffer] for buffer in buffers])

    def _scratch(self) -> list[int]:
        """Each calling thread keeps its own: fresh pages would cost more than a small kernel."""
        if not hasattr(self._own, "addresses"):
            self._own.memory = [np.empty(size + _CACHE_LINE_BYTES, np.uint8) for size in self._source.scratch_bytes]
            self._own.addresses = [a.ctypes.data + -a.ctypes.data % _CACHE_LINE_BYTES for a in self._own.memory]
        addresses: list[int] = self._own.addresses
        return addresses
