import math
from itertools import count

import pytest

import metasched as ms
from metasched.hardware.target import resolve_target
from metasched.ir.stmt import For, Let, Store
from metasched.ir.trees import all_accesses, kernels_of, statements, stores
from tests.support import HOPPER, assert_planned_right, assert_right, sketch_named

HEADS, QUERIES, KEYS, WIDTH = 2, 150, 333, 64
SCORES = {  # from a product, and what is read for its row and for its column
    "halves": ("float16", lambda x, row, column: x * ms.cast(row, "float32") + ms.cast(column, "float32")),
    "integers": ("int32", lambda x, row, column: ms.where(row % 2 == column % 2, x, -math.inf)),
    "a function of each": ("float32", lambda x, row, column: ms.tanh(x + row) * ms.exp(column)),
}


def attention(name):
    dtype, score = SCORES[name]
    q, k, v = (ms.placeholder((HEADS, length, WIDTH), "float16") for length in (QUERIES, KEYS, KEYS))
    rows, columns = ms.placeholder(QUERIES, dtype), ms.placeholder((HEADS, KEYS), dtype)
    d, r, s = ms.reduce_axis(WIDTH), ms.reduce_axis(KEYS), (HEADS, QUERIES, KEYS)

    def product(left, right, axis):
        return ms.sum(ms.cast(left, "float32") * ms.cast(right, "float32"), axis)

    def weight(h, i, j):
        masked = ms.where(j <= i + 100, score(products[h, i, j] / 8, rows[i], columns[h, j]), -math.inf)
        return ms.cast(ms.sigmoid(masked), "float16")

    products = ms.compute(s, lambda h, i, j: product(q[h, i, d], k[h, j, d], d))
    weights = ms.compute(s, weight)
    sums = ms.compute(q.shape, lambda h, i, e: product(weights[h, i, r], v[h, r, e], r))
    return ms.Workload([q, k, v, rows, columns], [ms.compute(q.shape, lambda *x: ms.cast(sums[x], "float16"))])


def drawn(name, target, lag, ping_pong):
    sketch = sketch_named(attention(name), target, "nested wgmma")
    schedules = map(sketch.sample, count())
    return next(x for x in schedules if [(y.lag, y.ping_pong) for y in x.plan(target)] == [(lag, ping_pong)])


WAYS = pytest.mark.parametrize(("lag", "ping_pong"), [(False, False), (False, True), (True, True)])


@WAYS
@pytest.mark.parametrize("name", SCORES)
def test_a_step_reads_memory_only_into_the_registers_of_the_next(name, lag, ping_pong):
    schedule = drawn(name, HOPPER, lag, ping_pong)
    assert "ms::shuffle(" in assert_planned_right(schedule, HOPPER).text
    lowered = ms.lowered(schedule, HOPPER, until="lower_tensor_cores")
    (kernel,) = kernels_of(lowered)
    _, steps, *_ = (x for x in statements(kernel.body) if isinstance(x, For) and x.attrs.get("specialize"))
    copies = [x for x in stores(steps.body) if x.target.buffer.scope == "shared"]
    work = (x for x in statements(steps.body) if isinstance(x, Let | Store) and x not in copies)
    loading = [x for x in work if any(y.buffer.scope == "global" for y in all_accesses((x,)))]
    assert {x.target.buffer.size for x in loading} == {-(-schedule.plan(HOPPER)[0].guests[0].atom[1] // 32)}


@pytest.mark.gpu
@WAYS
@pytest.mark.parametrize("name", SCORES)
def test_it_is_right_on_a_gpu(name, lag, ping_pong):
    target = resolve_target("cuda")
    assert_right(drawn(name, target, lag, ping_pong), target)
