"""Weights in an encoding of your own: 2 bits each, which pick one of four levels. Both directions are definitions."""

import numpy as np
from common import options, report

import metasched as ms

m, n, k, per_word = 8, 256, 512, 16
weights, scales = ms.placeholder((n, k), name="weights"), ms.placeholder(n, name="scales")


def encoded(j, word):
    r = ms.reduce_axis(per_word)
    level = ms.round(weights[j, word * per_word + r] / scales[j] + 1.5)
    return ms.sum(ms.cast(ms.minimum(ms.maximum(level, 0), 3), "int32") << 2 * r, r)


encoding = ms.Workload([weights, scales], [ms.compute((n, k // per_word), encoded, "codes")])

# The cast makes both factors float16, so on a GPU the decoded weights go straight to the tensor cores.
x, codes = ms.placeholder((m, k), "float16", "x"), ms.placeholder((n, k // per_word), "int32", "codes")
decoded = ms.compute(
    (n, k), lambda j, r: ms.cast(((codes[j, r // per_word] >> r % per_word * 2 & 3) - 1.5) * scales[j], "float16")
)
r = ms.reduce_axis(k)
product = ms.Workload([x, codes, scales], [ms.compute((m, n), lambda i, j: ms.sum(x[i, r] * decoded[j, r], r))])

rng = np.random.default_rng(0)
w, steps, a = (
    rng.standard_normal((n, k), np.float32),
    np.ones(n, np.float32),
    rng.standard_normal((m, k)).astype("float16"),
)
packed = ms.build(encoding, options.target)(w, steps)
kernel = ms.tune(product, options.target, options.seconds)
report(kernel, kernel(a, packed, steps), a.astype(float) @ (np.rint(w + 1.5).clip(0, 3) - 1.5).T)
