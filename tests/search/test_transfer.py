"""Warm starts: what has won for one workload is tried for another."""

import json

import pytest

import metasched as ms
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution
from metasched.space.mutators import MUTATORS
from tests.simulation import CARD, Lab, make_task, run
from tests.support import HOPPER, sketch_named


def sampler_of(target=HOPPER, op="gemm", **keys):
    return Sampler(ms.sketches(ms.workload(op, **keys), target), target, 0)


def drawn(name, **keys):
    sampler = Sampler([sketch_named(ms.workload("gemm", **keys), HOPPER, name)], HOPPER, 0)
    return sampler.fresh(set())


@pytest.mark.parametrize("name", ["wgmma", "wgmma with TMA stores", "paired wgmma with TMA stores", "mma tiles"])
@pytest.mark.parametrize(
    "keys",
    [
        {"m": 4000, "n": 3072, "k": 768, "layout": "nt", "epilogue": "bias+gelu"},
        {"op": "conv2d", "n": 32, "h": 28, "w": 28, "c": 128, "k": 512, "kernel": 3, "padding": 1},
    ],
    ids=["fused", "convolution"],
)
def test_tiles_and_pipelines_carry_over_to_other_sizes_and_operators(name, keys):
    original = next(drawn(name, m=2048, n=2048, k=1024, dtype="float16"))
    adopted = sampler_of(dtype="float16", **keys).adopt(original.trace)
    (old,), (new,) = original.plan, adopted.plan
    assert adopted.sketch.name == name
    assert (new.atom, new.depth, new.launch.threads) == (old.atom, old.depth, old.launch.threads)


def test_a_winner_carries_over_to_its_own_workload_unchanged():
    sketches = ms.sketches(ms.workload("gemm", m=512, n=512, k=512), HOPPER)
    sampler = Sampler(sketches, HOPPER, 0)
    for sketch in sketches:
        original = next(sampler.fresh(set(), [sketch]))
        assert sampler.adopt(original.trace) == original, sketch.name


def test_a_suggestion_is_measured_though_the_model_prefers_others():
    class Unimpressed:
        def predict(self, plans):
            return [2 if plan == winner.plan else 1 for plan in plans]

    winner = next(drawn("classic", m=512, n=512, k=512))
    evolution = Evolution(sampler_of(m=512, n=512, k=512), Unimpressed(), MUTATORS)
    evolution.suggest([winner.trace])
    assert winner.plan in [candidate.plan for candidate in evolution.propose(8)]


def test_inner_factors_stay_as_far_as_they_divide():
    original = next(drawn("classic", m=512, n=512, k=512))
    larger = sampler_of(m=1536, n=512, k=512).adopt(original.trace)
    (_, (outer, *inner)), *others = original.decisions
    assert list(larger.decisions) == [("SamplePerfectTile", (3 * outer, *inner)), *others]


def test_an_unlike_or_senseless_trace_gives_nothing():
    trace = next(drawn("wgmma", m=512, n=512, k=512, dtype="float16")).trace
    assert sampler_of(op="softmax", m=64, n=512).adopt(trace) is None
    sampler = sampler_of(m=512, n=256, k=512, dtype="float16")
    assert sampler.adopt(trace)
    for nonsense in None, "x", 99, [[1]]:
        data = json.loads(trace.to_json())
        for row in data["instructions"]:
            row[-1] = nonsense if row[0].startswith("sample") else None
        assert sampler.adopt(ms.Trace.from_json(json.dumps(data))) is None


def test_the_first_batch_has_the_winner_of_a_similar_workload(db):
    def first_batch(db):
        run([make_task(similar, evolve=True)], 8, lab := Lab(), db)
        return {ms.Trace.from_json(text) for text in lab.measured}

    similar = ms.workload("gemm", m=1024, n=512, k=512)
    run([earlier := make_task(ms.workload("gemm", m=512, n=512, k=512), evolve=True)], 8, db=db)
    expected = Sampler(ms.sketches(similar, CARD), CARD, 0).adopt(earlier.finalists[0].trace).trace
    assert expected in first_batch(db) - first_batch(None)
