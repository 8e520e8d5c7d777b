"""Whole searches with real compilers and kernels, in which things break: on this machine, and on a Ray cluster."""

import json
import os
import re
import signal
import subprocess
from collections import Counter
from contextlib import closing
from functools import partial

import pytest

import metasched as ms
from metasched.database import Database
from metasched.runners import Equipment, LocalBuilder, LocalFarm, LocalRunner, RayFarm
from tests.cluster import LoopbackCluster
from tests.sabotage import IN_COMPILER, IN_KERNEL, Saboteur
from tests.simulation import make_task, run
from tests.support import SCALE, command, descendants, is_running, stored, title, wait_for

SMALL = ("gemm", "m=48", "n=40", "k=24", "--target", "cpu", "--json")
WORKLOAD = ms.workload("gemm", m=48, n=40, k=24)
ON_CLUSTER = pytest.param("cluster", marks=pytest.mark.xdist_group("faults"))


@pytest.fixture(scope="module")
def saboteur(tmp_path_factory):
    return Saboteur(tmp_path_factory.mktemp("saboteur"))


@pytest.fixture(scope="module")
def cluster(saboteur):
    with closing(LoopbackCluster()) as cluster:
        cluster.add_node(cpus=2, CC=str(saboteur.compiler))
        yield cluster


@pytest.fixture(params=["processes", ON_CLUSTER])
def ray(request, saboteur, monkeypatch):
    """The value of the option `ray`."""
    monkeypatch.setenv("CC", str(saboteur.compiler))
    if request.param == "cluster":
        with request.getfixturevalue("cluster").joined() as address:
            yield address
    else:
        yield "local" if request.param == "private" else None


def start(db, ray, *options, **more):
    arguments = command("tune", *SMALL, "--db", db, *(["--ray", ray] if ray else []), *options)
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **more)


def result_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return json.loads(output)


def workers():
    """The processes below this one that build or measure, with their compilers."""
    return {each for each in descendants(os.getpid()) if re.search("metasched.runners.worker|^sleep", title(each))}


def test_a_candidate_is_blamed_for_its_own_faults_and_not_for_those_of_its_machine(ray, saboteur, db):
    before = workers()
    saboteur.order(*IN_COMPILER, *IN_KERNEL)
    equipment = Equipment(partial(LocalRunner, timeout=2), partial(LocalBuilder, timeout=6))
    farm = RayFarm(ray, "cpu", equipment=equipment) if ray else LocalFarm("cpu", equipment=equipment)
    run([task := make_task(WORKLOAD, farm.target)], 10, db=db, farm=farm)
    assert not saboteur.waiting
    expected = {"build error": 1, "build timeout": 1, "crash": 1, "timeout": 1}
    assert task.progress.failures == expected and Counter(stored(db, "failure")) == {None: 6, **expected}
    wait_for(lambda: workers() <= before)


def test_the_budget_holds_while_a_compile_never_ends(ray, saboteur, db):
    before = workers()
    ms.tune(WORKLOAD, "cpu", trials=1, db=db)
    farm = RayFarm(ray, "cpu") if ray else LocalFarm("cpu")
    task = make_task(WORKLOAD, farm.target)

    def sabotage_then_run_out_of_time():
        if task.finalists and not ordered:
            saboteur.order("compiler never ends")
            ordered.append(True)
        elif ordered and not saboteur.waiting:
            task.progress.started -= 1000

    ordered = []
    run([task], None, db=db, seconds=1000, farm=farm, report=sabotage_then_run_out_of_time)
    assert task.progress.stopped_because == "the time is spent" and task.race and not task.progress.failures
    wait_for(lambda: workers() <= before)


@pytest.mark.parametrize("ray", ["processes", "private", ON_CLUSTER], indirect=True)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_a_stopped_search_leaves_no_process_and_goes_on_from_where_it_was(ray, db, ctrl_c, how):
    before = workers()
    process = start(db, ray, "--trials", 500)
    wait_for(lambda: len(stored(db)) >= 4)
    own = {*descendants(process.pid), *(workers() - before)}
    process.send_signal(how)
    if how is signal.SIGINT:
        assert result_of(process)["stopped"] == "interrupted"
    process.communicate()
    assert len(own) > 2
    wait_for(lambda: not any(map(is_running, own)))
    done = len(stored(db))
    assert "kernel_0" in ms.load(WORKLOAD, "cpu", db).source
    if how is signal.SIGKILL:
        assert result_of(start(db, ray, "--trials", done + 3))["trials"] == 3
        assert len(set(stored(db))) == done + 3


# One of the two is always on this machine.
@pytest.mark.parametrize("ray", [ON_CLUSTER, "processes"][:SCALE], indirect=True)
def test_two_tuners_share_a_database(ray, db):
    results = [result_of(process) for process in [start(db, each, "--trials", 12) for each in (ray, None)]]
    traces = stored(db)
    assert 12 <= len(traces) == len(set(traces)) <= sum(result["trials"] for result in results)
    assert ms.load(WORKLOAD, "cpu", db).latency_us in [result["latency_us"] for result in results]


@pytest.mark.parametrize("ray", ["processes", ON_CLUSTER][:SCALE], indirect=True)  # only the driver writes
def test_a_database_that_cannot_grow_ends_the_search_with_the_best_so_far(ray, db, monkeypatch):
    def add_until_full(database, *args):
        if len(stored(db)) >= 2:  # SQLite then reports what it does on a full disk
            database.execute("PRAGMA max_page_count = 1")
        return add(database, *args)

    add = Database.add
    monkeypatch.setattr(Database, "add", add_until_full)
    with pytest.warns(ms.TuningWarning, match="stopped early, with the best so far: .* disk is full"):
        kernel = ms.tune(WORKLOAD, "cpu", trials=500, db=db, ray=ray, strategy="random")
    assert kernel.latency_us > 0 and 2 <= len(stored(db)) < 500 and ms.load(WORKLOAD, "cpu", db).source
