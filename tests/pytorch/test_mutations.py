"""Writes to inputs give what eager's do, and a scatter into one copies nothing."""

from itertools import product

import pytest

torch = pytest.importorskip("torch")
import metasched as ms  # noqa: E402
from metasched.pytorch import trials  # noqa: E402
from tests.pytorch.support import assert_agree, compiled  # noqa: E402
from tests.random_lookups import assert_right_on_any_indices  # noqa: E402
from tests.support import HOPPER  # noqa: E402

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


def crossed(cache, other, new):
    total, difference = cache + other, other - cache
    cache.copy_(total)
    other.copy_(difference)
    return new * 2


def shifted(cache, other, new):
    cache.copy_(cache.roll(1, 0) + cache[2])
    other.copy_(new[0].half())
    return new * 2


@pytest.mark.parametrize(
    ("function", "copies"),
    [
        (appended, 0),
        (read_before, 0),
        (from_itself, 0),
        (returned, 0),
        (swapped, 0),
        (counted, 0),
        (crossed, 0),
        (shifted, 0),
    ],
)
def test_inputs_and_results_are_eagers(function, copies):
    inputs = torch.randn(4, 3), torch.randn(4, 3), torch.randn(2, 3)
    theirs, (ours, _) = [x.clone() for x in inputs], compiled(function)
    for _ in range(3):
        assert_agree([found := ours(*inputs), *inputs], [function(*theirs), *theirs])
        assert found.data_ptr() != inputs[0].data_ptr()
    with torch.profiler.profile() as profile:
        ours(*inputs)
    names = [event.name for event in profile.events() if not (event.cpu_parent and "aten::" in event.cpu_parent.name)]
    assert names.count("aten::copy_") == copies


@pytest.mark.parametrize("write", [torch.Tensor.add_, lambda state, rows: state.index_copy_(0, PLACES, rows)])
def test_a_bad_index_raises_before_an_input_is_written(write):
    ours, _ = compiled(lambda state, table, ids: write(state, table[ids]).sum())
    table = torch.randn(5, 3)
    ours(state := torch.zeros(2 if write is torch.Tensor.add_ else 4, 3), table, torch.tensor([0, 1]))
    before = state.clone()
    with pytest.raises(IndexError):
        ours(state, table, torch.tensor([2, 5]))
    assert torch.equal(state, before)


SCATTERS = {
    "index_copy": lambda cache, places, rows: cache.index_copy_(1, places, rows),
    "index_add": lambda cache, places, rows: cache.index_add_(1, places, rows, alpha=2),
    "index_put": lambda cache, places, rows: cache.permute(1, 0, 2).index_put((places - 4,), rows.transpose(0, 1)),
    "setitem": lambda cache, places, rows: cache.__setitem__((slice(None), places), rows),
    "accumulate": lambda cache, places, rows: cache.index_put_(
        (places[:, None] % 3, places), rows[:2], accumulate=True
    ),
    "scatter": lambda cache, places, rows: cache.scatter_(1, places[:, None].expand(rows.shape), rows),
    "scatter a number": lambda cache, places, rows: cache.scatter_(1, places.view(1, 2, 1), 0.5),
    "scatter_add": lambda cache, places, rows: cache.scatter_add_(2, rows.gt(0).long(), rows),
}


@pytest.mark.parametrize(("name", "batch"), [*product(["index_copy", "setitem", "scatter"], [1, 3]), ("index_add", 3)])
def test_one_token_touches_only_its_own_row_of_a_cache(name, batch):
    def step(*inputs):
        SCATTERS[name](*inputs)

    (ours, reports), cache, rows = compiled(step), torch.randn(batch, 50_000, 16), torch.randn(batch, 1, 16)
    theirs = cache.clone()
    ours(cache, PLACES[:1], rows), step(theirs, PLACES[:1], rows)
    assert_agree(cache, theirs)
    (workload,) = (kernel.workload for kernel, _ in reports[0].taken if kernel.workload.updates)
    schedule = ms.sketches(workload, HOPPER)[-1].sample(0)
    assert all(kernel.root.definition.points <= rows.numel() for kernel in schedule.kernels())
    assert_right_on_any_indices(schedule, HOPPER)


def test_floats_are_added_in_a_fixed_order_once_pytorch_asks_for_that():
    ours, reports = compiled(lambda x, rows: x.index_add(0, PLACES, rows))
    try:
        for is_deterministic in False, True:
            torch.use_deterministic_algorithms(is_deterministic)
            ours(torch.zeros(4, 8), torch.ones(2, 8))
            assert any("atomic" in kernel.workload.math for kernel, _ in reports[-1].taken) != is_deterministic
            assert reports[-1].taken
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_is_a_kernel_of_a_run_and_is_done_once(name, offset, calls):
    def step(cache, places, rows):
        before = cache.sum(1)
        result = SCATTERS[name](cache, places, rows.tanh())
        return before, (cache if result is None else result).sum((0, 1))

    (ours, reports), cache = compiled(step), torch.randn(3 * 4 * 16 + offset)[offset:].view(3, 4, 16)
    theirs = cache.clone()
    for _ in range(3):
        calls.clear()
        assert_agree(
            [*ours(cache, PLACES, rows := torch.randn(3, 2, 16)), cache], [*step(theirs, PLACES, rows), theirs]
        )
    updates = [kernel for kernel, _ in reports[0].taken if kernel.workload.updates]
    assert not reports[0].left and len(updates) == (name != "index_put")
    assert all(calls.count(kernel.workload.name) == 1 for kernel in updates)


def test_pytorch_reads_a_cache_only_after_its_update(monkeypatch):
    def step(cache, places, rows):
        cache.index_copy_(0, places, rows * 2)
        return cache[1:].topk(3, 0).values

    for is_slower in False, True:
        torch.compiler.reset()
        monkeypatch.setattr(trials.Trial, "lost", lambda *_, is_slower=is_slower: trials.SLOWER if is_slower else None)
        (ours, _), cache, theirs = compiled(step), torch.zeros(4, 3), torch.zeros(4, 3)
        for rows in torch.randn(3, 2, 3):
            assert_agree([ours(cache, PLACES, rows), cache], [step(theirs, PLACES, rows), theirs])


def test_a_scatter_passes_over_a_bad_index_and_then_raises():
    ours, _ = compiled(lambda cache, places, rows: cache.index_copy_(0, places, rows).sum())
    for _ in range(2):
        ours(cache := torch.zeros(4, 3), PLACES, torch.zeros(2, 3))
    with pytest.raises(IndexError):
        ours(cache, torch.tensor([4, 1]), torch.ones(2, 3))
    assert cache.sum(1).tolist() == [0, 3, 0, 0]


def test_an_update_tells_autograd():
    ours, _ = compiled(lambda cache, rows: cache.index_copy_(0, PLACES, rows).sum())
    for _ in range(3):
        loss = (torch.ones(8, requires_grad=True) * (cache := torch.zeros(4, 8))).sum()
        with torch.no_grad():
            ours(cache, torch.ones(2, 8))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_counters_are_updated_in_place_by_one_kernel_each(calls):
    def step(*tensors):
        return sum(x * 2 for x in tensors), [x.add_(1) is x for x in tensors]

    ours, reports = compiled(step)
    inputs = [torch.zeros(3, dtype=dtype) for dtype in [torch.float32, torch.int64] * 2]
    for count in range(3):
        calls.clear()
        assert ours(*inputs)[0].tolist() == [8 * count] * 3 and all((x == count + 1).all() for x in inputs)
    assert sum(name.startswith("add+copy") for name in calls) == 4 and not reports[0].left
