"""How long things take to start: the import, a long list, a large database, and many workloads with `trials=0`.

python benchmarks/start_up.py [--target cuda] [--workloads 100] [--only first-picks]
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import metasched as ms
from metasched.database import Database

ROWS, RECORDS, WORKLOADS = 100_000, 1_000_000, 1000
IMPORT = "import time; start = time.perf_counter(); import metasched; print(time.perf_counter() - start)"
FIRST_LOAD = """
import sys, time, metasched as ms
workload, load, start = ms.workload("gemm", m=64, n=64, k=64), ms.load, time.perf_counter()  # imports come first
load(workload, "cpu", sys.argv[1])
print(time.perf_counter() - start)
"""


def sizes(rng, keys, least, most):
    return {key: rng.randint(least, most) for key in keys}


def gemms(rng):
    rows = (",".join(map(str, sizes(rng, "mnk", 1, 9000).values())) + ",fp16,1,3\n" for _ in range(ROWS))
    return "m,n,k,dtype,b_t,count\n" + "".join(rows)


def convolutions(rng):
    fixed = {"r": 3, "s": 3, "pad_h": 1, "pad_w": 1, "dtype": "half"}
    return "".join(json.dumps(sizes(rng, "nhw", 4, 64) | sizes(rng, "ck", 1, 512) | fixed) + "\n" for _ in range(ROWS))


def median_seconds(*script):
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", *script])) for _ in range(9))


def time_import(arguments, folder):
    print(f"import metasched: median {median_seconds(IMPORT):.2f} s")


def time_load(arguments, folder):
    """All but a few of the records are made up."""
    ms.tune(ms.workload("gemm", m=64, n=64, k=64), "cpu", trials=4, db=(path := folder / "large.db"))
    with Database(path) as database, database.transaction():
        rows = dict(database.rows())
        for number in range(RECORDS):
            row = rows["measurements"] | {"workload": f"{number % WORKLOADS:064}"}
            database.put("measurements", row | {"trace": row["trace"] + str(number)})
        for number in range(WORKLOADS):
            database.put("winners", rows["winners"] | {"workload": f"{number:064}"})
    print(f"{RECORDS:,} records of {WORKLOADS:,} workloads: {path.stat().st_size / 1e9:.2f} GB")
    print(f"the first ms.load of a process: median {median_seconds(FIRST_LOAD, path) * 1000:.1f} ms")


def time_list(arguments, folder):
    for name, text in ("gemms.csv", gemms), ("convolutions.jsonl", convolutions):
        (path := folder / name).write_text(text(random.Random(0)))
        start = time.perf_counter()
        lines = subprocess.check_output([sys.executable, "-m", "metasched", "list", path, "--json"]).count(b"\n")
        print(f"metasched list {name} --json: {lines:,} rows in {time.perf_counter() - start:.1f} s")


def distinct_workloads(count, on_gpu):
    """Products with epilogues, convolutions and norms. Sides reach 128 on a CPU, and 1,024 on a GPU."""
    rng, found = random.Random(0), {}
    unit, dtype = (64, "float16") if on_gpu else (8, "float32")
    while len(found) < count:
        m, n, k = (unit * rng.randint(1, 16) for _ in range(3))
        op, keys = [
            ("gemm", {"m": m, "n": n, "k": k, "epilogue": "bias+relu"}),
            ("gemm", {"m": m, "n": n, "k": k, "epilogue": "bias+gelu", "layout": "nt"}),
            ("conv2d", {"n": unit // 8, "h": 14, "w": 14, "c": k // 4, "k": n // 4, "kernel": 3, "padding": 1}),
            (rng.choice(["softmax", "rms_norm", "layer_norm"]), {"m": m, "n": n}),
        ][len(found) % 4]
        workload = ms.workload(op, dtype=dtype, **keys)
        found[workload.key] = workload
    return list(found.values())


def time_first_picks(arguments, folder):
    """With an empty database and an empty cache. `ms.build` compiles the plainest schedule, one after another."""
    target = ms.extend.resolve_target(arguments.target, present=True)
    workloads = distinct_workloads(arguments.workloads or (100 if target.is_gpu else 40), target.is_gpu)
    os.environ["METASCHED_CACHE"], start = str(folder / "tuned"), time.perf_counter()
    kernels = ms.tune_all(workloads, target=arguments.target, trials=0, db=folder / "tuning.db")
    tuning = time.perf_counter() - start
    driver, workers = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"tune_all on {target}, trials=0: {sum(map(bool, kernels))} of {len(workloads)} kernels in {tuning:.1f} s")
    for name, usage in ("the driver", driver), ("its workers", workers):
        seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"  {name}: {seconds:.1f} s of CPU time, and at most {megabytes:.0f} MB in a process")
    if not target.is_gpu:
        os.environ["METASCHED_CACHE"], start = str(folder / "built"), time.perf_counter()
        for workload in workloads:
            ms.build(workload, target)
        building = time.perf_counter() - start
        print(f"build of the same: {building:.1f} s, so tuning takes {tuning / building:.1f} times as long")


PARTS = {"first-picks": time_first_picks, "import": time_import, "list": time_list, "load": time_load}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--workloads", type=int, help="by default 40 on a CPU, and 100 on a GPU")
    parser.add_argument("--only", choices=PARTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in [arguments.only] if arguments.only else PARTS:
            PARTS[name](arguments, Path(folder))
