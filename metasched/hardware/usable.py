"""How much of this machine the process may use: its cores and its memory."""

import ctypes
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

_PROCESS = Path("/proc/self")
_CGROUP_MOUNT = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)
BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_OPENMP_RUNTIME = re.compile(r"/.*/lib(?:gomp|iomp5|omp)\b[^/\n]*\.so[.\d]*$", re.MULTILINE)


def usable_cores() -> int:
    """The number of `usable_cpus`, or fewer if the quota of a cgroup says so."""
    cores = len(usable_cpus())
    for group in _cgroups("cpu"):
        text = read(group / "cpu.max") or read(group / "cpu.cfs_quota_us") + read(group / "cpu.cfs_period_us")
        if quota := re.fullmatch(r"(\d+)\s+(\d+)\s*", text):  # no limit is "max" in v2, and -1 in v1
            cores = min(cores, int(quota[1]) // int(quota[2]))
    return max(1, cores)


def usable_memory() -> int:
    """In bytes: the machine's, or less if the limit of a cgroup says so."""
    files = (group / name for group in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    limits = [int(text) for text in map(read, files) if text.strip().isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def usable_cpus() -> set[int]:
    """The affinity mask of this thread, as it would be if OpenMP had not pinned it.

    An OpenMP runtime that is told to bind threads divides the mask into places, and pins the thread that loads it
    to the first. Threads and processes that start from there inherit that place.
    """
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    if not any(name in os.environ for name in BINDING_VARIABLES):
        return mask
    return mask.union(*(_before_pinning(mask, path) for path in set(_OPENMP_RUNTIME.findall(read(_PROCESS / "maps")))))


def _before_pinning(mask: set[int], path: str) -> list[int]:
    """The CPUs of a loaded runtime's places, if the mask is one of them."""
    runtime, places = ctypes.CDLL(path, os.RTLD_NOLOAD), []
    for place in range(runtime.omp_get_num_places()):
        places.append((ctypes.c_int * runtime.omp_get_place_num_procs(place))())
        runtime.omp_get_place_proc_ids(place, places[-1])
    if mask not in map(set, places):
        return []
    # GOMP_CPU_AFFINITY may list more CPUs than the process had, or than there are.
    return list(dict.fromkeys(chain(*places)))[: runtime.omp_get_num_procs()]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, since the limits of all apply."""
    paths = {}  # by controller. The one hierarchy of cgroup v2 names none.
    for names, path in re.findall(r"^\d+:([^:]*):(.*)$", read(_PROCESS / "cgroup"), re.MULTILINE):
        paths.update(dict.fromkeys(names.split(","), Path(path)))
    for root, mount_point, kind, options in _CGROUP_MOUNT.findall(read(_PROCESS / "mountinfo")):
        if kind == "cgroup2" or controller in options.split(","):
            # A container has only its own part of the hierarchy mounted, which begins at the root.
            own, top = paths.get("" if kind == "cgroup2" else controller, Path()), _unescaped(root)
            below = own.relative_to(top) if own.is_relative_to(top) else Path()
            yield from (_unescaped(mount_point) / each for each in (below, *below.parents))


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field))


def read(path: Path) -> str:
    """Nothing, if the system has no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
