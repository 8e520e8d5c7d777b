"""The search for one workload, on a simulated machine."""

import contextlib
import signal
import threading

import pytest

import metasched as ms
from metasched.cost_model import XGBoostModel
from metasched.database import Database, Record
from metasched.hardware.target import Target
from metasched.search.interfaces import Failure, FailureKind
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution, RandomSearch
from metasched.space.mutators import MUTATORS
from tests.simulation import CARD, WORKLOAD, EchoBuilder, Lab, make_task, run, simulated_us
from tests.support import stored, wait_for


def tune(lab, trials, db=None, seconds=None, report=lambda _: None, **options):
    task = make_task(**options)
    run([task], trials, lab, db, seconds, report=lambda: report(task.progress))
    if not task.finalists:
        raise task.why_nothing_works()
    return task.finalists[0], task.progress


def test_evolution_gets_closer_than_random_search_to_an_optimum_that_the_estimate_misses():
    def best_after_192_trials(make_strategy, seed):
        strategy, times = make_strategy(Sampler(ms.sketches(WORKLOAD, CARD), CARD, seed)), []
        for _ in range(12):
            for candidate in strategy.propose(16):
                times.append(simulated_us(candidate.plan))
                strategy.observe(candidate, times[-1])
        return min(times)

    def evolution(sampler):
        model = XGBoostModel(CARD)
        wait_for(lambda: model.prepare_to_learn(192))  # or the batches would depend on when XGBoost has loaded
        return Evolution(sampler, model, MUTATORS)

    evolved, random = ([best_after_192_trials(make, seed) for seed in range(5)] for make in (evolution, RandomSearch))
    assert min(evolved) == 10 and sum(evolved) < 0.9 * sum(random)


@pytest.mark.parametrize("evolve", [False, True])
def test_trials_are_a_total_and_nothing_is_measured_twice(db, evolve):
    lab = Lab()
    runs = [tune(lab, total, db, evolve=evolve) for total in (20, 50, 50, 0)]
    assert [progress.trials for _, progress in runs] == [20, 30, 0, 0]
    assert len(set(lab.measured)) == len(lab.measured) == 50
    assert runs[0][0].latency_us >= runs[1][0].latency_us == runs[3][0].latency_us


@pytest.mark.parametrize("evolve", [False, True])
def test_a_tiny_space_ends_at_once(evolve):
    _, progress = tune(Lab(), 1000, workload=ms.workload("gemm", m=1, n=1, k=1), evolve=evolve)
    assert progress.stopped_because == "the space is exhausted" and progress.trials < 20


def test_a_limit_that_rejects_everything_is_named():
    cramped = Target("sm_86", cores=2, device="cramped card", shared_bytes=8, threads_per_sm=1536)
    with pytest.raises(ms.TuningError, match=r"every candidate was rejected, for too much shared memory \(\d+\)"):
        tune(Lab(), 1000, target=cramped, rules="classic")


def test_a_wrong_result_never_wins_and_is_reported_as_a_compiler_fault(db):
    lab = Lab(fault=lambda number: Failure(FailureKind.WRONG, "planted") if number != 7 else None)
    with pytest.warns(ms.TuningWarning, match="compiler fault: .* wrong result.*planted"):
        best, progress = tune(lab, 12, db)
    assert best.binary.source.text == lab.measured[6] and progress.failures == {"wrong result": 11}
    with Database(db) as database:
        assert [record.failure for record in database.records(WORKLOAD, CARD)].count("wrong result") == 11


def test_if_everything_fails_the_search_gives_up_and_says_how():
    with pytest.raises(ms.TuningError, match=r"crash \(\d+\). The last was crash: planted"):
        tune(Lab(fault=lambda _: Failure(FailureKind.CRASH, "planted")), 10_000)


def test_time_runs_out_on_a_kernel_that_never_ends_and_the_best_so_far_is_returned():
    def hang(number):
        if number >= 4:
            lab.interrupted.clear()
            assert lab.interrupted.wait(60)
            return Failure(FailureKind.INTERRUPTED)
        return None

    lab = Lab(fault=hang)
    best, progress = tune(lab, None, seconds=1)
    assert (progress.trials, progress.stopped_because, progress.failures) == (3, "the time is spent", {})
    assert best.binary.source.text in lab.measured[:3]


def test_a_finalist_that_fails_when_timed_again_is_replaced(db):
    timeout = Failure(FailureKind.TIMEOUT)
    lab = Lab(fault=lambda number: timeout if number == 11 else None, race_fault=lambda: timeout)
    best, _ = tune(lab, 10, db)
    guilty, innocent = lab.measured[10:]
    with Database(db) as database:
        assert database.winner(WORKLOAD, CARD).source.text == best.binary.source.text == innocent != guilty


def test_ctrl_c_returns_the_best_so_far_even_from_code_that_swallows_it(ctrl_c):
    def report(progress):
        if progress.trials >= 5:
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)

    best, progress = tune(Lab(), 1000, report=report)
    assert progress.stopped_because == "interrupted" and best.latency_us == progress.best_us


@pytest.mark.parametrize(("kind", "is_kept"), [(FailureKind.TIMEOUT, True), (FailureKind.CRASH, False)])
def test_a_stored_winner_is_withdrawn_for_a_fault_but_not_for_a_busy_machine(db, kind, is_kept):
    best, _ = tune(Lab(), 5, db)
    with pytest.raises(ms.TuningError, match=kind.value):
        tune(Lab(fault=lambda _: Failure(kind), race_fault=lambda: Failure(kind)), 5, db)
    with Database(db) as database:
        assert database.winner(WORKLOAD, CARD) == (best.winner if is_kept else None)


def test_if_the_stored_winner_crashes_the_next_best_takes_its_place(db):
    best, _ = tune(Lab(), 20, db)
    crash = Failure(FailureKind.CRASH)
    lab = Lab(lambda _: crash if lab.measured[-1] == best.binary.source.text else None, race_fault=lambda: crash)
    second, _ = tune(lab, 20, db)
    assert second.trace != best.trace and second.latency_us == sorted(filter(None, stored(db, "latency_us")))[1]


def test_a_stored_winner_outlasts_a_rebuild_that_times_out(db):
    class Busy(EchoBuilder):
        def build(self, workload, target, recipe):
            built = super().build(workload, target, recipe)
            return Failure(FailureKind.BUILD_TIMEOUT) if built == best.binary else built

    best, _ = tune(Lab(), 20, db)
    run([make_task()], 20, db=db, builder=Busy)
    with Database(db) as database:
        assert database.winner(WORKLOAD, CARD) == best.winner


def test_what_a_busy_database_refused_is_stored_at_the_end(db, monkeypatch):
    def refuse_once(database, *args):
        if len(lab.measured) > 3 and not refused:
            refused.append(True)
            raise ms.DatabaseError("database is locked")
        return add(database, *args)

    add, lab, refused = Database.add, Lab(), []
    monkeypatch.setattr(Database, "add", refuse_once)
    with pytest.warns(ms.TuningWarning, match="database is locked"):
        _, progress = tune(lab, 1000, db)
    assert progress.is_stored and len(stored(db)) == progress.trials > 3


def test_a_candidate_that_another_tuner_stores_meanwhile_counts_once(db):
    def store_it_first(number):
        with Database(db) as other:
            other.add(WORKLOAD, CARD, Record(ms.Trace.from_json(lab.measured[number - 1]), 50.0))

    lab = Lab(fault=store_it_first)
    _, progress = tune(lab, 30, db)
    assert len(stored(db)) == progress.earlier_trials + progress.trials >= 30


def test_ctrl_c_in_the_final_race_returns_the_best_so_far(ctrl_c):
    def press_and_hang():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert lab.interrupted.wait(60)

    lab = Lab(race_fault=press_and_hang)
    best, progress = tune(lab, 5)
    assert progress.stopped_because == "interrupted" and best.latency_us == progress.best_us
