"""Writes to inputs give what eager's do, and a scatter into one copies nothing."""

import pytest

torch = pytest.importorskip("torch")
from metasched.pytorch.mutations import _copy_rows  # noqa: E402
from tests.pytorch.support import assert_agree, compiled  # noqa: E402

pytestmark = pytest.mark.usefixtures("untuned")
PLACES = torch.tensor([3, 1])


def appended(cache, other, new):
    return cache.index_copy_(0, PLACES, new * 2).sum(0)


def read_before(cache, other, new):
    old = cache.clone()
    cache.index_copy_(0, PLACES, new)
    return old @ other.T + cache[:, :1]


def from_itself(cache, other, new):
    cache.index_add_(0, PLACES, cache[:2].clone())
    return cache * 2


def returned(cache, other, new):
    cache.copy_(updated := cache.index_copy(0, PLACES, new))
    return updated


def swapped(cache, other, new):
    old = cache.clone()
    cache.copy_(other)
    other.copy_(old)
    return cache - other


def counted(cache, other, new):
    cache.add_(other)
    other.mul_(cache)
    return cache + other


@pytest.mark.parametrize(
    ("function", "copies"),
    [(appended, 0), (read_before, 1), (from_itself, None), (returned, 1), (swapped, 0), (counted, None)],
)
def test_inputs_and_results_are_eagers(function, copies):
    inputs = torch.randn(4, 3), torch.randn(4, 3), torch.randn(2, 3)
    theirs, (ours, _) = [x.clone() for x in inputs], compiled(function)
    for _ in range(2):
        assert_agree([found := ours(*inputs), *inputs], [function(*theirs), *theirs])
        assert found.data_ptr() != inputs[0].data_ptr()
    with torch.profiler.profile() as profile:
        ours(*inputs)
    names = [event.name for event in profile.events() if not (event.cpu_parent and "aten::" in event.cpu_parent.name)]
    assert copies is None or names.count("aten::copy_") == copies
    assert ("aten::_foreach_copy_" in names) == (function in (swapped, counted))


@pytest.mark.parametrize("write", [torch.Tensor.add_, lambda state, rows: state.index_copy_(0, PLACES, rows)])
def test_a_bad_index_raises_before_an_input_is_written(write):
    ours, _ = compiled(lambda state, table, ids: write(state, table[ids]).sum())
    table = torch.randn(5, 3)
    ours(state := torch.zeros(2 if write is torch.Tensor.add_ else 4, 3), table, torch.tensor([0, 1]))
    before = state.clone()
    with pytest.raises(IndexError):
        ours(state, table, torch.tensor([2, 5]))
    assert torch.equal(state, before)


@pytest.mark.parametrize(
    ("width", "offset", "dim", "is_wide"), [(16, 0, 1, True), (16, 1, 1, False), (12, 0, -2, False), (16, 0, -1, False)]
)
def test_whole_aligned_rows_are_scattered_as_wide_elements_with_their_bits_unchanged(width, offset, dim, is_wide):
    def bits(*shape):  # NaNs among them
        return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16).view(torch.bfloat16)

    ours, _ = compiled(lambda cache, rows: cache.index_copy_(dim, PLACES, rows).float().isnan())
    cache, shape = bits(3 * 4 * width + offset)[offset:].view(3, 4, width), [3, 4, width]
    shape[dim] = len(PLACES)
    ours(cache, bits(*shape))
    expected = cache.clone().index_copy_(dim, PLACES, rows := bits(*shape))
    with torch.profiler.profile(record_shapes=True) as profile:
        ours(cache, rows)
    assert torch.equal(cache.view(torch.int16), expected.view(torch.int16))
    (scatter,) = (event for event in profile.events() if event.name == "aten::index_copy_")
    assert scatter.input_shapes[0][-1] == (width // 8 if is_wide else width)


def test_a_wide_scatter_tells_autograd_by_itself():
    cache = torch.zeros(4, 8)
    loss = (torch.ones(8, requires_grad=True) * cache).sum()
    with torch.inference_mode():
        _copy_rows(cache, 0, PLACES, torch.ones(2, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_each_dtype_is_copied_back_by_one_call():
    ours, _ = compiled(lambda *tensors: sum(x.add_(1) for x in tensors))
    ours(*(inputs := [torch.zeros(3, dtype=dtype) for dtype in [torch.float32, torch.int64] * 2]))
    with torch.profiler.profile() as profile:
        ours(*inputs)
    assert [event.name for event in profile.events()].count("aten::_foreach_copy_") == 2
    assert all((x == 2).all() for x in inputs)
