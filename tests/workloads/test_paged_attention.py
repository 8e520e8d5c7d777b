import re
from dataclasses import replace

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.runners.check import random_inputs
from tests.support import HOPPER, fault_of, sketch_named
from tests.twin import Twin

pytestmark = pytest.mark.usefixtures("warm_workers")

KEYS = {"batch": 4, "heads": 4, "kv_heads": 2, "head_dim": 8, "page_size": 4, "max_pages": 5}


def sequence_by_sequence(q, k, v, table, lengths):
    out = np.zeros(q.shape)
    for b, h, i in np.ndindex(q.shape[:3]):
        if (seen := lengths[b] - q.shape[2] + i + 1) > 0:
            keys, values = (x[table[b], :, h // 2].reshape(-1, 8)[:seen].astype(float) for x in (k, v))
            weights = np.exp(keys @ q[b, h, i] / np.sqrt(8))
            out[b, h, i] = weights @ values / weights.sum()
    return out


def stale(lengths, pages, size):
    return np.nonzero(np.arange(pages * size).reshape(pages, size) >= lengths[:, None, None])


@pytest.mark.parametrize("name", ["nested wgmma", "split by 2, nested mma tiles"])
def test_tensor_cores_get_zeros_for_stale_values_and_no_thread_waits_for_a_load(name):
    keys = {"batch": 2, "heads": 4, "kv_heads": 1, "head_dim": 64, "page_size": 16, "max_pages": 32}
    workload, target = ms.workload("paged_attention", **keys, dtype="float16"), replace(HOPPER, cores=132)
    q, k, v, _, _ = random_inputs(workload)
    table, lengths = np.arange(64, dtype="i").reshape(2, 32), np.array([301, 7], "i")
    expected, (b, page, slot) = ms.reference(workload, q, k, v, table, lengths), stale(lengths, 32, 16)
    k[table[b, page], slot] = v[table[b, page], slot] = np.nan
    source = generate(sketch_named(workload, target, name).sample(0).program(), target)
    np.testing.assert_allclose(Twin(source, workload)([q, k, v, table, lengths])[0], expected, atol=2e-3)
    assert not re.search(r"ms::load_if<8>\(.*page_table", source.text)


@pytest.mark.parametrize("q_len", [1, 3])
def test_a_query_sees_its_own_pages_up_to_its_place_and_nothing_stale_counts(q_len):
    q, k, v, _, _ = random_inputs(workload := ms.workload("paged_attention", q_len=q_len, **KEYS))
    table, lengths = np.random.default_rng(0).permutation(20).astype("i").reshape(4, 5), np.array([0, 1, 13, 20], "i")
    expected, (b, page, slot) = sequence_by_sequence(q, k, v, table, lengths), stale(lengths, 5, 4)
    k[table[b, page], slot] = v[table[b, page], slot] = np.nan
    inputs = q, k, v, table, lengths
    np.testing.assert_allclose(ms.reference(workload, *inputs), expected, atol=1e-7)
    assert fault_of(workload, inputs, [ms.tune(workload, "cpu", trials=0, db=None)(*inputs)]) is None


def test_heads_may_come_before_places():
    q, k, v, *others = random_inputs(usual := ms.workload("paged_attention", **KEYS))
    found = ms.reference(
        ms.workload("paged_attention", **KEYS, layout="hnd"), q, k.swapaxes(1, 2), v.swapaxes(1, 2), *others
    )
    np.testing.assert_allclose(found, ms.reference(usual, q, k, v, *others))
