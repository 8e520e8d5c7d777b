"""Bundles keep the order that memory needs, and weights are loaded early only where nothing writes to them."""

from functools import cache

import pytest
from hypothesis import given, settings

import metasched as ms
from metasched.codegen import generate
from metasched.runtime.arena import Arena
from metasched.runtime.arguments import Signature
from metasched.runtime.steps import Place, Temporary, assertion_step, steps_of, with_bundles, with_early_loads
from metasched.vendor import CUBLAS
from tests.support import CPU, HOPPER, SCALE, categorical, generators, sketch_named


@cache
def product(n=64, decisions=(3, 5, 1), target=HOPPER):
    """It takes a row, weights and its result. With no decisions it is cuBLAS's."""
    workload = ms.workload("gemm", m=1, n=n, k=512, dtype="float16", layout="nt")
    schedule = ms.Schedule(workload)
    if decisions and target.is_gpu:
        schedule = sketch_named(workload, target, "rows").replay(categorical(*decisions))
    elif target.is_gpu:
        schedule.offload(schedule.stages(), CUBLAS)
    return ms.Function(Signature.of(workload), target, generate(schedule.program(), target))


def step(*memories, aliases={}, **how):  # noqa: B006
    first, *_ = steps_of(product(**how), list(map(Place, memories)), aliases)
    return first


def sizes(steps):
    return [len(each.operands) // 3 for each in with_bundles(steps)]


@settings(max_examples=60 * SCALE)
@given(generators)
def test_every_value_is_what_the_steps_one_by_one_give(rng):
    """Members of a bundle run in any order, on the memory that the arena gives them."""
    live, steps = list(range(4)), []
    for _ in range(14):
        reads = rng.choices(live, k=2)
        result = Temporary(128) if rng.random() < 0.7 else rng.choice([x for x in range(4) if x not in reads])
        steps.append(step(*reads, result))
        live.append(result)

    def outcome(launches, address):
        memory = {address(Place(number)): number for number in range(4)}
        for launch in launches:
            members = list(zip(*[map(address, launch.operands)] * 3))
            for left, right, result in rng.sample(members, len(members)):
                memory[result] = hash((memory[left], memory[right]))
        return [memory[address(Place(number))] for number in range(4)]

    bundles = with_bundles(steps)
    assert outcome(bundles, Arena(bundles, 4).operand) == outcome(steps, lambda place: place)
    assert len(bundles) < len(steps)


def test_large_kernels_share_a_launch_only_if_they_are_alike_and_share_an_input():
    large, wide = {"n": 2**15}, {"decisions": (0, 9, 0)}
    assert sizes([step(0, 1, 2, **large), step(0, 3, 4, **large), step(5, 6, 7, **large)]) == [2, 1]
    assert sizes([step(0, 1, 2, **large), step(0, 3, 4, **wide)]) == [1, 1]


def test_a_large_temporary_is_not_made_before_its_turn():
    for nbytes, expected in (2**20, [2, 2]), (2**26, [1, 1, 1, 1]):
        first, second = Temporary(nbytes), Temporary(nbytes)
        assert sizes([step(0, 1, first), step(first, 1, 2), step(0, 3, second), step(second, 1, 4)]) == expected


def test_large_updates_of_tensors_of_their_own_share_launches():
    old, slope = ms.placeholder(2**22), ms.placeholder(2**22)
    new = ms.compute(2**22, lambda i: old[i] - slope[i])
    for updates, expected in ({new: old}, 2), ({}, 40):
        workload = ms.Workload([old, slope], [new], updates=updates)
        source = generate(ms.sketches(workload, HOPPER)[0].sample(0).program(), HOPPER)
        function = ms.Function(Signature.of(workload), HOPPER, source)
        steps = [x for n in range(40) for x in steps_of(function, [Place(n), Place(40 + n), Place(n)])]
        assert len(with_bundles(steps)) == expected


def test_libraries_cpus_and_aliases_stay_apart():
    assert len(with_bundles([step(0, 1, 2, decisions=()), step(0, 3, 4), step(0, 5, 6, decisions=())])) == 3
    assert sizes([step(0, 1, 2, target=CPU), step(0, 3, 4, target=CPU)]) == [1, 1]
    assert [sizes([step(0, 1, 2, aliases=x), step(3, 1, 4, aliases=x)]) for x in ({}, {3: 2})] == [[2], [1, 1]]


def test_no_update_passes_an_assertion():
    steps = [step(0, 1, 2), assertion_step(Place(2), HOPPER, spared=[4]), step(0, 1, 3), step(0, 1, 4)]
    assert [each.writes for each in with_bundles(steps)] == [{2, 3}, set(), {4}]


@pytest.mark.parametrize(
    ("steps", "aliases", "expected"),
    [
        (lambda: [step(0, 1, 2), step(2, 3, 4)], {}, [False, True]),
        (lambda: [step(0, 1, 3), step(0, 3, 4)], {}, [False, False]),
        (lambda: [step(0, 1, 3), step(3, 1, 2), step(2, 3, 4)], {}, [False, True, False]),
        (lambda: [step(0, 1, 2), step(2, 3, 4)], {3: 2}, [False, False]),
        (lambda: [step(0, 1, 2, decisions=()), step(2, 3, 4)], {}, [False, False]),
    ],
)
def test_weights_come_early_only_if_no_step_writes_them(steps, aliases, expected):
    assert [each.is_early for each in with_early_loads(steps(), aliases)] == expected
