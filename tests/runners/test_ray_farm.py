"""Real Ray clusters on loopback. GPUs are simulated here; tests/test_gpu.py has a real one."""

import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import metasched as ms
from metasched.runners import Equipment, LocalRunner, RayFarm, ray_farm
from metasched.runners.check import random_inputs
from tests.cluster import LoopbackCluster
from tests.simulation import EchoBuilder, SimulatedRunner, Steady, make_task, run, visible_cards
from tests.support import CPU, command, descendants, fault_of, stored, title, wait_for

WORKLOAD = ms.workload("gemm", m=48, n=40, k=24)


class Witness(LocalRunner):
    """Notes each measurement in a file named after its node. The third waits until the late node has had one."""

    def measure(self, binary, best_us):
        notes = Path(os.environ["NOTES"])
        with notes.open("a") as file:
            file.write("measuring\n")
        if len(notes.read_text().split()) == 3:
            wait_for(notes.with_name("late").exists)
        return super().measure(binary, best_us)


def simulated_gpus():
    assert os.nice(0) < 15, "a station has the low priority of Ray's other workers"
    return [replace(each, device=os.environ["MODEL"]) for each in visible_cards()]


SIMULATED = Equipment(SimulatedRunner, EchoBuilder, simulated_gpus)


@pytest.fixture
def cluster():
    with closing(LoopbackCluster()) as cluster:
        yield cluster


def test_a_node_dies_and_another_joins_and_no_measurement_is_lost_or_stored_twice(cluster, tmp_path, db):
    def measured_on(node):
        return len((tmp_path / node).read_text().split()) if (tmp_path / node).exists() else 0

    def replace_the_doomed_node():
        if measured_on("doomed") >= 3 and not replaced:
            cluster.kill_node(doomed)
            replaced.append(cluster.add_node(NOTES=str(tmp_path / "late")))

    cluster.add_node(cpus=0)
    cluster.add_node(NOTES=str(tmp_path / "steady"))
    doomed, replaced = cluster.add_node(NOTES=str(tmp_path / "doomed")), []
    with cluster.joined() as address:
        farm = RayFarm(address, "cpu", equipment=Equipment(Witness))
        run([task := make_task(WORKLOAD, CPU)], 32, db=db, farm=farm, report=replace_the_doomed_node)
    proposed = [candidate.trace.to_json() for candidate in make_task(WORKLOAD, CPU).space.strategy.propose(32)]
    assert sorted(stored(db)) == sorted(proposed) and set(stored(db, "failure")) == {None}
    assert (task.progress.trials, task.progress.failures) == (32, {})
    assert replaced and measured_on("late") and measured_on("steady") + measured_on("late") == 32 - 2
    inputs = random_inputs(WORKLOAD)
    assert fault_of(WORKLOAD, inputs, [ms.load(WORKLOAD, "cpu", db)(*inputs)]) is None


def test_each_gpu_of_one_model_measures_and_the_user_may_choose_the_model(cluster, db):
    cluster.add_node(cpus=2)  # it only builds
    cluster.add_node(cpus=0, gpus=2, MODEL="Common card")
    cluster.add_node(cpus=0, gpus=1, MODEL="Rare card")
    with cluster.joined() as address:
        with pytest.warns(ms.TuningWarning, match=r"2 × Common card.*1 × Rare card.*Only Common card .* is used"):
            farm = RayFarm(address, "auto", equipment=SIMULATED)
        run([make_task(target=farm.target)], 60, db=db, farm=farm)
        farm = RayFarm(address, "cuda", "rare", SIMULATED)
        run([make_task(target=farm.target)], 5, db=db, farm=farm)
        with pytest.raises(ms.TargetError, match=r"the Ray cluster has no sm_90, only .*Common card"):
            RayFarm(address, "sm_90", equipment=SIMULATED)
    places = [(device.split()[0], station[-5:]) for device, station in stored(db, "device, station")]
    assert set(places[:60]) == {("Common", "GPU 0"), ("Common", "GPU 1")} and places[60:] == [("Rare", "GPU 0")] * 5


def test_the_autoscaler_sees_what_a_search_could_use_and_all_that_joins_or_comes_free_is_taken(cluster):
    def held():
        machines = farm.machines()
        return sum(each.build_slots for each in machines), sum(len(each.stations) for each in machines)

    cluster.add_node(cpus=2, gpus=2, MODEL="Card")
    cluster.take(CPU=1, GPU=1)
    with cluster.joined() as address, closing(RayFarm(address, "cuda", equipment=SIMULATED)) as farm:
        assert held() == (1, 1)
        farm.want(7)
        wait_for(lambda: cluster.demand() == {"GPU": 1, "CPU": 11})
        cluster.give_back()
        cluster.add_node(cpus=1, gpus=2, MODEL="Card")
        wait_for(lambda: held() == (3, 4) and cluster.demand() == {"GPU": 3, "CPU": 45})
        farm.want(0)
        wait_for(lambda: not cluster.demand())
        run([task := make_task(target=farm.target)], 20, farm=farm)
    assert (task.progress.trials, task.progress.failures) == (20, {})


def test_a_cluster_that_cannot_serve_is_refused_with_the_reason(cluster, tmp_path, db, monkeypatch):
    def refusal(target):
        with pytest.raises(ms.TargetError) as caught:
            ms.tune(WORKLOAD, target, db=db, ray=address)
        return str(caught.value)

    cluster.add_node(cpus=0)
    with cluster.joined() as address:
        assert "the Ray cluster has no GPU" in refusal("cuda")
        (tmp_path / "sitecustomize.py").write_text("import metasched.version as v\nv.VERSION = '0.0.1'")
        cluster.add_node(PYTHONPATH=str(tmp_path))
        assert re.search(r"the driver has metasched \S+, but the node \S+ has 0\.0\.1", refusal("cpu"))
        monkeypatch.setenv("RAY_AUTH_TOKEN", "not the token")
        assert re.search("cannot join Ray at .*token", refusal("cpu"), re.IGNORECASE | re.DOTALL)
    assert not stored(db)


def test_a_node_that_another_job_holds_and_a_frozen_actor_hold_up_nothing(cluster, db):
    def freeze_once():
        if stored(db) and not frozen:
            frozen.extend(pid for pid in descendants(os.getpid()) if "ray::TuningNode" in title(pid))
            os.kill(frozen[0], signal.SIGSTOP)

    cluster.add_node()
    cluster.add_node()
    cluster.take(CPU=1)
    frozen = []
    with cluster.joined() as address:
        farm = RayFarm(address, "cpu", equipment=Equipment(Steady, EchoBuilder))
        assert [machine.build_slots for machine in farm.machines()] == [1]
        run([task := make_task(WORKLOAD, CPU)], 100, db=db, farm=farm, report=freeze_once)
    with suppress(ProcessLookupError):
        os.kill(frozen[0], signal.SIGKILL)
    assert stored(db, "failure") == [None] * 100 and task.race


def test_if_the_head_dies_the_best_so_far_is_returned(cluster, db, monkeypatch):
    def kill_the_head():
        wait_for(lambda: stored(db))
        cluster.kill_node(head)

    monkeypatch.setattr(ray_farm, "_SILENCE_SECONDS", 5)
    head = cluster.add_node()
    (killer := threading.Thread(target=kill_the_head)).start()
    with cluster.joined() as address, pytest.warns(ms.TuningWarning, match="best so far: the Ray cluster was lost"):
        kernel = ms.tune(WORKLOAD, "cpu", trials=500, db=db, ray=address, strategy="random")
    killer.join()
    assert set(stored(db, "failure")) == {None} and ms.load(WORKLOAD, "cpu", db).source == kernel.source


def test_an_address_where_ray_is_not_is_refused(db, monkeypatch, tmp_path):
    monkeypatch.setattr(ray_farm, "_JOIN_SECONDS", 3)
    for key, value in (ray_farm.loopback_settings(tmp_path) | {"RAY_AUTH_TOKEN": "any"}).items():
        monkeypatch.setenv(key, value)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(ms.TargetError, match=f"cannot reach Ray at {address}: .*refused"):
            ms.tune(WORKLOAD, db=db, ray=address)
        ours.listen()  # and never answers
        with pytest.raises(ms.TargetError, match=f"cannot join Ray at {address} .*head's address"):
            ms.tune(WORKLOAD, db=db, ray=address)
    with pytest.raises(ms.TargetError, match="expected local, auto, HOST:PORT or ray://HOST:PORT"):
        ms.tune(WORKLOAD, db=db, ray="Local")


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_instance_binds_and_connects_to_loopback_only(tmp_path):
    (temporary := tmp_path / ("long" * 20)).mkdir()  # too long for the path of a socket
    (home := tmp_path / "home").mkdir()
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", tmp_path / "calls"]
    tune = command("tune", "gemm", "m=48", "n=40", "k=24", "--target", "cpu", "--trials", 2, "--ray", "local")
    subprocess.run([*tracer, *tune], cwd=tmp_path, env=os.environ | {"TMPDIR": temporary, "HOME": home}, check=True)
    pattern = r'^\d+ +(\w+)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"'
    uses = set(re.findall(pattern, (tmp_path / "calls").read_text(), re.MULTILINE))
    assert {call for call, _ in uses} >= {"bind", "connect"}
    assert [use for use in uses if not ipaddress.ip_address(use[1]).is_loopback] == []
    assert len(stored(tmp_path / "metasched.db")) == 2 and not [*home.iterdir(), *temporary.iterdir()]


@pytest.mark.parametrize(
    ("reason", "tries"),
    [("Starting Ray client server failed.", 3), ("psutil.ZombieProcess: PID still exists", 3), ("A wrong token.", 1)],
)
def test_only_a_client_server_that_did_not_start_is_tried_again(monkeypatch, reason, tries):
    driver = Mock(**{"wait_until_ready.side_effect": ray_farm.WorkerFailure(reason)})
    monkeypatch.setattr(ray_farm, "Worker", lambda *_, **__: driver)
    monkeypatch.setattr(ray_farm, "_check_reachable", lambda _: None)
    with pytest.raises(ms.TargetError, match=reason):
        RayFarm("ray://127.0.0.1:1", "cpu")
    assert driver.wait_until_ready.call_count == tries
