"""Softmax and the norms: reductions along each row, and the stages that use them."""

from metasched.compute.functions import cast, exp, rsqrt, sqrt
from metasched.compute.reductions import max, sum
from metasched.compute.tensor import compute, placeholder, reduce_axis
from metasched.compute.workload import Workload
from metasched.ir.dtype import DType
from metasched.workloads.parameters import Reading, float_dtypes, integer, number


def softmax(*, m: object, n: object, dtype: object = "float32", out_dtype: object = None) -> Reading:
    """Over each of `m` rows of `n` values."""
    m, n, (dtype, out_dtype) = integer("m", m), integer("n", n), float_dtypes(dtype, out_dtype)

    def define() -> Workload:
        x, r = placeholder((m, n), dtype, "x"), reduce_axis(n)
        peak = compute(m, lambda i: max(x[i, r], r), "peak")
        weights = compute((m, n), lambda i, j: exp(x[i, j] - peak[i]), "weights")
        total = compute(m, lambda i: sum(weights[i, r], r), "total")
        out = compute((m, n), lambda i, j: cast(weights[i, j] * (1 / total[i]), out_dtype), "out")
        return Workload([x], [out])

    return Reading({"m": m, "n": n, "dtype": dtype, "out_dtype": out_dtype}, define)


def layer_norm(
    *, m: object, n: object, eps: object = 1e-5, dtype: object = "float32", out_dtype: object = None
) -> Reading:
    """The variance is that of the centred row, which stays accurate when the mean is large."""
    m, n, eps, (dtype, out_dtype) = integer("m", m), integer("n", n), number("eps", eps), float_dtypes(dtype, out_dtype)

    def define() -> Workload:
        x, r = placeholder((m, n), dtype, "x"), reduce_axis(n)
        weight, bias = placeholder(n, dtype, "weight"), placeholder(n, dtype, "bias")
        total = compute(m, lambda i: sum(x[i, r], r), "total")
        centred = compute((m, n), lambda i, j: x[i, j] - total[i] / n, "centred")
        squares = compute(m, lambda i: sum(centred[i, r] ** 2, r), "squares")
        scale = compute(m, lambda i: rsqrt(squares[i] / n + eps), "scale")
        out = compute((m, n), lambda i, j: cast(centred[i, j] * scale[i] * weight[j] + bias[j], out_dtype), "out")
        return Workload([x, weight, bias], [out])

    return Reading({"m": m, "n": n, "eps": eps, "dtype": dtype, "out_dtype": out_dtype}, define)


def rms_norm(
    *, m: object, n: object, eps: object = 1e-5, dtype: object = "float32", out_dtype: object = None
) -> Reading:
    m, n, eps, (dtype, out_dtype) = integer("m", m), integer("n", n), number("eps", eps), float_dtypes(dtype, out_dtype)

    def define() -> Workload:
        x, weight, r = placeholder((m, n), dtype, "x"), placeholder(n, dtype, "weight"), reduce_axis(n)
        squares = compute(m, lambda i: sum(x[i, r] ** 2, r), "squares")
        scale = compute(m, lambda i: rsqrt(squares[i] / n + eps), "scale")
        out = compute((m, n), lambda i, j: cast(x[i, j] * scale[i] * weight[j], out_dtype), "out")
        return Workload([x, weight], [out])

    return Reading({"m": m, "n": n, "eps": eps, "dtype": dtype, "out_dtype": out_dtype}, define)


def frobenius_norm(dtype: DType, out_dtype: DType, batch: int, m: int, n: int) -> Workload:
    dtype, out_dtype = float_dtypes(dtype, out_dtype)
    x, i, j = placeholder((batch, m, n), dtype, "x"), reduce_axis(m, "i"), reduce_axis(n, "j")
    squares = compute(batch, lambda b: sum(x[b, i, j] ** 2, [i, j]), "squares")
    return Workload([x], [compute(batch, lambda b: cast(sqrt(squares[b]), out_dtype), "out")])
