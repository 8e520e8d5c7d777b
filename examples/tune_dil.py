"""A dilated convolution, and the generated source."""

from common import options, random_inputs, report

import metasched as ms

dil = ms.workload(f"DIL:{options.config}", dtype=options.dtype)
kernel = ms.tune(dil, options.target, options.seconds)
image, weights = random_inputs(dil)
print(kernel.source)
report(kernel, kernel(image, weights), ms.reference(dil, image, weights))
