"""Convolutions."""

from collections.abc import Mapping
from functools import reduce
from typing import TypeVar

from metasched.compute.functions import sum, where
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.errors import DefinitionError
from metasched.workloads.epilogue import epilogue_steps, with_epilogue
from metasched.workloads.parameters import choice, dtypes, integer, pair, pair_text

T = TypeVar("T")

# The order of the data's dimensions, and of the weights'.
_LAYOUTS = {"nhwc": ("nhwc", "ohwi"), "nchw": ("nchw", "oihw"), "nhwc_hwio": ("nhwc", "hwio")}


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
) -> tuple[Workload, dict[str, object]]:
    """`k` filters over `n` images of `h` × `w` pixels and `c` channels."""
    n, h, w, c, k = (integer(key, value) for key, value in zip("nhwck", (n, h, w, c, k)))
    kernel, stride, dilation = pair("kernel", kernel), pair("stride", stride), pair("dilation", dilation)
    padding, groups = pair("padding", padding, least=0), integer("groups", groups)
    dtype, out_dtype = dtypes(dtype, out_dtype)
    layout, steps = choice("layout", layout, list(_LAYOUTS)), epilogue_steps(epilogue)
    if c % groups or k % groups:
        raise DefinitionError(f"groups={groups} must divide both c={c} and k={k}")
    data_order, weight_order = _LAYOUTS[layout]
    image = placeholder(_ordered(data_order, {"n": n, "h": h, "w": w, "c": c}), dtype, "inputs")
    filters = {"o": k, "h": kernel[0], "w": kernel[1], "i": c // groups}
    weight = placeholder(_ordered(weight_order, filters), dtype, "weight")
    result = _convolve(_padded(image, data_order, padding), weight, layout, stride, dilation)
    keys: dict[str, object] = {"n": n, "h": h, "w": w, "c": c, "k": k}
    for key, value in ("kernel", kernel), ("stride", stride), ("padding", padding), ("dilation", dilation):
        keys[key] = pair_text(value)
    keys.update(groups=groups, dtype=dtype, out_dtype=out_dtype, layout=layout, epilogue="+".join(steps))
    return with_epilogue([image, weight], result, steps, out_dtype, data_order.index("c")), keys


def _ordered(order: str, by_letter: Mapping[str, T]) -> tuple[T, ...]:
    return tuple(by_letter[letter] for letter in order)


def _padded(image: Tensor, order: str, padding: tuple[int, int]) -> Tensor:
    margins = {letter: margin for letter, margin in zip("hw", padding) if margin}
    sizes = dict(zip(order, image.shape))

    def element(*index: Value) -> Value:
        at = dict(zip(order, index))
        tests = [(at[d] >= margin) & (at[d] < sizes[d] + margin) for d, margin in margins.items()]
        pixel = image[_ordered(order, at | {d: at[d] - margin for d, margin in margins.items()})]
        return where(reduce(Value.__and__, tests), pixel, 0) if tests else pixel

    return compute([sizes[letter] + 2 * margins.get(letter, 0) for letter in order], element, "PadInput")


def _convolve(image: Tensor, weight: Tensor, layout: str, stride: tuple[int, int], dilation: tuple[int, int]) -> Tensor:
    data_order, weight_order = _LAYOUTS[layout]
    sizes, filters = dict(zip(data_order, image.shape)), dict(zip(weight_order, weight.shape))
    reach = [(filters[letter] - 1) * gap + 1 for letter, gap in zip("hw", dilation)]
    if reach[0] > sizes["h"] or reach[1] > sizes["w"]:
        raise DefinitionError(
            f"the filter spans {reach[0]}x{reach[1]} pixels, which is larger than the padded image of"
            f" {sizes['h']}x{sizes['w']}; lower kernel or dilation, or add padding"
        )
    out = {letter: (sizes[letter] - span) // step + 1 for letter, span, step in zip("hw", reach, stride)}
    taps = {d: reduce_axis(filters[d], name) for d, name in (("h", "rh"), ("w", "rw"), ("i", "rc"))}
    groups = sizes["c"] // filters["i"]

    def element(n: Value, h: Value, w: Value, co: Value) -> Value:
        channel = taps["i"] if groups == 1 else co // (filters["o"] // groups) * filters["i"] + taps["i"]
        pixel = {
            "n": n,
            "h": h * stride[0] + taps["h"] * dilation[0],
            "w": w * stride[1] + taps["w"] * dilation[1],
            "c": channel,
        }
        product = image[_ordered(data_order, pixel)] * weight[_ordered(weight_order, {"o": co, **taps})]
        return sum(product, axis=[taps[letter] for letter in weight_order if letter != "o"])

    shape = _ordered(data_order, {"n": sizes["n"], **out, "c": filters["o"]})
    if data_order == "nchw":
        return compute(shape, lambda n, co, h, w: element(n, h, w, co), "conv2d")
    return compute(shape, element, "conv2d")
