import random
from collections import Counter
from itertools import product

import pytest

import metasched as ms
from metasched.errors import Rejection
from metasched.schedule.sketch import Sketch

SIZES, WORKLOAD = (1, 2, 4, 8), ms.workload("gemm", m=8, n=8, k=8)


def constrained(high):
    sch = ms.Schedule(WORKLOAD)
    a, _, b, c = (sch.sample_categorical(SIZES) for _ in range(4))
    sch.constrain([a, b], 8, 8, "a tile")
    sch.constrain([b, c, 3], 1, high, "a ring")
    return Sketch(WORKLOAD, sch.trace)


def drawn(sketch, rng, positions=()):
    decisions = sketch.draw(rng, [("SampleCategorical", each) for each in positions]).decisions
    return tuple(SIZES[position] for _, position in decisions)


def test_draws_keep_the_constraints_and_reach_each_allowed_combination_equally_often():
    sketch, rng = constrained(12), random.Random(0)
    counts = Counter(drawn(sketch, rng) for _ in range(2400))
    assert counts.keys() == {x for x in product(SIZES, repeat=4) if x[0] * x[2] == 8 and x[2] * x[3] <= 4}
    assert 60 < min(counts.values()) <= max(counts.values()) < 140


def test_open_decisions_are_drawn_to_suit_the_given_ones():
    sketch, rng = constrained(12), random.Random(0)
    assert {drawn(sketch, rng, (2, 0, None)) for _ in range(40)} == {(4, 1, 2, 1), (4, 1, 2, 2)}


@pytest.mark.parametrize(("high", "positions"), [(12, (0,)), (12, (3, 0, 0, 3)), (2, ())])
def test_what_nothing_can_mend_is_rejected_with_its_reason(high, positions):
    with pytest.raises(Rejection, match=r"a tile|a ring"):
        drawn(constrained(high), random.Random(0), positions)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((4, 8, 2, 2), {(4, 8, 2, 2)}),
        ((8, 8, 2, 2), {(4, 8, 2, 2), (8, 8, 1, 2)}),
        ((4, 8, 2, 4), {(4, 8, 2, 2), (8, 8, 1, 4)}),
        ((8, 8, 8, 8), set()),
    ],
)
def test_decisions_are_mended_by_the_fewest_steps(given, expected):
    mended = constrained(12).mended([("SampleCategorical", SIZES.index(each)) for each in given])
    assert {tuple(SIZES[position] for _, position in decisions) for decisions in mended} == expected
