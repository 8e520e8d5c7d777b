"""A grouped convolution. Its trace begins by splitting the output channel into a group and the rest."""

from common import options, random_inputs, report

import metasched as ms

grp = ms.workload(f"GRP:{options.config}", dtype=options.dtype)
kernel = ms.tune(grp, options.target, options.seconds)
image, weights = random_inputs(grp)
print(kernel.trace)
report(kernel, kernel(image, weights), ms.reference(grp, image, weights))
