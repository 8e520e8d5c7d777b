"""Writes the code and the plans of some hundred sampled candidates, so that two commits can be compared.

Run it at each commit, into two folders, and `diff -r` those.
"""

import argparse
from contextlib import suppress
from pathlib import Path

from chain_definitions import workload_of

import metasched as ms
from metasched.codegen import generate

SETTINGS = [
    "gemm m=1024 n=768 k=512",
    "gemm m=4096 n=3072 k=768 dtype=float16 layout=nt epilogue=bias+gelu+add_residual",
    "gemm m=1000 n=1001 k=1003 dtype=bfloat16",
    "gemm m=8 n=4096 k=8192 dtype=bfloat16 layout=nt",
    "gemm m=512 n=512 k=1024 dtype=int8 layout=nt",
    "scaled_gemm m=2048 n=2048 k=1024",
    "quantized_gemm m=16 n=4096 k=4096 group=128",
    "conv2d n=8 h=28 w=28 c=64 k=128 kernel=3 padding=1 dtype=float16 epilogue=bias+relu",
    "conv2d n=8 h=64 w=64 c=3 k=64 kernel=7 stride=2 padding=3 dtype=float16",
    "conv2d_transpose n=4 h=14 w=14 c=64 k=32 kernel=4 stride=2 padding=1 dtype=float16",
    "softmax m=1024 n=1000 dtype=float16",
    "layer_norm m=16 n=65536",
    "max_pool2d n=8 h=56 w=56 c=64 kernel=3 stride=2 padding=1",
    "chain mlp rows=50000 width=96 hidden=384",
    "chain linear_layer_norm rows=8192 width=256 columns=512",
    "chain attention rows=8x1024 width=64 keys=1000",
]
TARGETS = "sm_90", "sm_86", "cpu"


def emit(folder, seeds):
    for setting in SETTINGS:
        workload = workload_of(setting)
        for target in TARGETS:
            for number, sketch in enumerate(ms.sketches(workload, target)):
                for seed in range(seeds):
                    with suppress(ms.ScheduleError):  # no sample fits
                        schedule = sketch.sample(seed)
                        features = ms.extend.features(schedule.plan(sketch.target), sketch.target)
                        code = generate(schedule.program(), sketch.target).text.rpartition("// MS_TWIN")[2]
                        file = folder / f"{setting} {target} {number} {seed}.txt"
                        file.write_text(f"{sketch.name}\n{schedule.trace}\n{list(features)}\n{code}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=2, help="samples of each sketch")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    emit(options.folder, options.seeds)
