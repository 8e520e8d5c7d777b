"""The space for a scan: threads take neighbouring terms of a row, or rows that lie side by side."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from metasched.compute.definition import Definition
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.target import REGISTER_BYTES, WARP, Target
from metasched.ir.extent import ceil_div
from metasched.ir.stmt import BLOCK, THREAD, THREAD_ROW
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_before, epilogue_of
from metasched.space.plain import each_in_order
from metasched.space.structure import covering, lane_counts, merged
from metasched.stages.state import Choice, Loop, Stage

_THREADS, _VECTORS, _STEP_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024), (1, 2, 4), (2, 4, 8, 16)
_SHARERS, _BESIDE = (4, 8, 16, 32), (4, 8, 16)  # where columns are few: threads along each, and across them
_BUSY, _BLOCK, _UNROLL_LIMIT = 512, 128, 256  # with fewer threads on an SM, too few loads are in flight
_PIECES = {True: 8192, False: 128}  # by whether threads share a row
_WARPS, _HELD = (4, 8, 16), (8, 16, 32, 64)  # of a relayed piece; and each thread's registers for its terms
_MOST_RUNS = 32

# Takes the loops over rows and along them, and the stages. Gives the loop for the stores, and their vector width.
_Tiling = Callable[[list[Loop], Loop, list[Definition]], tuple[Loop, int | Choice]]


def scans(sch: Schedule, stage: Stage, target: Target, decides: bool = True) -> Iterator[tuple[str, Schedule]]:
    """With few rows, each is cut into pieces. Unless a GPU's blocks relay their totals, that reads the terms twice."""
    absorb_before(sch, stage)
    definition = sch.definition(stage)
    assert definition.scan
    axis = definition.scan.axis
    is_along = all(other.extent == 1 for other in definition.spatial_axes[definition.axes.index(axis) + 1 :])
    rows, piece = int(definition.buffer.size) // int(axis.extent), _PIECES[is_along]
    threads = rows * (_THREADS[-1] if is_along else _SHARERS[0])
    fill = threads / (_BUSY * target.cores) if target.is_gpu else rows / target.cores
    is_short = axis.extent <= 2 * piece
    for length in [0] * (is_short or fill > 1 / 8) + [piece] * (not is_short and fill < 4):
        scanner = _Scanner(sch.copy(), stage, target, decides)
        if length and is_along and target.is_gpu:
            scanner.relay()
            yield "relayed scan", scanner.sch
        else:
            scanner.schedule(length, is_along)
            yield "scan in pieces" if length else "scan", scanner.sch


class _Scanner:
    def __init__(self, sch: Schedule, stage: Stage, target: Target, decides: bool) -> None:
        self.sch, self.stage, self.target, self.decides = sch, stage, target, decides

    def pick(self, candidates: Sequence[int]) -> int | Choice:
        return self.sch.sample_categorical(candidates) if self.decides else candidates[len(candidates) // 2]

    def schedule(self, piece: int, is_along: bool) -> None:
        sch, whole = self.sch, self.sch.definition(self.stage)
        assert whole.scan
        stores = sch.run_scan(self.stage, piece)
        if piece:
            totals, before, *stores = stores
            each_in_order(sch, totals, self.target)
            _Scanner(sch, before, self.target, decides=False).schedule(0, is_along)
        self.arrange(whole, stores, partial(self.along_rows if is_along else self.across_rows, piece=piece))

    def relay(self) -> None:
        self.arrange(self.sch.definition(self.stage), self.sch.run_scan(self.stage), self.in_registers)

    def arrange(self, whole: Definition, stores: list[Stage], tiling: _Tiling) -> None:
        assert whole.scan
        sch, stores = self.sch, self.with_epilogues(stores)
        touched = [sch.definition(each) for each in (self.stage, *stores)]
        rows = sch.loops(self.stage)
        along = rows.pop(whole.axes.index(whole.scan.axis))
        finish, lanes = tiling(rows, along, touched)
        for store in stores:
            sch.reverse_compute_at(store, finish)
            sch.vector_width(store, lanes)

    def with_epilogues(self, stores: list[Stage]) -> list[Stage]:
        """Stores may share one. But one that needs a further result in any other way must wait for the whole scan."""
        sch, epilogues = self.sch, {store: epilogue_of(self.sch, store) for store in stores}
        joining = {
            store: epilogue
            for store, epilogue in epilogues.items()
            if epilogue and epilogue not in sch.descendants([x for x in stores if epilogues[x] is not epilogue])
        }
        for store, epilogue in joining.items():
            sch.inline(store, epilogue)
        return list(dict.fromkeys(joining.get(store, store) for store in stores))

    def lanes_along(self, rows: list[Loop], along: Loop, touched: list[Definition]) -> int:
        return min(lane_counts(touched, along.extent if rows else VECTOR_BYTES, self.target)[-1], 8)

    def in_registers(self, rows: list[Loop], along: Loop, touched: list[Definition]) -> tuple[Loop, int]:
        sch, lanes = self.sch, self.lanes_along(rows, along, touched)
        registers = lanes * sum(ceil_div(x.dtype.itemsize, REGISTER_BYTES) for x in touched[0].buffers)  # of a run
        runs = self.pick(sorted({min(max(held // registers, 1), _MOST_RUNS) for held in _HELD}))
        pieces, warp, run, thread, lane = sch.split(along, [None, self.pick(_WARPS), runs, WARP, lanes])
        sch.reorder([*rows, pieces, warp, thread, run, lane])
        self.spread(blocks := sch.fuse([*rows, pieces]), threads := sch.fuse([warp, thread]))
        sch.relay(blocks)
        sch.vectorize(lane)
        return threads, lanes

    def along_rows(self, rows: list[Loop], along: Loop, touched: list[Definition], piece: int) -> tuple[Loop, int]:
        sch, is_gpu, lanes = self.sch, self.target.is_gpu, self.lanes_along(rows, along, touched)
        vectors, length = self.pick(_VECTORS[: 2 if piece else None]), piece or along.extent
        counts = covering(_THREADS, -(-length // lanes))[-4:] if is_gpu else [1]
        threads = self.pick(counts)
        pieces, along = sch.split(along, [None, piece] if piece else [1, None])
        steps, thread, vector, lane = sch.split(along, [None, threads, vectors, lanes])
        if is_gpu and rows and counts[0] < WARP:
            row, beside = sch.split(merged(sch, rows), [None, WARP // counts[0]])
            sch.reorder([row, pieces, beside, thread, steps, vector, lane])
            sch.bind(beside, THREAD_ROW)
            outer = [row, pieces]
        else:
            sch.reorder([*(outer := [*rows, pieces]), thread, steps, vector, lane])
        self.spread(sch.fuse(outer), thread)
        sch.vectorize(lane)
        return steps, lanes

    def across_rows(
        self, rows: list[Loop], along: Loop, touched: list[Definition], piece: int
    ) -> tuple[Loop, int | Choice]:
        sch, (*others, columns) = self.sch, rows
        lanes = self.pick(lane_counts(touched, columns.extent, self.target)[:4])
        is_gpu, is_thin = self.target.is_gpu, math.prod(int(x.extent) for x in rows) < _BUSY * self.target.cores
        are_shared = is_gpu and is_thin and self.decides and not piece and along.extent > WARP
        count = self.pick(_BESIDE) if are_shared else covering(_THREADS[5:8], columns.extent)[-1] if is_gpu else 1
        column, thread, lane = sch.split(columns, [None, count, lanes])
        pieces, along = sch.split(along, [None, piece] if piece else [1, None])
        steps, sharer, place = sch.split(
            along, [None, self.pick(_SHARERS) if are_shared else 1, self.pick(_STEP_LENGTHS)]
        )
        sch.reorder([*others, pieces, column, thread, sharer, steps, place, lane])
        self.spread(sch.fuse([*others, pieces, column]), sharer if are_shared else thread)
        if are_shared:
            sch.bind(thread, THREAD_ROW)
        sch.vectorize(lane)
        return steps, lanes

    def spread(self, tasks: Loop, thread: Loop) -> None:
        if self.target.is_gpu:
            self.sch.bind(tasks, BLOCK)
            self.sch.bind(thread, THREAD)
            self.sch.auto_unroll(tasks, _UNROLL_LIMIT)
        else:
            self.sch.parallel(tasks)
