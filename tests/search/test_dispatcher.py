"""How work is handed to machines that are slow, busy or failing. All of them are simulated."""

import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import pytest

import metasched as ms
from metasched.runners import Equipment, LocalFarm
from metasched.search import dispatcher, health
from metasched.search.interfaces import Failure, FailureKind, Machine
from tests.simulation import CARD, EchoBuilder, Lab, SimulatedRunner, Steady, make_task, run
from tests.support import CPU, stored, wait_for

LOST = Failure(FailureKind.LOST, "planted")


@pytest.fixture(autouse=True)
def short_rests(monkeypatch):
    monkeypatch.setattr(health, "_FIRST_REST_SECONDS", 0.01)


class TwoMachines(LocalFarm):
    """On the one called bad, each method in `faults` fails at once."""

    def __init__(self, faults):
        super().__init__(CARD, equipment=Equipment(SimulatedRunner, EchoBuilder))
        self._faults = faults

    def machines(self):
        return [Machine(name, 1, {name: name}, name=name) for name in ("bad", "good")]

    def build(self, machine, *args):
        return self._failed(machine, "build") or super().build(machine, *args)

    def call(self, station, method, *args):
        return self._failed(station, method) or super().call(next(iter(self.stations)), method, *args)

    def _failed(self, place, method):
        if place == "bad" and (fault := self._faults.get(method)):
            future = Future()
            future.set_exception(fault) if isinstance(fault, Exception) else future.set_result(fault)
            return future
        return None


def gemms(count):
    return [ms.workload("gemm", m=64 * (number + 1), n=64, k=64) for number in range(count)]


def test_a_slow_build_holds_up_nothing_else():
    class OneSlowBuild(EchoBuilder):
        def build(self, *args):
            if first.acquire(blocking=False):
                assert others_are_done.wait(60)
            return super().build(*args)

    first, others_are_done, task = threading.Lock(), threading.Event(), make_task()
    run([task], 40, builder=OneSlowBuild, report=lambda: task.progress.trials == 39 and others_are_done.set())
    assert (task.progress.trials, task.error) == (40, None)


def test_candidates_that_wait_for_a_device_are_measured_in_the_order_of_their_proposal():
    class FirstIsLast(EchoBuilder):
        def build(self, workload, target, recipe):
            if recipe.to_json() == proposed[0]:
                wait_for(lambda: len(built) == 5)
            built.append(recipe.to_json())
            return super().build(workload, target, recipe)

    def slow_to_start(*args):
        wait_for(lambda: len(built) == 6 and len(task.jobs.dispatcher._runs) == 6)
        return lab(*args)

    built, lab, task = [], Lab(), make_task()
    proposed = [candidate.trace.to_json() for candidate in make_task().space.strategy.propose(6)]
    run([task], 6, runner=slow_to_start, builder=FirstIsLast)
    assert built[-1] == proposed[0] and lab.measured == proposed


def test_a_cpu_does_nothing_else_while_it_times():
    busy, overlaps = Counter(), []

    @contextmanager
    def doing(what):
        busy[what] += 1
        overlaps.append(set(+busy))
        time.sleep(0.003)
        yield
        busy[what] -= 1

    class Builder(EchoBuilder):
        def build(self, *args):
            with doing(threading.current_thread()):
                return super().build(*args)

    class Runner(SimulatedRunner):
        def measure(self, *_):
            with doing("timing"):
                return 1.0

    task = make_task(target=CPU)
    task.space.strategy.propose = doing("thinking")(task.space.strategy.propose)
    run([task], 60, Runner, builder=Builder)
    assert [each for each in overlaps if "timing" in each] == [{"timing"}] * (60 + len(task.race.latencies))


def test_the_race_is_run_if_a_search_ends_while_it_waits_for_a_cpu_to_stop_timing(monkeypatch):
    def is_refused_until_the_end(self):
        is_quiet = ask(self)
        if task.finalists:
            task.progress.stopped_because = "the time is spent"
        return is_quiet and not task.finalists

    ask, task = dispatcher.Dispatcher.is_quiet_for_driver, make_task(target=CPU)
    monkeypatch.setattr(dispatcher.Dispatcher, "is_quiet_for_driver", is_refused_until_the_end)
    tuning = threading.Thread(target=run, args=([task], 1000, Steady), daemon=True)
    tuning.start()
    tuning.join(60)
    assert task.race and task.progress.stopped_because == "the time is spent"


def test_what_a_machine_loses_is_tried_again(db):
    lab, task = Lab(fault=lambda number: LOST if number in (2, 3, 9) else None), make_task()
    run([task], 12, lab, db)
    assert len(lab.measured) == 15 and len(set(stored(db))) == 12 and not task.progress.failures


def test_a_candidate_that_is_lost_every_time_gets_no_bad_mark(db):
    lab = Lab(fault=lambda _: LOST if lab.measured[-1] == lab.measured[0] else None)
    with pytest.warns(ms.TuningWarning, match="given up after several tries: planted"):
        run([make_task()], 8, lab, db)
    assert lab.measured.count(lab.measured[0]) == 4 and stored(db, "failure") == [None] * 8


@pytest.mark.filterwarnings("ignore:.* is left out for now")
@pytest.mark.parametrize("fault", [LOST, ms.TuningError("planted")], ids=["lost", "error"])
@pytest.mark.parametrize("method", ["build", "prepare", "measure"])
def test_a_bad_machine_costs_no_candidate_while_there_is_a_good_one(db, method, fault):
    run([task := make_task()], 40, db=db, farm=TwoMachines({method: fault}))
    assert stored(db, "failure") == [None] * 40 and not task.progress.failures and not task.error and task.race


def test_a_machine_that_keeps_failing_is_named():
    with pytest.warns(ms.TuningWarning, match="bad is left out for now: no compiler"):
        run([make_task()], 8, farm=TwoMachines({"build": ms.TargetError("no compiler")}))


def test_a_fault_that_passes_costs_nothing_but_time():
    class Late(SimulatedRunner):
        def prepare(self):
            return faults.pop() if faults else None

    faults = [LOST] * 5
    run([task := make_task()], 6, Late)
    assert task.progress.trials == 6 and not faults


def test_out_of_time_a_cpu_waits_for_no_straggling_build(monkeypatch):
    class Endless(EchoBuilder):
        def build(self, *args):
            assert not first.acquire(blocking=False) or closed.wait(60)
            return super().build(*args)

        def close(self):
            closed.set()

    monkeypatch.setattr(dispatcher, "_STRAGGLER_SECONDS", 0.1)
    first, closed = threading.Lock(), threading.Event()
    run([task := make_task(target=CPU)], None, Steady, seconds=0.3, builder=Endless)
    assert task.race and not task.error


def test_a_workload_whose_runner_never_fits_in_memory_fails_alone():
    class Cramped(SimulatedRunner):
        def prepare(self):
            return Failure(FailureKind.LOST, "out of memory") if self.workload is large.workload else None

    small, large = map(make_task, gemms(2))
    run([large, small], 6, Cramped)
    assert small.progress.trials == 6 and "keeps failing: out of memory" in str(large.why_nothing_works())


def test_more_workloads_than_fit_on_a_device_take_turns():
    alive, most = set(), []

    class Counting(SimulatedRunner):
        def prepare(self):
            alive.add(self)
            most.append(len(alive))

        def close(self):
            alive.discard(self)

    tasks = [make_task(workload, replace(CARD, memory_bytes=5 * 2**28)) for workload in gemms(6)]
    run(tasks, 12, Counting)
    assert [task.progress.trials for task in tasks] == [12] * 6 and all(task.race for task in tasks)
    assert max(most) <= 3 and not alive  # two have room, and one may be on its way out


def test_a_farm_that_stays_empty_ends_the_search_with_the_best_so_far(monkeypatch):
    def lose_all_machines():
        if task.finalists:
            monkeypatch.setattr(LocalFarm, "machines", lambda _: [])

    monkeypatch.setattr(dispatcher, "_PATIENCE_SECONDS", 0.3)
    with pytest.warns(ms.TuningWarning, match="best so far: no machine has been free to build"):
        run([task := make_task()], 1000, report=lose_all_machines)
    assert task.finalists


@pytest.mark.parametrize(("build_seconds", "run_seconds", "piles_up"), [(0.03, 0, True), (0, 0.03, False)])
def test_builds_go_on_while_a_station_is_stuck_if_it_can_catch_up(build_seconds, run_seconds, piles_up):
    built, ahead = [], []

    class Counting(EchoBuilder):
        def build(self, *args):
            time.sleep(build_seconds)
            built.append(None)
            return super().build(*args)

    def stuck_once(number):
        time.sleep(run_seconds)
        while number == 20 and ahead[-4:] != [len(built) - number] * 4:  # until nothing more is built
            ahead.append(len(built) - number)
            time.sleep(0.2)

    class TwoCores(LocalFarm):
        def machines(self):
            return [super().machines()[0]._replace(build_slots=2)]

    run([make_task()], 80, farm=TwoCores(CARD, equipment=Equipment(Lab(stuck_once), Counting)))
    assert (ahead[-1] > 20) is piles_up
