import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

import metasched as ms
from benchmarks.chain_definitions import attention, linear, linear_cross_entropy, linear_layer_norm, softmax
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.compute.factoring import factored
from metasched.database import Database, Record, Winner
from metasched.hardware.target import Target
from metasched.runners.check import random_inputs
from metasched.schedule.recorder import PRIMITIVES
from tests.few_rows import layer
from tests.random_workloads import swiglu
from tests.space.test_permutations import sort
from tests.space.test_recomputation import of_keys_and_values
from tests.space.test_transposes import transpose
from tests.support import AMPERE, CPU, HOPPER, SCALE, assert_right, fault_of, run_on_cpu, valid_sample


def difference_of_softmaxes():
    q, k1, k2, v = (ms.placeholder(shape, "float16") for shape in [(256, 16), (272, 16), (272, 16), (16, 272)])
    first, second = (softmax(linear(q, k, "scores"), "float16") for k in (k1, k2))
    shares = ms.compute(first.shape, lambda i, j: ms.cast(first[i, j] - second[i, j], "float16"))
    return ms.Workload([q, k1, k2, v], [linear(shares, v, "out")])


def scan_and_scatters():
    x, rows, places = ms.placeholder((8, 4)), ms.placeholder((70, 4)), ms.placeholder(70, "int32")
    for add in False, True:
        new = ms.scatter(x, rows.shape, lambda i, j: ((places[i], j), rows[i, j]), add=add)
        yield ms.Workload([x, rows, places], [new], updates={new: x})
    yield ms.Workload([rows], [ms.compute(rows.shape, lambda i, j: ms.scan(lambda r: rows[r, j], i))])
    long = ms.placeholder(100_000)
    yield ms.Workload([long], [ms.compute(long.shape, lambda i: ms.scan(lambda r: long[r], i))])


def gated_experts():
    x, w, chosen = ms.placeholder((8, 4)), ms.placeholder((2, 8, 4)), ms.placeholder(8, "int32", domain=2)
    r = ms.reduce_axis(4)
    both = ms.compute((8, 8), lambda i, j: ms.sum(x[i, r] * w[chosen[i], j, r], r))
    return ms.Workload([x, w, chosen], [ms.compute((8, 4), lambda i, j: both[i, j] * both[i, j + 4])])


WORKLOAD = ms.workload("gemm", m=8, n=8, k=8, dtype="float16")
VARIED = [
    ms.workload("conv2d", n=1, h=17, w=17, c=112, k=64, kernel=3, groups=2, dtype="float16", epilogue="relu"),
    ms.workload("gemm", m=1, n=1, k=20_000, epilogue="relu"),
    ms.workload("rms_norm", m=4, n=64),
    ms.workload("conv2d", n=1, h=9, w=9, c=3, k=8, kernel=3, dtype="float16"),
    ms.workload("conv2d", n=1, h=2, w=8, c=32, k=8, kernel="1x3", dtype="float16"),
    swiglu(8, 8, 16),
    attention((16,), 16, 32),
    factored(ms.workload("attention", heads=2, q_len=1, kv_len=600, head_dim=16, dtype="float16")),
    ms.workload("attention", heads=1, q_len=128, head_dim=16, causal=True, dtype="float16"),
    difference_of_softmaxes(),
    of_keys_and_values(heads=1, q_len=512, head_dim=16, dtype="float16"),
    linear_layer_norm((16,), 16, 16),
    linear_cross_entropy((16,), 16, 600),
    transpose(2, 72, 136),
    *scan_and_scatters(),
    gated_experts(),
    layer(rotates=True, cached=True),
    sort((1, 40, 1), "int32"),
    ms.workload("scaled_gemm", m=8, n=16, k=256, scales="block"),
    ms.workload("gemm", m=8, n=8, k=8, layout="nt"),
    WORKLOAD,
    ms.parse("""
@workload
def decoded_on_the_spot(A: int8[8, 32], B: int8[8, 32]):
    C = compute(int32[8, 8], lambda i, j: sum(cast(A[i, k], int32) * cast(min(B[j, k], 3), int32) for k in range(32)))
    return C
"""),
]
TARGETS = CPU, replace(HOPPER, cores=3)  # more SMs than a decoding step has tiles, so that it is split
SCHEDULE = valid_sample(ms.sketches(WORKLOAD, HOPPER)[0], HOPPER)
WINNER = Winner(SCHEDULE.trace, 2.0, generate(SCHEDULE.program(), HOPPER))
TRACES = [valid_sample(ms.sketches(WORKLOAD, HOPPER)[0], HOPPER, seed).trace for seed in range(3)]
CARD = replace(HOPPER, device="one card")


def transposed_operand(sch, stage, target):
    if sch.workload is WORKLOAD and sch.definition(stage).reducer:
        sch.transform_layout(sch.cache_read(stage, 0, "global"), [1, 0])
        yield "transposed", sch


def edit(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def test_what_is_stored_comes_back_whatever_the_workload_is_called(db):
    named = ms.Workload(WORKLOAD.inputs, WORKLOAD.outputs, name="'); DROP TABLE winners; --\0\udc80")
    records = [Record(WINNER.trace, 2.0), Record(WINNER.trace, None, "timeout", "why")]
    with Database(db) as database:
        for record in records:
            database.add(named, CARD, record)
        database.offer_winner(named, CARD, WINNER)
    with Database(db, create=False) as database:
        assert (database.records(WORKLOAD, CARD), database.winner(WORKLOAD, CARD)) == (records, WINNER)
        assert database.winner(WORKLOAD, HOPPER) == WINNER and database.winner(WORKLOAD, AMPERE) is None


def test_layouts_dtypes_and_devices_have_separate_records(db):
    tasks = [
        (ms.workload("gemm", m=8, n=8, k=8, dtype=dtype, layout=layout), replace(HOPPER, device=device))
        for dtype in ("float16", "bfloat16")
        for layout in ("nn", "nt")
        for device in ("one card", "another")
    ]
    with Database(db) as database:
        for latency, task in enumerate(tasks, 1):
            database.add(*task, Record(WINNER.trace, latency))
            database.offer_winner(*task, WINNER._replace(latency_us=latency))
        assert [database.winner(*task).latency_us for task in tasks] == list(range(1, 9))
        assert [[r.latency_us for r in database.records(*task)] for task in tasks] == [[n] for n in range(1, 9)]


@pytest.mark.parametrize(
    "damage", ["trace = '{'", "trace = x'ff'", "trace = 7", "latency_us = 'soon'", "latency_us = -1"]
)
def test_a_damaged_record_is_skipped_and_named(db, damage):
    with Database(db) as database:
        for latency, trace in zip((1.0, 2.0, 3.0), TRACES):
            database.add(WORKLOAD, CARD, Record(trace, latency))
        edit(db, f"UPDATE measurements SET {damage} WHERE id = 2")
        with pytest.warns(ms.TuningWarning, match="skipped measurement 2"):
            assert [record.latency_us for record in database.records(WORKLOAD, CARD)] == [1.0, 3.0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda db: edit(db, "PRAGMA user_version = 99"), "has format 99, .* upgrade metasched"),
        (lambda db: edit(db, "PRAGMA application_id = 0"), "not a metasched database"),
        (lambda db: db.write_text("name,m,n,k\n" * 50), "file is not a database"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_refused_and_unchanged(db, spoil, message):
    with Database(db):
        pass
    spoil(db)
    before = db.read_bytes()
    with pytest.raises(ms.DatabaseError, match=message):
        ms.tune(WORKLOAD, "cpu", trials=1, db=db)
    assert db.read_bytes() == before


def test_every_primitive_gives_the_same_source_in_a_new_process(db):
    sources, used = [], set()
    with Database(db) as database:
        for workload, target in product(VARIED, TARGETS):
            for number, sketch in enumerate(ms.sketches(workload, target, [transposed_operand, "default", "cublas"])):
                if number % max(16 // SCALE**2, 1) and used >= {instruction.primitive for instruction in sketch.trace}:
                    continue
                schedule = valid_sample(sketch, target)
                database.add(workload, target, Record(schedule.trace, 1.0))
                sources.append(generate(schedule.program(), target).listing)
                used |= {instruction.primitive for instruction in schedule.trace}
    assert used == set(PRIMITIVES)
    script = f"""
import metasched as ms
from metasched.codegen import generate
from metasched.database import Database
from tests.database.test_store import TARGETS, VARIED, product
for workload, target in product(VARIED, TARGETS):
    for record in Database({str(db)!r}).records(workload, target):
        record.trace.apply(schedule := ms.Schedule(workload))
        print(generate(schedule.program(), target).listing, end="")
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "".join(sources)


def test_a_stored_database_of_format_1_opens_whole(db):
    db.write_bytes(Path(__file__).parent.with_name("data").joinpath("format-1.sqlite").read_bytes())
    small = ms.workload("gemm", m=20, n=24, k=16, dtype="float16", epilogue="bias+relu")
    large = ms.workload("gemm", m=4096, n=3072, k=768, dtype="float16", layout="nt", epilogue="bias+gelu")
    cpu = Target("x86_64", cores=2, device="AMD EPYC", vector_bytes=32)
    with Database(db) as database:
        records, winner = database.records(small, cpu), database.winner(small, cpu)
        on_gpu = database.winner(large, HOPPER)
    assert len(records) == 3
    for record in records:
        record.trace.apply(schedule := ms.Schedule(small))
        assert_right(schedule, cpu)
    inputs = random_inputs(small)
    assert fault_of(small, inputs, run_on_cpu(winner.source, small, inputs)) is None
    on_gpu.trace.apply(schedule := ms.Schedule(large))
    assert schedule.plan(HOPPER)[0].launch.shared_bytes == on_gpu.source.launches[0].shared_bytes
    assert compile_source(on_gpu.source).image
