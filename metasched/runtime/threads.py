"""How many threads a CPU kernel may use, and from which thread it can start them."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from metasched.hardware.usable import usable_cores

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a process's flags
_PID_AT_IMPORT = os.getpid()


@cache
def load_openmp() -> None:
    """threadpoolctl limits only the libraries that are loaded, and a kernel's own is loaded at its first call."""
    with suppress(OSError):
        ctypes.CDLL("libgomp.so.1")


def most_threads() -> int:
    """Besides OpenMP's own limit. PyTorch may have another copy of OpenMP, so it is asked too."""
    torch = sys.modules.get("torch")
    return min(_cores(), torch.get_num_threads()) if torch else _cores()


def has_lost_its_pool() -> bool:
    """A thread that has forked believes that OpenMP's threads came along, and would wait for them for ever."""
    return _is_forked() and threading.get_native_id() == os.getpid()


def on_fresh_thread(work: Callable[[], None]) -> None:
    """That thread has a pool of its own."""
    done = _fresh_thread().submit(work)
    try:
        done.result()
    finally:
        done.exception()  # even after Ctrl-C, the arrays must outlive the work


@cache
def _cores() -> int:
    return usable_cores()


@cache
def _is_forked() -> bool:
    with suppress(OSError):  # this knows of a fork before the import too
        if int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return True
    return os.getpid() != _PID_AT_IMPORT


@cache
def _fresh_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "metasched")


for _known in _cores, _is_forked, _fresh_thread:
    os.register_at_fork(after_in_child=_known.cache_clear)
