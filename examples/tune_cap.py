"""A capsule convolution of [n, h, w, 4, 4, c] poses by [kernel, kernel, 4, 4, c, k] weights."""

from common import options, random_inputs, report

import metasched as ms

cap = ms.workload(f"CAP:{options.config}", dtype=options.dtype)
kernel = ms.tune(cap, options.target, options.seconds)
poses, weights = random_inputs(cap)
report(kernel, kernel(poses, weights), ms.reference(cap, poses, weights))
