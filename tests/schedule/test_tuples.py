"""Elementwise outputs share a pass, and those that update inputs see the old values of all."""

import random

import pytest

import metasched as ms
from tests.support import CPU, HOPPER, SCALE, assert_right, valid_sample

TARGETS = pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "gpu"])


def random_updates(rng, strays):
    """Each output comes of some inputs and earlier outputs. With `strays`, some reads are of other places."""
    rows, columns, dtype = rng.choice([1, 3]), rng.choice([1, 7, 24, 520]), rng.choice(["float32", "bfloat16"])
    inputs, outputs = [ms.placeholder((rows, columns), dtype) for _ in range(4)], []

    def element(i, j):
        def read():
            return rng.choice(inputs + outputs)[i, columns - 1 - j if strays and rng.random() < 0.15 else j]

        value = inputs[3][i, j] + ms.where(read() > 0, read() * 0.5, read()) if rng.random() < 0.8 else inputs[3][i, j]
        return ms.cast(value, dtype)

    for _ in range(3):
        outputs.append(ms.compute((rows, columns), element))
    used = {read for output in outputs for read in output.definition.reads}
    olds = [x for x in rng.sample(inputs, len(inputs)) if x in used]
    return ms.Workload([x for x in inputs if x in used], outputs, updates=dict(zip(outputs, olds)))


@TARGETS
@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_random_updates_are_right_and_take_one_kernel_if_all_read_their_own_place(seed, target):
    (sketch,) = ms.sketches(random_updates(random.Random(seed), strays := seed % 2), target)
    source = assert_right(valid_sample(sketch, target, seed), target)
    assert strays or len(source.launches) == 1


def test_what_is_overwritten_is_loaded_in_vectors():
    x, y = ms.placeholder(4096, name="x"), ms.placeholder(4096, name="y")
    total, difference = ms.compute(4096, lambda i: x[i] + y[i], "total"), ms.compute(4096, lambda i: x[i] - y[i])
    (sketch,) = ms.sketches(ms.Workload([x, y], [total, difference], updates={total: x, difference: y}), HOPPER)
    text = assert_right(sketch.replay([("SampleCategorical", 2), ("SampleCategorical", 1)]), HOPPER).text
    assert text.count("ms::load<4>(") == text.count("ms::store(") == 2 and "total[" not in text


@pytest.mark.parametrize(
    ("element", "size", "message"),
    [
        (lambda first, _, i: first[7 - i], 8, "at other places"),
        (lambda first, between, i: first[i] + between[i], 8, "through a third stage"),
        (lambda first, _, i: first[i], 4, "have its shape"),
        (lambda first, _, i: ms.sum(first[r := ms.reduce_axis(8)], r), 8, "elementwise"),
    ],
)
def test_what_cannot_be_joined(element, size, message):
    x = ms.placeholder(8)
    first = ms.compute(8, lambda i: x[i] * 2)
    between = ms.compute(8, lambda i: first[7 - i])
    last = ms.compute(size, lambda i: element(first, between, i))
    schedule = ms.Schedule(ms.Workload([x], [first, between, last]))
    with pytest.raises(ms.ScheduleError, match=message):
        schedule.join_stages(schedule.stage(first), schedule.stage(last))
