"""Rules that offer a library's kernels for a stage: a few, chosen for its shape, so that the race is a fair one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from metasched.compute.definition import follows_elementwise
from metasched.compute.workload import Workload
from metasched.errors import Mismatch, ScheduleError
from metasched.hardware.target import Target
from metasched.ir.expr import Access, Buffer, variables
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_producers
from metasched.stages.state import Stage
from metasched.vendor import CUBLAS, CUTLASS
from metasched.vendor.conv import Conv
from metasched.vendor.gemm import Gemm
from metasched.vendor.product import VendorProduct

Options = dict[str, Any]
Variants = Iterator[tuple[str, Schedule]]

# Each kernel with its tile and its cluster.
_HOPPER = (
    ("cooperative", (128, 256), (2, 1)),
    ("cooperative", (256, 128), (1, 2)),
    ("pingpong", (64, 256), (2, 1)),
    ("cooperative", (128, 128), (2, 1)),
    ("pingpong", (64, 128), (1, 1)),
    ("pingpong", (64, 64), (1, 1)),
    ("pingpong", (64, 32), (1, 1)),
)
_DECODING = (("cooperative", (128, 128), (1, 1)), ("pingpong", (64, 64), (1, 1)), ("pingpong", (64, 16), (1, 1)))
_AMPERE = ((128, 256), (128, 128), (128, 64), (64, 64))
_OFFERED = 3
_LOAD_WEIGHT = 64  # loading a row of a tile's operands takes about as long as this many products
_SHORTEST_SLICE, _MOST_SLICES, _TILE_GROUP = 256, 64, 8


def cublas(sch: Schedule, stage: Stage, target: Target) -> Variants:
    if target.is_gpu and _prepared(sch, stage):
        yield from _offloaded(sch, stage, CUBLAS, {})


def cutlass(sch: Schedule, stage: Stage, target: Target) -> Variants:
    if target.capability < 80:
        return
    with suppress(ScheduleError):
        whole = sch.copy()
        whole.offload(whole.stages(), CUTLASS, kernel="norm")
        yield "cutlass norm", whole
    if not (problem := _prepared(sch, stage)):
        return
    itemsize = VendorProduct.of([sch.definition(stage)]).factors[0].value.dtype.itemsize
    variants: list[tuple[str, Schedule]] = []
    if isinstance(problem, Gemm) and target.capability == 90:
        for options in _hopper_options(problem, itemsize, target):
            variants += _offloaded(sch, stage, CUTLASS, options)
    yield from variants
    for options in _ampere_options(problem, itemsize, target):
        if not variants or "slices" in options:
            yield from _offloaded(sch, stage, CUTLASS, options)


def refusal(workload: Workload, target: Target, libraries: Sequence[str]) -> str:
    """The message for libraries that offer nothing."""
    reasons = "".join(f" ({reason})" for reason in _reasons(workload, target, libraries))
    return f"{' and '.join(libraries)} cannot compute {workload} on {target}{reasons}"


def _reasons(workload: Workload, target: Target, libraries: Sequence[str]) -> list[str]:
    """What their most general kernels say of the workload's first reduction."""
    sch = Schedule(workload)
    stage = next((each for each in sch.stages() if sch.definition(each).reducer), None)
    if not target.is_gpu or stage is None:
        return ["libraries take reductions, on a GPU"]
    absorb_producers(sch, stage)
    definition, reasons = sch.definition(stage), []
    kernel = "norm" if len(definition.reads) == 1 else "conv" if len(definition.reduce_axes) > 1 else "gemm"
    for library in libraries:
        try:
            sch.copy().offload(sch.stages() if kernel == "norm" else [stage], library, kernel=kernel)
        except ScheduleError as error:
            reasons.append(str(error).removeprefix("offload: "))
    return reasons


def _prepared(sch: Schedule, stage: Stage) -> Gemm | Conv | None:
    """Takes in padding and decoding, and adds stages that transpose what a library cannot take as it is."""
    absorb_producers(trial := sch.copy(), stage)
    if problem := _problem(trial, stage):
        absorb_producers(sch, stage)
    else:  # the producers run first, as kernels of their own
        problem = _problem(sch, stage)
    definition = sch.definition(stage)
    misplaced = problem.misplaced if isinstance(problem, Conv) else []
    if isinstance(problem, Gemm) and not definition.buffer.dtype.is_float:
        crosswise = [matrix.buffer for matrix in (problem.a, problem.b) if not matrix.runs_along_k]
        misplaced = [(read.buffer, _with_k_last(read)) for read in definition.operands if read.buffer in crosswise]
    for tensor, order in misplaced:
        _transpose(sch, stage, tensor, order)
    return _problem(sch, stage) if misplaced else problem


def _problem(sch: Schedule, stage: Stage) -> Gemm | Conv | None:
    for kind in Gemm, Conv:
        with suppress(Mismatch):
            return kind.of(VendorProduct.of([sch.definition(stage)]))
    return None


def _with_k_last(read: Access) -> list[int]:
    dims = range(len(read.indices))
    return sorted(dims, key=lambda dim: any(getattr(axis, "reduces", False) for axis in variables(read.indices[dim])))


def _transpose(sch: Schedule, stage: Stage, tensor: Buffer, order: list[int]) -> None:
    reads = [read.buffer for read in sch.definition(stage).operands]
    if tensor in reads:
        stage = sch.cache_read(stage, reads.index(tensor), "global", whole=True)
    else:
        sch.cache_write(stage, "global")
    sch.transform_layout(stage, order)


def _offloaded(sch: Schedule, stage: Stage, library: str, options: Options) -> Variants:
    """With the epilogue if the kernel can do it. Otherwise that is left to a generated kernel."""
    result = sch.definition(stage).buffer
    epilogues = [each for each in sch.consumers(stage) if follows_elementwise(sch.definition(each), result)]
    for stages in [stage, *epilogues[:1]], [stage]:
        with suppress(ScheduleError):
            (variant := sch.copy()).offload(stages, library, **options)
            yield _name(library, options), variant
            return


def _name(library: str, options: Options) -> str:
    if not options:
        return library
    slices = f" in {options['slices']} slices" if "slices" in options else ""
    return f"{library} {options['kernel']} {'x'.join(map(str, options['tile']))}{slices}"


def _tiles(batch: int, m: int, n: int, tile: tuple[int, int]) -> int:
    return batch * -(-m // tile[0]) * -(-n // tile[1])


def _cost(batch: int, m: int, n: int, tile: tuple[int, int], target: Target) -> float:
    """The time of the busiest SM, in any unit."""
    return math.ceil(_tiles(batch, m, n, tile) / target.cores) * (math.prod(tile) + _LOAD_WEIGHT * sum(tile))


def _hopper_options(gemm: Gemm, itemsize: int, target: Target) -> list[Options]:
    sizes = (gemm.batch, gemm.n, gemm.m) if gemm.b.scales else (gemm.batch, gemm.m, gemm.n)
    kernels = sorted(_DECODING if gemm.b.scales else _HOPPER, key=lambda kernel: _cost(*sizes, kernel[1], target))
    return [
        {"kernel": kernel, "tile": [*tile, 128 // itemsize], "cluster": list(cluster), "tile_group": group}
        for kernel, tile, cluster in kernels[: _OFFERED - bool(gemm.b.scales)]
        for group in ((1, _TILE_GROUP) if _tiles(*sizes, tile) > 2 * target.cores else (1,))
    ]


def _ampere_options(problem: Gemm | Conv, itemsize: int, target: Target) -> list[Options]:
    batch, m, n, k = problem[:4] if isinstance(problem, Gemm) else (1, *problem.as_gemm)
    # The fragments of float32 take twice the registers.
    tiles = sorted(_AMPERE[itemsize // 4 :], key=lambda tile: _cost(batch, m, n, tile, target))
    kernel = "gemm" if isinstance(problem, Gemm) else "conv"
    offers: list[Options] = [{"kernel": kernel, "tile": [*tile, 64 // itemsize], "depth": 4} for tile in tiles]
    most = min(2 * target.cores // _tiles(batch, m, n, tiles[0]), k // _SHORTEST_SLICE, _MOST_SLICES)
    splits = [offers[0] | {"slices": slices} for slices in (most, most // 4) if slices > 1]
    return splits[:1] + offers[: _OFFERED - bool(splits)] + splits[1:]
