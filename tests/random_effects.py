"""Random scans, scatters and updates in place, each with what NumPy's own loops make of it."""

import numpy as np

import metasched as ms


def _size(rng, name, *choices):
    return ms.Size(name, [rng.choice(choices)]) if rng.random() < 0.2 else rng.choice(choices)


def _shape(rng):
    length, dim = rng.choice((1, 7, 64, 300, 1000, 20000)), rng.randrange(rank := rng.randint(1, 3))
    others = (1, 3) if length > 1000 else (1, 3, 8, 24)
    return [_size(rng, "length", length) if n == dim else rng.choice(others) for n in range(rank)], dim


def scan_of_rows(shape, dtype="float32", by=ms.sum):
    x = ms.placeholder(shape, dtype, "x")
    out = ms.compute(shape, lambda *at: ms.cast(ms.scan(lambda r: x[*at[:-1], r], at[-1], by), dtype), "out")
    return ms.Workload([x], [out])


def plain_scan(rng):
    (shape, dim), by = _shape(rng), rng.choice(("sum", "sum", "max", "min"))
    x = ms.placeholder(shape, dtype := rng.choice(("float32", "float16", "int32", "int64")), "x")

    def element(*index):
        return ms.cast(ms.scan(lambda r: x[*index[:dim], r, *index[dim + 1 :]] * 2, index[dim], getattr(ms, by)), dtype)

    def expected(x):
        wide = x.astype(float if x.dtype.kind == "f" else x.dtype) * 2
        return {"sum": np.add, "max": np.maximum, "min": np.minimum}[by].accumulate(wide, dim).astype(x.dtype)

    out = ms.compute(shape, element, by)
    return ms.Workload([x], [out], updates={out: x} if rng.random() < 0.3 else None), expected


def recurrence(rng):
    return recurrence_along(*_shape(rng))


def recurrence_along(shape, dim):
    """h = a · h + b, whose steps do not commute."""
    a, b = (ms.placeholder(shape, name=name) for name in "ab")
    steps = ms.reducer(lambda one, then: (one[0] * then[0], one[1] * then[0] + then[1]), (1, 0), "steps")

    def element(*index):
        return ms.scan(lambda r: tuple(x[*index[:dim], r, *index[dim + 1 :]] for x in (a, b)), index[dim], steps)[1]

    def expected(a, b):
        a, h = (np.moveaxis(x.astype(float), dim, 0) for x in (a, b))
        for step in range(1, len(h)):
            h[step] += a[step] * h[step - 1]
        return np.moveaxis(h, 0, dim)

    return ms.Workload([a, b], [ms.compute(shape, element, "recurrence")]), expected


def scatter(rng):
    """Of rows or of single elements, in the middle of three dimensions. The values may be old elements."""
    outer, places, width = rng.choice((1, 2)), _size(rng, "places", 1, 5, 300), rng.choice((1, 8, 40))
    count, add, is_by_row = _size(rng, "count", 1, 6, 100, 3000), rng.random() < 0.6, rng.random() < 0.7
    dtype, reads_old = rng.choice(("float32", "float16", "int32")), rng.random() < 0.2
    base = ms.placeholder((outer, places, width), dtype, "base")
    values = ms.placeholder(shape := (outer, count, width), dtype, "values")
    indices = ms.placeholder(count if is_by_row else shape, rng.choice(("int32", "int64")), "indices")

    def term(b, t, d):
        place = b, indices[t] if is_by_row else indices[b, t, d], d
        return place, ms.cast(values[b, t, d] + base[b, 0, d], dtype) if reads_old else values[b, t, d]

    def expected(base, values, indices):
        out = base.astype(float)
        values = values + base[:, :1] if reads_old else values
        for (b, t, d), place in np.ndenumerate(
            np.broadcast_to(indices[:, None] if is_by_row else indices, values.shape)
        ):
            if 0 <= place < base.shape[1]:
                out[b, place, d] = out[b, place, d] * add + values[b, t, d]
        return out.astype(base.dtype)

    out, math = ms.scatter(base, shape, term, "added" if add else "put", add=add), rng.choice(("ieee", "atomic"))
    return ms.Workload(
        [base, values, indices], [out], math=math, updates={out: base} if rng.random() < 0.6 else None
    ), expected


def update(rng):
    """The new values may need only the old one at their place, or others."""
    n, kind = rng.choice((8, 64, 72)), rng.choice(("step", "transpose", "centre", "product"))
    x, g = (ms.placeholder((n, n), "float16", name) for name in "xg")
    r = ms.reduce_axis(n)
    functions = {
        "step": (lambda i, j: x[i, j] - g[i, j] / 4, lambda x, g: x - g / 4),
        "transpose": (lambda i, j: x[j, i] + g[i, j], lambda x, g: x.T + g),
        "centre": (lambda i, j: x[i, j] - ms.max(x[i, r] + g[i, r], r), lambda x, g: x - (x + g).max(1, keepdims=True)),
        "product": (lambda i, j: x[i, j] + ms.sum(g[i, r] * g[j, r], r), lambda x, g: x + g @ g.T),
    }
    out = ms.compute((n, n), lambda i, j: ms.cast(functions[kind][0](i, j), "float16"), kind)
    return ms.Workload([x, g], [out], updates={out: x}), lambda x, g: functions[kind][1](
        x.astype(float), g.astype(float)
    )


KINDS = plain_scan, recurrence, scatter, scatter, update
