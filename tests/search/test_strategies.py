from collections import Counter

import metasched as ms
from benchmarks.chain_definitions import workload_of
from metasched.api.request import first_pick
from metasched.cost_model import XGBoostModel
from metasched.hardware.target import resolve_target
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution, _family
from tests.support import HOPPER, sketch_named

H100 = resolve_target("sm_90")


class Distance:
    """Knows the best tiles and the best depth, which count apart."""

    def update(self, plans, latencies):
        pass

    def predict(self, plans):
        return [1 + abs(kernel.atom[1] - 112) / 16 + abs(kernel.depth - 5) + kernel.launch.teams for (kernel,) in plans]


class ByFamily(Distance):
    """Cannot tell the members of a family apart, so the favourite has many equals."""

    def predict(self, plans):
        return [x.launch.resident + x.launch.threads + x.accumulators + x.operands[0].fills for (x,) in plans]


def test_parents_pass_their_good_decisions_on_with_no_mutation():
    workload = ms.workload("gemm", m=1024, n=1024, k=512, dtype="float16")
    sampler = Sampler([sketch_named(workload, HOPPER, "paired wgmma")], HOPPER, 0)
    drawn, fresh = set(), sampler.fresh

    def recorded(*args):
        for candidate in fresh(*args):
            drawn.add(candidate.plan)
            yield candidate

    sampler.fresh = recorded
    batch = Evolution(sampler, Distance(), [lambda *_: None]).propose(16)
    bred = [candidate.plan for candidate in batch if candidate.plan not in drawn]
    assert len(bred) > 4 and min(Distance().predict(bred)) == 2


def test_picks_that_await_their_times_leave_the_next_batch_to_other_families():
    workload = ms.workload("gemm", m=1024, n=1024, k=512, dtype="float16")

    def repeats_the_favourite(is_observed):
        sampler = Sampler([sketch_named(workload, HOPPER, "paired wgmma")], HOPPER, 0)
        search = Evolution(sampler, ByFamily(), ms.extend.MUTATORS)
        first = search.propose(32)
        for candidate in first if is_observed else ():
            search.observe(candidate, 1.0)
        crowded = {family for family, count in Counter(_family(each.plan) for each in first).items() if count >= 4}
        return _family(search.propose(1)[0].plan) in crowded

    assert repeats_the_favourite(is_observed=True) and not repeats_the_favourite(is_observed=False)


def test_a_batch_begins_with_the_favourite_even_if_other_workloads_suggest_slower_ones():
    workload = ms.workload("gemm", m=1024, n=1024, k=512, dtype="float16")
    sketch = sketch_named(workload, HOPPER, "paired wgmma")
    search = Evolution(Sampler([sketch], HOPPER, 0), Distance(), ms.extend.MUTATORS)
    search.suggest([sketch.sample(seed).trace for seed in range(30)])
    times = Distance().predict([candidate.plan for candidate in search.propose(32)])
    assert times == sorted(times) and times[0] < times[-1]


def test_a_small_space_is_exhausted_even_if_its_candidates_were_suggested_before_their_times_were_known():
    x = ms.placeholder((4,))
    sketches = ms.sketches(ms.Workload([x], [ms.compute((4,), lambda i: x[i] + 1)]), HOPPER)
    first, resumed = (
        Evolution(Sampler(sketches, HOPPER, 0), XGBoostModel(HOPPER), ms.extend.MUTATORS) for _ in range(2)
    )
    everything = first.propose(100)
    resumed.suggest([each.trace for each in everything])
    for each in everything:
        resumed.observe(each, 1.0)
    assert everything and not resumed.propose(8)


def test_each_kernel_of_several_can_take_the_decisions_of_a_winner():
    a, b = (ms.placeholder((1024, 512), "float16", name) for name in "ab")
    c, d = (ms.placeholder((768, 512), "float16", name) for name in "cd")
    workload = ms.Workload([a, b, c, d], [ms.einsum("ik,jk->ij", a, b), ms.einsum("ik,jk->ij", c, d)])
    sketch = sketch_named(workload, HOPPER, "wgmma, wgmma")
    assert [(x.name, x.decisions) for x in sketch.parts] == [("wgmma", range(7)), ("wgmma", range(7, 14))]

    class Needle(Distance):
        """Gives no hint of where the best is."""

        def predict(self, plans):
            wanted = 176, 3, 512, 1
            return [
                3 - sum((x.atom[1], x.depth, x.launch.threads, x.launch.resident) == wanted for x in p) for p in plans
            ]

    def best(winners):
        search = Evolution(Sampler([sketch], HOPPER, 0), Needle(), [lambda *_: None], lambda _: winners)
        return Needle().predict([search.favourite().plan])

    assert best([[3, 1, 176, 2, (1,), 3, 1]]) == [1] != best([])


def test_a_first_pick_finds_the_one_tile_that_fills_the_gpu_in_a_single_wave():
    workload = ms.workload("gemm", m=700, n=6144, k=4096, dtype="bfloat16", layout="nt")
    for seed in range(2):
        first_pick(workload, H100, seed).apply(schedule := ms.Schedule(workload))
        assert [kernel.tasks for kernel in schedule.plan(H100)] == [128]


def test_a_first_batch_tries_the_fused_kernel_even_if_the_model_prefers_two():
    class PrefersTwo(Distance):
        def predict(self, plans):
            return [1.5 if len(plan) == 1 else 1 + len(plan) / 100 for plan in plans]

    sketches = ms.sketches(workload_of("chain linear_layer_norm rows=512 width=128 columns=128"), HOPPER)
    for seed in range(3):
        batch = Evolution(Sampler(sketches, HOPPER, seed), PrefersTwo(), ms.extend.MUTATORS).propose(8)
        assert len(batch[0].plan) == 2 and len(batch[-1].plan) == 1


def test_a_first_pick_keeps_a_norm_in_the_kernel_of_its_product():
    workload = workload_of("chain linear_layer_norm rows=20000 width=640 columns=384")
    first_pick(workload, H100, 0).apply(schedule := ms.Schedule(workload))
    assert len(schedule.plan(H100)) == 1
