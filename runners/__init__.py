"""Builders and runners, and the farms that put them to work: on this machine, or on a Ray cluster."""

from metasched.runners.farm import LocalFarm
from metasched.runners.local import LocalBuilder, LocalRunner
from metasched.runners.ray_farm import RayFarm
from metasched.runners.workshop import Equipment

__all__ = ["Equipment", "LocalBuilder", "LocalFarm", "LocalRunner", "RayFarm"]
