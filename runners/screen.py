"""A quick test on the GPU that is at least as strict as the checker.

Only an output that fails it is copied to the host, where the checker has the last word.
"""

import math
from functools import cache
from typing import Any

import cupy
import numpy as np

from metasched.codegen.compilers import cubin_of
from metasched.compute.workload import Workload
from metasched.ir.dtype import DType
from metasched.runners.check import Checker, Window, places_in

_BLOCKS, _THREADS = 512, 256
_KINDS = {DType.FLOAT32: 0, DType.FLOAT16: 1, DType.BFLOAT16: 2}
_BYTES = 3  # integers are compared byte for byte
_SOURCE = r"""
// Adds up the squared errors. An element that is wrong on its own counts as infinite.
// `places` says where each expected float is, unless all are.
extern "C" __global__ void screen(const void* found, const void* expected, const long long* places, float scale,
                                  float limit, long long count, long long kind, double* total) {
  const float infinity = __int_as_float(0x7f800000);
  double sum = 0;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    if (kind == 3) {
      if (((const char*)found)[i] != ((const char*)expected)[i]) sum = infinity;
      continue;
    }
    const long long at = places ? places[i] : i;
    float value;
    if (kind == 0) value = ((const float*)found)[at];
    if (kind == 1) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const unsigned short*)found)[at]));
    if (kind == 2) value = __uint_as_float((unsigned)((const unsigned short*)found)[at] << 16);
    const float wanted = ((const float*)expected)[i], error = fabsf(value - wanted);
    if (value != wanted) sum += error <= (fabsf(wanted) + scale) * limit ? (double)error * error : infinity;
  }
  for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
"""


@cache
def screen_module() -> Any:
    module = cupy.cuda.function.Module()
    module.load(cubin_of(_SOURCE, f"sm_{cupy.cuda.Device().compute_capability}"))
    return module


class Screen:
    def __init__(self, workload: Workload, checker: Checker) -> None:
        self._function = screen_module().get_function("screen")
        self._tests: list[tuple[Any, Any, Window, int, int]] = []
        pairs = list(zip(workload.outputs, checker.windows))
        is_known = all(x.dtype in _KINDS or (not x.dtype.is_float and x.size == w.expected.size) for x, w in pairs)
        if is_known and len(checker.windows) == len(workload.outputs):  # otherwise the host checks, perhaps only parts
            for tensor, window in pairs:
                kind = _KINDS.get(tensor.dtype, _BYTES)
                count = tensor.nbytes if kind == _BYTES else window.expected.size
                places = cupy.asarray(np.ravel(places_in(window.box, tensor))) if count < tensor.size else None
                self._tests.append((cupy.asarray(np.ravel(window.expected)), places, window, count, kind))

    def passes(self, outputs: list[Any]) -> bool:
        for output, (expected, places, window, count, kind) in zip(outputs, self._tests):
            total, limits = cupy.zeros(1), (np.float32(window.scale), window.element_limit)
            arguments = (
                output.data.ptr,
                expected.data.ptr,
                0 if places is None else places.data.ptr,
                *limits,
                count,
                kind,
                total.data.ptr,
            )
            self._function((_BLOCKS,), (_THREADS,), arguments)
            if not math.sqrt(total.get()[0]) <= window.allowed_norm:
                return False
        return bool(self._tests)
