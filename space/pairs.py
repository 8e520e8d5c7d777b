"""The space for a product of few rows whose reader needs its elements in pairs, as RoPE and a gate do.

It becomes two products, one for each half of the pairs, and the reader their epilogue.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from metasched.errors import ScheduleError
from metasched.hardware.target import Target
from metasched.ir.stmt import BLOCK, THREAD
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import is_read_twice, split_divided_axes
from metasched.space.rows import shared_rows
from metasched.space.streaming import streamed_products
from metasched.space.structure import Rule
from metasched.stages.state import Stage

_THREADS = 128


def paired_products(
    sch: Schedule, stage: Stage, target: Target, rules: Sequence[Rule] = (streamed_products, shared_rows)
) -> Iterator[tuple[str, Schedule]]:
    if not (target.is_gpu and is_read_twice(sch, stage) and (paired := _in_pairs(sch, stage))):
        return
    sch, (first, second) = paired
    for rule in rules:
        for name, variant in rule(sch.copy(), first, target):
            if not variant.is_untouched(second):
                yield f"pairs, {name}", variant


def _in_pairs(sch: Schedule, product: Stage) -> tuple[Schedule, list[Stage]] | None:
    """If the reader has a result for both of a pair, those are half a row apart, or neighbours."""
    (reader,) = sch.consumers(product)
    is_gate = sch.definition(reader).buffer.size < sch.definition(product).buffer.size
    split_divided_axes(sch, reader)
    for are_apart in (None,) if is_gate else (True, False):
        with suppress(ScheduleError):
            variant = sch.copy()
            if are_apart is not None:
                _both_at_once(variant, reader, are_apart)
            if len(halves := variant.compute_per_read(product)) == 2:
                return variant, halves
    return None


def _both_at_once(sch: Schedule, reader: Stage, are_apart: bool) -> None:
    """What is left of the reader only moves results, and so gets no kernel if their stores can do that."""
    row = max(sch.loops(reader)[::-1], key=lambda loop: loop.extent > 1)
    outer, inner = sch.split_axis(row, max(row.extent // 2, 1) if are_apart else 2)
    sch.unroll_results(outer if are_apart else inner)
    *rows, last = sch.loops(reader)
    turns, thread = sch.split(last, [None, _THREADS])
    sch.bind(sch.fuse([*rows, turns]), BLOCK)
    sch.bind(thread, THREAD)
