"""The gradients of a convolution: for its data, which is the transposed convolution, and for its weights."""

from metasched.compute.functions import where
from metasched.compute.reductions import sum
from metasched.compute.tensor import compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.workloads.conv import LAYOUTS, check_window, ordered, padded, window_counts, window_keys
from metasched.workloads.epilogue import Epilogue, stored_as
from metasched.workloads.parameters import BadValue, Reading, choice, dtypes, integer, pair, weights_dtype


def conv2d_transpose(
    *,
    n: object,
    h: object,
    w: object,
    c: object,
    k: object,
    kernel: object,
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    dilation: object = 1,
    dtype: object = "float32",
    out_dtype: object = None,
    layout: object = "nhwc",
    epilogue: object = None,
    bias_shape: object = "vector",
    residual_shape: object = "full",
    weight_dtype: object = None,
) -> Reading:
    """From `c` channels to `k`. The weights are those of the convolution that goes the other way."""
    n, h, w, c, k = (integer(key, value) for key, value in zip("nhwck", (n, h, w, c, k)))
    kernel, stride, dilation = pair("kernel", kernel), pair("stride", stride), pair("dilation", dilation)
    padding, extra = pair("padding", padding, least=0), pair("output_padding", output_padding, least=0)
    dtype, out_dtype = dtypes(dtype, out_dtype)
    weight_dtype = weights_dtype(dtype, weight_dtype)
    steps = Epilogue.of(epilogue, bias_shape, residual_shape, out_dtype)
    data_order, weight_order = LAYOUTS[layout := choice("layout", layout, list(LAYOUTS))]
    sides = [_Side(*each) for each in zip((h, w), kernel, stride, padding, extra, dilation)]

    def define() -> Workload:
        image = placeholder(ordered(data_order, {"n": n, "h": h, "w": w, "c": c}), dtype, "inputs")
        filters = {"o": c, "h": kernel[0], "w": kernel[1], "i": k}
        weight = placeholder(ordered(weight_order, filters), weight_dtype, "weight")
        down, across = sides

        def patch(n: Value, y: Value, x: Value, ty: Value, tx: Value, channel: Value) -> Value:
            (row, has_row), (column, has_column) = down.source(y, ty), across.source(x, tx)
            return where(
                has_row & has_column, image[ordered(data_order, {"n": n, "h": row, "w": column, "c": channel})], 0
            )

        def tap(py: Value, px: Value, ty: Value, tx: Value, channel: Value, out: Value) -> Value:
            at = {"o": channel, "h": py + ty * down.period, "w": px + tx * across.period, "i": out}
            return where((at["h"] < kernel[0]) & (at["w"] < kernel[1]), weight[ordered(weight_order, at)], 0)

        patches = compute((n, down.periods, across.periods, down.taps, across.taps, c), patch, "patches")
        taps = compute((down.period, across.period, down.taps, across.taps, c, k), tap, "taps")
        over = [reduce_axis(down.taps, "rh"), reduce_axis(across.taps, "rw"), reduce_axis(c, "rc")]

        def element(*index: Value) -> Value:
            at = dict(zip(data_order, index))
            phases = down.phase(at["h"]), across.phase(at["w"])
            return sum(patches[at["n"], at["h"], at["w"], *over] * taps[*phases, *over, at["c"]], over)

        shape = ordered(data_order, {"n": n, "h": down.periods, "w": across.periods, "c": k})
        result = whole = compute(shape, element, "transposed", axes=[*data_order.replace("c", "k")])
        if (wanted := ordered(data_order, {"n": n, "h": down.size, "w": across.size, "c": k})) != shape:
            result = compute(wanted, lambda *index: whole[index], "cropped")
        return steps.after([image, weight], result, out_dtype, data_order.index("c"), row_rank=4)

    window = {"kernel": kernel, "stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
    keys = window_keys((n, h, w, c, k), **window)
    keys.update(dtype=dtype, out_dtype=out_dtype, layout=layout, **steps.keys, weight_dtype=weight_dtype)
    return Reading(keys, define)


class _Side:
    """One dimension of a transposed convolution. An output meets only every `period`-th tap, from its phase on."""

    def __init__(self, inputs: int, kernel: int, stride: int, padding: int, extra: int, dilation: int) -> None:
        self.inputs, self.kernel, self.stride, self.padding, self.dilation = inputs, kernel, stride, padding, dilation
        self.size = (inputs - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1 + extra
        if extra >= max(stride, dilation):
            raise BadValue("output_padding", f"output_padding={extra} must be smaller than the stride or the dilation")
        if self.size < 1:
            raise BadValue("padding", f"padding={padding} leaves no output; make it smaller")
        self.period = stride if dilation == 1 else 1
        self.taps = -(-kernel // self.period)
        # The size in whole periods. Outputs of one phase share their taps, which then makes a matrix product.
        self.periods = -(-self.size // self.period) * self.period

    def phase(self, output: Value) -> Value | int:
        return (output + self.padding) % self.period if self.period > 1 else 0

    def source(self, output: Value, turn: Value) -> tuple[Value, Value]:
        """The input that an output meets at one of its taps, and whether there is one."""
        if self.period == self.stride:
            position = (output + self.padding) // self.stride - turn * self.dilation
            exists = self.phase(output) + turn * self.period < self.kernel
        else:
            spread = output + self.padding - turn * self.dilation
            position, exists = spread // self.stride, spread % self.stride == 0
        return position, exists & (position >= 0) & (position < self.inputs)


def conv2d_backward_weight(
    *,
    n: object,
    h: object,
    w: object,
    c: object,
    k: object,
    kernel: object,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    dtype: object = "float32",
    out_dtype: object = None,
    layout: object = "nhwc",
) -> Reading:
    """The gradient of the weights of the `conv2d` with these keys, from that of its output and its input."""
    n, h, w, c, k = (integer(key, value) for key, value in zip("nhwck", (n, h, w, c, k)))
    kernel, stride, dilation = pair("kernel", kernel), pair("stride", stride), pair("dilation", dilation)
    padding, (dtype, out_dtype) = pair("padding", padding, least=0), dtypes(dtype, out_dtype)
    data_order, weight_order = LAYOUTS[layout := choice("layout", layout, list(LAYOUTS))]
    check_window((h, w), kernel, padding, dilation)

    def define() -> Workload:
        inputs = placeholder(ordered(data_order, {"n": n, "h": h, "w": w, "c": c}), dtype, "inputs")
        image = padded(inputs, data_order, padding)
        counts = window_counts(image, data_order, [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation)], stride)
        gradient = placeholder(ordered(data_order, {"n": n, **counts, "c": k}), dtype, "gradient")
        over = {letter: reduce_axis(extent, f"r{letter}") for letter, extent in {"n": n, **counts}.items()}

        def element(*index: Value) -> Value:
            at = dict(zip(weight_order, index))
            pixel = {d: over[d] * step + at[d] * gap for d, step, gap in zip("hw", stride, dilation)}
            seen = image[ordered(data_order, {"n": over["n"], **pixel, "c": at["i"]})]
            return sum(gradient[ordered(data_order, {**over, "c": at["o"]})] * seen, list(over.values()))

        shape = ordered(weight_order, {"o": k, "h": kernel[0], "w": kernel[1], "i": c})
        result = compute(shape, element, "weight_gradient", axes=[*weight_order])
        return stored_as([gradient, inputs], result, out_dtype)

    keys = window_keys((n, h, w, c, k), kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    return Reading(keys | {"dtype": dtype, "out_dtype": out_dtype, "layout": layout}, define)
