"""Pooling over windows of an image."""

import math

from metasched.compute.functions import cast
from metasched.compute.reductions import max, sum
from metasched.compute.tensor import compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.workloads.conv import check_window, ordered, padded, window_counts
from metasched.workloads.parameters import BadValue, Reading, choice, float_dtypes, integer, pair, sides_text


def pool2d(
    takes_mean: bool,
    /,
    *,
    n: object,
    h: object,
    w: object,
    c: object,
    kernel: object,
    stride: object = None,
    padding: object = 0,
    dtype: object = "float32",
    out_dtype: object = None,
    layout: object = "nhwc",
) -> Reading:
    """The greatest value of each window, or its mean, in which padding counts as zeros."""
    sizes = {key: integer(key, value) for key, value in zip("nhwc", (n, h, w, c))}
    kernel, padding = pair("kernel", kernel), pair("padding", padding, least=0)
    stride = kernel if stride is None else pair("stride", stride)
    (dtype, out_dtype), order = float_dtypes(dtype, out_dtype), choice("layout", layout, ("nhwc", "nchw"))
    if any(2 * margin > size for margin, size in zip(padding, kernel)):
        raise BadValue("padding", f"padding={sides_text(padding)} must be at most half of kernel={sides_text(kernel)}")
    check_window((sizes["h"], sizes["w"]), kernel, padding, (1, 1))

    def define() -> Workload:
        image = placeholder(ordered(order, sizes), dtype, "inputs")
        source = padded(image, order, padding, fill=0 if takes_mean else -math.inf)
        counts, steps = window_counts(source, order, kernel, stride), dict(zip("hw", stride))
        taps = {letter: reduce_axis(size, f"r{letter}") for letter, size in zip("hw", kernel)}

        def window(*index: Value) -> Value:
            at = dict(zip(order, index))
            pixel = source[ordered(order, at | {letter: at[letter] * steps[letter] + taps[letter] for letter in "hw"})]
            return (sum if takes_mean else max)(pixel, list(taps.values()))

        pooled = compute(ordered(order, sizes | counts), window, "pooled")
        area = math.prod(kernel)
        out = compute(pooled.shape, lambda *i: cast(pooled[i] / area if takes_mean else pooled[i], out_dtype), "out")
        return Workload([image], [out])

    geometry = {"kernel": sides_text(kernel), "stride": sides_text(stride), "padding": sides_text(padding)}
    return Reading({**sizes, **geometry, "dtype": dtype, "out_dtype": out_dtype, "layout": order}, define)
