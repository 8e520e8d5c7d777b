"""The Frobenius norm of each matrix of a batch."""

import numpy as np
from common import options, random_inputs, report

import metasched as ms

nrm = ms.workload(f"NRM:{options.config}", dtype=options.dtype)
kernel = ms.tune(nrm, options.target, options.seconds)
(x,) = random_inputs(nrm)
report(kernel, kernel(x), np.linalg.norm(x.astype(float), axis=(1, 2)))
