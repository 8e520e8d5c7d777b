"""`ms.tune` and `ms.load`, with real workers on the CPU."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.database import Database, Record, Winner
from metasched.hardware.target import Target
from metasched.runners import LocalRunner
from metasched.runners.check import random_inputs
from tests.database.test_store import CARD, WINNER, WORKLOAD
from tests.support import CPU, fault_of, stored, valid_sample

GEMM = ms.workload("gemm", m=33, n=47, k=29, dtype="bfloat16", layout="tn", epilogue="bias+gelu")


def test_the_winner_is_right_and_loads_even_if_its_trace_no_longer_applies(db):
    kernel, inputs = ms.tune(GEMM, "cpu", trials=10, db=db), random_inputs(GEMM, seed=3)
    assert kernel.origin == "generated" and kernel.latency_us > 0
    np.testing.assert_allclose(kernel(*inputs).astype(float), ms.reference(GEMM, *inputs), rtol=1e-2, atol=1e-5)
    loaded = ms.load(GEMM, "cpu", db)
    assert (loaded.source, loaded.trace, loaded.latency_us) == (
        kernel.source,
        kernel.trace,
        kernel.latency_us,
    )
    with Database(db) as database:
        rows = list(database.rows())
    db.unlink()
    with Database(db) as database:
        for table, row in rows:
            changed = {"trace": row["trace"].replace('"stage",[0]', '"stage",[9]')} if "trace" in row else {}
            database.put(table, row | changed)
    np.testing.assert_array_equal(ms.load(GEMM, "cpu", db)(*inputs), kernel(*inputs))
    assert ms.tune(GEMM, "cpu", trials=10, db=db).source == kernel.source


def test_a_damaged_winner_is_rebuilt_from_the_measurements(db):
    ms.tune(GEMM, "cpu", trials=2, db=db, strategy="random")
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE winners SET source = replace(source, '0.5f', '0.4f')")
    with pytest.warns(ms.TuningWarning, match="skipped the generated winner"):
        rebuilt = ms.tune(GEMM, "cpu", trials=2, db=db)
    assert ms.load(GEMM, "cpu", db).source == rebuilt.source and "0.4f" not in rebuilt.source


@pytest.mark.parametrize(("cores", "nearest"), [(1, 2), (2, 2), (3, 4), (4, 4), (9, 4), (11, 16), (64, 16)])
def test_the_same_cpu_with_the_nearest_core_count_serves(db, cores, nearest):
    cpu = Target("x86_64", cores, "a CPU (rev. 2)", vector_bytes=32)
    others = replace(cpu, device="another"), replace(cpu, vector_bytes=64), replace(cpu, arch="aarch64")
    with Database(db) as database:
        for other in others:
            database.offer_winner(WORKLOAD, other, WINNER._replace(latency_us=0.5))
        with pytest.raises(ms.DatabaseError, match=r"has no kernel .* only on"):
            ms.load(WORKLOAD, cpu, db)
        for count in 2, 4, 16:
            database.offer_winner(WORKLOAD, replace(cpu, cores=count), WINNER._replace(latency_us=count))
    kernel = ms.load(WORKLOAD, cpu, db)
    assert (kernel.latency_us, kernel.target) == (nearest, replace(cpu, cores=nearest))


def test_no_kernel_is_borrowed_from_another_gpu_or_after_it_failed_here(db):
    with Database(db) as database:
        for target in CARD, CPU:
            database.offer_winner(WORKLOAD, replace(target, cores=target.cores + 1), WINNER)
        database.add(WORKLOAD, CPU, Record(WINNER.trace, None, "wrong result"))
        assert [database.nearest_winners(WORKLOAD, x, ["generated"]) for x in (CARD, CPU)] == [None, None]


def test_a_kernel_of_another_core_count_is_taken_with_no_trials_but_a_search_starts_afresh(db):
    larger, inputs = replace(CPU, cores=CPU.cores + 2), random_inputs(GEMM)
    schedule = valid_sample(ms.sketches(GEMM, larger)[0], larger)
    with Database(db) as database:
        database.offer_winner(GEMM, larger, Winner(schedule.trace, 1e-3, generate(schedule.program(), larger)))
    kernel = ms.tune(GEMM, "cpu", trials=0, db=db)
    assert (kernel.trace, kernel.latency_us, stored(db)) == (schedule.trace, 1e-3, [])
    assert fault_of(GEMM, inputs, [kernel(*inputs)]) is None
    assert ms.tune(GEMM, "cpu", trials=1, db=db).latency_us == ms.load(GEMM, "cpu", db).latency_us > 1e-3
    assert stored(db, "device") == [str(CPU)] and ms.load(GEMM, larger, db).latency_us == 1e-3


def huge_intermediate():
    x, r, s = ms.placeholder((10**6, 8)), ms.reduce_axis(8), ms.reduce_axis(10**6)
    return ms.Workload([x], [ms.compute(10**6, lambda i: ms.max(ms.sum(x[i, r] * x[s, r], r), s))])


def test_load_never_tunes_and_creates_nothing(db):
    with pytest.raises(ms.DatabaseError, match="there is no database"):
        ms.load(GEMM, "cpu", db)
    assert not db.exists()
    ms.tune(ms.workload("gemm", m=1, n=1, k=1), "cpu", trials=1000, db=db)
    with pytest.raises(ms.DatabaseError, match=r"has no kernel for gemm m=33 .* tune it first"):
        ms.load(GEMM, "cpu", db)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workload": "GMM:0"}, "expected a Workload"),
        ({"workload": ms.workload("gemm", m=10**6, n=10**6, k=8)}, r"too large: its arrays take 3,725.3 GiB"),
        ({"workload": huge_intermediate()}, "too large"),
        ({"origins": None}, "unknown origin None"),
        ({"db": "~nobody-at-all/x.db"}, "folder of the database"),
        ({"seconds": 0}, "seconds must be a positive number"),
        ({"seconds": float("nan")}, "seconds must be a positive number"),
        ({"trials": -1}, "trials must be an integer"),
        ({"seed": "x"}, "seed must be an integer"),
        ({"origins": ["cutlas"]}, "did you mean 'cutlass'"),
        ({"origins": ["cublas"]}, r"cublas cannot compute gemm .*on a GPU.*add the origin generated"),
        ({"strategy": "genetic"}, "unknown strategy"),
        ({"target": "sm_75"}, "not this machine's GPU|no NVIDIA driver|no usable GPU"),
        ({"db": "no/such/folder/x.db"}, "folder of the database"),
        ({"db": "."}, "cannot use the database"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_stored(db, arguments, message):
    with pytest.raises(ms.Error, match=message):
        ms.tune(**{"workload": GEMM, "target": "cpu", "db": db, **arguments})
    assert not db.exists()


def test_importing_loads_no_heavy_package():
    heavy = "{'cupy', 'cuda', 'ray', 'xgboost', 'torch', 'scipy', 'ml_dtypes'}"
    script = f"import sys, metasched; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_equal_workloads_are_tuned_once_and_one_that_fails_spoils_no_other(db):
    def picky(workload, target):
        if workload is refused:
            raise ms.TuningError("not this one")
        return LocalRunner(workload, target)

    renamed, refused = ms.Workload(GEMM.inputs, GEMM.outputs, name="again"), ms.workload("gemm", m=9, n=9, k=9)
    workloads = [GEMM, refused, ms.workload("softmax", m=8, n=64), renamed]
    with pytest.warns(ms.TuningWarning, match="not this one"):
        first, missing, softmax, again = ms.tune_all(
            workloads, [1, 2, 3, 4], target="cpu", trials=3, db=db, runner=picky
        )
    assert missing is None and first.source == again.source and again.workload is renamed
    assert len(stored(db)) == 6 and softmax(np.zeros((8, 64), "f"))[0, 0] == 1 / 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workloads": GEMM}, "expected a list of workloads"),
        ({"counts": [1]}, "a positive number for each of the 2 workloads"),
        ({"counts": [1, 0]}, "a positive number for each"),
        ({"scheduler": "round-robin"}, "did you mean 'round_robin'"),
        ({"second": 1}, "did you mean 'seconds'"),
        ({"ray": True}, "ray must be a name or None"),
    ],
)
def test_a_bad_request_for_several_is_refused(db, arguments, message):
    with pytest.raises(ms.ArgumentError, match=message):
        ms.tune_all(**{"workloads": [GEMM, GEMM], "target": "cpu", "db": db, **arguments})
    assert not db.exists()
