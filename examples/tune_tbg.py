"""Attention scores from [batch, length, heads, width] queries and keys. The transposes cost nothing."""

import numpy as np
from common import options, random_inputs, report

import metasched as ms

tbg = ms.workload(f"TBG:{options.config}", dtype=options.dtype)
kernel = ms.tune(tbg, options.target, options.seconds)
query, key = random_inputs(tbg)
report(kernel, kernel(query, key), np.einsum("bihr,bjhr->bhij", query.astype(float), key.astype(float)))
