"""A convolution, batch normalisation and ReLU, in one kernel."""

from common import options, random_inputs, report

import metasched as ms

cbr = ms.workload(f"CBR:{options.config}", dtype=options.dtype)
kernel = ms.tune(cbr, options.target, options.seconds)
image, weights, bias, offset, scale = random_inputs(cbr)
report(kernel, kernel(image, weights, bias, offset, scale), ms.reference(cbr, image, weights, bias, offset, scale))
