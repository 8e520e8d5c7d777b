"""A real Ray cluster of several nodes, on loopback only. It lives in a worker process, and dies with this one."""

import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from metasched.runners.ray_farm import private_worker

_SECONDS = 120


class _Nodes:
    def __init__(self):
        from ray.cluster_utils import Cluster

        self._cluster, self._nodes = Cluster(), []

    def add(self, cpus, gpus, variables):
        with mock.patch.dict(os.environ, variables):
            self._nodes.append(self._cluster.add_node(num_cpus=cpus, num_gpus=gpus, include_dashboard=False))
        return len(self._nodes) - 1

    def kill(self, number):
        self._cluster.remove_node(self._nodes[number], allow_graceful=False)

    def take(self, resources):
        import ray

        self._cluster.connect()
        self._taken = ray.util.placement_group([resources])
        ray.get(self._taken.ready())

    def give_back(self):
        import ray

        ray.util.remove_placement_group(self._taken)

    def demand(self):
        from ray.autoscaler.v2.sdk import get_cluster_status

        if not self._cluster.connected:
            self._cluster.connect()
        found = Counter()
        for waiting in get_cluster_status(self._cluster.address).resource_demands.ray_task_actor_demand:
            for each in waiting.bundles_by_count:
                found.update({kind: int(amount) * each.count for kind, amount in each.bundle.items()})
        return dict(found)

    def admission(self):
        """The address, and what a driver needs: the token, and the settings that keep it on loopback."""
        wanted = ("HOME", "RAY_AUTH_MODE", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_")
        return self._cluster.address, {key: value for key, value in os.environ.items() if key.startswith(wanted)}

    def close(self):
        import ray

        ray.shutdown()
        self._cluster.shutdown()


class LoopbackCluster:
    """The first node is the head. `variables` are added to the environment of a node's processes."""

    def __init__(self):
        self._worker = private_worker(_Nodes)
        self._worker.wait_until_ready(_SECONDS)

    def add_node(self, cpus=1, gpus=0, **variables):
        return self._worker.call("add", cpus, gpus, variables, timeout=_SECONDS)

    def kill_node(self, number):
        self._worker.call("kill", number, timeout=_SECONDS)

    def take(self, **resources):
        """As another job would, on one node."""
        self._worker.call("take", resources, timeout=_SECONDS)

    def give_back(self):
        self._worker.call("give_back", timeout=_SECONDS)

    def demand(self):
        """What the autoscaler is told that tasks wait for."""
        return self._worker.call("demand", timeout=_SECONDS)

    @contextmanager
    def joined(self):
        """Gives the address. Meanwhile this process and its children may use it."""
        address, variables = self._worker.call("admission", timeout=_SECONDS)
        with mock.patch.dict(os.environ, variables):
            yield address

    def close(self):
        self._worker.call("close", timeout=_SECONDS)
        self._worker.close()
