"""Finds a winner for each kind of sketch, and runs them all under compute-sanitizer's memcheck and racecheck.

python benchmarks/each_sketch.py
"""

import argparse
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import metasched as ms
from metasched.cli.spec import read_workload
from metasched.runners.check import random_inputs

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.random_workloads import swiglu

# Each workload, and a pattern for the sketches that it stands for. In the first ones, blocks take several tiles.
KINDS = {
    "gemm m=2000 n=1536 k=256 dtype=float16 layout=nt epilogue=bias+add_residual": "(swapped|paired|wgmma).*|mma tiles",
    "gemm m=1001 n=1003 k=131 dtype=bfloat16": "(repacked )?(paired )?wgmma with staged stores|repacked.*wgmma",
    "gemm m=1024 n=1024 k=131 dtype=bfloat16": "repacked.*TMA stores",
    "gemm m=512 n=512 k=2048 dtype=float16": "split.*(wgmma|mma).*",
    "gemm m=511 n=511 k=2048 dtype=float16 layout=nt": "split.*staged stores",
    "gemm m=2000 n=1536 k=256 dtype=int8 layout=nt": "paired wgmma with TMA stores",
    "scaled_gemm m=2000 n=1536 k=512 scales=row": "wgmma|paired wgmma with TMA stores",
    "conv2d n=8 h=30 w=30 c=64 k=64 kernel=3 padding=1 dtype=float16": "wgmma|paired wgmma with TMA stores",
    "conv2d n=8 h=30 w=30 c=64 k=72 kernel=3 padding=1 dtype=float16": "halo.*",
    "conv2d n=8 h=12 w=14 c=64 k=64 kernel=1 dtype=float16 layout=nchw": "(batched|channels-last) wgmma.*",
    "conv2d n=4 h=64 w=64 c=3 k=64 kernel=3 padding=1 dtype=float16": "widened.*",
    "conv2d n=4 h=64 w=64 c=3 k=63 kernel=3 padding=1 dtype=float16": "widened.*staged stores",
    "swiglu 1024": "joined.*",
    "swiglu 1001": "joined.*staged stores",
    "quantized_gemm m=8 n=1024 k=1024 group=128": "streamed.*",
    "gemm m=100 n=96 k=1024 layout=nt": "(split )?(register tiles|outer products|mma tiles)|classic.*|plain",
    "softmax m=64 n=4096": "rows(, recomputed)?|rows alone, (rows|split rows, plain)",
    "NRM:0": "rows.*|split rows",
    "gemm m=1 n=256 k=4096": "split columns",
}


@cache
def cases():
    found = []
    for words, pattern in KINDS.items():
        op, _, keys = words.partition(" ")
        workload = swiglu(1024, int(keys), 256) if op == "swiglu" else read_workload([words]).workload
        sketches = [each for each in ms.sketches(workload, "sm_90") if re.fullmatch(pattern, each.name)]
        assert sketches, words
        found += sketches
    return found


def tune(folder, trials, number):
    sketch = cases()[number]
    kernel = ms.tune(
        sketch.workload, "cuda", trials=trials, db=f"{folder}/{number}.db", space=sketch, origins=["generated"]
    )
    print(f"{kernel.latency_us:8.1f} µs  {sketch.name}: {sketch.workload}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4, help="for each sketch")
    parser.add_argument("--run", metavar="FOLDER", help="only run the winners in it")
    options, sketches = parser.parse_args(), cases()
    if options.run:
        for number, sketch in enumerate(sketches):
            ms.load(sketch.workload, "cuda", f"{options.run}/{number}.db")(*random_inputs(sketch.workload))
        print(f"ran {len(sketches)} winners")
        return
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(6, get_context("spawn")) as pool:
            list(pool.map(partial(tune, folder, options.trials), range(len(sketches))))
        command = ["--error-exitcode", "1", sys.executable, __file__, "--run", folder]
        tools = [subprocess.Popen(["compute-sanitizer", "--tool", x, *command]) for x in ("memcheck", "racecheck")]
        sys.exit(max([tool.wait() for tool in tools]))


if __name__ == "__main__":
    main()
