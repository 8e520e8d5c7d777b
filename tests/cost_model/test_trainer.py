"""XGBoost's process, and the search's dealings with it."""

import gc
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import metasched as ms
from metasched.cost_model import XGBoostModel
from metasched.cost_model.trainer import Trainer
from metasched.cost_model.training import Kernels, Timings, boost
from metasched.runners.worker import Worker
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution
from tests.simulation import CARD, WORKLOAD, make_task, run, simulated_us
from tests.support import descendants, is_running, wait_for

ROWS = np.random.default_rng(0).random((40, 4), np.float32)
TIMINGS = Timings.of([(Kernels(ROWS, np.ones(40), np.arange(40)), 1 + ROWS[:, 2])])
PARAMETERS = {"colsample_bynode": 0.5, "seed": 3}


@pytest.fixture
def xgboost_of(tmp_path, monkeypatch):
    """Has new workers find a module of this text in the place of XGBoost."""
    trainer = Trainer()
    monkeypatch.setattr("metasched.cost_model.model.shared_trainer", lambda: trainer)
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "xgboost.py").write_text


def started(trainer):
    """Gives its process."""
    before = set(descendants(os.getpid()))
    wait_for(trainer.is_ready)
    (process,) = filter(is_running, set(descendants(os.getpid())) - before)
    return process


def test_it_grows_the_trees_of_this_process_whatever_befalls_its_own(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    trainer, expected = Trainer(), boost(TIMINGS, PARAMETERS, 5)
    os.kill(started(trainer), signal.SIGKILL)
    assert trainer.boost(TIMINGS, PARAMETERS, 5) == expected
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Worker, "_receive", interrupt)
        trainer.boost(TIMINGS, PARAMETERS, 1)
    assert trainer.boost(TIMINGS, PARAMETERS, 5) == expected


def test_its_process_ends_with_it():
    process = started(trainer := Trainer())
    del trainer
    gc.collect()
    assert not is_running(process)


def test_an_error_of_xgboost_is_ours():
    with pytest.raises(ms.TuningError, match=r"XGBoost failed.*max_depth"):
        Trainer().boost(TIMINGS, {"max_depth": "deep"}, 1)


def test_an_xgboost_that_does_not_load_is_named(xgboost_of):
    xgboost_of("raise OSError('libxgboost.so is gone')")
    model = XGBoostModel(CARD)
    with pytest.raises(ms.TuningError, match=r"libxgboost.so is gone.*pip uninstall -y xgboost xgboost-cpu"):
        wait_for(lambda: model.prepare_to_learn(100))


def test_a_search_does_not_wait_for_xgboost(xgboost_of):
    xgboost_of("import time; time.sleep(1000)")
    run([task := make_task(evolve=True)], 40)
    assert task.progress.trials == 40 and task.finalists


def test_no_trials_never_start_it(monkeypatch):
    monkeypatch.setattr("metasched.cost_model.model.shared_trainer", lambda: pytest.fail("it was started"))
    run([task := make_task(evolve=True)], 0)
    assert task.finalists


def test_times_that_came_while_it_loaded_are_learnt_once_it_has(monkeypatch):
    model = XGBoostModel(CARD)
    search = Evolution(Sampler(ms.sketches(WORKLOAD, CARD), CARD, 0), model, ms.extend.MUTATORS)
    batch = search.propose(16)
    plans = [candidate.plan for candidate in batch]
    guesses = model.predict(plans)
    for candidate in batch:
        search.observe(candidate, simulated_us(candidate.plan))
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "is_ready", lambda _: False)
        assert search.propose(1) and model.predict(plans) == guesses
    wait_for(lambda: model.prepare_to_learn(16))
    assert search.propose(1) and model.predict(plans) != guesses


def test_a_forked_child_trains_apart_and_the_parent_never_imports_xgboost():
    script = """
import os, sys
from metasched.cost_model.trainer import shared_trainer
trainer = shared_trainer()
version, worker = trainer.version(), trainer._worker
if not os.fork():
    sys.exit(shared_trainer() is trainer or shared_trainer().version() != version)
assert os.wait()[1] == 0
assert trainer.version() == version and trainer._worker is worker
assert not {"xgboost", "scipy"} & set(sys.modules)
print(worker._process.pid)
"""
    assert not is_running(int(subprocess.check_output([sys.executable, "-c", script])))
