"""A 1-D convolution of [n, length, c] by [kernel, c, k], and its definition as text."""

from common import options, random_inputs, report

import metasched as ms

c1d = ms.workload(f"C1D:{options.config}", dtype=options.dtype)
print(ms.unparse(c1d))
kernel = ms.tune(c1d, options.target, options.seconds)
signal, weights = random_inputs(c1d)
report(kernel, kernel(signal, weights), ms.reference(c1d, signal, weights))
