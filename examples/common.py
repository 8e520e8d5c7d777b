"""What the examples share: their options, and a check of the result."""

import argparse

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--config", type=int, default=0, choices=range(4), help="of a classic workload")
parser.add_argument("--target", default="auto")
parser.add_argument("--seconds", type=float, default=20)
parser.add_argument("--dtype", default="float32", help="of a classic workload, or of attention")
parser.add_argument("--ray", default="local", help="for cluster.py and team.py: local, or the address of a cluster")
options = parser.parse_args()


def random_inputs(workload):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(tensor.shape, np.float32).astype(tensor.dtype) for tensor in workload.inputs]


def report(kernel, found, expected):
    print(kernel)
    found, expected = found.astype(float), expected.astype(float)
    print(f"relative error: {np.linalg.norm(found - expected) / np.linalg.norm(expected):.1e}")
