"""With no options, the graphs of a model share one budget."""

import threading
from itertools import pairwise
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
from torch._dynamo import graph_break  # noqa: E402
from torch._inductor import list_mode_options  # noqa: E402

import metasched as ms  # noqa: E402
from metasched.api.request import Request  # noqa: E402
from metasched.pytorch import budget, compiler, progress  # noqa: E402
from metasched.search.progress import Progress  # noqa: E402
from tests.database.test_exchange import DATA  # noqa: E402
from tests.pytorch.support import assert_agree, with_gradients  # noqa: E402
from tests.support import stored  # noqa: E402


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def budgets(untuned, monkeypatch):
    """The budget of each search. By the clock that models read, each takes all of it."""
    found, search = [], compiler.search_all

    def recorded(workloads, counts, request, report):
        found.append(request.budget(len(workloads)))
        return search(workloads, counts, request, report)

    monkeypatch.setattr(compiler, "search_all", recorded)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: sum(each.seconds or 0 for each in found)))
    return found


def products(x, *weights):
    for weight in weights:
        x = x @ weight
    return x


def chain(*widths):
    return [torch.randn(shape) for shape in pairwise(widths)]


def broken_twice(x, first, second, third):
    x = products(x, *first)
    graph_break()
    x = products(x, *second)
    graph_break()
    return products(x, *third)


def test_a_model_of_one_graph_has_it_all_with_its_backward_graph_and_so_has_the_next(budgets):
    for width in 4, 6:
        model = torch.nn.Linear(width, 3)
        with_gradients(
            torch.compile(model, backend="metasched", dynamic=False), [torch.randn(2, width)], [model.weight]
        )
    assert budgets == [(20, None, True)] * 2


def test_a_small_first_graph_leaves_most_to_a_large_one_and_that_some_to_the_last(budgets):
    weights = chain(2, 3), chain(3, *range(300, 307)), chain(306, 330)  # too wide to be fused
    torch.compile(broken_twice, backend="metasched")(torch.randn(4, 2), *weights)
    small, large, last = (each.seconds for each in budgets)
    assert 1 < small < 3 and large > 10 and last > 0.5 and small + large + last <= 20


def test_the_graphs_of_a_loop_that_is_not_traced_share_it_too(budgets):
    def layers(x, weights):
        for weight in weights:
            x = products(x, weight)
            graph_break()
        return x

    torch.compile(layers, backend="metasched", dynamic=False)(torch.randn(4, 8), chain(*range(8, 14)))
    assert len(budgets) == 5 and all(each.seconds > 1 for each in budgets) and sum(x.seconds for x in budgets) <= 20


def test_each_recompile_gets_half_as_much_and_at_last_only_a_first_pick(budgets):
    ours = torch.compile(products, backend="metasched", dynamic=False)
    for rows in range(2, 9):
        ours(torch.randn(rows, 3), torch.randn(3, 2))
    assert [each[:2] for each in budgets] == [*((20 / 2**n, None) for n in range(6)), (None, 0)]


def test_a_budget_that_is_given_is_each_graphs_own(budgets):
    ours = torch.compile(broken_twice, backend="metasched", options={"seconds": 7})
    ours(torch.randn(4, 2), chain(2, 3), chain(3, 4), chain(4, 5))
    assert budgets == [(7, None, False)] * 3


@pytest.mark.parametrize("mode", list_mode_options())
def test_every_mode_is_accepted_and_autotuning_searches_longer(mode, budgets):
    inputs = chain(2, 3, 4)
    assert_agree(torch.compile(products, backend="metasched", mode=mode)(*inputs), products(*inputs))
    assert budgets[0].seconds == (120 if "autotune" in mode else 20)


def test_autotuning_goes_on_with_what_a_quick_search_stored_but_only_once(monkeypatch):
    search, seconds = compiler.search_all, []

    def short(workloads, counts, request, report):
        seconds.append(request.seconds)
        return search(workloads, counts, request._replace(trials=0), report)

    monkeypatch.setattr(compiler, "search_all", short)
    for mode in "default", "max-autotune", "default", "max-autotune":
        torch.compiler.reset()
        torch.compile(products, backend="metasched", mode=mode)(*chain(2, 3, 4))
    assert seconds == [20, 120]


def test_a_models_pieces_are_tuned_further_without_it(db):
    def twice(x):
        x = layer(layer(x))
        graph_break()
        return layer(x)

    def run():
        torch.compiler.reset()
        with torch.no_grad():
            torch.compile(twice, backend="metasched", options={"db": db, "trials": 0})(torch.randn(4, 16))

    layer = torch.nn.Linear(16, 16)
    run()
    workloads, counts = ms.load_workloads(db)
    assert counts == [3]
    before = len(stored(db))
    ms.tune_all(workloads, counts, target="cpu", trials=before + 1, db=db)
    assert len(stored(db)) == before + 1
    content = db.read_bytes()
    run()
    assert db.read_bytes() == content


def test_noting_uses_migrates_no_database(untuned, db):
    db.write_bytes(content := (DATA / "format-1.sqlite").read_bytes())
    torch.compile(products, backend="metasched", options={"db": db})(*chain(2, 3, 4))
    assert db.read_bytes() == content


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_while_the_search_is_silent(is_terminal, monkeypatch):
    shown, texts = threading.Event(), []

    def write(text):
        texts.append(text)
        if "1 of 2 kernels, 5 trials" in text:
            shown.set()

    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=write, flush=lambda: None, isatty=lambda: is_terminal))
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    monkeypatch.setattr("os.environ", {"TERM": "xterm"})
    with progress.shown_progress(2, Request("cpu", 20)) as report:
        report(None, [Progress(0, trials=5, best_us=1.0), Progress(0)])
        assert shown.wait(60)
    assert "tuning 2 workloads on cpu, for up to 20 s" in texts[0] and ("\x1b" in "".join(texts)) == is_terminal


def test_without_a_report_nothing_is_printed(untuned, capfd):
    torch.compile(products, backend="metasched", options={"report": None})(*chain(2, 3, 4))
    assert capfd.readouterr() == ("", "")
