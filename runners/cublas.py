"""cuBLAS as a baseline. It is called directly, since CuPy's wrappers refuse to be captured in a graph."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

import cupy

from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32, DType
from metasched.runners.matmul import Matmul

_DATA_TYPES = {DType.FLOAT32: 0, DType.FLOAT16: 2, DType.BFLOAT16: 14}  # cudaDataType
_COMPUTE_32F, _DEFAULT_ALGORITHM = 68, -1
_WORKSPACE_BYTES = 32 << 20


@cache
def _library(stream: int) -> tuple[ctypes.CDLL, c_void_p, Any] | None:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError):
        return None
    handle, workspace = c_void_p(), cupy.empty(_WORKSPACE_BYTES, cupy.uint8)
    failed = (
        library.cublasCreate_v2(ctypes.byref(handle))
        or library.cublasSetStream_v2(handle, c_void_p(stream))
        or library.cublasSetWorkspace_v2(handle, c_void_p(workspace.data.ptr), c_size_t(_WORKSPACE_BYTES))
    )
    return None if failed else (library, handle, workspace)


def cublas_matmul(workload: Workload, stream: int) -> Callable[[Sequence[int]], None] | None:
    """A function of the arrays' addresses that does the workload with cuBLAS, if cuBLAS can."""
    product = Matmul.of(workload)
    if not product or max(product.m, product.n, product.k) >= 2**31:
        return None
    operand, result = workload.inputs[product.a].dtype, workload.outputs[0].dtype
    if result not in (operand, FLOAT32) or not (loaded := _library(stream)):
        return None
    (library, handle, _), (batch, m, n, k, a, b, transpose_a, transpose_b) = loaded, product
    one, nothing = ctypes.pointer(c_float(1)), ctypes.pointer(c_float(0))

    def launch(pointers: Sequence[int]) -> None:
        def matrix(buffer: int, dtype: DType, row: int, size: int) -> list[object]:
            return [c_void_p(pointers[buffer]), _DATA_TYPES[dtype], c_int(row), *[c_longlong(size)] * (batch > 1)]

        # cuBLAS is column-major, so it computes the transpose: Bᵀ · Aᵀ. A failure leaves the output poisoned.
        function = library.cublasGemmStridedBatchedEx if batch > 1 else library.cublasGemmEx
        function(
            *(handle, int(transpose_b), int(transpose_a), n, m, k, one),
            *matrix(b, operand, k if transpose_b else n, k * n),
            *matrix(a, operand, m if transpose_a else k, m * k),
            nothing,
            *matrix(len(workload.inputs), result, n, m * n),
            *[batch] * (batch > 1),
            *(_COMPUTE_32F, _DEFAULT_ALGORITHM),
        )

    return launch
