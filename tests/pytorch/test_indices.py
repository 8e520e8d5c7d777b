"""Indices that the graph makes are checked only if they might be out of range."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

from tests.pytorch.support import assert_agree, compiled, steps  # noqa: E402

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]
# Each makes indices of 12 rising scores, the greatest of which needs so many rows.
MAKERS = {
    "argsort": (lambda scores: scores.argsort(), 12),
    "topk": (lambda scores: scores.view(2, 6).topk(2).indices.flatten().int(), 6),
    "argmax": (lambda scores: scores.view(3, 4).argmax()[None], 12),
    "max": (lambda scores: scores.view(3, 4).max(0).indices, 3),
    "quotient": (lambda scores: scores.argsort() // 5, 3),
    "remainder": (lambda scores: (scores.argsort() - 20) % 7, 7),
    "arange": (lambda scores: torch.arange(2, 9)[scores.argsort() // 2 + 1], 9),
}


@pytest.mark.parametrize("name", MAKERS)
def test_they_are_checked_only_where_a_row_may_be_missing(name):
    def function(x, scores):
        return x[make(scores)] * 2

    (make, rows), scores, (ours, reports) = MAKERS[name], torch.arange(12.0), compiled(function, dynamic=False)
    assert_agree(ours(x := torch.randn(rows, 3), scores), function(x, scores))
    assert ("indices in range" in steps(reports)) == (name == "arange")  # for its own gather
    with pytest.raises(IndexError):
        ours(x[1:], scores)


def test_every_kind_of_lookup_goes_unchecked_at_any_size():
    def function(x):
        rows = x[:, :2].flatten().argsort() // 2
        wide = rows[:, None].expand(-1, 3)
        taken = F.embedding(rows, x) + x.index_select(0, rows) + x.gather(0, wide)
        return x.index_add(0, rows, taken), x.scatter_add(0, wide, taken), x.index_put([rows], taken, True)

    ours, reports = compiled(function)
    for count in 5, 9:
        torch._dynamo.mark_dynamic(x := torch.randn(count, 3), 0)
        assert_agree(ours(x), function(x))
    assert len(reports) == 1 and not any("indices in range" in name for name in steps(reports))


@pytest.mark.parametrize("stray", [lambda x: x // -2, lambda x: x % -5, lambda x: x.sort().values - 3])
def test_negative_indices_still_wrap(stray):
    def function(x):
        return x[stray(x.argsort())] * 2

    assert_agree(compiled(function)[0](x := torch.randn(12)), function(x))


def test_an_equal_lookup_with_given_indices_keeps_its_check():
    def function(x, given):
        return x[x.argsort()], x[given]

    with pytest.raises(IndexError):
        compiled(function)[0](torch.randn(3), torch.tensor([0, 1, 3]))
