"""A piece is used only if it agrees with the calls that it replaces, and is not slower."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

import metasched as ms  # noqa: E402
from metasched.pytorch import trials  # noqa: E402
from metasched.pytorch.aten.interpreter import MEANINGS  # noqa: E402
from metasched.pytorch.trials import timed  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, steps  # noqa: E402

pytestmark = pytest.mark.usefixtures("untuned")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
aten = torch.ops.aten


@DEVICES
@pytest.mark.parametrize("first", [torch.randn, torch.zeros])
def test_a_wrong_translation_is_caught_even_by_a_warm_up_on_zeros(first, device, monkeypatch):
    monkeypatch.setitem(MEANINGS, aten.tanh.default, MEANINGS[aten.sin.default])
    ours, reports = compiled(lambda x: x.tanh() * 2)
    with pytest.warns(ms.TuningWarning, match="differ from PyTorch's"):
        ours(first(9, 7, device=device))
    assert_agree(ours(x := torch.randn(9, 7, device=device)), x.tanh() * 2)
    assert not reports[0].taken and reports[0].left == {"tanh": 1, "mul (its results differ from PyTorch's)": 1}


def test_a_kernel_that_is_more_exact_than_eager_is_kept():
    x = torch.randn(9, 7).bfloat16()
    ours, reports = compiled(lambda x: x + 1000 - 1000)
    assert_agree(ours(x), x, 1e-2)
    assert steps(reports) == ["add+sub"]


@DEVICES
@pytest.mark.filterwarnings("error::metasched.TuningWarning")
def test_so_is_one_with_casts_between_its_products(device):
    """Eager rounds these large scores by a hundredth."""
    q, k, v = (torch.randn(2, 200, 32, device=device).half() for _ in range(3))
    ours, reports = compiled(lambda q, k, v: (q @ k.mT).softmax(-1, torch.float32).half() @ v)
    assert_agree(ours(2 * q, k, v), ((2 * q.double() @ k.double().mT).softmax(-1) @ v.double()).half(), 1e-3)
    assert not reports[0].left


@pytest.mark.filterwarnings("error::metasched.TuningWarning")
@pytest.mark.parametrize("scale", [1, 1e12, 1e20])
def test_a_sum_that_is_only_rounding_is_kept(scale):
    x = torch.randn(64, 33) * scale
    ours, reports = compiled(lambda x: x.sum(1))
    assert ours(x - x.mean(1, keepdim=True)).abs().max() < 1e-4 * scale and steps(reports) == ["sum"]


@pytest.mark.filterwarnings("error::metasched.TuningWarning")
def test_so_are_a_few_rows_of_such_sums_among_far_smaller_ones():
    x = torch.randn(40, 30, 33)
    x[:4] *= 1e4
    ours, reports = compiled(lambda x: x.sum(2))
    assert ours(x - x.mean(2, keepdim=True)).abs().max() < 1 and steps(reports) == ["sum"]


@pytest.mark.parametrize("scale", [1e3, 1e4, 1e5, 1e7, 1e20])
def test_a_product_whose_results_are_as_large_as_a_masks_is_kept(scale):
    ours, reports = compiled(lambda x, weight: x @ weight)
    ours(torch.randn(16, 700) * scale, torch.randn(700, 250))
    assert steps(reports) == ["gemm"]


@pytest.mark.parametrize(("rows", "share", "varies"), [(9, 0.8, False), (90, 0.8, True), (90, 0.98, False)])
def test_a_small_mistake_is_caught_beside_a_mask(rows, share, varies, monkeypatch):
    monkeypatch.setitem(MEANINGS, aten.silu.default, MEANINGS[aten.hardswish.default])
    ours, _ = compiled(lambda x, mask: torch.where(mask, -1e30 * (x.abs() * varies + 1), F.silu(x)))
    with pytest.warns(ms.TuningWarning, match="differ from PyTorch's"):
        ours(torch.randn(rows, 7), torch.rand(rows, 7) < share)


def test_a_wrong_update_is_caught_however_little_of_its_input_it_changes(monkeypatch):
    monkeypatch.setitem(MEANINGS, aten.tanh.default, MEANINGS[aten.sin.default])
    ours, _ = compiled(lambda cache, place, row: cache.index_copy_(0, place, row.tanh()))
    with pytest.warns(ms.TuningWarning, match="tanh.*differ from PyTorch's"):
        ours(torch.randn(20000, 8), torch.tensor([5]), torch.randn(1, 8))


def test_a_trial_leaves_the_random_numbers_and_the_inputs_alone():
    x, (ours, _) = torch.ones(9, 7), compiled(lambda x: x.softmax(0))
    state = torch.get_rng_state()
    ours(x)
    assert torch.equal(state, torch.get_rng_state()) and (x == 1).all()


@pytest.mark.parametrize(("theirs_us", "is_kept"), [(500, False), (990, True)])
def test_a_slower_kernel_is_not_used(theirs_us, is_kept, calls, monkeypatch):
    def function(image, w):
        return F.conv2d(image, w).relu().mean(1)

    times = iter([1000, theirs_us, 1, 1])
    monkeypatch.setattr(trials, "timed", lambda *_: trials.Time(*[next(times)] * 2))
    (ours, reports), inputs = compiled(function), (torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3))
    for _ in range(2):
        assert_agree(ours(*inputs), function(*inputs))
    # The changes of layout that it needs lose with it.
    assert any(name.startswith(("conv2d", "copy")) for name in calls) == is_kept and "mean" in steps(reports)
    assert reports[0].left == ({} if is_kept else {"convolution (PyTorch is faster)": 1, "relu": 1})


def test_on_a_cpu_a_race_runs_the_kernels_as_a_run_does(monkeypatch):
    raced, seen = [], []
    monkeypatch.setattr(trials, "timed", lambda *given: raced.append(given) or trials.Time(1, 1))
    compiled(lambda cache, x: cache.add_(x))[0](cache := torch.zeros(5), torch.ones(5))
    monkeypatch.setattr(ms.Function, "_call", lambda *given: seen.append(given))
    (ours, inputs, _), _ = raced
    ours(*inputs)
    assert not seen and sorted(each.sum() for each in inputs) == [5, 5] and cache.sum() == 5


@DEVICES
def test_a_race_times_whole_calls_and_ends(device):
    x, made = torch.ones(64, device=device), []
    time = timed(lambda x: made.append(x + 1), [x], x.device)
    assert min(time) > 0 and 1 <= len(made) <= 25


def test_an_index_out_of_range_raises_as_in_eager():
    table, (ours, reports) = torch.randn(5, 4), compiled(lambda table, ids: F.embedding(ids, table) * 2)
    for ids in [0, 4], [0, 5], [1, 2], [-1, 2]:
        if all(0 <= each < 5 for each in ids):
            assert_agree(ours(table, torch.tensor(ids)), table[ids] * 2)
        else:
            with pytest.raises(IndexError):
                ours(table, torch.tensor(ids))
    assert steps(reports) == ["embedding+mul", "indices in range"]


def test_a_first_call_with_a_bad_index_decides_nothing(calls):
    table, (ours, _) = torch.randn(5, 4), compiled(lambda table, ids: table[ids])
    with pytest.raises(IndexError):
        ours(table, torch.tensor([-6, 0]))
    assert_agree(ours(table, ids := torch.tensor([-5, 4])), table[ids])
    assert calls
