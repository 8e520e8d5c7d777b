from collections import Counter

import metasched as ms
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution, _family
from tests.support import HOPPER, sketch_named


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
