"""Which loads come before the wait for earlier kernels. The twin allows only those of `Launch.early` there."""

from dataclasses import replace

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.source import Source
from metasched.hardware.resources import resident_blocks
from metasched.runners.check import random_inputs
from tests.support import AMPERE, HOPPER, assert_planned_right, categorical, sketch_named
from tests.twin import Twin, TwinFailure

ROW = {"op": "gemm", "m": 1, "n": 512, "k": 512, "dtype": "bfloat16", "layout": "nt", "epilogue": "add_residual"}
PACKED = {"op": "quantized_gemm", "m": 1, "n": 2048, "k": 512, "group": 32}


def schedule_of(keys, sketch, seed=0, target=HOPPER):
    workload = ms.workload(keys["op"], **{key: value for key, value in keys.items() if key != "op"})
    return sketch_named(workload, target, sketch).sample(seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("keys", "sketch", "early"), [(ROW, "rows", {1}), (ROW, "streamed mma", {1}), (PACKED, "streamed mma", {1, 2})]
)
def test_weights_and_their_scales_are_loaded_early_and_right(keys, sketch, early, seed):
    source = assert_planned_right(schedule_of(keys, sketch, seed), HOPPER)
    assert {1} <= set(source.launches[0].early) <= early and Source.from_json(source.to_json()) == source


@pytest.mark.parametrize(
    ("keys", "sketch", "target"),
    [
        (ROW, "rows", AMPERE),
        (ROW | {"m": 256}, "wgmma", HOPPER),
        ({"op": "softmax", "m": 64, "n": 256}, "rows", HOPPER),
    ],
)
def test_other_kernels_load_nothing_early(keys, sketch, target):
    assert not generate(schedule_of(keys, sketch, target=target).program(), target).launches[0].early


def test_the_twin_sees_an_early_load_that_the_launch_does_not_declare():
    source = generate((schedule := schedule_of(ROW, "rows")).program(), HOPPER)
    lying = replace(source, launches=(replace(source.launches[0], early=(0,)),))
    with pytest.raises(TwinFailure, match="before earlier kernels are complete"):
        Twin(lying, schedule.workload)(random_inputs(schedule.workload))


@pytest.mark.parametrize("blocks_per_sm", [1, 2])
def test_persistent_blocks_that_start_early_cannot_crowd_on_one_sm(blocks_per_sm):
    sketch = sketch_named(ms.workload("gemm", m=1024, n=64, k=64, dtype="float16"), HOPPER, "wgmma")
    schedule = sketch.replay([*sketch.sample(0).decisions[:-2], *categorical(0, blocks_per_sm - 1)])
    source = generate(schedule.program(), HOPPER)
    (launch,) = Source.from_json(source.to_json()).launches
    needed, requested = (resident_blocks(32, 32, x, HOPPER) for x in (launch.shared_bytes, launch.requested_bytes))
    assert needed > 1 and requested == (1 if blocks_per_sm == 1 else needed)
