"""Finds out what this machine can do, by doing it."""

import platform
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import distributions, version
from typing import NamedTuple

from metasched.api.tuning import tune
from metasched.cache import cache_folder
from metasched.codegen.compilers import c_compiler, compile_cuda, has_openmp, nvrtc
from metasched.cost_model.trainer import shared_trainer
from metasched.errors import Error, TargetError
from metasched.hardware.target import local_cpu, local_gpu
from metasched.vendor import GENERATED
from metasched.vendor.cutlass_builds import toolchain
from metasched.version import VERSION
from metasched.workloads import workload

_WITH_VARIANTS = "xgboost", "nvidia", "cupy"  # these come under several names, one for each version of CUDA or none


class Finding(NamedTuple):
    subject: str
    works: bool
    detail: str


def examine() -> list[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "metasched": lambda: f"{VERSION}, on Python {platform.python_version()}",
        "packages": _packages,
        "XGBoost": lambda: shared_trainer().version(),
        "CPU": lambda: str(local_cpu()),
        "C compiler": lambda: f"{' '.join(c_compiler())}, {'with' if has_openmp(*c_compiler()) else 'without'} OpenMP",
        "CPU kernels": lambda: _trial("cpu"),
        "GPU": lambda: str(local_gpu()),
        "NVRTC": _nvrtc,
        "CUTLASS": lambda: f"{toolchain()[0]} builds it, into {cache_folder()}",
        "GPU kernels": lambda: _trial("cuda"),
    }
    findings = []
    for subject, check in checks.items():
        try:
            findings.append(Finding(subject, True, check()))
        except Error as error:
            findings.append(Finding(subject, False, str(error)))
    return findings


def _packages() -> str:
    """pip lets one distribution write over the files of another, and says nothing."""
    owners = defaultdict[str, set[str]](set)
    for package in (each for each in distributions() if (each.name or "").startswith(_WITH_VARIANTS)):
        for library in (file for file in package.files or () if ".so" in file.suffixes):
            owners[str(library.locate())].add(package.name)
    if clashes := sorted({" and ".join(sorted(names)) for names in owners.values() if len(names) > 1}):
        advice = "uninstall both, and then install metasched again with its extras"
        raise TargetError(f"{', and '.join(clashes)} own the same files; {advice}")
    return f"numpy {version('numpy')}"


def _nvrtc() -> str:
    compile_cuda('extern "C" __global__ void nothing() {}', "sm_90")
    _, major, minor = nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def _trial(target: str) -> str:
    tune(workload("gemm", m=32, n=32, k=32), target, trials=1, db=None, origins=[GENERATED], strategy="random")
    return "a small GEMM was built, run and checked"
