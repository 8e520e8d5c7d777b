"""When a search ends, on a simulated device."""

import threading
import time

import pytest

import metasched as ms
from metasched.api.request import Request, first_pick
from metasched.api.vendor_candidates import vendor_candidates
from metasched.cost_model import XGBoostModel
from metasched.search.budget import Budget
from metasched.space.generator import library_sketches
from tests.cost_model.test_model import plans
from tests.simulation import CARD, WORKLOAD, EchoBuilder, Lab, Steady, make_task, run


def test_only_a_search_with_no_budget_of_the_user_settles():
    assert Request().budget(3) == Budget(60, None, may_settle=True)
    assert not Request(seconds=5).budget().may_settle and not Request(trials=500).budget().may_settle


@pytest.mark.parametrize(
    ("floor_us", "may_settle", "reason", "trials"),
    [
        (99, True, "the best is at the hardware's floor", range(33, 160)),
        (50, True, "the best has stopped improving", range(161, 400)),
        (150, True, "the best has stopped improving", range(161, 400)),
        (99, False, "the trials are spent", [400]),
    ],
)
def test_it_settles_at_the_floor_or_once_nothing_is_gained(floor_us, may_settle, reason, trials):
    run([task := make_task(floor_us=floor_us)], 400, Steady, may_settle=may_settle)
    assert task.progress.stopped_because == reason and task.progress.trials in trials and task.race


@pytest.mark.parametrize(("gain", "every"), [(0.95, 100), (0.999, 1)])
def test_it_goes_on_while_the_best_improves(gain, every):
    lab = Lab(lambda number: 1000 * gain ** (number // every))
    run([task := make_task()], 400, lab, may_settle=True)
    assert task.progress.stopped_because == "the trials are spent"


def test_it_settles_only_once_a_slow_library_is_timed():
    class SlowLibrary(EchoBuilder):
        def build(self, workload, target, recipe):
            while recipe.origin == "cutlass" and task.standings.stale < 40 and not task.progress.stopped_because:
                time.sleep(0.01)
            return super().build(workload, target, recipe)

    class FastLibrary(Steady):
        def measure(self, binary, best_us):
            time.sleep(0.01)  # so that measurements queue up
            return 50.0 if "offload" in binary.source.text else 100.0

    gemm = ms.workload("gemm", m=1024, n=1024, k=1024, dtype="float16")
    call, *_ = vendor_candidates(library_sketches(gemm, CARD, "cutlass"), CARD)
    task = make_task(gemm, floor_us=99, vendor_candidates=[call.trace])
    run([task], 400, FastLibrary, builder=SlowLibrary, may_settle=True)
    assert task.finalists[0].trace.origin == "cutlass" and task.progress.trials < 400


def test_a_generated_candidate_is_measured_however_soon_a_library_is():
    library_is_timed = threading.Event()

    class SlowGenerated(EchoBuilder):
        def build(self, workload, target, recipe):
            assert recipe.origin == "cublas" or library_is_timed.wait(60)
            return super().build(workload, target, recipe)

    def run_out_of_time():
        if task.progress.seconds > 1000:  # the search has seen that, and goes on
            library_is_timed.set()
        elif task.finalists:
            task.progress.started -= 1000

    gemm = ms.workload("gemm", m=256, n=256, k=256, dtype="float16")
    task = make_task(
        gemm, vendor_candidates=[call.trace for call in vendor_candidates(library_sketches(gemm, CARD, "cublas"), CARD)]
    )
    run([task], None, Steady, seconds=1000, builder=SlowGenerated, report=run_out_of_time)
    assert {each.trace.origin for each in task.standings.champions} == {"generated", "cublas"}


def test_a_first_pick_is_better_than_the_best_of_many_draws():
    first_pick(WORKLOAD, CARD, 0).apply(schedule := ms.Schedule(WORKLOAD))
    model = XGBoostModel(CARD)
    assert model.predict([schedule.plan(CARD)])[0] < min(model.predict(plans(WORKLOAD, CARD, 200)))


def test_no_trials_build_and_check_the_predicted_best_alone():
    run([make_task(evolve=True)], 0, lab := Lab())
    (text,), model = lab.measured, XGBoostModel(CARD)
    ms.Trace.from_json(text).apply(schedule := ms.Schedule(WORKLOAD))
    assert model.predict([schedule.plan(CARD)])[0] < min(model.predict(plans(WORKLOAD, CARD, 200)))
