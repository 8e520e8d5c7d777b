"""Convolutions."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TypeVar

from metasched.compute.functions import where
from metasched.compute.reductions import sum
from metasched.compute.size import Size
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.workloads.epilogue import Epilogue
from metasched.workloads.parameters import BadValue, Reading, choice, dtypes, integer, pair, sides_text, weights_dtype

T = TypeVar("T")
_MOST_IDLE_PADDING = 1024  # windows that lie wholly in the padding see only zeros

# The order of the data's dimensions, and of the weights'.
LAYOUTS = {"nhwc": ("nhwc", "ohwi"), "nchw": ("nchw", "oihw"), "nhwc_hwio": ("nhwc", "hwio")}


def conv2d(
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
    groups: object = 1,
    dtype: object = "float32",
    out_dtype: object = None,
    layout: object = "nhwc",
    epilogue: object = None,
    bias_shape: object = "vector",
    residual_shape: object = "full",
    weight_dtype: object = None,
) -> Reading:
    """`k` filters over `n` images of `h` × `w` pixels and `c` channels."""
    n, h, w, c, k = (integer(key, value) for key, value in zip("nhwck", (n, h, w, c, k)))
    kernel, stride, dilation = pair("kernel", kernel), pair("stride", stride), pair("dilation", dilation)
    padding, groups = pair("padding", padding, least=0), integer("groups", groups)
    dtype, out_dtype = dtypes(dtype, out_dtype)
    layout = choice("layout", layout, list(LAYOUTS))
    steps = Epilogue.of(epilogue, bias_shape, residual_shape, out_dtype)
    check_groups(groups, c, k)
    check_window((h, w), kernel, padding, dilation)
    (data_order, weight_order), weight_dtype = LAYOUTS[layout], weights_dtype(dtype, weight_dtype)

    def define() -> Workload:
        image = placeholder(ordered(data_order, {"n": n, "h": h, "w": w, "c": c}), dtype, "inputs")
        filters = {"o": k, "h": kernel[0], "w": kernel[1], "i": c // groups}
        weight = placeholder(ordered(weight_order, filters), weight_dtype, "weight")
        result = convolve(padded(image, data_order, padding), weight, LAYOUTS[layout], stride, dilation)
        return steps.after([image, weight], result, out_dtype, data_order.index("c"), row_rank=4)

    keys = window_keys((n, h, w, c, k), kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    keys.update(groups=groups, dtype=dtype, out_dtype=out_dtype, layout=layout, **steps.keys, weight_dtype=weight_dtype)
    return Reading(keys, define)


def window_keys(sizes: Sequence[int], **pairs: tuple[int, int]) -> dict[str, object]:
    return {**dict(zip("nhwck", sizes)), **{key: sides_text(value) for key, value in pairs.items()}}


def ordered(order: str, by_letter: Mapping[str, T]) -> tuple[T, ...]:
    return tuple(by_letter[letter] for letter in order)


def _image_letters(order: str) -> list[str]:
    return [letter for letter in order if letter in "dhw"]


def padded(image: Tensor, order: str, padding: Sequence[int], fill: float = 0) -> Tensor:
    """`order` has a letter for each dimension; those of the image are d, h and w."""
    margins = {letter: margin for letter, margin in zip(_image_letters(order), padding) if margin}
    sizes = dict(zip(order, image.shape))

    def element(*index: Value) -> Value:
        at = dict(zip(order, index))
        tests = [(at[d] >= margin) & (at[d] < sizes[d] + margin) for d, margin in margins.items()]
        pixel = image[ordered(order, at | {d: at[d] - margin for d, margin in margins.items()})]
        return where(reduce(Value.__and__, tests), pixel, fill) if tests else pixel

    return compute(
        ordered(order, sizes | {d: sizes[d] + 2 * margin for d, margin in margins.items()}), element, "PadInput"
    )


def check_groups(groups: int, c: int, k: int) -> None:
    if c % groups or k % groups:
        raise BadValue("groups", f"groups={groups} must divide both c={c} and k={k}")


def check_window(image: Sequence[int], kernel: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> None:
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation)]
    if any(margin > span + _MOST_IDLE_PADDING for margin, span in zip(padding, reach)):
        raise BadValue("padding", f"padding is too large: it may exceed the filter's span by {_MOST_IDLE_PADDING:,}")
    sizes = [(size.samples[0] if isinstance(size, Size) else size) + 2 * margin for size, margin in zip(image, padding)]
    if any(span > size for span, size in zip(reach, sizes)):
        raise BadValue(
            "kernel",
            f"the filter spans {'x'.join(map(str, reach))} pixels, which is larger than the padded image of"
            f" {'x'.join(map(str, sizes))}; make it smaller, or add padding",
        )


def window_counts(image: Tensor, order: str, reach: Sequence[int], stride: Sequence[int]) -> dict[str, int]:
    """How often a window fits along each dimension of a padded image."""
    sizes = {letter: image.shape[order.index(letter)] for letter in _image_letters(order)}
    return {letter: (size - span) // step + 1 for (letter, size), span, step in zip(sizes.items(), reach, stride)}


def convolve(
    image: Tensor, weight: Tensor, orders: tuple[str, str], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """`orders` are those of the padded image's dimensions, and of the weights'."""
    (data_order, weight_order), letters = orders, _image_letters(orders[0])
    sizes, filters = dict(zip(data_order, image.shape)), dict(zip(weight_order, weight.shape))
    out = window_counts(image, data_order, [(filters[d] - 1) * gap + 1 for d, gap in zip(letters, dilation)], stride)
    taps = {d: reduce_axis(filters[d], "rc" if d == "i" else f"r{d}") for d in weight_order if d != "o"}
    groups = sizes["c"] // filters["i"]

    def element(*index: Value) -> Value:
        at = dict(zip(data_order, index))
        channel = taps["i"] if groups == 1 else at["c"] // (filters["o"] // groups) * filters["i"] + taps["i"]
        pixel = {d: at[d] * step + taps[d] * gap for d, step, gap in zip(letters, stride, dilation)}
        value = image[ordered(data_order, {"n": at["n"], **pixel, "c": channel})]
        return sum(value * weight[ordered(weight_order, {"o": at["c"], **taps})], axis=list(taps.values()))

    shape = ordered(data_order, {"n": sizes["n"], **out, "c": filters["o"]})
    return compute(shape, element, f"conv{len(letters)}d", axes=[*data_order.replace("c", "k")])
