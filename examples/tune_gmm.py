"""A batched matrix product: [batch, m, k] times [batch, k, n]."""

from common import options, random_inputs, report

import metasched as ms

gmm = ms.workload(f"GMM:{options.config}", dtype=options.dtype)
kernel = ms.tune(gmm, options.target, options.seconds)
x, y = random_inputs(gmm)
report(kernel, kernel(x, y), x.astype(float) @ y)
