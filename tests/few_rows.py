"""Products of few rows, with a norm before them and a rotation and a cache after them."""

import metasched as ms

HEAD, PLACES = 32, 12


def normalised(x, weight, centred):
    (m, k), r = x.shape, ms.reduce_axis(x.shape[1])
    if centred:
        mean, plain = ms.compute((m,), lambda i: ms.sum(x[i, r], axis=r) / k, "mean"), x
        x = ms.compute((m, k), lambda i, j: plain[i, j] - mean[i], "centred")
    squares = ms.compute((m,), lambda i: ms.sum(x[i, r] * x[i, r], axis=r), "squares")
    return ms.compute((m, k), lambda i, j: ms.cast(x[i, j] * ms.rsqrt(squares[i] / k + 1e-5) * weight[j], weight.dtype))


def product(left, right):
    r = ms.reduce_axis(left.shape[1])
    return ms.compute((left.shape[0], right.shape[0]), lambda i, j: ms.sum(left[i, r] * right[j, r], axis=r), "product")


def layer(m=1, n=128, k=256, dtype="bfloat16", centred=False, gated=False, rotates=False, cached=False):
    shapes = (m, k), (k,), (n, k), *[(n, k)] * gated, *[(HEAD,)] * rotates
    x, weight, matrix, *others = inputs = [ms.placeholder(shape, dtype) for shape in shapes]
    y = product(left := normalised(x, weight, centred), matrix)
    if gated:
        gate, up = y, product(left, others[0])
        y = ms.compute((m, n), lambda i, j: ms.sigmoid(gate[i, j]) * up[i, j])

    def element(i, head, d):
        own, half = y[i, head * HEAD + d], HEAD // 2
        if not rotates:
            return ms.cast(own, dtype)
        other = ms.where(d < half, -y[i, head * HEAD + d + half], y[i, head * HEAD + d - half])
        return ms.cast(own + other * others[-1][d], dtype)

    if not (rotates or cached):
        return ms.Workload(inputs, [ms.compute((m, n), lambda i, j: ms.cast(y[i, j], dtype))])
    out = ms.compute((m, n // HEAD, HEAD), element, "heads")
    if not cached:
        return ms.Workload(inputs, [out])
    cache, place = ms.placeholder((m, n // HEAD, PLACES, HEAD), dtype), ms.placeholder((1,), "int32", domain=PLACES)
    new = ms.scatter(cache, out.shape, lambda i, head, d: ((i, head, place[0], d), out[i, head, d]))
    return ms.Workload([*inputs, place, cache], [new], updates={new: cache})
