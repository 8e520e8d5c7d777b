"""A 3-D convolution of an NDHWC volume by DHWIO weights, and the rate that it reaches."""

from common import options, random_inputs, report

import metasched as ms

c3d = ms.workload(f"C3D:{options.config}", dtype=options.dtype)
kernel = ms.tune(c3d, options.target, options.seconds)
volume, weights = random_inputs(c3d)
print(f"{c3d.flops / kernel.latency_us / 1e3:.0f} GFLOP/s")
report(kernel, kernel(volume, weights), ms.reference(c3d, volume, weights))
