import numpy as np
import pytest

import metasched as ms
from metasched.runners.check import random_inputs
from tests.support import fault_of

KEYS = {"batch": 4, "heads": 4, "kv_heads": 2, "head_dim": 8, "page_size": 4, "max_pages": 5}


def sequence_by_sequence(q, k, v, table, lengths):
    out = np.zeros(q.shape)
    for b, h, i in np.ndindex(q.shape[:3]):
        if (seen := lengths[b] - q.shape[2] + i + 1) > 0:
            keys, values = (x[table[b], :, h // 2].reshape(-1, 8)[:seen].astype(float) for x in (k, v))
            weights = np.exp(keys @ q[b, h, i] / np.sqrt(8))
            out[b, h, i] = weights @ values / weights.sum()
    return out


@pytest.mark.parametrize("q_len", [1, 3])
def test_a_query_sees_its_own_pages_up_to_its_place_and_no_other_page_is_read(q_len):
    q, k, v, _, _ = random_inputs(workload := ms.workload("paged_attention", q_len=q_len, **KEYS))
    table, lengths = np.random.default_rng(0).permutation(20).astype("i").reshape(4, 5), np.array([0, 1, 13, 20], "i")
    expected, unused = sequence_by_sequence(q, k, v, table, lengths), np.arange(5) * 4 >= lengths[:, None]
    k[table[unused]] = v[table[unused]] = np.nan
    inputs = q, k, v, table, lengths
    np.testing.assert_allclose(ms.reference(workload, *inputs), expected, atol=1e-7)
    assert fault_of(workload, inputs, [ms.tune(workload, "cpu", trials=0, db=None)(*inputs)]) is None


def test_heads_may_come_before_places():
    q, k, v, *others = random_inputs(usual := ms.workload("paged_attention", **KEYS))
    found = ms.reference(
        ms.workload("paged_attention", **KEYS, layout="hnd"), q, k.swapaxes(1, 2), v.swapaxes(1, 2), *others
    )
    np.testing.assert_allclose(found, ms.reference(usual, q, k, v, *others))
