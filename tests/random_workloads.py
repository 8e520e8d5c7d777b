"""Small random workloads. Each function takes a `random.Random`."""

import math

import metasched as ms
from metasched.workloads.epilogue import STEPS
from metasched.workloads.gemm import matmul

FLOATS = ("float32", "float16", "bfloat16")


def _size(rng, most):
    """Often a multiple of eight, which the fast paths want, and sometimes 1, which folds indices away."""
    return rng.choices((1, rng.randint(1, most), 8 * rng.randint(1, max(1, most // 8))), (1, 3, 5))[0]


def _epilogue(rng):
    return "+".join(rng.choices(STEPS, k=rng.choice((0, 0, 1, 2, 3))))


def gemm(rng, dtypes=FLOATS, most=72, **more):
    return ms.workload(
        "gemm",
        **{key: _size(rng, most) for key in "mnk"},
        batch=rng.choice((1, 1, 2, 3)),
        dtype=rng.choice(dtypes),
        layout=rng.choice(("nn", "nt", "tn", "tt")),
        **{"epilogue": _epilogue(rng), **more},
    )


def conv2d(rng, dtypes=FLOATS, groups=(1, 1, 1, 2), **more):
    count, kernel, dilation = (
        rng.choice(groups),
        (rng.randint(1, 3), rng.randint(1, 3)),
        rng.choice((1, 1, 2)),
    )
    return ms.workload(
        "conv2d",
        n=rng.randint(1, 2),
        h=rng.randint(5, 12),
        w=rng.randint(5, 12),
        c=_size(rng, 16) * count,
        k=_size(rng, 24) * count,
        kernel=kernel,
        stride=(rng.randint(1, 2), rng.randint(1, 3)),
        padding=(rng.randint(0, 2), rng.randint(0, 1)),
        dilation=dilation,
        groups=count,
        dtype=rng.choice(dtypes),
        layout=rng.choice(("nhwc", "nhwc", "nchw", "nhwc_hwio")),
        **{"epilogue": _epilogue(rng), **more},
    )


def conv_gradient(rng, dtypes=FLOATS, **more):
    op = rng.choice(("conv2d_transpose", "conv2d_backward_weight"))
    keys = {
        "n": rng.randint(1, 3),
        "h": rng.randint(5, 8),
        "w": rng.randint(5, 8),
        "c": _size(rng, 16),
        "k": _size(rng, 16),
    }
    keys |= {key: (rng.randint(1, 3), rng.randint(1, 3)) for key in ("kernel", "stride")}
    keys |= {"padding": (rng.randint(0, 2), rng.randint(0, 1)), "dilation": rng.choice((1, 1, 2))}
    if op == "conv2d_transpose":
        keys |= {"output_padding": [rng.randrange(stride) for stride in keys["stride"]], "epilogue": _epilogue(rng)}
    return ms.workload(op, **keys, dtype=rng.choice(dtypes), layout=rng.choice(("nhwc", "nchw")), **more)


def quantized_gemm(rng):
    group = rng.choice((0, 0, 8, 32, 64, 128))
    return ms.workload(
        "quantized_gemm",
        m=_size(rng, 24),
        n=_size(rng, 72),
        k=group * rng.randint(1, 5) or _size(rng, 400),
        dtype=rng.choice(FLOATS[1:]),
        weight_dtype=rng.choice(("int4", "int8")),
        group=group,
        zero_points=rng.random() < 0.3,
        epilogue=_epilogue(rng),
        bias_shape=rng.choice(("vector", "row", "full")),
    )


def tensor_product(rng):
    """A contraction in any of the dtypes that tensor cores take."""
    floats = rng.choice([(FLOATS[1:], {}), (["float32"], {"math": rng.choice(("tf32", "3xtf32", "tf32+fast"))})])
    signs = ["int8", "uint8"]
    integers = signs, {"weight_dtype": rng.choice(signs), "epilogue": rng.choice(("", "bias+relu"))}
    dtypes, keys = rng.choice((floats, floats, integers))
    return rng.choice(
        (
            lambda: gemm(rng, dtypes, most=rng.choice((72, 200)), **keys, shared_b=rng.random() < 0.5),
            lambda: ms.workload(
                "gemm", m=_size(rng, 24), n=_size(rng, 40), k=512 * rng.randint(1, 3), dtype=dtypes[0], **keys
            ),
            lambda: conv2d(rng, dtypes, groups=[1], **keys),
            lambda: conv_gradient(rng, floats[0], **floats[1]),
            lambda: quantized_gemm(rng),
        )
    )()


def swiglu(m, n, k, dtype="float16", layout="nt"):
    x, weights = (
        ms.placeholder((m, k), dtype),
        [ms.placeholder((n, k) if layout == "nt" else (k, n), dtype) for _ in "gu"],
    )
    gate, up = (matmul(x, each, layout) for each in weights)
    out = ms.compute((m, n), lambda i, j: ms.cast(gate[i, j] * ms.sigmoid(gate[i, j]) * up[i, j], dtype))
    return ms.Workload([x, *weights], [out], f"swiglu m={m} n={n} k={k} {dtype} {layout}")


def warpgroup_product(rng, most=200):
    """Large and regular enough for clusters, teams, patches and splitting, and at times only nearly so."""
    floats = {"dtype": rng.choice(FLOATS[1:]), "epilogue": rng.choice((_epilogue(rng), "bias+add_residual"))}
    integers = {key: rng.choice(("int8", "uint8")) for key in ("dtype", "weight_dtype")}
    keys = rng.choice((floats, floats, floats, integers | {"epilogue": rng.choice(("", "bias+add_residual+relu"))}))
    kind, layout = rng.random(), rng.choice(("nn", "nt", "tn", "tt")) if keys is floats else "nt"
    if rng.random() < 0.15:
        return float8_product(rng, most)
    if kind < 0.12:
        return swiglu(_size(rng, most), _size(rng, most), _size(rng, most), floats["dtype"], rng.choice(("nn", "nt")))
    if kind < 0.35:
        sizes = {"m": _size(rng, 2 * most), "n": _size(rng, most), "k": _size(rng, most), "batch": rng.randint(1, 2)}
        return ms.workload("gemm", **sizes, layout=layout, **keys)
    if kind < 0.5:
        length = rng.choice((512, 1024, 8 * rng.randint(64, 160), rng.randint(512, 1300)))
        return ms.workload("gemm", m=_size(rng, most), n=_size(rng, 64), k=length, layout=layout, **keys)
    groups, (height, width) = rng.choice((1, 1, 1, 2)), (rng.randint(5, math.isqrt(most)) for _ in "hw")
    window = {
        key: (rng.randint(1, top), rng.randint(1, top)) for key, top in (("kernel", 3), ("stride", 2), ("dilation", 2))
    }
    return ms.workload(
        "conv2d",
        n=rng.randint(1, 3),
        h=height,
        w=width,
        c=rng.choice((3, 6, 24, 32, 64, 64, 64, 128)) * groups,
        k=rng.choice((_size(rng, 64), 32, 64)) * groups,
        padding=(rng.randint(0, 2), rng.randint(0, 1)),
        groups=groups,
        layout=rng.choice(("nhwc", "nhwc", "nhwc_hwio")) if keys is floats else "nhwc",
        **window,
        **keys,
    )


def float8_product(rng, most):
    keys = {"m": _size(rng, 2 * most), "n": _size(rng, most), "k": rng.choice((_size(rng, most), 256, 1024))}
    keys |= {"layout": rng.choice(("nt", "nt", "nt", "nn", "tt")), "epilogue": rng.choice(("", "bias+add_residual"))}
    if rng.random() < 0.2:
        return ms.workload("gemm", **keys, dtype=rng.choice(FLOATS[1:]), weight_dtype="fp8")
    out_dtype = rng.choice(("bfloat16", "float16", "float16", "float32"))
    return ms.workload("scaled_gemm", **keys, scales=rng.choice(("tensor", "row")), out_dtype=out_dtype)


def _read(rng, tensor, axes):
    """Reads `tensor` at some combination of `axes`, which are (axis, extent) pairs."""
    indices, guards = [], []
    for size in tensor.shape:
        (axis, extent), (other, _) = rng.choice(axes), rng.choice(axes)
        form = rng.choice(("plain", "plain", "plain", "reversed", "window", "wrapped", "halved", "fixed"))
        index = {
            "plain": axis,
            "reversed": extent - 1 - axis,
            "window": axis * rng.randint(1, 2) + other - 1,
            "wrapped": (axis + other - 3) % size,
            "halved": (axis - 1) // 2,
            "fixed": rng.randrange(size),
        }[form]
        if form in ("window", "halved") or (form in ("plain", "reversed") and extent > size):
            guards += [index >= 0, index < size]
        indices.append(index)
    value = tensor[tuple(indices)]
    for guard in guards:
        value = ms.where(guard, value, 0)
    return value


def definition(rng):
    """Several stages with any accesses and reducers, some of which are used twice or are outputs too."""
    sizes = [_size(rng, 12) for _ in range(3)]

    def shape(least_rank):
        return tuple(rng.choices(sizes, k=rng.randint(least_rank, 3)))

    inputs = [ms.placeholder(shape(1), rng.choice((*FLOATS, "float32", "int8")), name) for name in "AB"]
    tensors = list(inputs)
    for number in range(rng.randint(1, 3)):
        extents = rng.choice((shape(0), tensors[-1].shape))

        def element(*index, extents=extents):
            reduced = [(ms.reduce_axis(size), size) for size in rng.choices(sizes, k=rng.choice((0, 1, 1, 2)))]
            axes = [*zip(index, extents), *reduced] or [(ms.cast(0, "int32"), 1)]
            same_shape = extents == tensors[-1].shape and rng.random() < 0.6
            left = tensors[-1][index] if same_shape else _read(rng, tensors[-1], axes)
            right = _read(rng, rng.choice(tensors), axes)
            value = rng.choice(
                (left * right, left * right, left + 2 * right, ms.maximum(left, right), ms.tanh(left * 0.1))
            )
            return rng.choice((ms.sum, ms.sum, ms.max, ms.min))(value, [r for r, _ in reduced]) if reduced else value

        tensors.append(ms.compute(extents, element, name=f"T{number}"))
    outputs = [tensor for tensor in tensors[2:-1] if rng.random() < 0.3]
    return ms.Workload(inputs, [*outputs, tensors[-1]])


def _welford(a, b):
    count = a[0] + b[0]
    share, gap = b[0] / ms.maximum(count, 1), b[1] - a[1]
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


moments = ms.reducer(_welford, (0, 0, 0), "moments")
extremes = ms.reducer(lambda a, b: (ms.minimum(a[0], b[0]), ms.maximum(a[1], b[1])), (math.inf, -math.inf), "extremes")


def normalisation(rng):
    """Reductions over some dimensions, and stages that use them row by row, or nearly so."""
    shape = [_size(rng, 12) for _ in range(rng.randint(1, 3))]
    across = sorted(rng.sample(range(len(shape)), rng.choice((1, 1, rng.randint(1, len(shape))))))
    shape[across[-1]] = _size(rng, rng.choice((40, 400, 6000 if len(shape) < 3 else 400)))
    rows = [dim for dim in range(len(shape)) if dim not in across]
    x, w = ms.placeholder(shape, rng.choice(FLOATS), "x"), ms.placeholder(shape[-1], rng.choice(FLOATS), "w")
    full, per_row = [x], []

    def reduced(*row):
        over = [ms.reduce_axis(shape[dim]) for dim in across]
        at = dict(zip(rows + across, [*row, *over]))
        value = rng.choice(full)[tuple(at[dim] for dim in range(len(shape)))]
        count = math.prod(shape[dim] for dim in across)
        return rng.choice(
            (
                lambda: (ms.sum(value * value, over),),
                lambda: (ms.sum(value * w[at[len(shape) - 1]], over) / count,),
                lambda: (ms.max(value, over),),
                lambda: (ms.argmin(x[tuple(at[dim] for dim in range(len(shape)))], over),),
                lambda: extremes((value, value), over),
                lambda: moments((1.0, value, 0.0), over)[1:],
            )
        )()

    def elementwise(*index):
        row = [index[dim] for dim in rows]
        if row and rng.random() < 0.15:  # another row, which one iteration does not have
            row[0] = shape[rows[0]] - 1 - row[0]
        value, statistic = rng.choice(full)[index], ms.tanh(rng.choice(per_row)[tuple(row)] * 0.01)
        return rng.choice(
            (ms.exp(ms.tanh(value) - statistic), value * (2 + statistic) + w[index[-1]], value - statistic)
        )

    for number in range(rng.randint(1, 3)):
        per_row += ms.compute([shape[dim] for dim in rows], reduced, f"R{number}")
        if rng.random() < 0.8:
            full.append(ms.compute(shape, elementwise, f"E{number}"))
    others = [tensor for tensor in full[1:-1] + per_row if rng.random() < 0.25]
    return ms.Workload([x, w], [*others, *full[1:][-1:]] or per_row[-1:])


def operator(rng):
    """One of the built-in operators that are no contraction."""
    dtype = rng.choice(FLOATS)
    if rng.random() < 0.6:
        name = rng.choice(("softmax", "layer_norm", "rms_norm"))
        return ms.workload(name, m=_size(rng, 24), n=_size(rng, rng.choice((64, 1200))), dtype=dtype)
    sizes = {"n": rng.randint(1, 2), "h": rng.randint(3, 9), "w": rng.randint(3, 9), "c": _size(rng, 24)}
    window = {"kernel": (rng.randint(2, 3), 3), "stride": rng.randint(1, 2), "padding": rng.randint(0, 1)}
    layout = rng.choice(("nhwc", "nchw"))
    return ms.workload(rng.choice(("max_pool2d", "avg_pool2d")), **sizes, **window, dtype=dtype, layout=layout)
