from itertools import islice

import pytest

import metasched as ms
from benchmarks.chain_definitions import workload_of
from metasched.hardware.target import resolve_target
from metasched.search.sampler import Sampler
from metasched.search.transfer import nearest_decisions
from tests.support import HOPPER, sketch_named


def test_decisions_move_only_to_sketches_that_ask_much_the_same():
    sketches = ms.sketches(ms.workload("gemm", m=512, n=512, k=256, dtype="float16"), HOPPER)
    sampler, reached = Sampler(sketches, HOPPER, 0), set()
    parent = next(sampler.fresh(set(), sketches[:1]))
    for _ in range(30):
        sketch, decisions = sampler.transplanted(parent.sketch, parent.decisions)
        reached.add(sketch.name)
        same = 2 if "swapped" in sketch.name else 3  # such a tile has other widths to choose from
        assert decisions[:same] == parent.decisions[:same] and len(decisions) == len(sketch.trace.sampling)
    assert reached == {"paired wgmma", *(f"{kind}wgmma with TMA stores" for kind in ("", "paired ", "swapped "))}


def test_a_sketch_that_remembers_its_first_decision_gives_what_its_trace_does():
    workload = ms.workload("gemm", m=64, n=64, k=4096, dtype="float16")
    sketches = [sketch for sketch in ms.sketches(workload, HOPPER) if sketch.name == "split wgmma"]
    for candidate, _ in zip(Sampler(sketches, HOPPER, 0).fresh(set()), range(20)):
        candidate.trace.apply(schedule := ms.Schedule(workload))
        assert (schedule.plan(HOPPER), schedule.decisions) == (candidate.plan, candidate.decisions)


def test_what_a_sampler_remembers_changes_no_draw(monkeypatch):
    sketches = ms.sketches(ms.workload("gemm", m=512, n=512, k=256, dtype="float16"), HOPPER)

    def draws():
        sampler = Sampler(sketches, HOPPER, 0)
        parents = list(islice(sampler.fresh(set()), 20))
        # Whole decisions are looked up, and the open ones are drawn again each time.
        return [sampler.candidate(x.sketch, x.decisions[:end]) for x in parents * 3 for end in (None, -1, 2)], sampler

    remembered, _ = draws()
    monkeypatch.setattr("metasched.search.sampler._REMEMBERED", 1)
    forgotten, sampler = draws()
    assert remembered == forgotten and None in remembered and len(sampler._outcomes) == 1
    assert remembered[2:60:3] != remembered[62:120:3]


def test_random_candidates_come_from_all_sketches_in_turn():
    sketches = ms.sketches(ms.workload("gemm", m=512, n=512, k=256), HOPPER)
    first = islice(Sampler(sketches, HOPPER, 0).fresh(set()), 2 * len(sketches))
    assert {candidate.sketch for candidate in first} == set(sketches)


def test_replays_share_the_definitions_of_later_kernels():
    sketch = sketch_named(workload_of("chain mlp rows=512 width=64 hidden=128"), HOPPER, "wgmma, wgmma")
    one, other = ([kernel.root.definition for kernel in sketch.sample(seed).kernels()] for seed in (0, 1))
    assert len(one) == 2 and one == other


def hopper_product(m, n, name):
    target = resolve_target("sm_90")
    sketch = sketch_named(ms.workload("gemm", m=m, n=n, k=4096, dtype="bfloat16", layout="nt"), target, name)
    return Sampler([sketch], target, 0), sketch


@pytest.mark.parametrize(("blocks", "depth"), [(1, 7), (2, 3)])
def test_a_ring_that_is_too_deep_gets_the_most_slots_that_fit(blocks, depth):
    sampler, sketch = hopper_product(4096, 4096, "wgmma")
    too_deep = nearest_decisions(sketch.trace.sampling, [1, 2, 112, 4, (8,), 13, blocks])
    (kernel,) = sampler.candidate(sketch, too_deep).plan
    assert [(x.tile_shape, x.depth) for x in kernel.operands] == [((128, 64), depth), ((112, 64), depth)]
    assert not sampler.rejections


def test_a_candidate_is_tried_with_every_tile_and_keeps_its_other_decisions():
    sampler, sketch = hopper_product(4096, 4096, "wgmma")
    parent = sampler.candidate(sketch, nearest_decisions(sketch.trace.sampling, [1, 1, 64, 4, (8,), 2, 1]))
    depths = {tuple(x.tile_shape for x in plan[0].operands): plan[0].depth for *_, plan in sampler.retiled(parent)}
    assert (depths[(192, 64), (176, 64)], depths[(64, 64), (16, 64)]) == (4, 13)
    assert len(depths) > 50 and {tile[1] for tiles in depths for tile in tiles} == {64}
