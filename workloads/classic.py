"""The classic workloads of the tensor-compiler literature, by name and configuration."""

from collections.abc import Callable
from typing import NamedTuple

from metasched.compute.workload import Workload
from metasched.ir.dtype import DType
from metasched.workloads.conv import conv2d
from metasched.workloads.gemm import matmul


class Family(NamedTuple):
    define: Callable[[dict[str, int], DType, DType], Workload]
    keys: tuple[str, ...]
    configurations: tuple[tuple[int, ...], ...]


def _gmm(sizes: dict[str, int], dtype: DType, out_dtype: DType) -> Workload:
    return matmul((sizes["batch"],), sizes["m"], sizes["n"], sizes["k"], dtype, out_dtype, "nn", [], names="XYZ")


def _c2d(sizes: dict[str, int], dtype: DType, out_dtype: DType) -> Workload:
    return conv2d(**sizes, dtype=dtype, out_dtype=out_dtype, layout="nhwc_hwio")[0]


FAMILIES = {
    "GMM": Family(
        _gmm,
        ("batch", "m", "n", "k"),
        ((1, 128, 128, 128), (1, 512, 32, 512), (1, 512, 512, 512), (1, 1024, 1024, 1024)),
    ),
    "C2D": Family(
        _c2d,
        ("n", "h", "w", "c", "k", "kernel", "stride", "padding"),
        (
            (1, 224, 224, 3, 64, 7, 2, 3),
            (1, 56, 56, 64, 64, 1, 1, 0),
            (1, 14, 14, 256, 256, 3, 1, 1),
            (1, 7, 7, 512, 512, 3, 1, 1),
        ),
    ),
}
