"""The layers of a small transformer block, tuned together on a Ray cluster. Layers that are used more get more time."""

from common import options, random_inputs, report

import metasched as ms

tokens, width = 128, 256
layers = {  # each with the times that the block uses it
    ms.workload("gemm", m=tokens, n=width, k=width, layout="nt", epilogue="bias"): 4,
    ms.workload("gemm", m=tokens, n=4 * width, k=width, layout="nt", epilogue="bias+gelu"): 1,
    ms.workload("layer_norm", m=tokens, n=width): 2,
}
budget = {"target": options.target, "seconds": options.seconds, "ray": options.ray}
kernels = ms.tune_all(list(layers), list(layers.values()), **budget)

# Tuning needs no GPU here, but calling a kernel needs a device like the cluster's.
for layer, kernel in zip(layers, kernels):
    inputs = random_inputs(layer)
    try:
        report(kernel, kernel(*inputs), ms.reference(layer, *inputs))
    except ms.TargetError as error:
        print(f"{kernel} is stored, but cannot run here: {error}")
