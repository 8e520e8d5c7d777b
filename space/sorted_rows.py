"""Sorts the rows of products in which a loaded index picks a matrix for each, as in a layer of experts."""

import math
from collections.abc import Iterator
from contextlib import suppress

from metasched.errors import Mismatch, ScheduleError
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.target import Target
from metasched.schedule.rows import Rows
from metasched.schedule.schedule import Schedule
from metasched.space.fusion import absorb_producers
from metasched.space.repacking import copy_in_vectors
from metasched.space.scatters import schedule_table
from metasched.space.structure import covering
from metasched.stages.state import Stage

_TILES, _WIDEST_ON_A_CPU = (16, 32, 64, 128, 256), 64
_FEW_SHARERS = 0.5  # with fewer rows for each matrix, it may be quicker to read a matrix for each row


def row_orders(sch: Schedule, target: Target) -> Iterator[tuple[str, Schedule]]:
    """The schedules from which the other rules start, each with its name."""
    for product in _keyed(sch):
        _in_halves(sch, product)
    for product in _keyed(sch):
        with suppress(Mismatch):
            rows = Rows(sch.definition(product))
            stages, sharers = _following(sch, product, rows), int(rows.row.extent) / rows.keys
            break
    else:
        yield "", sch
        return
    for tile in _tiles(sharers, target):
        for table in (variant := sch.copy()).sort_rows(stages, tile):
            variant = _with_table(variant, table, target)
        variant.stages()  # gives handles on the others that it has added
        name, gathers = f"rows sorted into {tile}s", _gathers(variant, stages)
        yield from _renamed(name, row_orders(variant.copy(), target))
        if target.is_gpu and gathers and tile >= _WIDEST_ON_A_CPU:  # so that TMA can load them
            for each in gathers:
                absorb_producers(variant, each)
                copy_in_vectors(variant, each, VECTOR_BYTES // variant.definition(each).buffer.dtype.itemsize)
            yield from _renamed(f"{name} ahead", row_orders(variant, target))
    if sharers < _FEW_SHARERS:
        yield "", sch


def _keyed(sch: Schedule) -> list[Stage]:
    return [stage for stage in sch.known_stages if sch.definition(stage).key_of_rows]


def _in_halves(sch: Schedule, product: Stage) -> None:
    """If a gate takes one half of it for the other, as in SwiGLU, those become two products with one epilogue."""
    result, readers = sch.definition(product).buffer, list(map(sch.definition, sch.consumers(product)))
    reads = [read for reader in readers for read in reader.operands if read.buffer is result]
    if len(reads) == 2 and readers[0].buffer.size * 2 == result.size:
        with suppress(ScheduleError):
            sch.compute_per_read(product)


def _renamed(name: str, further: Iterator[tuple[str, Schedule]]) -> Iterator[tuple[str, Schedule]]:
    """Products with another key take their first order, or the combinations would be too many."""
    rest, sch = next(further)
    yield ", ".join(filter(None, (name, rest))), sch


def _following(sch: Schedule, product: Stage, rows: Rows) -> list[Stage]:
    """The products with its key, and whatever goes on from those row by row."""
    found: list[Stage] = []
    for stage in filter(sch.is_untouched, sch.known_stages):
        definition = sch.definition(stage)
        follows = not definition.key_of_rows and not definition.reads.isdisjoint(rows.ranks)
        is_upstream = not set(found).isdisjoint(sch.descendants([stage]))
        waits = any(x not in found and x in sch.descendants(found) for x in sch.producers(stage))
        if (stage is product or found) and (follows or rows.has_key(definition)) and not (is_upstream or waits):
            with suppress(Mismatch):
                rows.added(definition)
                found.append(stage)
    if not found:
        raise Mismatch("the product does not go row by row")
    return found


def _tiles(sharers: float, target: Target) -> list[int]:
    """A matrix's last tile is half empty on average, and each tile reads the whole matrix.

    A search times one routing, which may happen to fill the largest tiles. So those need four times their rows.
    """
    fitting = covering(_TILES, math.ceil(1.5 * sharers))
    fitting = [
        tile for tile in fitting if tile <= (max(sharers / 4, _TILES[-2]) if target.is_gpu else _WIDEST_ON_A_CPU)
    ]
    return fitting[-2:] if fitting[-1] == _TILES[-1] else fitting[-1:]


def _gathers(sch: Schedule, stages: list[Stage]) -> list[Stage]:
    producers = dict.fromkeys(x for stage in stages for x in sch.producers(stage) if x not in stages)
    return [x for x in producers if sch.has_sorted_rows(x)]


def _with_table(sch: Schedule, table: Stage, target: Target) -> Schedule:
    """The stage that counts offsets to give a row's key, if there is one, counts as a table too."""
    absorb_producers(sch, table)
    for source in filter(sch.is_untouched, sch.producers(table)):
        if sch.definition(source).reducer_name == "sum" and not sch.definition(source).buffer.dtype.is_float:
            sch = _with_table(sch, source, target)
    return schedule_table(sch, table, target) if sch.is_untouched(table) else sch
