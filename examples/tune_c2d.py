"""A 2-D convolution of an NHWC image by HWIO weights. The winner is loaded back from the database."""

from common import options, random_inputs, report

import metasched as ms

c2d = ms.workload(f"C2D:{options.config}", dtype=options.dtype)
kernel = ms.tune(c2d, options.target, options.seconds)
image, weights = random_inputs(c2d)
kernel = ms.load(c2d, options.target)  # as another program would, on another day: it never tunes
report(kernel, kernel(image, weights), ms.reference(c2d, image, weights))
