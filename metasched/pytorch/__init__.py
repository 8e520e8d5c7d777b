"""The backend of `torch.compile`, and kernels as operators of `torch.library`. It needs the `torch` extra."""

from metasched.pytorch.compiler import backend
from metasched.pytorch.operators import register_operator
from metasched.pytorch.report import Report

__all__ = ["Report", "backend", "register_operator"]
