"""RMS normalisation of each row, with a weight."""

import numpy as np
from common import options, random_inputs, report

import metasched as ms

rms_norm = ms.workload("rms_norm", m=512, n=1024)
kernel = ms.tune(rms_norm, options.target, options.seconds)
x, weight = random_inputs(rms_norm)
report(kernel, kernel(x, weight), x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * weight)
