"""Tunes a classic convolution, loads the winner back from the database, and shows how it is scheduled.

python examples/tune_c2d.py --config 0 --seconds 20
"""

import argparse

import numpy as np

import metasched as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--config", type=int, default=0, choices=range(4))
parser.add_argument("--target", default="auto")
parser.add_argument("--seconds", type=float, default=20)
options = parser.parse_args()

c2d = ms.workload(f"C2D:{options.config}")
ms.tune(c2d, target=options.target, seconds=options.seconds, db="c2d.db")

# From here on, this could be another program on another day: loading never tunes.
kernel = ms.load(c2d, target=options.target, db="c2d.db")
print(kernel, kernel.trace, sep="\n")

image, weights = (np.random.default_rng(0).standard_normal(tensor.shape, np.float32) for tensor in c2d.inputs)
expected = ms.reference(c2d, image, weights)
print(f"relative error: {np.linalg.norm(kernel(image, weights) - expected) / np.linalg.norm(expected):.1e}")
