"""Spaces, rules, mutators, cost models and runners of a user's own, in real searches on the CPU."""

import numpy as np
import pytest

import metasched as ms
from metasched.database import Database
from tests.support import CPU

pytestmark = pytest.mark.usefixtures("warm_workers")

GEMM = ms.workload("gemm", m=24, n=16, k=8, epilogue="relu")
A, B = np.ones((24, 8), np.float32), np.ones((8, 16), np.float32)


def tiled(sch):
    i, j, k = sch.loops(sch.stage("C"))
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, 2))
    sch.reorder([i0, k, i1, j])
    sch.parallel(i0)


def measured(db):
    with Database(db) as database:
        return database.records(GEMM, CPU)


def test_a_function_is_a_design_space_and_its_other_stages_get_the_fallback(db):
    kernel = ms.tune(GEMM, "cpu", trials=100, db=db, space=tiled)
    assert (kernel(A, B) == 8).all()
    assert {record.trace.decisions[0][1][0] for record in measured(db)} == {1, 2, 3, 4, 6, 8, 12, 24}
    assert ms.load(GEMM, "cpu", db).source == kernel.source


def test_decisions_that_make_a_step_illegal_are_skipped(db):
    def fused(sch):
        i, j, _ = sch.loops(sch.stage(0))
        sch.split(sch.fuse([i, j]), [None, sch.sample_categorical([3, 5, 4, 7])])

    ms.tune(GEMM, "cpu", trials=100, db=db, space=fused)
    assert {record.trace.decisions[0][1] for record in measured(db)} == {2}


def test_a_schedule_a_sketch_and_a_branching_function_may_be_listed(db):
    def branching(sch):
        i, j, _ = sch.loops(sch.stage(0))
        sch.reorder([j, i]) if sch.sample_categorical([0, 1]).value else sch.unroll(j)

    tiled(schedule := ms.Schedule(GEMM))
    space = [schedule, ms.sketches(GEMM, "cpu")[-1], branching]
    ms.tune(GEMM, "cpu", trials=24, db=db, space=space, strategy="random")
    assert len({record.trace.undecided() for record in measured(db)}) == 4


class Counting(ms.extend.Runner):
    """Not a real runner: it takes the length of the source for a time."""

    def __init__(self, workload, target):
        Counting.times = []

    def measure(self, binary, best_us):
        self.times.append(len(binary.source.text))
        return self.times[-1]


class FewTasks:
    def __init__(self):
        self.seen = 0

    def update(self, plans, latencies):
        self.seen = len(plans)

    def predict(self, plans):
        return [plan[0].tasks for plan in plans]


def test_the_search_uses_the_rule_mutator_model_and_runner_that_it_is_given(db):
    def rule(sch, stage, target):
        if sch.definition(stage).reducer:
            tiled(sch)
            yield "tiled", sch

    def mutator(sketch, decisions, rng):
        parents.append(decisions)

    parents, model = [], FewTasks()
    kernel = ms.tune(GEMM, "cpu", trials=1, db=db, rules=[rule], mutators=[mutator], cost_model=model, runner=Counting)
    assert parents and kernel.trace.decisions[0][1] == [1, 24] and kernel.latency_us == len(kernel.source)
    kernel = ms.tune(GEMM, "cpu", trials=6, db=db, rules=rule, cost_model=model, runner=Counting)
    assert model.seen and kernel.latency_us == min(Counting.times)


class Silent(Counting):
    def measure(self, binary, best_us):
        return None


class Terse(FewTasks):
    def predict(self, plans):
        return [1.0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": lambda sch: sch.split(sch.loops(sch.stage(0))[0], [5, 5])}, "split: the factors must multiply"),
        ({"space": lambda sch: sch.bind(sch.loops(sch.stage(0))[0], "blockIdx.x")}, "rejected, for on cpu, C cannot"),
        ({"space": []}, "the space is empty"),
        ({"space": "tiled"}, "a space is a function"),
        ({"space": ms.Schedule(ms.workload("GMM:0"))}, "belongs to GMM:0"),
        ({"space": tiled, "rules": "classic"}, "rules or a space"),
        ({"rules": [lambda sch, stage, target: sch]}, r"must yield \(name, Schedule\) pairs"),
        ({"mutators": []}, "one or more functions"),
        ({"cost_model": FewTasks}, "an object with the methods"),
        ({"cost_model": Terse()}, "gave 1 predictions"),
        ({"runner": lambda workload, target: object()}, "is not a runner"),
        ({"runner": Silent}, "must give microseconds or a Failure"),
    ],
)
def test_a_part_that_does_not_fit_is_explained(arguments, message):
    with pytest.raises(ms.Error, match=message):
        ms.tune(GEMM, "cpu", trials=2, db=None, **arguments)
