"""Targets: what the hardware offers, and finding out which hardware is here."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from metasched.errors import TargetError, TuningWarning, unknown
from metasched.hardware.usable import read, usable_memory
from metasched.hardware.usable import usable_cores as usable_cores

WARP, WARPGROUP_THREADS = 32, 128
MAX_THREADS, MAX_BLOCKS, MAX_CLUSTER = 1024, 2**31 - 1, 8
REGISTERS_PER_SM, MAX_REGISTERS, REGISTER_BYTES = 65536, 255, 4
RESERVED_SHARED_BYTES = 1024  # what the driver keeps of an SM's shared memory for each block
_ARM = "aarch64", "arm64"
INSTALL_CUDA = "install metasched with its `cuda` extra (in a checkout: pip install '.[cuda]')"
_FLOAT32S_PER_FLOAT64 = 2  # operations in the same time, where float64 is fast


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_90", or a CPU's instruction set such as "x86_64"
    cores: int  # a GPU's SMs, or the CPU cores that this process may use
    device: str | None = None  # the model's name; None if only the architecture is known
    memory_bytes: int = 0
    vector_bytes: int = 16
    vector_registers: int = 16
    shared_bytes: int = 0  # the most that one block can have
    threads_per_sm: int = 0
    selector: str = field(default="", compare=False)  # the CUDA_VISIBLE_DEVICES that leaves only this GPU
    has_slow_float64: bool = field(default=False, compare=False)  # as some cards do whose architecture is fast

    @property
    def is_gpu(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 for a CPU."""
        return int(self.arch.removeprefix("sm_")) if self.is_gpu else 0

    @property
    def name(self) -> str:
        return self.arch if self.is_gpu else "cpu"

    def __str__(self) -> str:
        if self.device is None:
            return self.arch
        if self.is_gpu:
            return f"{self.device} ({self.arch}, {self.cores} SMs)"
        return f"{self.device} ({self.arch}, {self.cores} cores, {self.vector_bytes * 8}-bit vectors)"


# The SM count is that of a typical card: it matters only when the architecture is not present.
_ARCHITECTURES = {
    f"sm_{capability}": Target(f"sm_{capability}", sms, shared_bytes=shared_kib * 1024, threads_per_sm=threads)
    for capability, sms, shared_kib, threads in (
        (75, 40, 64, 1024),
        (80, 108, 163, 2048),
        (86, 46, 99, 1536),
        (87, 16, 163, 1536),
        (89, 128, 99, 1536),
        (90, 132, 227, 2048),
        (100, 148, 227, 2048),
        (103, 148, 227, 2048),
        (110, 20, 227, 1536),
        (120, 170, 99, 1536),
        (121, 48, 99, 1536),
    )
}


def target_named(text: str) -> Target | None:
    """The device that a database names, as far as its name tells."""
    if (gpu := re.fullmatch(r"(.*) \((sm_\d+), ([1-9]\d*) SMs\)", text)) and gpu[2] in _ARCHITECTURES:
        return replace(_ARCHITECTURES[gpu[2]], device=gpu[1], cores=int(gpu[3]))
    if cpu := re.fullmatch(r"(.*) \((\w+), ([1-9]\d*) cores, (128|256|512)-bit vectors\)", text):
        registers = 32 if cpu[4] == "512" or cpu[2] in _ARM else 16
        return Target(cpu[2], int(cpu[3]), cpu[1], vector_bytes=int(cpu[4]) // 8, vector_registers=registers)
    return None


def machine_of(arch: str) -> str:
    """What compilers are asked for. wgmma and setmaxnreg exist only in sm_90a."""
    return f"{arch}a" if arch == "sm_90" else arch


def resolve_target(target: str | Target = "auto", *, present: bool = False) -> Target:
    """The target that a name stands for. With `present`, it must be one that can run kernels here."""
    if isinstance(target, Target):
        found = target
    elif target == "auto":
        found = _best_present()
    elif target in ("cpu", "cuda"):
        found = local_cpu() if target == "cpu" else local_gpu()
    else:
        found = _architecture(target)
    if present and found.is_gpu:
        if found.device is None:
            raise TargetError(
                f"{found.arch} is not this machine's GPU, which is {local_gpu()}:"
                " it can be sketched and compiled, but not measured; use the target auto"
            )
        if not _has_cupy():
            raise TargetError(f"running on {found} needs CuPy: {INSTALL_CUDA}")
    return found


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def _gpu_if_any() -> Target | None:
    try:
        return local_gpu()
    except TargetError:
        return None


def _best_present() -> Target:
    gpu = _gpu_if_any()
    if gpu and not _has_cupy():
        warnings.warn(f"using the CPU, since {gpu} needs CuPy: {INSTALL_CUDA}", TuningWarning, stacklevel=4)
        return local_cpu()
    return gpu or local_cpu()


def architecture_name(target: object) -> str:
    """`auto`, `cpu`, `cuda` or `sm_N`, found without looking at this machine."""
    name = target.name if isinstance(target, Target) else str(target)
    if name not in ("auto", "cpu", "cuda") and not re.fullmatch(r"sm_\d+a?", name):
        raise TargetError(unknown("target", target, ["auto", "cpu", "cuda", *_ARCHITECTURES]))
    return name.removesuffix("a") if name.startswith("sm_") else name


def _architecture(name: object) -> Target:
    arch = architecture_name(name)
    if (gpu := _gpu_if_any()) and gpu.arch == arch:
        return gpu
    if arch not in _ARCHITECTURES:
        raise TargetError(unknown("target", name, ["auto", "cpu", "cuda", *_ARCHITECTURES]))
    return _ARCHITECTURES[arch]


@cache
def local_cpu() -> Target:
    facts = dict(re.findall(r"^(model name|flags)\s*: (.*)$", read(Path("/proc/cpuinfo")), re.MULTILINE))
    flags, arch = facts.get("flags", "").split(), platform.machine()
    cpu = Target(arch, usable_cores(), facts.get("model name", "CPU"), usable_memory())
    if "avx512f" in flags:
        return replace(cpu, vector_bytes=64, vector_registers=32)
    if "avx2" in flags:
        return replace(cpu, vector_bytes=32)
    return replace(cpu, vector_registers=32) if arch in _ARM else cpu


@cache
def cuda_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise TargetError("no NVIDIA driver was found (libcuda.so.1); install one, or use the target cpu") from None


def local_gpu() -> Target:
    return local_gpus()[0]


@cache
def local_gpus() -> tuple[Target, ...]:
    """The visible GPUs. Asks the driver directly, which needs no package and makes no context."""
    driver = cuda_driver()
    count, version = ctypes.c_int(), ctypes.c_int()
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise TargetError(
            f"the NVIDIA driver found no usable GPU (CUDA error {status});"
            " check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the target cpu"
        )
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < 13000:
        raise TargetError(
            f"the NVIDIA driver supports CUDA {version.value // 1000}, and metasched needs 13;"
            " install driver 580 or later, or use the target cpu"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    selectors = visible.split(",")[: count.value] if visible else map(str, range(count.value))
    return tuple(_gpu(driver, ordinal, selector.strip()) for ordinal, selector in enumerate(selectors))


def _gpu(driver: ctypes.CDLL, ordinal: int, selector: str) -> Target:
    driver.cuDeviceGet(ctypes.byref(device := ctypes.c_int()), ordinal)

    def attribute(number: int) -> int:  # numbered as in CUdevice_attribute
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return Target(
        arch=f"sm_{attribute(75)}{attribute(76)}",
        cores=attribute(16),
        device=name.value.decode(),
        memory_bytes=memory.value,
        shared_bytes=attribute(97),
        threads_per_sm=attribute(39),
        selector=selector,
        has_slow_float64=attribute(87) > _FLOAT32S_PER_FLOAT64,
    )
