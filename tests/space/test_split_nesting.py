from dataclasses import replace

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.compute.factoring import factored
from tests.support import AMPERE, HOPPER, assert_planned_right, hard_fault, nested_sketches, runner_of, some_pairs

CASES = {
    "shared keys": {},
    "one row in each tile": {"kv_heads": 4},
    "one head of keys": {"kv_heads": 1},
    "uneven pieces": {"kv_len": 1100, "logsumexp": True},
    "pieces that are wholly masked": {"kv_heads": 4, "causal": True, "q_len": 3, "window": 300},
    "capped": {"q_len": 20, "softcap": 1, "kv_heads": 1, "kv_len": 999},
}


def split_sketches(target, **keys):
    sizes = {"heads": 4, "kv_heads": 2, "q_len": 1, "kv_len": 1024, "head_dim": 64, "dtype": "float16"}
    return [
        x for x in nested_sketches(ms.workload("attention", **sizes | keys), target) if x.name.startswith("split by")
    ]


@pytest.mark.parametrize(("case", "target"), some_pairs(CASES, [HOPPER, AMPERE]), ids=lambda x: getattr(x, "arch", x))
def test_long_keys_are_split_and_one_more_kernel_combines_them(case, target):
    sketch, *_ = split_sketches(target := replace(target, cores=8), **CASES[case])
    assert len(assert_planned_right(sketch.sample(0), target).launches) == 2


def test_a_row_with_no_axis_of_its_own_is_split_too():
    workload = factored(ms.workload("attention", heads=2, q_len=1, kv_len=700, head_dim=64, dtype="float16"))
    target = replace(HOPPER, cores=8)
    sketch = next(x for x in ms.sketches(workload, target) if "split by" in x.name)
    assert len(assert_planned_right(sketch.sample(0), target).launches) == 2


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_heads_that_share_keys_are_rows_of_one_tile(kv_heads):
    sketch = split_sketches(replace(HOPPER, cores=8), kv_heads=kv_heads)[0]
    source = generate(sketch.sample(0).program(), sketch.target)
    assert {spec.buffer for spec in source.launches[0].tensor_maps if spec.streamed} >= {1, 2}


def test_hard_inputs():
    sketch, *_ = split_sketches(target := replace(HOPPER, cores=8), kv_len=700)
    assert hard_fault(sketch.workload, runner_of(sketch.sample(1), target)) is None


def test_keys_stay_whole_if_the_tiles_fill_the_gpu_or_they_are_short():
    assert not split_sketches(HOPPER) and not split_sketches(replace(HOPPER, cores=8), kv_len=256)


def test_only_what_is_read_once_is_streamed():
    def maps(**keys):
        source = assert_planned_right(split_sketches(target, **keys)[0].sample(0), target)
        return {spec.buffer for spec in source.launches[0].tensor_maps if spec.streamed}

    target = replace(HOPPER, cores=16)
    assert maps() >= {1, 2} and not maps(q_len=100, kv_len=512)
