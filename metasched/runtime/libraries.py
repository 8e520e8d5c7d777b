"""Calls CUTLASS and cuBLAS on raw memory. cuBLAS is called directly, since CuPy's wrappers refuse to be captured."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache

from metasched.codegen.source import Launch
from metasched.errors import BuildError, LibraryUnavailable
from metasched.library.calls import CUBLAS_32I, CUBLAS_WORKSPACE_BYTES
from metasched.runtime.cpu import load_library

Launcher = Callable[[Sequence[int], int], None]  # takes the addresses of its arrays, and the stream
_DEFAULT_ALGORITHM, _NO_REDUCED_PRECISION_SUMS = -1, 16
_MOST_ARRAYS = 6
_loaded = cache(load_library)  # each has a CUDA runtime of its own, which cannot be unloaded


def cutlass_launcher(launch: Launch, image: bytes) -> Launcher:
    run, sizes = _loaded(image).run, (c_longlong * len(launch.sizes))(*launch.sizes)
    run.restype = ctypes.c_char_p

    def call(pointers: Sequence[int], stream: int) -> None:
        if error := run((c_void_p * _MOST_ARRAYS)(*pointers), sizes, c_void_p(stream)):
            raise BuildError(f"CUTLASS refused the sizes {launch.sizes}: {error.decode()}")

    return call


def cublas_launcher(launch: Launch, device: int) -> Launcher:
    batch, m, n, k, a_leading, a_step, b_leading, b_step, leading, step, *rest = launch.sizes
    a_along_k, b_along_k, operand, result, compute = rest
    (library, handle, lock), number = _cublas(device), c_int if compute == CUBLAS_32I else c_float
    one, nothing = ctypes.pointer(number(1)), ctypes.pointer(number(0))
    multiply = library.cublasGemmStridedBatchedEx if batch > 1 else library.cublasGemmEx

    def matrix(pointer: int, dtype: int, leading: int, batch_step: int) -> list[object]:
        return [c_void_p(pointer), dtype, leading, *[c_longlong(batch_step)] * (batch > 1)]

    def call(pointers: Sequence[int], stream: int) -> None:
        a, b, out, workspace = pointers
        with lock:  # cuBLAS is column-major, so it computes the transpose: Bᵀ · Aᵀ
            status = (
                library.cublasSetStream_v2(handle, c_void_p(stream))
                or library.cublasSetWorkspace_v2(handle, c_void_p(workspace), c_size_t(CUBLAS_WORKSPACE_BYTES))
                or multiply(
                    *(handle, b_along_k, 1 - a_along_k, n, m, k, one),
                    *matrix(b, operand, b_leading, b_step),
                    *matrix(a, operand, a_leading, a_step),
                    *(nothing, *matrix(out, result, leading, step)),
                    *(*[batch] * (batch > 1), compute, _DEFAULT_ALGORITHM),
                )
            )
        if status:
            raise LibraryUnavailable(f"cuBLAS refused a product of {m} × {n} × {k}, with status {status}")

    return call


@cache
def _cublas(device: int) -> tuple[ctypes.CDLL, c_void_p, threading.Lock]:
    """`device` must be the current one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library, handle = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path), c_void_p()
    except (RuntimeError, OSError):
        raise LibraryUnavailable("cuBLAS was not found; install the `cuda` extra") from None
    if status := library.cublasCreate_v2(ctypes.byref(handle)):
        raise LibraryUnavailable(f"cuBLAS could not start, with status {status}")
    library.cublasSetMathMode(handle, _NO_REDUCED_PRECISION_SUMS)
    return library, handle, threading.Lock()
