"""Layer normalisation of each row, with a weight and a bias."""

import numpy as np
from common import options, random_inputs, report

import metasched as ms

layer_norm = ms.workload("layer_norm", m=512, n=1024, eps=1e-6)
kernel = ms.tune(layer_norm, options.target, options.seconds)
x, weight, bias = random_inputs(layer_norm)
report(
    kernel,
    kernel(x, weight, bias),
    (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6) * weight + bias,
)
