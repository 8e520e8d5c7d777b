"""Taps that share a tile of pixels, and the results for padding that this computes and must drop."""

import random

import numpy as np
import pytest

import metasched as ms
from tests.random_windows import many_channels, own_window
from tests.support import HOPPER, SCALE, assert_planned_right, runner_of, sketch_named, valid_sample


def conv(op="conv2d", **keys):
    sizes = {"n": 2, "h": 5, "w": 12, "c": 32, "k": 24, "kernel": 3, "padding": 1, "dtype": "float16"}
    return ms.workload(op, **sizes | keys)


def halos(workload):
    return [sketch for sketch in ms.sketches(workload, HOPPER) if sketch.name.startswith("halo")]


def test_a_tile_of_pixels_is_filled_once_for_all_taps_of_a_line():
    (kernel,) = valid_sample(halos(conv(kernel="3x5", padding="1x2"))[0], HOPPER).plan(HOPPER)
    assert [(x.engine, x.fills) for x in kernel.operands] == [("tma", 3), ("tma", 15)]


@pytest.mark.parametrize(
    "workload",
    [
        conv(epilogue="bias+add_residual"),
        conv(c=96, padding=0, dilation="1x2", w=16, stride="2x1"),
        conv("conv2d_transpose", kernel="2x3"),
        conv("conv2d_transpose", kernel=4, stride=2),
        conv("conv2d_transpose", stride="1x3", kernel="1x6", padding=0, epilogue="bias"),
        conv(c=64, dtype="int8"),
        conv("conv3d", n=1, d=2, h=3),
    ],
    ids=str,
)
def test_each_kind_is_right(workload):
    sketches = halos(workload)
    assert sketches
    for seed, sketch in enumerate(sketches):
        ms.verify((schedule := valid_sample(sketch, HOPPER, seed)).program(), HOPPER)
        assert_planned_right(schedule, HOPPER)


def test_teams_take_turns_at_both_rings():
    sketch = sketch_named(conv(n=8), HOPPER, "halo paired wgmma with staged stores")
    samples = (valid_sample(sketch, HOPPER, seed) for seed in range(100))
    assert_planned_right(next(x for x in samples if x.plan(HOPPER)[0].launch.teams > 1), HOPPER)


@pytest.mark.parametrize("seed", range(8 * SCALE))
@pytest.mark.parametrize("draw", [many_channels, own_window])
def test_random_candidates(draw, seed):
    rng, sketches = random.Random(seed), []
    while not sketches:
        kinds = "halo", "channels-last", "batched"
        sketches = [x for x in ms.sketches(draw(rng), HOPPER) if x.name.startswith(kinds)]
    if schedule := valid_sample(rng.choice(sketches), HOPPER, seed):
        assert_planned_right(schedule, HOPPER)


def test_a_nan_reaches_only_the_pixels_whose_windows_hold_it():
    workload = conv(padding=0)
    image, weights = (np.ones(tensor.shape, np.float16) for tensor in workload.inputs)
    image[0, 2, 0] = image[0, 4, 11] = np.nan  # where one line runs on into the next
    (found,) = runner_of(valid_sample(halos(workload)[0], HOPPER), HOPPER)([image, weights])
    np.testing.assert_array_equal(found, ms.reference(workload, image, weights))


@pytest.mark.parametrize("keys", [{"stride": 2}, {"kernel": "3x1"}, {"w": 5}, {"c": 24}, {"layout": "nchw"}], ids=str)
def test_it_is_offered_only_where_lines_can_be_shared_and_little_is_dropped(keys):
    assert not halos(conv(**keys))


def in_strips(length):
    """A convolution along lines of 24 pixels, in which each strip has its own weights."""
    image, weights = ms.placeholder((4, 26, 32), "float16"), ms.placeholder((2, 24, 3, 32), "float16")
    r, c = ms.reduce_axis(3), ms.reduce_axis(32)

    def result(n, w, k):
        return ms.sum(image[n, w + r, c] * weights[w // length, k, r, c], axis=[r, c])

    return ms.Workload([image, weights], [ms.compute((4, 24, 24), result)])


def test_it_is_not_offered_where_the_padding_would_land_on_the_next_pixels():
    assert halos(in_strips(24)) and not halos(in_strips(12))


def slid(workload, pixels=slice(0, 3), tap=5, strip=None):
    sch = ms.Schedule(workload)
    sch.inline(sch.stage(0), stage := sch.stage(1))
    if strip:
        sch.split_axis(sch.loops(stage)[2], strip)
    loops = sch.loops(stage)
    sch.slide(loops[pixels], loops[tap])
    return sch


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda: slid(conv(stride=2)), "slide: .* rw must move it along w"),
        (lambda: slid(conv(), tap=4), "slide: .* rh must move it along w"),
        (lambda: slid(conv(), pixels=slice(2, 4)), "slide: just one factor"),
        (lambda: slid(conv(), tap=3), "slide: it needs distinct spatial loops, and a reduce loop"),
        (lambda: slid(conv(), slice(0, 4), 6, strip=6), "slide: w_inner must run through a whole dimension"),
        (lambda: slid(conv()).program(), "slide: .* must be a kernel's one product"),
    ],
)
def test_what_would_be_wrong_is_refused(step, cause):
    with pytest.raises(ms.ScheduleError, match=cause):
        step()
