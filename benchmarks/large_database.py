"""Times `ms.load` on a database of a million records. All but a few are made up."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import metasched as ms
from metasched.database import Database

RECORDS, WORKLOADS = 1_000_000, 1000
WORKLOAD = ms.workload("gemm", m=64, n=64, k=64)
FIRST_LOAD = """
import sys, time, metasched as ms
workload, start = ms.workload("gemm", m=64, n=64, k=64), time.perf_counter()
ms.load(workload, "cpu", sys.argv[1])
print(time.perf_counter() - start)
"""


def fill(path):
    ms.tune(WORKLOAD, "cpu", trials=4, db=path)
    with Database(path) as database, database.transaction():
        rows = dict(database.rows())
        for number in range(RECORDS):
            row = rows["measurements"] | {"workload": f"{number % WORKLOADS:064}"}
            database.put("measurements", row | {"trace": row["trace"] + str(number)})
        for number in range(WORKLOADS):
            database.put("winners", rows["winners"] | {"workload": f"{number:064}"})


with tempfile.TemporaryDirectory() as folder:
    fill(path := Path(folder, "large.db"))
    print(f"{RECORDS:,} records of {WORKLOADS:,} workloads: {path.stat().st_size / 1e9:.2f} GB")
    times = [float(subprocess.check_output([sys.executable, "-c", FIRST_LOAD, path])) * 1000 for _ in range(9)]
    print(f"the first ms.load of a process: median {statistics.median(times):.1f} ms, at most {max(times):.1f} ms")
    started = time.perf_counter()
    ms.load(WORKLOAD, "cpu", path)
    print(f"a later one: {(time.perf_counter() - started) * 1000:.1f} ms")
