"""The built-in operators. Each is an ordinary definition: the compiler knows none of them by name."""

from metasched.workloads.registry import Description, describe, workload

__all__ = ["Description", "describe", "workload"]
