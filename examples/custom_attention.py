"""Attention of your own: within a window, scores fall with distance, and a sink takes some of the weight."""

import math

from common import options, random_inputs, report

import metasched as ms

H, L, D, WINDOW = 4, 512, 64, 128
q, k, v = (ms.placeholder((H, L, D), options.dtype, name) for name in "qkv")
qk, r = ms.einsum("hid,hjd->hij", q, k), ms.reduce_axis(L)
s = ms.compute(
    qk.shape, lambda h, i, j: ms.where((j <= i) & (i - j < WINDOW), qk[h, i, j] / 8 - (i - j) / 50, -math.inf)
)
peak = ms.compute((H, L), lambda h, i: ms.max(s[h, i, r], r))
w = ms.compute(s.shape, lambda h, i, j: ms.exp(s[h, i, j] - peak[h, i]))
total = ms.compute((H, L), lambda h, i: ms.sum(w[h, i, r], r) + ms.exp(-peak[h, i]))
p = ms.compute(s.shape, lambda h, i, j: ms.cast(w[h, i, j] / total[h, i], options.dtype))
workload = ms.Workload([q, k, v], [ms.einsum("hij,hjd->hid", p, v)])
kernel = ms.tune(workload, options.target, options.seconds)

inputs = random_inputs(workload)
report(kernel, kernel(*inputs), ms.reference(workload, *inputs))
