import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

from metasched.pytorch.plans import Plan  # noqa: E402
from metasched.pytorch.training import losses  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, with_gradients, with_saved  # noqa: E402

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]
ROWS, WIDTH = 24, 8


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(losses, "LEAST_CLASSES", 100)
    monkeypatch.setattr(losses, "PART_ELEMENTS", ROWS * 128)


def layer(classes, dtype=torch.float32):
    shapes = (2, ROWS // 2, WIDTH), (classes, WIDTH), (classes,)
    target = torch.randint(classes, (ROWS,)).index_fill(0, torch.tensor([2, 7]), -100)
    return [*(torch.randn(shape).to(dtype).requires_grad_() for shape in shapes), target]


@pytest.mark.parametrize(("classes", "reduction"), [(384, "mean"), (333, "none"), (200, "sum")])
def test_the_logits_of_a_linear_layer_are_never_held(classes, reduction):
    def function(x, weight, bias, target):
        return F.cross_entropy(F.linear(x, weight, bias).view(-1, classes), target, shares, reduction=reduction)

    inputs, shares = layer(classes), torch.rand(classes) if classes == 333 else None
    ours, reports = compiled(function)
    found, saved = with_saved(ours, inputs)
    assert_agree(found, with_gradients(function, inputs, []))
    assert not reports[0].left and not reports[1].left
    made = [x for kernel, _ in reports[1].taken for x in kernel.workload.outputs]
    assert max(x.numel() for x in saved) < ROWS * classes > max(x.size for x in made)


def test_each_part_of_their_gradient_is_used_before_the_next_is_made(monkeypatch):
    def noting(plan, inputs, call=Plan.__call__):
        arenas.append(plan.arena.nbytes)
        return call(plan, inputs)

    monkeypatch.setattr(Plan, "__call__", noting)
    ours, _ = compiled(lambda x, weight, target: F.cross_entropy(F.linear(x, weight).flatten(0, 1), target))
    (*floats, _, target), arenas = layer(1024), []
    with_gradients(ours, [*floats, target], [])
    loss = ours(*floats, target)
    arenas.clear()
    loss.backward()
    assert max(arenas) < ROWS * 1024 * loss.itemsize


def test_in_half_precision_it_is_no_further_off_than_eager():
    def function(x, weight, target):
        return F.cross_entropy((x @ weight.T).float().view(-1, 384), target)

    *floats, _, target = layer(384, torch.bfloat16)
    exact = with_gradients(function, [*(x.detach().float().requires_grad_() for x in floats), target], [])
    ours, eager = (with_gradients(each, [*floats, target], []) for each in (compiled(function)[0], function))
    assert all((a - c).norm() <= (b - c).norm() for a, b, c in zip(ours, eager, exact, strict=True))


def test_logits_that_others_read_are_saved_in_their_own_dtype():
    def function(x, weight, bias, target):
        logits = (F.linear(x, weight, bias).view(-1, 384) / 3).float()
        return F.cross_entropy(logits, target) + logits.mean()

    inputs = layer(384, torch.bfloat16)
    found, saved = with_saved(compiled(function)[0], inputs)
    assert_agree(found, with_gradients(function, inputs, []), 1e-2)
    assert [x.dtype for x in saved if x.numel() == ROWS * 384] == [torch.bfloat16]


@pytest.mark.parametrize("classes", [120, 384])
def test_targets_that_are_all_ignored_or_out_of_range(classes):
    ours, _ = compiled(lambda x, weight, bias, target: F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), target))
    *floats, target = layer(classes)
    loss, *gradients = with_gradients(ours, [*floats, torch.full_like(target, -100)], [])
    assert loss.isnan() and not any(x.any() for x in gradients)
    for bad in -1, classes:
        with pytest.raises(IndexError):
            ours(*floats, target.index_fill(0, torch.tensor(0), bad))
