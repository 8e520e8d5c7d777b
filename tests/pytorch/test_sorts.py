"""A sort of another's order is that one's ranks."""

import pytest

torch = pytest.importorskip("torch")

from metasched.pytorch import trials  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, steps  # noqa: E402

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]
# Of an order along the middle of three equal dimensions, with the number of sorts that remain.
CASES = {
    "the same dimension": (lambda order: order.argsort(-2), 1),
    "permuted": (lambda order: order.permute(1, 2, 0)[None].argsort(1), 1),
    "transposed": (lambda order: order.mT.argsort(), 1),
    "reshaped": (lambda order: order.view(2, 2, 4, 4).argsort(2), 1),
    "another dimension": (lambda order: order.argsort(stable=True, dim=2), 2),
    "transposed away": (lambda order: order.mT.argsort(stable=True, dim=1), 2),
    "reshaped across rows": (lambda order: order.view(2, 4, 8).argsort(stable=True, dim=1), 2),
    "part of each row": (lambda order: order[:, :3].argsort(1), 2),
    "descending": (lambda order: order.argsort(1, descending=True), 2),
    "with its values": (lambda order: torch.stack(order.sort(1)), 2),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_order_of_whole_rows_is_inverted(name):
    def function(x):
        return second(x.argsort(stable=True, dim=1))

    (second, sorts), x, (ours, reports) = CASES[name], torch.randint(3, (4, 4, 4)), compiled(function)
    assert_agree(ours(x), function(x), 0)
    assert sum("sort" in name for name in steps(reports)) == sorts and not reports[0].left


@pytest.mark.parametrize("is_slower", [False, True])
def test_inverses_share_no_memory_whoever_sorts(monkeypatch, is_slower):
    def function(x):
        values, order = x.sort(dim=0, descending=True, stable=True)
        return order.argsort(0), order.argsort(0), order.T.argsort().T.argsort(0), values.argsort(stable=True, dim=0)

    monkeypatch.setattr(trials.Trial, "lost", lambda *_: trials.SLOWER if is_slower else None)
    found = compiled(function)[0](x := torch.randint(4, (9, 2)))
    assert_agree(found, function(x), 0)
    assert len({each.data_ptr() for each in found}) == len(found)
