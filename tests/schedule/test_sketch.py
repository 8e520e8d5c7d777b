from dataclasses import replace

import pytest

import metasched as ms
from tests.support import HOPPER

WORKLOAD = ms.workload("gemm", m=512, n=512, k=512, dtype="float16")


def test_a_sample_fits_the_target_and_follows_its_seed():
    for sketch in ms.sketches(WORKLOAD, HOPPER):
        samples = [sketch.sample(seed) for seed in (0, 0, 1, 2, 3, 4)]
        assert all(each.plan(HOPPER) for each in samples)
        assert samples[0].trace == samples[1].trace and len({each.trace for each in samples}) > 1


def test_a_sketch_that_never_fits_says_why():
    sketch = ms.sketches(WORKLOAD, replace(HOPPER, shared_bytes=64))[0]
    with pytest.raises(ms.ScheduleError, match=r"samples of wgmma fits: .*ring"):
        sketch.sample(0)
    with pytest.raises(ms.ArgumentError, match="seed"):
        sketch.sample("one")
