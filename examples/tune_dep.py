"""A depthwise convolution of an NHWC image by [1, kernel, kernel, c], and the sketches that compete."""

from common import options, random_inputs, report

import metasched as ms

dep = ms.workload(f"DEP:{options.config}", dtype=options.dtype)
print([sketch.name for sketch in ms.sketches(dep, options.target)])
kernel = ms.tune(dep, options.target, options.seconds)
image, weights = random_inputs(dep)
report(kernel, kernel(image, weights), ms.reference(dep, image, weights))
