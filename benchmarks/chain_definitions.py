"""Chains of products, as plain definitions."""

import metasched as ms
from metasched.cli.spec import read_workload
from metasched.workloads.epilogue import ACTIVATIONS


def mapped(tensor, element, name, dtype=None):
    """`element` gets the place of a row, the column, and the value."""

    def value(*at):
        result = element(at[:-1], at[-1], tensor[at])
        return ms.cast(result, dtype) if dtype else result

    return ms.compute(tensor.shape, value, name)


def by_row(tensor, reduce, name, element=lambda row, value: value):
    r = ms.reduce_axis(tensor.shape[-1])
    return ms.compute(tensor.shape[:-1], lambda *row: reduce(element(row, tensor[*row, r]), r), name)


def rounded(tensor, dtype, name):
    return mapped(tensor, lambda row, j, value: value, name, dtype)


def linear(x, weight, name):
    return ms.einsum("...k,nk->...n", x, weight, name=name)


def mlp(rows, width, hidden, dtype="float16"):
    x, bias = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder(hidden, dtype, "bias")
    up, down = ms.placeholder((hidden, width), dtype, "up"), ms.placeholder((width, hidden), dtype, "down")
    inner = mapped(linear(x, up, "wide"), lambda _, j, value: ACTIVATIONS["gelu"](value + bias[j]), "inner", dtype)
    out = mapped(linear(inner, down, "narrow"), lambda row, j, value: value + x[*row, j], "out", dtype)
    return ms.Workload([x, up, bias, down], [out])


def swiglu(rows, width, hidden, dtype="float16"):
    x = ms.placeholder((*rows, width), dtype, "x")
    up, gate = (ms.placeholder((hidden, width), dtype, name) for name in ("up", "gate"))
    wide, gates = linear(x, up, "wide"), linear(x, gate, "gates")
    inner = mapped(wide, lambda row, j, value: value * ms.sigmoid(gates[*row, j]), "inner", dtype)
    return ms.Workload([x, up, gate], [inner])


def gated_mlp(rows, width, hidden, dtype="float16"):
    first, down = swiglu(rows, width, hidden, dtype), ms.placeholder((width, hidden), dtype, "down")
    return ms.Workload([*first.inputs, down], [rounded(linear(*first.outputs, down, "narrow"), dtype, "out")])


def softmax(scores, dtype):
    peak = by_row(scores, ms.max, "peak")
    weights = mapped(scores, lambda row, _, value: ms.exp(value - peak[row]), "weights")
    total = by_row(weights, ms.sum, "total")
    return mapped(weights, lambda row, _, value: value / total[row], "probabilities", dtype)


def standardised(x):
    total, width = by_row(x, ms.sum, "total"), x.shape[-1]
    squares = by_row(x, ms.sum, "squares", lambda row, value: (value - total[row] / width) ** 2)
    return mapped(x, lambda i, _, v: (v - total[i] / width) * ms.rsqrt(squares[i] / width + 1e-5), "standardised")


def attention(rows, width, keys, dtype="float16", masked=False):
    """With `masked`, a further input is added to the scores."""
    q = ms.placeholder((*rows, width), dtype, "q")
    k, v = (ms.placeholder((*rows[:-1], keys, width), dtype, name) for name in "kv")
    mask = ms.placeholder((rows[-1], keys), "float32", "mask")
    products = ms.einsum("...id,...jd->...ij", q, k, name="products")
    scores = mapped(products, lambda _, j, value: value * width**-0.5, "scores")
    if masked:
        scores = mapped(scores, lambda row, j, value: value + mask[row[-1], j], "masked")
    out = rounded(ms.einsum("...ij,...jd->...id", softmax(scores, dtype), v, name="mixed"), dtype, "out")
    return ms.Workload([q, k, v, mask] if masked else [q, k, v], [out])


def rms_norm_linear(rows, width, columns, dtype="float16"):
    x, gain = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder(width, dtype, "gain")
    weight = ms.placeholder((columns, width), dtype, "weight")
    squares = by_row(x, ms.sum, "squares", lambda _, value: value * value)
    normed = mapped(x, lambda row, j, v: v * ms.rsqrt(squares[row] / width + 1e-5) * gain[j], "normed", dtype)
    return ms.Workload([x, gain, weight], [rounded(linear(normed, weight, "product"), dtype, "out")])


def layer_norm_linear(rows, width, columns, dtype="float16"):
    x, weight = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder((columns, width), dtype, "weight")
    normed = rounded(standardised(x), dtype, "normed")
    return ms.Workload([x, weight], [rounded(linear(normed, weight, "product"), dtype, "out")])


def low_rank(rows, width, columns, dtype="float16", rank=16):
    x, weight = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder((columns, width), dtype, "weight")
    down, up = ms.placeholder((rank, width), dtype, "down"), ms.placeholder((columns, rank), dtype, "up")
    update = linear(rounded(linear(x, down, "narrow"), dtype, "rounded"), up, "update")
    out = mapped(linear(x, weight, "base"), lambda row, j, value: value + 2 * update[*row, j], "out", dtype)
    return ms.Workload([x, weight, down, up], [out])


def linear_cross_entropy(rows, width, classes, dtype="float16"):
    x, weight = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder((classes, width), dtype, "weight")
    labels, logits = ms.placeholder(rows, "int32", "labels"), linear(x, weight, "logits")
    peak = by_row(logits, ms.max, "peak")
    total = by_row(logits, ms.sum, "total", lambda row, value: ms.exp(value - peak[row]))

    def loss(*row):
        return ms.log(total[row]) + peak[row] - logits[*row, ms.minimum(ms.maximum(labels[row], 0), classes - 1)]

    return ms.Workload([x, weight, labels], [ms.compute(rows, loss, "loss")])


def two_outputs(rows, width, columns, dtype="float16"):
    """An activation and what went into it, as training keeps them."""
    x, weight = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder((columns, width), dtype, "weight")
    bias = ms.placeholder(columns, dtype, "bias")
    before = mapped(linear(x, weight, "product"), lambda _, j, value: value + bias[j], "before", dtype)
    out = mapped(before, lambda _, j, value: ACTIVATIONS["gelu"](value), "out", dtype)
    return ms.Workload([x, weight, bias], [before, out])


def linear_layer_norm(rows, width, columns, dtype="float16"):
    x, weight = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder((columns, width), dtype, "weight")
    gain, bias = (ms.placeholder(columns, dtype, name) for name in ("gain", "bias"))
    normed = standardised(linear(x, weight, "product"))
    return ms.Workload([x, weight, gain, bias], [mapped(normed, lambda _, j, v: v * gain[j] + bias[j], "out", dtype)])


def linear_argmax(rows, width, columns, dtype="float16"):
    x, weight = ms.placeholder((*rows, width), dtype, "x"), ms.placeholder((columns, width), dtype, "weight")
    return ms.Workload([x, weight], [by_row(linear(x, weight, "product"), ms.argmax, "best")])


def per_head(rows, width, columns, dtype="float16", heads=16):
    """A product whose axes lie in another order in each tensor."""
    x, weight = ms.placeholder((*rows, heads, width), dtype, "x"), ms.placeholder((width, heads, columns), dtype, "w")
    return ms.Workload([x, weight], [rounded(ms.einsum("blhd,dhr->hblr", x, weight), dtype, "out")])


def workload_of(words):
    """One of this file, as in `chain mlp rows=8x512 width=96 hidden=384`, or else one as on the command line.

    `gradient k,v attention ...` is the gradient of those inputs of what follows.
    """
    if words.startswith("gradient "):
        _, names, rest = words.split(maxsplit=2)
        forward = workload_of(rest)
        return ms.gradient(forward, [x for x in forward.inputs if x.name in names.split(",")])
    if not words.startswith("chain "):
        return read_workload([words]).workload
    _, name, *settings = words.split()
    keys = {key: int(value) if value.isdigit() else value for key, value in (each.split("=") for each in settings)}
    return globals()[name](**keys | {"rows": tuple(map(int, str(keys["rows"]).split("x")))})
