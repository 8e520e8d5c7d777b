"""Design spaces: the rules that turn a workload into sketches, and the mutators that move within one."""

from metasched.space.generator import sketches

__all__ = ["sketches"]
