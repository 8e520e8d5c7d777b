"""Finds a winner for each kind of sketch, and runs them all under three tools of compute-sanitizer.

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

from chain_definitions import workload_of

import metasched as ms
from metasched.runners.check import random_inputs

TOOLS = "memcheck", "synccheck", "racecheck"
# synccheck reports a missing wait wherever this instruction is used without .noinc, even on a barrier of one phase.
MISJUDGED = "synccheck", "ms::cp_async_arrive("


def transposed(rows, columns):
    x = ms.placeholder((rows, columns), "float16")
    return ms.Workload([x], [ms.compute((columns, rows), lambda i, j: x[j, i])], "transpose")


def scanned(*shape):
    x = ms.placeholder(shape)
    return ms.Workload([x], [ms.compute(shape, lambda i, j: ms.scan(lambda r: x[i, r], j, ms.sum))], f"scan of {shape}")


def scattered(math):
    base, rows, places = ms.placeholder((300, 40)), ms.placeholder((3000, 40)), ms.placeholder(3000, "int32")
    total = ms.scatter(base, rows.shape, lambda t, d: ((places[t], d), rows[t, d]), add=True)
    return ms.Workload([base, rows, places], [total], "scatter", math=math)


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
    "chain swiglu rows=1024 width=256 hidden=1024": "joined.*",
    "chain swiglu rows=1024 width=256 hidden=1001": "joined.*staged stores",
    "quantized_gemm m=8 n=1024 k=1024 group=128": "streamed.*",
    "gemm m=100 n=96 k=1024 layout=nt": "(split )?(register tiles|outer products|mma tiles)|classic.*|plain",
    "softmax m=64 n=4096": "rows(, recomputed)?|rows alone, (rows|split rows, plain)",
    "NRM:0": "rows.*|split rows",
    "gemm m=1 n=256 k=4096": "split columns",
    "chain mlp rows=1000 width=64 hidden=256": "nested.*",
    "chain linear_layer_norm rows=1000 width=256 columns=128": "chained.*",
    "chain rms_norm_linear rows=1000 width=256 columns=128": "(two-pass )?nested wgmma",
    "chain rms_norm_linear rows=2 width=256 columns=128": "prologue.*",
    "attention batch=1 heads=2 q_len=600 head_dim=64 causal=true dtype=float16": "nested.*|split.*nested wgmma",
    "attention batch=1 heads=2 q_len=100 head_dim=32": "nested register tiles",
    "gradient q,k,v attention batch=1 heads=2 q_len=256 head_dim=64 dtype=float16": ".*wgmma, rows(, nested wgmma)+",
    "paged_attention batch=3 heads=8 kv_heads=2 head_dim=64 page_size=16 max_pages=20 dtype=float16": "nested wgmma",
    "experts tokens=200 experts=4 top_k=2 width=128 inner=128 dtype=float16": ".*, (nested|joined wgmma,) wgmma, plain",
    transposed(300, 200): "transposing tiles",
    scanned(64, 3000): "scan",
    scanned(2, 300_000): "relayed scan",
    scattered("atomic"): "atomic scatter",
    scattered("ieee"): ".*sorted scatter",
}


@cache
def cases():
    found = []
    for given, pattern in KINDS.items():
        workload = workload_of(given) if isinstance(given, str) else given
        sketches = [each for each in ms.sketches(workload, "sm_90") if re.fullmatch(pattern, each.name)]
        assert sketches, f"no sketch of {workload} is like {pattern}"
        found += sketches
    return found


def tune(folder, trials, number):
    sketch = cases()[number]
    kernel = ms.tune(
        sketch.workload, "cuda", trials=trials, db=f"{folder}/{number}.db", space=sketch, origins=["generated"]
    )
    print(f"{kernel.latency_us:8.1f} µs  {sketch.name}: {sketch.workload}", flush=True)


def run_winners(tool, folder):
    winners = [ms.load(each.workload, "cuda", f"{folder}/{number}.db") for number, each in enumerate(cases())]
    judged = [kernel for kernel in winners if tool != MISJUDGED[0] or MISJUDGED[1] not in kernel.source]
    for kernel in judged:
        kernel(*random_inputs(kernel.workload))
    print(f"{tool}: ran {len(judged)} of {len(winners)} winners")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4, help="for each sketch")
    parser.add_argument("--run", nargs=2, metavar=("TOOL", "FOLDER"), help="only run the folder's winners")
    options = parser.parse_args()
    if options.run:
        run_winners(*options.run)
        return
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(6, get_context("spawn")) as pool:
            list(pool.map(partial(tune, folder, options.trials), range(len(cases()))))
        command = ["--error-exitcode", "1", sys.executable, __file__, "--run"]
        tools = [subprocess.Popen(["compute-sanitizer", "--tool", x, *command, x, folder]) for x in TOOLS]
        sys.exit(max([tool.wait() for tool in tools]))


if __name__ == "__main__":
    main()
