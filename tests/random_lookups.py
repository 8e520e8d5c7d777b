"""Random workloads whose indices and bounds come from memory, and awkward values for those."""

import random

import numpy as np

import metasched as ms
from metasched.codegen import generate
from metasched.runners.check import domains_of, random_inputs
from metasched.runtime.arguments import Signature
from metasched.runtime.dynamic import _AtSizes
from tests.random_sizes import drawn_sizes
from tests.support import fault_of
from tests.twin import ORDERS, Twin


def _perhaps_dynamic(rng, name, size):
    return ms.Size(name, [size]) if rng.random() < 0.25 else size


def experts(rng):
    keys = {"tokens": _perhaps_dynamic(rng, "tokens", rng.choice((1, 5, 40, 170))), "top_k": rng.choice((1, 2, 3))}
    keys |= {
        "experts": rng.choice((1, 2, 5, 16)),
        "width": rng.choice((24, 64, 320)),
        "inner": rng.choice((16, 64, 72)),
    }
    return ms.workload("experts", **keys, dtype=rng.choice(("float16", "float16", "bfloat16", "float32")))


def grouped_product(rng):
    """Rows that are sorted already, with the end of each group. The two halves of the result may gate each other."""
    rows, groups = _perhaps_dynamic(rng, "rows", rng.choice((3, 100, 600))), rng.choice((1, 3, 8))
    n, k, is_gated, order = rng.choice((32, 80, 256)), rng.choice((16, 72)), rng.random() < 0.5, rng.choice((1, -1))
    x, w = ms.placeholder((rows, k), "float16", "x"), ms.placeholder((groups, *(n, k)[::order]), "float16", "w")
    ends, r, e = ms.placeholder(groups, "int32", "ends", domain=rows + 1), ms.reduce_axis(k), ms.reduce_axis(groups)
    group = ms.compute(rows, lambda i: ms.sum(ends[e] <= i, e), "group")

    def term(i, j):
        return x[i, r] * w[ms.minimum(ms.maximum(group[i], 0), groups - 1), *(j, r)[::order]]

    y = ms.compute((rows, n), lambda i, j: ms.sum(term(i, j), r), "y")
    gated = ms.compute((rows, n // 2), lambda i, j: ms.cast(ms.tanh(y[i, j]) * y[i, n // 2 + j], "float16"))
    return ms.Workload([x, w, ends], [gated if is_gated else y])


def paged_attention(rng):
    keys = {"batch": _perhaps_dynamic(rng, "batch", rng.randint(1, 3)), "heads": 4, "kv_heads": rng.choice((1, 2, 4))}
    keys |= {"q_len": rng.choice((1, 1, 3, 70)), "head_dim": rng.choice((32, 64)), "layout": rng.choice(("nhd", "hnd"))}
    page_size, length = rng.choice((1, 8, 16, 24, 64, 256)), rng.choice((100, 700))
    keys |= {"page_size": page_size, "max_pages": -(-length // page_size), "pages": _perhaps_dynamic(rng, "pages", 9)}
    return ms.workload("paged_attention", **keys, dtype=rng.choice(("float16", "float16", "bfloat16", "float32")))


def ragged_attention(rng):
    """The keys of all sequences lie in one array. Lengths are plain integers, or have a domain."""
    batch, queries, longest, total, width = rng.randint(1, 3), rng.choice((1, 80)), rng.choice((90, 520)), 700, 32
    q, shape = ms.placeholder((batch, queries, width), "float16", "q"), (batch, queries, longest)
    k, v = (ms.placeholder((total, width), "float16", name) for name in "kv")
    starts = ms.placeholder(batch, rng.choice(("int32", "int64")), "starts", domain=total)
    lengths = ms.placeholder(batch, "int32", "lengths", domain=rng.choice((None, longest + 1)))
    d, r = ms.reduce_axis(width), ms.reduce_axis(longest)

    def at(cache, b, j, x):
        return ms.where(starts[b] + j < total, cache[starts[b] + j, x], 0)

    products = ms.compute(shape, lambda b, i, j: ms.sum(q[b, i, d] * at(k, b, j, d), d), "products")
    scores = ms.compute(shape, lambda b, i, j: ms.where(j <= lengths[b], products[b, i, j], -np.inf), "scores")
    peak = ms.compute(shape[:2], lambda b, i: ms.max(scores[b, i, r], r), "peak")
    weights = ms.compute(shape, lambda b, i, j: ms.exp(scores[b, i, j] - peak[b, i]), "weights")
    total_weight = ms.compute(shape[:2], lambda b, i: ms.sum(weights[b, i, r], r), "total")
    shares = ms.compute(shape, lambda b, i, j: ms.cast(weights[b, i, j] / total_weight[b, i], "float16"), "shares")
    out = ms.compute(q.shape, lambda b, i, e: ms.sum(shares[b, i, r] * at(v, b, r, e), r), "out")
    return ms.Workload([q, k, v, starts, lengths], [out])


KINDS = experts, grouped_product, paged_attention, ragged_attention


def drawn_inputs(rng, workload):
    """Each array of indices is uniform, all alike, sorted, at the ends of its domain, or far outside it."""
    inputs, domains = random_inputs(workload, rng.randrange(100)), domains_of(workload)
    for tensor, array in zip(workload.inputs, inputs):
        flat, choose = array.reshape(-1), np.random.default_rng(rng.randrange(100)).choice
        match rng.randrange(6) if tensor in domains else None:
            case 0:
                flat[:] = flat[0]
            case 1:
                flat.sort()
            case 2:
                flat[:] = choose([*domains[tensor], domains[tensor][0] + 1], flat.size)
            case 3:
                flat[::2] = choose([*tensor.dtype.limits, -1, domains[tensor][1] + 1], flat[::2].size)
    return inputs


def assert_right_on_any_indices(schedule, target, seed=0, count=2):
    instance, rng = schedule.workload, random.Random(seed)
    source = generate(schedule.program(), target)
    is_emulated = target.is_gpu and not target.device
    code = Twin(source, instance) if is_emulated else ms.Kernel(instance, target, source, None, 1, "generated")
    sized = drawn_sizes(rng, instance, count - 1) if instance.symbols else [({}, instance)] * count
    for values, fixed in sized:
        inputs = drawn_inputs(rng, fixed)
        if is_emulated:
            outputs = code(inputs, rng.choice(ORDERS))
        else:
            outputs = _AtSizes(code, Signature.of(fixed), values)._call(list(map(np.array, inputs)), None)
        fault = fault_of(fixed, inputs, outputs if isinstance(outputs, list | tuple) else [outputs])
        assert fault is None, f"{instance} at {values} on {target}: {fault}\n{schedule.trace}"
