"""Calls of kernels whose outputs are written over inputs."""

import ctypes

import numpy as np
import pytest

import metasched as ms
from tests.export.support import run

pytestmark = pytest.mark.usefixtures("warm_workers")

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def appending(count=2):
    """Writes rows into a cache, and also gives the sums of the cache's new rows."""
    cache, rows = ms.placeholder((6, 4), name="cache"), ms.placeholder((count, 4), name="rows")
    places, r = ms.placeholder(count, "int32", "places", domain=6), ms.reduce_axis(4)
    new = ms.scatter(cache, rows.shape, lambda i, j: ((places[i], j), rows[i, j]))
    sums = ms.compute(6, lambda i: ms.sum(new[i, r], r), "sums")
    return ms.Workload([cache, places, rows], [sums, new], "append", updates={new: cache})


def arrays(count=2):
    """The inputs, and what the cache must become."""
    cache, places = np.arange(24, dtype="f").reshape(6, 4), np.int32([4, 1, 5][:count])
    (expected := cache.copy())[places] = rows = -np.arange(count * 4, dtype="f").reshape(count, 4)
    return [cache, places, rows], expected


@pytest.fixture(scope="module")
def kernel():
    return ms.tune(appending(), "cpu", trials=1, db=None)


@pytest.mark.parametrize("target", TARGETS)
def test_tuning_leaves_the_callers_arrays_and_a_saved_kernel_still_updates(target, tmp_path):
    inputs, expected = arrays()
    ms.tune(appending(), target, trials=2, db=None, inputs=inputs).save(tmp_path / "kernel")
    np.testing.assert_array_equal(inputs[0], arrays()[0][0])
    sums, new = ms.load(tmp_path / "kernel")(*inputs)
    assert new is inputs[0] and np.array_equal(new, expected) and np.array_equal(sums, expected.sum(1))


@pytest.mark.gpu
def test_so_do_later_calls_on_a_gpu(torch):
    kernel = ms.build(appending(), "cuda")
    for _ in range(3):
        inputs, expected = arrays()
        sums, new = kernel(*(inputs := [torch.from_numpy(x).cuda() for x in inputs]))
        assert new is inputs[0] and np.array_equal(new.cpu(), expected) and np.array_equal(sums.cpu(), expected.sum(1))


def test_it_is_built_for_a_gpu_without_tuning():
    assert "cache" in ms.build(appending(), "sm_90").source


def test_a_strided_view_is_updated(kernel):
    (cache, *rest), expected = arrays()
    wide = np.repeat(cache, 2, axis=1)
    kernel(wide[:, ::2], *rest)
    assert np.array_equal(wide[:, ::2], expected) and np.array_equal(wide[:, 1::2], cache)


def test_what_cannot_be_updated_is_named_and_stays(kernel):
    (cache, places, rows), _ = arrays()
    with pytest.raises(ms.ArgumentError, match="overlaps rows"):
        kernel(cache, places, cache[:2])
    with pytest.raises(ms.ArgumentError, match="updates an input, so out must have that"):
        kernel(cache, places, rows, out=(np.empty(6, "f"), cache.copy()))
    cache.flags.writeable = False
    with pytest.raises(ms.ArgumentError, match="read-only"):
        kernel(cache, places, rows)
    np.testing.assert_array_equal(cache, arrays()[0][0])


def test_any_number_of_rows_may_be_written():
    kernel = ms.tune(appending(ms.Size("n", [2])), "cpu", trials=1, db=None)
    for count in 0, 1, 3:
        inputs, expected = arrays(count)
        sums, new = kernel(*inputs)
        assert new is inputs[0] and np.array_equal(new, expected) and np.array_equal(sums, expected.sum(1))


def test_exported_c_takes_the_array_once(kernel, tmp_path):
    kernel.export(tmp_path, "append")
    assert "append(float* inout_cache, const int32_t* in_places" in (tmp_path / "append.h").read_text()
    run("cc", "-shared", "-fPIC", *sorted(tmp_path.glob("*.c")), "-lm", "-o", "libappend.so", folder=tmp_path)
    library, (inputs, expected) = ctypes.CDLL(str(tmp_path / "libappend.so")), arrays()
    sums, workspace = np.empty(6, "f"), np.empty(2**16, np.uint8)
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in (*inputs, sums)]
    assert library.append(*pointers, ctypes.c_void_p(-(-workspace.ctypes.data // 256) * 256)) == 0
    assert np.array_equal(inputs[0], expected) and np.array_equal(sums, expected.sum(1))


@pytest.mark.parametrize("is_operator", [False, True])
def test_pytorch_traces_the_update(kernel, torch, is_operator):
    from metasched.pytorch import register_operator

    call = register_operator(kernel, "tests::append") if is_operator else lambda *inputs: kernel(*inputs)[0]

    def step(cache, places, rows):
        before = cache + 0
        return call(cache, places, rows), before, cache + 0

    inputs, expected = arrays()
    sums, before, after = torch.compile(step, backend="aot_eager", fullgraph=True)(*map(torch.from_numpy, inputs))
    assert np.array_equal(before, arrays()[0][0]) and np.array_equal(sums, expected.sum(1))
    assert np.array_equal(after, expected) and np.array_equal(inputs[0], expected)
