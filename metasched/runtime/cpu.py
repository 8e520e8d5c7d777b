"""Loads a compiled C kernel and calls it on raw memory."""

import ctypes
import threading
from collections.abc import Sequence
from functools import partial
from operator import le

import numpy as np

from metasched.codegen.c import routine_name
from metasched.codegen.source import Binary, Numbers
from metasched.runtime.launcher import Call, Entry, Launcher, Launches, address_of, alone, load_library
from metasched.runtime.threads import has_lost_its_pool, most_threads, on_fresh_thread

_CACHE_LINE_BYTES = 64
_thread_limit = (ctypes.c_longlong * 1)()  # every kernel's routine reads it


class CpuExecutable:
    def __init__(self, binary: Binary) -> None:
        self.source, library = binary.source, load_library(binary.image)
        self.entries = [Entry(x, address_of(library[routine_name(x)]), _thread_limit) for x in self.source.launches]
        self.launches, self._openmp_limit = alone(self.source, self.entries, None), library.ms_openmp_limit
        self._own, self._at_sample = threading.local(), self.source.numbers_at()

    def __call__(self, pointers: Sequence[int], numbers: Numbers | None = None) -> None:
        """`pointers` are the addresses of the inputs and the outputs. The sizes are by default those of the sample."""
        values, scratch_bytes = numbers or self._at_sample
        self._run(self.launches, [*values, *pointers, *self._scratch(scratch_bytes)])

    def launcher(self, calls: Sequence[Call]) -> Launcher:
        """What runs any table of this device's launches."""
        launches = Launches(calls, None)
        return lambda bases, _: self._run(launches, bases)

    def _run(self, launches: Launches, bases: Sequence[int]) -> None:
        _thread_limit[0] = most_threads()
        if has_lost_its_pool() and (threads := min(_thread_limit[0], self._openmp_limit())) > 1:
            _thread_limit[0] = threads  # OpenMP's limit is one thread's own
            on_fresh_thread(partial(launches, bases))
        else:
            launches(bases)

    def _scratch(self, sizes: tuple[int, ...]) -> list[int]:
        """Each calling thread keeps its own: fresh pages would cost more than a small kernel."""
        if (kept := getattr(self._own, "sizes", None)) != sizes and not (kept and all(map(le, sizes, kept))):
            self._own.sizes, self._own.memory = sizes, [np.empty(size + _CACHE_LINE_BYTES, np.uint8) for size in sizes]
            self._own.addresses = [a.ctypes.data + -a.ctypes.data % _CACHE_LINE_BYTES for a in self._own.memory]
        addresses: list[int] = self._own.addresses
        return addresses
