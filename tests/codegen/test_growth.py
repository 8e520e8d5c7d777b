"""A call picks among kernels of far different samples, so each one's work must grow as its time does."""

import pytest

import metasched as ms
from metasched.codegen.growth import work_of
from metasched.ir.extent import shape_at
from tests.support import CPU, HOPPER, nested_sketches, valid_sample


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
@pytest.mark.parametrize(
    ("mask", "power"), [({}, 2), ({"causal": True}, 2), ({"causal": True, "window": 512}, 1)], ids=str
)
def test_attention_grows_with_the_tiles_that_its_mask_leaves(mask, power, target):
    sizes = {"batch": 4, "heads": 32, "kv_heads": 8, "q_len": ms.Size("n", [4096]), "head_dim": 128}
    (workload,) = ms.workload("attention", **sizes, **mask, dtype="bfloat16").instances
    (symbol,), sketch = workload.symbols, nested_sketches(workload, target)[0]
    for seed in range(4):
        work = work_of(valid_sample(sketch, target, seed).program().body, target)
        least, short, long = (shape_at([work], {symbol: length})[0] for length in (1, 2**14, 2**17))
        assert 0 < least < short and long / short == pytest.approx(8**power, rel=0.1)
