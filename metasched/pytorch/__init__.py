"""The backend of `torch.compile`, models as workloads and as C, and kernels as operators. It needs PyTorch."""

from metasched.pytorch.compiler import backend
from metasched.pytorch.exporting import export
from metasched.pytorch.operators import register_operator
from metasched.pytorch.report import Report
from metasched.pytorch.whole import workload

__all__ = ["Report", "backend", "export", "register_operator", "workload"]
