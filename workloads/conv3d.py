"""The convolution of volumes."""

from metasched.compute.tensor import placeholder
from metasched.compute.workload import Workload
from metasched.workloads.conv import check_groups, check_window, convolve, ordered, padded
from metasched.workloads.epilogue import Epilogue
from metasched.workloads.parameters import Reading, choice, dtypes, integer, sides, sides_text, weights_dtype

_WEIGHT_ORDERS = {"ndhwc": "odhwi", "ncdhw": "oidhw"}


def conv3d(
    *,
    n: object,
    d: object,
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
    layout: object = "ndhwc",
    weight_dtype: object = None,
    epilogue: object = None,
    bias_shape: object = "vector",
    residual_shape: object = "full",
) -> Reading:
    """`k` filters over `n` volumes of `d` × `h` × `w` points and `c` channels."""
    sizes = {key: integer(key, value) for key, value in zip("ndhwck", (n, d, h, w, c, k))}
    window = {key: sides(key, x, 3) for key, x in (("kernel", kernel), ("stride", stride), ("dilation", dilation))}
    window["padding"], groups = sides("padding", padding, 3, least=0), integer("groups", groups)
    (dtype, out_dtype), order = dtypes(dtype, out_dtype), choice("layout", layout, list(_WEIGHT_ORDERS))
    steps, weight_dtype = (
        Epilogue.of(epilogue, bias_shape, residual_shape, out_dtype),
        weights_dtype(dtype, weight_dtype),
    )
    check_groups(groups, sizes["c"], sizes["k"])
    check_window(ordered("dhw", sizes), window["kernel"], window["padding"], window["dilation"])

    def define() -> Workload:
        volume = placeholder(ordered(order, sizes), dtype, "inputs")
        filters = {"o": sizes["k"], **dict(zip("dhw", window["kernel"])), "i": sizes["c"] // groups}
        weight = placeholder(ordered(_WEIGHT_ORDERS[order], filters), weight_dtype, "weight")
        source = padded(volume, order, window["padding"])
        result = convolve(source, weight, (order, _WEIGHT_ORDERS[order]), window["stride"], window["dilation"])
        return steps.after([volume, weight], result, out_dtype, order.index("c"), row_rank=5)

    keys: dict[str, object] = {**sizes, **{key: sides_text(value) for key, value in window.items()}, "groups": groups}
    keys.update(dtype=dtype, out_dtype=out_dtype, layout=order, weight_dtype=weight_dtype, **steps.keys)
    return Reading(keys, define)
