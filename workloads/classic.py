"""The classic workloads of the tensor-compiler literature, by name and configuration. Channels come last."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from metasched.compute.functions import maximum
from metasched.compute.reductions import sum
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.ir.dtype import DType
from metasched.workloads.conv import conv2d, convolve, padded, window_counts
from metasched.workloads.epilogue import stored_as
from metasched.workloads.gemm import matmul
from metasched.workloads.norms import frobenius_norm, softmax

_POSE = 4  # a capsule is a square matrix of this size


class Family(NamedTuple):
    define: Callable[..., Workload]  # from the dtypes of the operands and of the result, and the sizes by key
    keys: str
    configurations: Sequence[tuple[int, ...]]


def _gmm(dtype: DType, out_dtype: DType, batch: int, m: int, n: int, k: int) -> Workload:
    x, y = placeholder((batch, m, k), dtype, "X"), placeholder((batch, k, n), dtype, "Y")
    return stored_as([x, y], matmul(x, y, "nn", "Z"), out_dtype)


def _c2d(dtype: DType, out_dtype: DType, **sizes: int) -> Workload:
    return conv2d(**sizes, dtype=dtype, out_dtype=out_dtype, layout="nhwc_hwio").define()


def _convolution(
    dtype: DType, n: int, c: int, k: int, kernel: int, stride: int, padding: int, **image: int
) -> tuple[list[Tensor], Tensor]:
    """Over one, two or three dimensions."""
    rank, letters = len(image), "dhw"[-len(image) :]
    inputs = placeholder((n, *image.values(), c), dtype, "inputs")
    weight = placeholder((*[kernel] * rank, c, k), dtype, "weight")
    orders = f"n{letters}c", f"{letters}io"
    return [inputs, weight], convolve(
        padded(inputs, orders[0], [padding] * rank), weight, orders, [stride] * rank, [1] * rank
    )


def _cnd(dtype: DType, out_dtype: DType, **sizes: int) -> Workload:
    return stored_as(*_convolution(dtype, **sizes), out_dtype)


def _cbr(dtype: DType, out_dtype: DType, **sizes: int) -> Workload:
    operands, conv = _convolution(dtype, **sizes)
    bias, offset, scale = (placeholder(sizes["k"], out_dtype, name) for name in ("bias", "bn_offset", "bn_scale"))
    normed = compute(conv.shape, lambda *i: (conv[i] + bias[i[-1]]) * scale[i[-1]] + offset[i[-1]], "normed")
    return stored_as(
        [*operands, bias, offset, scale], compute(conv.shape, lambda *i: maximum(normed[i], 0), "relu"), out_dtype
    )


def _dep(
    dtype: DType, out_dtype: DType, n: int, h: int, w: int, c: int, kernel: int, stride: int, padding: int
) -> Workload:
    inputs, weight = placeholder((n, h, w, c), dtype, "inputs"), placeholder((1, kernel, kernel, c), dtype, "weight")
    image, rh, rw = padded(inputs, "nhwc", [padding] * 2), reduce_axis(kernel, "rh"), reduce_axis(kernel, "rw")

    def element(n: Value, h: Value, w: Value, c: Value) -> Value:
        return sum(image[n, h * stride + rh, w * stride + rw, c] * weight[0, rh, rw, c], [rh, rw])

    counts = window_counts(image, "nhwc", [kernel] * 2, [stride] * 2)
    return stored_as([inputs, weight], compute((n, *counts.values(), c), element, "depthwise"), out_dtype)


def _t2d(
    dtype: DType, out_dtype: DType, n: int, h: int, w: int, c: int, k: int, kernel: int, stride: int, padding: int
) -> Workload:
    """An output pixel meets only every `stride`-th tap, so the others are never multiplied."""
    inputs, weight = placeholder((n, h, w, c), dtype, "inputs"), placeholder((kernel, kernel, c, k), dtype, "weight")
    taps = kernel // stride
    image = padded(inputs, "nhwc", [taps - 1] * 2)
    rh, rw, rc = reduce_axis(taps, "rh"), reduce_axis(taps, "rw"), reduce_axis(c, "rc")

    def element(n: Value, h: Value, w: Value, co: Value) -> Value:
        y, x = h + padding, w + padding
        pixel = image[n, y // stride + rh, x // stride + rw, rc]
        tap = weight[y % stride + (taps - 1 - rh) * stride, x % stride + (taps - 1 - rw) * stride, rc, co]
        return sum(pixel * tap, [rh, rw, rc])

    out = [(size - 1) * stride - 2 * padding + kernel for size in (h, w)]
    return stored_as([inputs, weight], compute((n, *out, k), element, "transposed"), out_dtype)


def _cap(
    dtype: DType, out_dtype: DType, n: int, h: int, w: int, c: int, k: int, kernel: int, stride: int, padding: int
) -> Workload:
    inputs = placeholder((n, h, w, _POSE, _POSE, c), dtype, "inputs")
    weight = placeholder((kernel, kernel, _POSE, _POSE, c, k), dtype, "weight")
    image = padded(inputs, "nhwijc", [padding] * 2)
    over = rh, rw, p, rc = [reduce_axis(*axis) for axis in ((kernel, "rh"), (kernel, "rw"), (_POSE, "p"), (c, "rc"))]

    def element(n: Value, h: Value, w: Value, i: Value, j: Value, co: Value) -> Value:
        return sum(image[n, h * stride + rh, w * stride + rw, i, p, rc] * weight[rh, rw, p, j, rc, co], over)

    counts = window_counts(image, "nhwijc", [kernel] * 2, [stride] * 2)
    return stored_as([inputs, weight], compute((n, *counts.values(), _POSE, _POSE, k), element, "capsules"), out_dtype)


def _sfm(dtype: DType, out_dtype: DType, m: int, n: int) -> Workload:
    return softmax(m=m, n=n, dtype=dtype, out_dtype=out_dtype).define()


def _tbg(dtype: DType, out_dtype: DType, batch: int, length: int, heads: int, width: int) -> Workload:
    query, key = (placeholder((batch, length, heads, width), dtype, name) for name in ("query", "key"))
    r = reduce_axis(width)
    scores = compute(
        (batch, heads, length, length), lambda b, h, i, j: sum(query[b, i, h, r] * key[b, j, h, r], r), "scores"
    )
    return stored_as([query, key], scores, out_dtype)


_CONV = "n h w c k kernel stride padding"
_RESNET = (
    (1, 224, 224, 3, 64, 7, 2, 3),
    (1, 56, 56, 64, 64, 1, 1, 0),
    (1, 14, 14, 256, 256, 3, 1, 1),
    (1, 7, 7, 512, 512, 3, 1, 1),
)
# fmt: off
FAMILIES = {
    "GMM": Family(_gmm, "batch m n k", [
        (1, 128, 128, 128), (1, 512, 32, 512), (1, 512, 512, 512), (1, 1024, 1024, 1024)]),
    "C1D": Family(_cnd, "n l c k kernel stride padding", [
        (1, 256, 64, 128, 3, 2, 1), (1, 128, 128, 256, 1, 2, 0),
        (1, 64, 256, 256, 5, 1, 2), (1, 32, 512, 512, 3, 1, 1)]),
    "C2D": Family(_c2d, _CONV, _RESNET),
    "C3D": Family(_cnd, "n d h w c k kernel stride padding", [(n, 16, *rest) for n, *rest in _RESNET]),
    "GRP": Family(_c2d, f"{_CONV} dilation groups", [
        (*sizes, 1, 4) for sizes in ((1, 56, 56, 64, 128, 3, 2, 1), *_RESNET[1:])]),
    "DIL": Family(_c2d, f"{_CONV} dilation", [(*sizes, 2) for sizes in _RESNET]),
    "DEP": Family(_dep, "n h w c kernel stride padding", [
        (1, 112, 112, 32, 3, 1, 1), (1, 112, 112, 64, 3, 2, 1), (1, 14, 14, 512, 3, 2, 1), (1, 7, 7, 1024, 3, 1, 1)]),
    "T2D": Family(_t2d, _CONV, [
        (1, 4, 4, 512, 256, 4, 2, 1), (1, 8, 8, 256, 128, 4, 2, 1),
        (1, 16, 16, 128, 64, 4, 2, 1), (1, 32, 32, 64, 3, 4, 2, 1)]),
    "CAP": Family(_cap, _CONV, [
        (1, 16, 16, 32, 32, 3, 2, 1), (1, 8, 8, 32, 32, 3, 1, 1),
        (1, 16, 16, 8, 16, 3, 2, 1), (1, 8, 8, 16, 16, 3, 1, 1)]),
    "NRM": Family(frobenius_norm, "batch m n", [(1, 256, 256), (1, 512, 512), (1, 1024, 1024), (1, 4096, 1024)]),
    "SFM": Family(_sfm, "m n", [(256, 256), (512, 512), (1024, 1024), (2048, 2048)]),
    "CBR": Family(_cbr, _CONV, [_RESNET[0], (1, 56, 56, 64, 128, 3, 2, 1), (1, 28, 28, 128, 256, 1, 2, 0), _RESNET[3]]),
    "TBG": Family(_tbg, "batch length heads width", [
        (1, 128, 12, 64), (1, 128, 16, 64), (1, 64, 12, 128), (1, 128, 12, 128)]),
}
# fmt: on
