"""Softmax over each row."""

from common import options, random_inputs, report

import metasched as ms

sfm = ms.workload(f"SFM:{options.config}", dtype=options.dtype)
kernel = ms.tune(sfm, options.target, options.seconds)
(x,) = random_inputs(sfm)
report(kernel, kernel(x), ms.reference(sfm, x))
