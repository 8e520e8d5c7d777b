"""A product that is read in pairs becomes two."""

import pytest

import metasched as ms
from tests.few_rows import product
from tests.support import HOPPER, assert_right, sketch_named

N = 96


def by_halves(y, i, j):
    return y[i, j] + ms.where(j < N // 2, -y[i, j + N // 2], y[i, j - N // 2])


def by_neighbours(y, i, j):
    return y[i, j] + 2 * y[i, j // 2 * 2 + 1 - j % 2]


def gated(y, i, j):
    return ms.sigmoid(y[i, j]) * y[i, j + N // 2]


def smoothed(y, i, j):
    return y[i, j] + y[i, (j + 1) % N]


def workload_of(element, m=2):
    inputs = [ms.placeholder(shape, "float16") for shape in ((m, 256), (N, 256))]
    y, width = product(*inputs), N // 2 if element is gated else N
    return ms.Workload(inputs, [ms.compute((m, width), lambda i, j: element(y, i, j), "out")])


@pytest.mark.parametrize(
    "name", ["pairs, joined streamed mma", "pairs, joined streamed mma, half shared", "pairs, rows"]
)
@pytest.mark.parametrize("element", [by_halves, by_neighbours, gated])
def test_no_weight_is_read_twice_and_no_sum_is_stored(element, name):
    source = assert_right(sketch_named(workload_of(element), HOPPER, name).sample(1), HOPPER)
    assert len(source.launches) == 1 and not source.scratch_bytes


def test_one_row_stays_a_side_though_the_reader_has_no_axis_for_it():
    y = product(*(inputs := [ms.placeholder(shape, "float16") for shape in ((1, 256), (N, 256))]))
    workload = ms.Workload(inputs, [ms.compute((N // 2,), lambda j: gated(y, 0, j))])
    assert (
        len(assert_right(sketch_named(workload, HOPPER, "pairs, joined streamed mma").sample(0), HOPPER).launches) == 1
    )


@pytest.mark.parametrize(("element", "m"), [(smoothed, 2), (by_halves, 64)])
def test_other_readers_and_tall_products_are_left_alone(element, m):
    assert not any("pairs" in sketch.name for sketch in ms.sketches(workload_of(element, m), HOPPER))


def test_only_a_short_axis_of_an_elementwise_stage_becomes_results():
    schedule = ms.Schedule(workload_of(by_halves))
    out, rows = schedule.stage("out"), schedule.loops(schedule.stage("product"))[0]
    for loop, message in (schedule.loops(out)[1], "2 to 4 elements"), (rows, "must be elementwise"):
        with pytest.raises(ms.ScheduleError, match=message):
            schedule.unroll_results(loop)
    with pytest.raises(ms.ScheduleError, match="with one result"):
        schedule.inline(schedule.unroll_results(schedule.loops(out)[0]), out)
