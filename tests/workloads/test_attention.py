import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from torch.nn import functional as F

import metasched as ms
from metasched.cli.spec import read_workloads
from metasched.hardware.target import resolve_target
from metasched.runners.check import random_inputs
from tests.random_chains import random_attention
from tests.support import (
    AMPERE,
    CPU,
    HOPPER,
    SCALE,
    assert_planned_right,
    assert_right,
    generators,
    hard_fault,
    nested_sketches,
    runner_of,
    sketch_named,
    valid_sample,
)

VARIANTS = {
    "plain": {},
    "shared keys": {"kv_heads": 2, "value_dim": 32, "scale": 0.3},
    "one head of keys": {"kv_heads": 1, "causal": True},
    "window": {"kv_heads": 2, "causal": True, "window": 90, "logsumexp": True},
    "capped": {"causal": True, "softcap": 0.5},
}


def attention(variant, **keys):
    sizes = {"batch": 2, "heads": 4, "q_len": 70, "kv_len": 300, "head_dim": 64}
    return ms.workload("attention", **sizes | VARIANTS[variant] | keys)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_is_what_pytorch_computes(variant):
    workload, keys = attention(variant), VARIANTS[variant]
    q, k, v = (torch.tensor(array).double() for array in random_inputs(workload))
    seen = torch.ones(70, 300, dtype=torch.bool).tril(230 if keys.get("causal") else 300)
    seen = seen.triu(230 - keys["window"] + 1) if "window" in keys else seen
    scores = q @ k.repeat_interleave(4 // len(k[0]), 1).mT * keys.get("scale", 1 / 8)
    capped = keys["softcap"] * (scores / keys["softcap"]).tanh() if "softcap" in keys else scores
    bias = (capped - scores).masked_fill(~seen, -torch.inf)
    expected = F.scaled_dot_product_attention(q, k, v, bias, scale=keys.get("scale"), enable_gqa=True)
    found = ms.reference(workload, *random_inputs(workload))
    if keys.get("logsumexp"):
        found, logs = found
        np.testing.assert_allclose(logs, (scores + bias).logsumexp(-1), atol=1e-6)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(("target", "name"), [(HOPPER, "nested wgmma"), (AMPERE, "nested mma tiles")])
@pytest.mark.parametrize("variant", VARIANTS)
def test_halves_take_one_kernel_on_tensor_cores(variant, target, name):
    schedule = sketch_named(attention(variant, dtype="float16"), target, name).sample(0)
    assert len(assert_planned_right(schedule, target).launches) == 1


def test_a_query_that_sees_no_key_gives_nan_and_spoils_no_other():
    workload = attention("window", batch=1, q_len=310, dtype="bfloat16")
    run = runner_of(sketch_named(workload, HOPPER, "nested wgmma").sample(1), HOPPER)
    out = run(random_inputs(workload))[0].astype(float)
    assert np.isnan(out[:, :, :10]).all() and np.isfinite(out[:, :, 10:]).all()
    assert hard_fault(workload, run) is None


@pytest.mark.parametrize(("target", "name"), [(CPU, "nested packed tiles"), (AMPERE, "nested register tiles")])
@pytest.mark.parametrize("variant", ["shared keys", "window", "capped"])
def test_floats_take_one_kernel_on_ordinary_cores(variant, target, name):
    schedule = sketch_named(attention(variant, batch=4 if target is CPU else 1), target, name).sample(0)
    assert len(assert_right(schedule, target).launches) == 1


def random_candidate(rng, target, scale=1, most_flops=1e9):
    """None if the workload is too large for a quick reference."""
    workload = random_attention(rng, scale)
    sketches = nested_sketches(workload, target) if workload.flops < most_flops else []
    return valid_sample(rng.choice(sketches), target, rng.random()) if sketches else None


@settings(max_examples=8 * SCALE)
@given(generators)
def test_random_candidates(rng):
    target = replace(rng.choice([HOPPER, HOPPER, HOPPER, AMPERE]), cores=rng.choice([2, 6]))
    assume(schedule := random_candidate(rng, target, most_flops=1e8))
    assert_planned_right(schedule, target)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16 * SCALE))
def test_random_candidates_on_a_gpu(seed):
    rng, gpu = random.Random(seed), resolve_target("cuda")
    schedule = next(filter(None, (random_candidate(rng, gpu, scale=rng.choice([1, 3])) for _ in range(20))))
    assert_right(schedule, gpu)
    assert hard_fault(schedule.workload, runner_of(schedule, gpu)) is None


def test_a_list_of_shapes_may_have_it(tmp_path):
    (path := tmp_path / "heads.csv").write_text(
        "op,heads,kv_heads,q_len,kv_len,head_dim,batch,causal,window,softcap\nattention,4,4,70,300,64,2,1,0,0.5\n"
    )
    assert [each.workload.key for each in read_workloads([str(path)])] == [attention("capped").key]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"kv_heads": 3}, "must divide the 4 heads"), ({"window": 8}, "needs causal"), ({"softcap": -1}, "at least 0")],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(ms.DefinitionError, match=message):
        attention("plain", **keys)
