"""Tunes the classic batched matrix product, and checks the winner against NumPy.

python examples/tune_gmm.py --config 3 --dtype float16 --seconds 20
"""

import argparse

import numpy as np

import metasched as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--config", type=int, default=3, choices=range(4))
parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
parser.add_argument("--target", default="auto")
parser.add_argument("--seconds", type=float, default=20)
options = parser.parse_args()

gmm = ms.workload(f"GMM:{options.config}", dtype=options.dtype)
kernel = ms.tune(gmm, target=options.target, seconds=options.seconds)
print(kernel)

rng = np.random.default_rng(0)
x, y = (rng.uniform(-1, 1, tensor.shape).astype(tensor.dtype) for tensor in gmm.inputs)
z = kernel(x, y)

expected = x.astype(float) @ y.astype(float)
print(f"relative error: {np.linalg.norm(z.astype(float) - expected) / np.linalg.norm(expected):.1e}")
