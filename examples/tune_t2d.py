"""A transposed convolution, which enlarges an NHWC image by HWIO weights."""

from common import options, random_inputs, report

import metasched as ms

t2d = ms.workload(f"T2D:{options.config}", dtype=options.dtype)
kernel = ms.tune(t2d, options.target, options.seconds)
image, weights = random_inputs(t2d)
print(image.shape, "->", t2d.outputs[0].shape)
report(kernel, kernel(image, weights), ms.reference(t2d, image, weights))
