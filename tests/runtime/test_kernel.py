import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.runtime.dynamic import DynamicKernel
from tests.support import CPU, valid_sample


def kernel_of(workload):
    schedule = valid_sample(ms.sketches(workload, CPU)[0], CPU)
    binary = compile_source(generate(schedule.program(), CPU))
    return ms.Kernel(workload, CPU, binary, schedule.trace, 1.0, "generated")


@pytest.fixture(scope="module")
def kernel():
    """(a @ b) @ b, which needs scratch memory."""
    a, b, r = ms.placeholder((257, 128), name="a"), ms.placeholder((128, 128), name="b"), ms.reduce_axis(128)
    once = ms.compute(a.shape, lambda i, j: ms.sum(a[i, r] * b[r, j], r))
    return kernel_of(ms.Workload([a, b], [ms.compute(a.shape, lambda i, j: ms.sum(once[i, r] * b[r, j], r), "c")]))


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


A, B = uniform(257, 128), uniform(128, 128, seed=1)


@pytest.mark.parametrize(
    "a",
    [
        A,
        uniform(128, 264)[:, :257].T,
        uniform(257 * 128 + 1)[1:].reshape(257, 128),
        np.frombuffer(b"\0" + A.tobytes(), np.float32, offset=1).reshape(257, 128),
        A[::-1],
        np.broadcast_to(A[0], A.shape),
    ],
    ids=["dense", "strides 1 and 264", "one element in", "one byte in", "reversed", "broadcast"],
)
def test_any_view_gives_the_right_result_and_is_not_written(kernel, a):
    before = a.copy()
    np.testing.assert_allclose(kernel(a, B), a @ B @ B, atol=1e-3)
    np.testing.assert_array_equal(a, before)


@pytest.mark.parametrize("order", ["C", "F"])
def test_out_is_filled_and_returned_whatever_it_held(kernel, order):
    out = np.full((257, 128), np.nan, np.float32, order=order)
    for _ in range(2):
        assert kernel(A, B, out=out) is out
        np.testing.assert_array_equal(out, kernel(A, B))


def test_inputs_may_alias(kernel):
    np.testing.assert_array_equal(kernel(A, A[:128]), kernel(A, A[:128].copy()))


def test_threads_do_not_share_scratch_memory(kernel):
    inputs = [uniform(257, 128, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda a: kernel(a, B), inputs))
    np.testing.assert_array_equal(results, [kernel(a, B) for a in inputs])


class Foreign:
    """An array of some other library."""

    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__, self.array = array.__dlpack__, lambda: (device, 0), array

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(array)


def test_a_dlpack_array_gives_one_of_its_own_kind(kernel):
    np.testing.assert_array_equal(kernel(Foreign(A), Foreign(B)).array, kernel(A, B))


def test_zeros_that_have_no_memory_are_zeros(kernel, torch):
    assert not kernel(torch._efficientzerotensor(A.shape), torch.from_numpy(B)).any()


def test_pytorch_tensors_give_a_tensor(kernel, torch):
    result = kernel(torch.from_numpy(A), torch.from_numpy(B.T.copy()).T)
    np.testing.assert_array_equal(result.numpy(), kernel(A, B))


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_what_has_been_called_can_be_copied(kernel, copied):
    rows = ms.workload("softmax", m=ms.Size("m", [4]), n=128)
    dynamic = DynamicKernel(rows, list(map(kernel_of, rows.instances)))
    for function, arrays in (kernel, (A, B)), (ms.build(kernel.workload, CPU), (A, B)), (dynamic, (A,)):
        expected = function(*arrays)
        np.testing.assert_array_equal(copied(function)(*arrays), expected)


def test_several_outputs_come_as_a_tuple():
    x, r = ms.placeholder(3), ms.reduce_axis(3)
    kernel = kernel_of(ms.Workload([x], [ms.compute(3, lambda i: -x[i]), ms.compute((), lambda: ms.sum(x[r], r))]))
    negated, total = kernel(np.float32([1, 2, 3]))
    assert (negated.tolist(), total.shape, total) == ([-1, -2, -3], (), 6)
    with pytest.raises(ms.ArgumentError, match="overlaps"):
        kernel(np.float32([1, 2, 3]), out=(negated, negated[1:2].reshape(())))


@pytest.mark.parametrize(
    ("arrays", "out", "message"),
    [
        ((A,), None, r"takes 2 input arrays \(a, b\), but got 1"),
        ((A.T, B), None, r"input a must have the shape \(257, 128\), not \(128, 257\)"),
        ((A, B.astype(float)), None, "input b must have the dtype float32, not float64"),
        ((A, B.astype(">f4")), None, "not byte-swapped float32"),
        ((A.tolist(), B), None, "input a is a list"),
        ((Foreign(A, device=8), B), None, "on a device that is neither"),
        ((A, B), B, "output c must have the shape"),
        ((A, B), A, "output c overlaps a"),
        ((A, B), A[::-1], "output c overlaps a"),
        ((A, B), np.broadcast_to(np.float32(0), A.shape), "read-only"),
        ((A, B), np.lib.stride_tricks.as_strided(A.copy(), A.shape, (0, 4)), "broadcast view"),
    ],
)
def test_wrong_arguments_are_named(kernel, arrays, out, message):
    with pytest.raises(ms.ArgumentError, match=message):
        kernel(*arrays, out=out)
