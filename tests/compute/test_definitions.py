import io
import math
import pickle

import numpy as np
import pytest

import metasched as ms
from metasched.compute.definition import Axis

A, H = ms.placeholder((4, 6), name="A"), ms.placeholder(4, "float16", name="H")
ROWS = ms.placeholder(5, "int32", name="rows")
r = ms.reduce_axis(6, name="r")


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: ms.placeholder((4, 0)), "positive integers, but one is 0"),
        (lambda: ms.placeholder((-1,)), "one is -1"),
        (lambda: ms.placeholder((2.5,)), "one is 2.5"),
        (lambda: ms.placeholder((2**30, 2**30)), "too large"),
        (lambda: ms.placeholder(4, "float61"), "unknown dtype 'float61'; did you mean 'float16'"),
        (lambda: ms.reduce_axis(0), "positive integers"),
        (lambda: ms.compute((4, 6), lambda i: A[i, 0]), "must take 2 indices"),
        (lambda: ms.compute(4, lambda i: A[i]), "A has 2 dimensions, but got 1"),
        (
            lambda: ms.compute(4, lambda i: A[i + 1, 0]),
            r"A\[i \+ 1, 0\] out of bounds: index 0 runs from 1 to 4",
        ),
        (lambda: ms.compute(4, lambda i: A[-1, i]), "out of bounds"),
        (lambda: ms.compute(4, lambda i: ms.where(i > 0, A[i - 2, 0], 0)), "from -1 to 1"),
        (lambda: ms.compute(4, lambda i: ms.where(i > 0, 0, A[i - 1, 0])), "out of bounds"),
        (lambda: ms.compute(4, lambda i: ms.sum(A[r, i], r)), "index 0 runs from 0 to 5"),
        (lambda: ms.compute(5, lambda i: H[ROWS[i]]), "clamp it"),
        (lambda: ms.compute(4, lambda i: A[i / 2, 0]), "not an integer"),
        (lambda: ms.compute(4, lambda i: A[i, :]), "found a slice"),
        (lambda: ms.compute(4, lambda i: A[i // 0, 0]), "division by zero"),
        (lambda: ms.compute(4, lambda i: A[i, r]), "uses the axis r"),
        (lambda: ms.compute(4, lambda i: ms.sum(A[i, 0], i)), "axes from ms.reduce_axis"),
        (lambda: ms.compute(4, lambda i: H[i] if i < 2 else 0), "use ms.where"),
        (lambda: ms.compute(4, lambda i: max(H[i], 0)), "ms.maximum"),
        (lambda: ms.compute(4, lambda i: math.exp(H[i])), "use ms.exp"),
        (lambda: ms.compute(4, lambda i: ms.where(i < 1 & i < 3, 0, 1)), "in brackets"),
        (lambda: ms.compute(4, lambda i: H), "found a Tensor"),
        (lambda: ms.compute(4, lambda i: H + H), "must build one element"),
        (lambda: ms.compute(4, lambda i: np.exp(H[i])), "functions of metasched"),
        (lambda: ms.compute(4, lambda i: [1, 2][i]), "can index only a tensor"),
        (lambda: ms.compute(4, lambda i: sum(H[i] for _ in range(500))), "100 levels"),
        (lambda: ms.Workload([A], [ms.compute(4, lambda i: H[i])]), "H is used, but is not among"),
        (lambda: ms.Workload([A], [A]), "is a placeholder"),
        (lambda: ms.Workload([A, A], [ms.compute(4, lambda i: A[i, 0])]), "distinct tensors"),
        (lambda: ms.Workload([A], []), "at least one output"),
    ],
)
def test_a_bad_definition_names_its_cause(define, message):
    with pytest.raises(ms.DefinitionError, match=message):
        define()


@pytest.mark.parametrize(
    "element",
    [
        lambda i: ms.where((i >= 1) & (i < 5), H[i - 1], 0),
        lambda i: ms.where((i < 1) | (i > 4), 0, H[i - 1]),
        lambda i: ms.where(i != 0, H[i - 1], 0),
        lambda i: ms.where(i == 4, H[i - 1], 0),
        lambda i: ms.where(i > 9, H[99], 0),
        lambda i: H[ms.minimum(i, 3)],
        lambda i: H[(i - 7) % 4],
        lambda i: H[ms.minimum(ms.maximum(ROWS[i], 0), 2) + 1],
        lambda i: ms.where((ROWS[i] >= 0) & (ROWS[i] < 4), H[ROWS[i]], 0),
    ],
)
def test_guards_and_clamps_prove_a_read_in_bounds_and_keep_its_dtype(element):
    assert ms.compute(5, element).dtype == "float16"


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (lambda i: H[i] + 1, "float32"),
        (lambda i: np.float32(2) * H[i], "float32"),
        (lambda i: ms.where(i < 2, H[i], 0.1), "float32"),
        (lambda i: ms.cast(H[i] * H[i], np.float16), "float16"),
        (lambda i: ms.cast(ROWS[i], "int8") * 2, "int32"),
        (lambda i: ROWS[i] / 2, "float32"),
        (lambda i: i * 2, "int64"),
        (lambda i: H[i] > 0, "bool"),
    ],
)
def test_promotion(element, dtype):
    assert ms.compute(4, element).dtype == dtype


def test_the_key_follows_structure_and_not_names():
    def key(**changes):
        return ms.workload("gemm", **{"m": 8, "n": 8, "k": 8, "dtype": "float16", **changes}).key

    variants = [
        {},
        {"layout": "nt"},
        {"dtype": "bfloat16"},
        {"out_dtype": "float32"},
        {"k": 9},
        {"epilogue": "relu"},
    ]
    assert len({key(**variant) for variant in variants}) == len(variants)
    p, q, k = (
        ms.placeholder((8, 8), "float16", "p"),
        ms.placeholder((8, 8), "float16", "q"),
        ms.reduce_axis(8),
    )
    product = ms.compute((8, 8), lambda y, x: ms.cast(ms.sum(p[y, k] * q[k, x], k), "float16"))
    assert ms.Workload([p, q], [product]).key == key() != ms.Workload([q, p], [product]).key


def test_a_deep_workload_reaches_a_worker_whole():
    x = y = ms.placeholder(4)
    for _ in range(1500):
        y = ms.compute(4, lambda i, y=y: y[i] + 1)
    workload = ms.Workload([x], [y])
    assert pickle.loads(pickle.dumps(workload)).key == workload.key


def test_a_workload_can_be_pickled_while_another_thread_analyses_it():
    class Interrupted(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, Axis):  # in the middle of a stage
                ms.sketches(workload, "sm_90")
            return NotImplemented

    workload, file = ms.workload("gemm", m=8, n=8, k=8), io.BytesIO()
    Interrupted(file).dump(workload)
    assert pickle.loads(file.getvalue()).key == workload.key
