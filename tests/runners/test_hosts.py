"""Clusters of separate hosts, started by the manual's own commands. GPUs are simulated."""

import ipaddress
import json
import re
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress

import pytest

import metasched as ms
from metasched.runners.check import random_inputs
from tests.hosts import ROOT, network
from tests.simulation import make_task
from tests.support import CPU, fault_of, stored, wait_for

pytestmark = pytest.mark.xdist_group("hosts")
MANUAL = (ROOT / "docs/cluster.md").read_text()
TOKEN, HEAD, NODE = re.findall(r"^ray .*", MANUAL, re.MULTILINE)
ADDRESS = "10.0.0.1:6379"
SIZES = 24, 32, 40
PARTITION_SECONDS = 13  # longer than the driver waits for an answer


def started(net, *resources):
    """A host for each pair of CPUs and GPUs. The first of a network is its head."""

    def start(host, line, cpus, gpus):
        return host.start(line, RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": cpus, "GPU": gpus}))

    hosts, joining = [net.add_host() for _ in resources], []
    for host, own in zip(hosts, resources):
        if host is net.hosts[0]:
            start(host, f"{TOKEN}\n{HEAD}", *own).output()
        else:
            joining.append(start(admitted(host, net), NODE.replace("10.0.0.2", host.address), *own))
    for command in joining:
        command.output()
    return hosts


def admitted(host, net):
    shutil.copytree(net.hosts[0].folder / ".ray", host.folder / ".ray")
    return host


def measured_on(db):
    """How many measurements each host has given."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True)) as connection:
        return Counter(name.split(",")[0] for (name,) in connection.execute("SELECT station FROM measurements"))
    return Counter()


def strangers(net):
    """The addresses that were used, other than the hosts' own, loopback, and "any" for listening."""
    pattern = r'^\d+ +(\w+)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"'
    uses = {(call, ipaddress.ip_address(x)) for call, x in re.findall(pattern, net.traced_calls(), re.MULTILINE)}
    own = {ipaddress.ip_address(host.address) for host in net.hosts}
    assert {x for call, x in uses if call == "connect"} >= own - {ipaddress.ip_address(net.hosts[-1].address)}
    return [(call, x) for call, x in uses if not (x in own or x.is_loopback or (call == "bind" and x.is_unspecified))]


def test_three_hosts_tune_through_a_partition_and_a_killed_host():
    workloads, trials = [ms.workload("gemm", m=48, n=n, k=24) for n in SIZES], 12
    with network(is_traced=True) as net:
        head, parted, doomed = started(net, (0, 0), (1, 0), (1, 0))
        listed, db = " ".join(f"gemm m=48 n={n} k=24" for n in SIZES), head.folder / "metasched.db"
        driver = head.start(f"metasched tune {listed} --target cpu --trials {trials} --strategy random --ray {ADDRESS}")
        wait_for(lambda: len(measured_on(db)) == 2 or not driver.is_running)
        parted.cut_off()
        doomed.kill()
        time.sleep(PARTITION_SECONDS)
        before = measured_on(db)
        parted.reconnect()
        driver.output()
        assert measured_on(db)[parted.name] > before[parted.name] and before[doomed.name]
        proposed = [x.trace.to_json() for w in workloads for x in make_task(w, CPU).space.strategy.propose(trials)]
        assert Counter(stored(db)) == Counter(proposed) and set(stored(db, "failure")) == {None}
        for workload in workloads:
            inputs = random_inputs(workload)
            assert fault_of(workload, inputs, [ms.load(workload, "cpu", db)(*inputs)]) is None
        assert strangers(net) == []


SIMULATED_DRIVER = f"""
import pathlib

import metasched as ms
from metasched.runners import Equipment, RayFarm
from tests.simulation import EchoBuilder, SimulatedRunner, run, task_elsewhere, visible_cards


def report():
    for task in tasks if pathlib.Path("enough").exists() else ():
        task._trials = min(task._trials, task.progress.trials + task.under_way)


farm = RayFarm("{ADDRESS}", "cuda", equipment=Equipment(SimulatedRunner, EchoBuilder, visible_cards))
tasks = [task_elsewhere(ms.workload("C2D:2", dtype=dtype)) for dtype in ("float32", "float16")]
run(tasks, 10**6, db="metasched.db", farm=farm, report=report)
print("trials:", sum(task.progress.trials for task in tasks))
assert all(task.race and task.searches_elsewhere and not task.progress.failures for task in tasks)
"""


def test_searches_on_the_nodes_outlast_packet_loss_and_a_partition_that_never_heals():
    def goes_on(host):
        before = measured_on(db)[host.name]
        wait_for(lambda: measured_on(db)[host.name] > before + 20 or not driver.is_running)

    with network() as net:
        head, builder, measurer = started(net, (0, 0), (2, 0), (0, 1))
        (head.folder / "driver.py").write_text(SIMULATED_DRIVER)
        driver, db = head.start("python driver.py"), head.folder / "metasched.db"
        goes_on(measurer)
        measurer.cut_off(percent=10)
        goes_on(measurer)
        measurer.reconnect()
        builder.cut_off()  # with both searches
        (late,) = started(net, (2, 1))
        goes_on(late)
        time.sleep(PARTITION_SECONDS)
        goes_on(measurer)
        (head.folder / "enough").touch()
        trials = int(re.findall(r"trials: (\d+)", driver.output())[0])
        assert stored(db, "failure") == [None] * trials and measured_on(db).keys() == {measurer.name, late.name}


def test_a_team_tunes_a_model_from_outside_and_a_wrong_token_or_a_lost_head_is_reported():
    with network(is_traced=True) as net:
        head, _ = started(net, (0, 0), (1, 0))
        outsider, client = admitted(net.add_host(), net), "ray://10.0.0.1:10001"
        printed = outsider.run(f"python {ROOT}/examples/team.py --target cpu --seconds 1 --ray {client}")
        assert re.findall(r"metasched: tuning (\d) workloads", printed) == ["3"]  # only while they are collected
        assert float(re.findall(r"relative error: (\S+)", printed)[0]) < 1e-5
        tune = f"metasched tune model.db --target cpu --ray {client}"
        assert re.search("token", outsider.start(tune, RAY_AUTH_TOKEN="another").output(status=2), re.IGNORECASE)

        driver, db = outsider.start(f"{tune} --seconds 600"), outsider.folder / "model.db"
        before = measured_on(db)["host2"]
        wait_for(lambda: measured_on(db)["host2"] > before or not driver.is_running)
        head.kill()
        assert "best so far: the Ray cluster was lost" in " ".join(driver.output().split())
        assert set(stored(db, "failure")) == {None} and strangers(net) == []
