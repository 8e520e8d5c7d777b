"""The search, on a simulated machine: nothing is compiled, and a time is a formula of the plan."""

import contextlib
import math
import signal
import threading
import time

import pytest

import metasched as ms
from metasched.codegen.source import Binary, Source
from metasched.cost_model import XGBoostModel
from metasched.database import Database
from metasched.search.interfaces import Failure, FailureKind, Race
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution, RandomSearch
from metasched.search.tuner import Budget, Progress, Tuner
from metasched.space.mutators import MUTATORS
from metasched.target import Target
from tests.support import AMPERE

WORKLOAD = ms.workload("GMM:2")


def simulated_us(plan):
    """An optimum that the first-principles estimate knows nothing of."""
    (kernel,) = plan
    misses = (
        kernel.launch.threads / 64,
        kernel.accumulators / 4,
        kernel.depth / 3,
        (kernel.operands[0].fills or 1) / 64,
    )
    return 10 * (1 + sum(abs(math.log2(miss)) for miss in misses))


class Machine:
    """A builder and a runner in one. `fault(number of the measurement)` may give a failure."""

    slots, shares_cores = 2, False

    def __init__(self, workload=WORKLOAD, fault=lambda number: None, race_fault=None):
        self.workload, self.fault, self.race_fault = workload, fault, race_fault
        self.measured, self.interrupted = [], threading.Event()

    def build(self, recipe):
        return Binary(recipe if isinstance(recipe, Source) else Source("sm_86", recipe.to_json(), (), ()), b"")

    def time(self, binary):
        ms.Trace.from_json(binary.source.text).apply(schedule := ms.Schedule(self.workload))
        return simulated_us(schedule.plan(AMPERE))

    def measure(self, binary, best_us):
        self.measured.append(binary.source.text)
        return self.fault(len(self.measured)) or self.time(binary)

    def race(self, binaries, best_us, seconds):
        return self.race_fault or Race([self.time(binary) for binary in binaries])

    def interrupt(self):
        self.interrupted.set()


def tune(
    machine,
    trials,
    db=None,
    seconds=None,
    evolve=False,
    target=AMPERE,
    rules="default",
    report=lambda _: None,
):
    sampler = Sampler(ms.sketches(machine.workload, target, rules), target, seed=0)
    strategy = Evolution(sampler, XGBoostModel(target), MUTATORS) if evolve else RandomSearch(sampler)
    progress, budget = Progress(time.monotonic()), Budget(seconds, trials)
    with Database(db) as database:
        best, _ = Tuner(machine.workload, sampler, strategy, machine, machine, database, budget, progress, report).run()
    return best, progress


def test_evolution_gets_closer_than_random_search_to_an_optimum_that_the_estimate_misses():
    def best_after_192_trials(make_strategy, seed):
        strategy, times = make_strategy(Sampler(ms.sketches(WORKLOAD, AMPERE), AMPERE, seed)), []
        for _ in range(12):
            for candidate in strategy.propose(16):
                times.append(simulated_us(candidate.plan))
                strategy.observe(candidate, times[-1])
        return min(times)

    def evolution(sampler):
        return Evolution(sampler, XGBoostModel(AMPERE), MUTATORS)

    evolved, random = ([best_after_192_trials(make, seed) for seed in range(5)] for make in (evolution, RandomSearch))
    assert min(evolved) == 10 and sum(evolved) < 0.9 * sum(random)


@pytest.mark.parametrize("evolve", [False, True])
def test_trials_are_a_total_and_nothing_is_measured_twice(db, evolve):
    machine = Machine()
    runs = [tune(machine, total, db, evolve=evolve) for total in (20, 50, 50, 0)]
    assert [progress.trials for _, progress in runs] == [20, 30, 0, 0]
    assert len(set(machine.measured)) == len(machine.measured) == 50
    assert runs[0][0].latency_us >= runs[1][0].latency_us == runs[3][0].latency_us


@pytest.mark.parametrize("evolve", [False, True])
def test_a_tiny_space_ends_at_once(evolve):
    _, progress = tune(Machine(ms.workload("gemm", m=1, n=1, k=1)), 1000, evolve=evolve)
    assert progress.stopped_because == "the space is exhausted" and progress.trials < 20


def test_a_limit_that_rejects_everything_is_named():
    cramped = Target("sm_86", cores=2, shared_bytes=8, threads_per_sm=1536)
    with pytest.raises(ms.TuningError, match=r"every candidate was rejected, for too much shared memory \(\d+\)"):
        tune(Machine(), 1000, target=cramped, rules="classic")


def test_a_wrong_result_never_wins_and_is_reported_as_a_compiler_fault(db):
    machine = Machine(fault=lambda number: Failure(FailureKind.WRONG, "planted") if number != 7 else None)
    with pytest.warns(ms.TuningWarning, match="compiler fault: .* wrong result.*planted"):
        best, progress = tune(machine, 12, db)
    assert best.binary.source.text == machine.measured[6] and progress.failures == {"wrong result": 11}
    with Database(db) as database:
        assert [record.failure for record in database.records(WORKLOAD, AMPERE)].count("wrong result") == 11


def test_if_everything_fails_the_search_gives_up_and_says_how():
    with pytest.raises(ms.TuningError, match=r"crash \(\d+\). The last was crash: planted"):
        tune(Machine(fault=lambda _: Failure(FailureKind.CRASH, "planted")), 10_000)


def test_time_runs_out_on_a_kernel_that_never_ends_and_the_best_so_far_is_returned():
    def hang(number):
        if number == 4:
            machine.interrupted.clear()
            assert machine.interrupted.wait(60)
            return Failure(FailureKind.INTERRUPTED)
        return None

    machine = Machine(fault=hang)
    best, progress = tune(machine, None, seconds=1)
    assert (progress.trials, progress.stopped_because, progress.failures) == (3, "the time is spent", {})
    assert best.binary.source.text in machine.measured[:3]


def test_a_finalist_that_fails_when_timed_again_is_replaced(db):
    timeout = Failure(FailureKind.TIMEOUT)
    machine = Machine(fault=lambda number: timeout if number == 11 else None, race_fault=timeout)
    best, _ = tune(machine, 10, db)
    guilty, innocent = machine.measured[10:]
    with Database(db) as database:
        assert database.winner(WORKLOAD, AMPERE).source.text == best.binary.source.text == innocent != guilty


def test_ctrl_c_returns_the_best_so_far_even_from_code_that_swallows_it(ctrl_c):
    def report(progress):
        if progress.trials >= 5:
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)

    best, progress = tune(Machine(), 1000, report=report)
    assert progress.stopped_because == "interrupted" and best.latency_us == progress.best_us


@pytest.mark.parametrize(("kind", "is_kept"), [(FailureKind.TIMEOUT, True), (FailureKind.CRASH, False)])
def test_a_stored_winner_is_withdrawn_for_a_fault_but_not_for_a_busy_machine(db, kind, is_kept):
    best, _ = tune(Machine(), 5, db)
    with pytest.raises(ms.TuningError, match=kind.value):
        tune(Machine(fault=lambda _: Failure(kind), race_fault=Failure(kind)), 5, db)
    with Database(db) as database:
        assert database.winner(WORKLOAD, AMPERE) == (best.winner if is_kept else None)


def test_ctrl_c_in_the_final_race_returns_the_best_so_far():
    def interrupt(*_):
        raise KeyboardInterrupt

    machine = Machine()
    machine.race = interrupt
    best, progress = tune(machine, 5)
    assert progress.stopped_because == "interrupted" and best.latency_us == progress.best_us
