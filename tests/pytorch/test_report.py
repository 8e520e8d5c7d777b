"""The times of a graph's pieces, and the page about them."""

import html
import re

import pytest

torch = pytest.importorskip("torch")
from metasched.pytorch import Report, trials  # noqa: E402
from tests.pytorch.support import compiled  # noqa: E402


def function(x, w):
    return ((x @ w).relu() @ w).relu().softmax(1).topk(2).values.int()


def rows_of(page):
    return [
        [html.unescape(x) for x in re.findall(r"<td>(.*?)</td>", row)] for row in re.findall(r"<tr>(<td.*?)</tr>", page)
    ]


def test_each_piece_stands_against_its_floor_and_pytorch(untuned, monkeypatch, tmp_path):
    times = iter([(50, 50), (400, 200), (900, 900), (30, 30)])  # ours and theirs: the product wins, the softmax loses
    monkeypatch.setattr(trials, "timed", lambda *_: trials.Time(*next(times)))
    for _ in range(2):  # the second has the graph from the cache
        torch.compiler.reset()
        ours, reports = compiled(function, db=tmp_path / "db")
        with torch.no_grad():
            ours(torch.randn(1, 300), torch.randn(300, 300))
        product, softmax = reports[0].pieces
        assert (product.uses, product.is_taken, softmax.is_taken, softmax.total_us) == (2, True, False, 30)
        assert 0 < product.floor_us < 10 and product[5:8] == (50, 200, 400)
    first, second, *left = rows_of(reports[0].write_html(tmp_path / "page.html").read_text())
    assert (first[3], first[-1], second[1], second[-1]) == ("93.8%", "0.03×", "2", "4.00×")
    assert left == [
        ["_softmax", "1", "PyTorch is faster"],
        ["topk", "1", "no piece takes it"],
        ["_to_copy", "1", "it casts to integers"],
    ]


def test_text_stays_text_and_an_empty_report_has_a_page(tmp_path):
    page = Report("forward", [], {"the whole graph (<script>alert(1)</script>)": 1}, 0).write_html(tmp_path / "page")
    assert "<script>" not in page.read_text() and "No piece was taken" in page.read_text()
    assert rows_of(page.read_text()) == [["the whole graph", "1", "<script>alert(1)</script>"]]
