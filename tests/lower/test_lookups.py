from dataclasses import replace

import pytest

import metasched as ms
from metasched.ir.stmt import Call, For
from metasched.ir.trees import all_accesses, kernels_of, statements
from tests.support import HOPPER, sketch_named

EXPERTS = ms.workload("experts", tokens=300, experts=4, top_k=2, width=320, inner=320, dtype="float16")
KEYS = {"batch": 2, "heads": 4, "kv_heads": 1, "head_dim": 64, "page_size": 16, "max_pages": 32, "dtype": "float16"}


def indices_loaded_beside_copies(workload, name, is_step):
    """The integers in memory that are read inside the innermost loops around asynchronous copies."""

    def copies(stmt):
        return any(isinstance(x, Call) and x.name in ("cp_async", "tma_load") for x in statements((stmt,)))

    def loops(body):
        return [x for x in statements(body) if isinstance(x, For) and (x.kind == "serial") == is_step and copies(x)]

    target = replace(HOPPER, cores=132)
    kernels = kernels_of(ms.lowered(sketch_named(workload, target, name).sample(0), target))
    innermost = [loop for kernel in kernels for loop in loops(kernel.body) if not loops(loop.body)]
    assert innermost
    buffers = {x.buffer for loop in innermost for x in all_accesses(loop.body)}
    return [x.name for x in buffers if x.scope == "global" and not x.dtype.is_float]


@pytest.mark.parametrize("name", ["joined paired wgmma, paired wgmma", "mma tiles, mma tiles, mma tiles"])
def test_rows_and_experts_are_looked_up_once_for_a_tile(name):
    assert not indices_loaded_beside_copies(EXPERTS, f"rows sorted into 128s, {name}, plain", is_step=True)


def test_rows_that_a_table_orders_are_looked_up_once_too():
    x, order = ms.placeholder((300, 320), "float16", "x"), ms.placeholder((600,), "int64", "order", domain=300)
    chosen, w = ms.placeholder((600,), "int32", "chosen", domain=4), ms.placeholder((4, 320, 320), "float16", "w")
    k = ms.reduce_axis(320)
    out = ms.compute((600, 320), lambda i, j: ms.sum(x[order[i], k] * w[chosen[i], j, k], k))
    workload = ms.Workload([x, order, chosen, w], [out])
    assert not indices_loaded_beside_copies(workload, "rows sorted into 128s, wgmma, plain", is_step=True)


def test_a_step_looks_up_all_its_pages_before_its_first_copy():
    workload = ms.workload("paged_attention", **KEYS)
    assert indices_loaded_beside_copies(workload, "split by 2, nested wgmma", is_step=True) == ["page_table"]
    assert not indices_loaded_beside_copies(workload, "split by 2, nested wgmma", is_step=False)
