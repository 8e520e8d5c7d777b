"""Library candidates in a search, on a simulated farm."""

import threading
from functools import partial

import pytest

import metasched as ms
from metasched.api.request import Request
from metasched.codegen.source import Binary, Launch, Source
from metasched.database import Database
from metasched.runners import Equipment, LocalFarm
from metasched.search.interfaces import Failure, FailureKind, Runner
from tests.simulation import CARD
from tests.support import stored

GEMM = ms.workload("gemm", m=256, n=256, k=256, dtype="float16", epilogue="bias")
TIMES = {"generated": 20.0, "cutlass": 10.0, "cublas": 90.0}


class Builder:
    def __init__(self, cutlass):
        self.cutlass, self.closed = cutlass, threading.Event()

    def build(self, workload, target, recipe):
        if recipe.origin == "cutlass" and (failure := self.cutlass(self)):
            return failure
        launch = Launch("gemm", (), library=recipe.origin.replace("generated", ""))
        return Binary(
            recipe if isinstance(recipe, Source) else Source(target.arch, recipe.to_json(), (launch,), ()), b""
        )

    def close(self):
        self.closed.set()


def never_ready(builder):
    builder.closed.wait()
    return Failure(FailureKind.INTERRUPTED)


@pytest.fixture
def tune(db, monkeypatch):
    def run(cutlass=lambda builder: None, times=TIMES, workload=GEMM, **options):
        class ByOrigin(Runner):
            def measure(self, binary, best_us):
                return times[binary.source.origin]

        equipment = Equipment(lambda *_: ByOrigin(), partial(Builder, cutlass))
        monkeypatch.setattr(Request, "make_farm", lambda _: LocalFarm(CARD, equipment=equipment))
        return ms.tune(workload, db=db, strategy="random", **options)

    monkeypatch.setattr("metasched.api.tuning.resolve_target", lambda *_, **__: CARD)
    return run


def test_every_origin_competes_and_is_stored_resumed_and_loaded(tune, db):
    kernel = tune(trials=60)
    assert (kernel.origin, kernel.best_us, kernel.not_ready) == ("cutlass", TIMES, ())
    assert [stored(db, "origin").count(origin) for origin in TIMES] == [56, 3, 1]
    assert tune(trials=60).best_us == ms.load(GEMM, db=db).best_us == TIMES and len(stored(db)) == 60
    assert tune(trials=61, origins=["generated", "cublas"]).origin == "generated"
    assert ms.load(GEMM, db=db, origins=["cublas"]).trace.origin == "cublas"


def test_a_library_alone_is_waited_for_and_keeps_to_the_trials(tune, db):
    assert tune(trials=2, origins=["cutlass"]).best_us == {"cutlass": 10}
    assert stored(db, "origin") == ["cutlass"] * 2
    tune(seconds=1000, origins=["cutlass"])
    assert stored(db, "origin") == ["cutlass"] * 3
    with pytest.raises(ms.DatabaseError, match="has no generated kernel"):
        ms.load(GEMM, db=db, origins=["generated"])


@pytest.mark.parametrize("budget", [{"trials": 20}, {"seconds": 0.5}], ids=str)
def test_the_budget_holds_while_cutlass_builds(tune, db, budget):
    kernel = tune(never_ready, **budget)
    assert (kernel.origin, kernel.not_ready) == ("generated", ("cutlass",)) and "cutlass" not in stored(db, "origin")


def test_a_tiny_space_ends_without_waiting_for_cutlass(tune):
    tiny = ms.workload("gemm", m=1, n=1, k=1, dtype="float16")
    assert tune(never_ready, workload=tiny, trials=10**6).not_ready == ("cutlass",)


def test_a_stored_winner_that_is_not_ready_is_kept(tune, db):
    tune(trials=60)
    assert tune(never_ready, trials=60).not_ready == ("cutlass",)
    with Database(db) as database:
        assert database.winner(GEMM, CARD).origin == "cutlass"


def test_without_its_toolchain_one_line_says_so_and_nothing_is_marked(tune, db):
    def unavailable(builder):
        return Failure(FailureKind.UNAVAILABLE, "CUTLASS needs nvcc")

    with pytest.warns(ms.TuningWarning, match="CUTLASS needs nvcc. Tuning goes on") as caught:
        assert tune(unavailable, trials=30).not_ready == ()
    assert len(caught) == 1 and "cutlass" not in stored(db, "origin")
    with pytest.warns(ms.TuningWarning), pytest.raises(ms.TuningError, match=r"no correct kernel.*needs nvcc"):
        tune(unavailable, trials=1, origins=["cutlass"])


def test_a_library_with_a_wrong_result_does_not_win(tune, db):
    with pytest.warns(ms.TuningWarning, match=r"compiler fault: a candidate \(cutlass\).*drops the bias"):
        kernel = tune(times=TIMES | {"cutlass": Failure(FailureKind.WRONG, "it drops the bias")}, trials=60)
    assert kernel.best_us == {"generated": 20, "cublas": 90} == ms.load(GEMM, db=db).best_us


def test_a_space_of_ones_own_is_searched_alone(tune):
    assert tune(trials=8, rules="classic").best_us == {"generated": 20}


def test_a_workload_that_no_library_takes_spoils_no_other(tune, db):
    tune(trials=1)
    with pytest.warns(ms.TuningWarning, match="cutlass cannot compute softmax"):
        kernels = ms.tune_all([GEMM, ms.workload("softmax", m=8, n=8)], db=db, trials=2, origins=["cutlass"])
    assert (kernels[0].origin, kernels[1]) == ("cutlass", None)


def test_a_library_that_cannot_compete_says_why():
    with pytest.raises(ms.ArgumentError, match="not among the origins"):
        Request(rules="cublas", origins=["generated"]).make_space(GEMM, CARD)
    with pytest.raises(ms.TuningError, match=r"cutlass cannot compute .* float32 only with math=tf32"):
        Request(origins=["cutlass"]).make_space(ms.workload("GMM:0"), CARD)
