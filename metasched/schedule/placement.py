"""Primitives that place a stage in the loops of another, and say how its tile lies."""

from collections.abc import Sequence

from metasched.compute.definition import Axis
from metasched.errors import Mismatch
from metasched.schedule.recorder import Recorder, primitive
from metasched.stages.epilogues import placed_on
from metasched.stages.sharing import check_sharing
from metasched.stages.state import Choice, Digit, Illegal, Loop, Nest, Stage, positive, value_of
from metasched.stages.steps import steps_of
from metasched.stages.tiles import digits_of, tile_forms, volume
from metasched.stages.tree import kernel_of


class PlacementPrimitives(Recorder):
    @primitive
    def compute_at(self, stage: Stage, loop: Loop) -> None:
        """Fills a cache inside a loop of its consumer, with just the tile that one iteration reads."""
        nest, consumer = self._state.nest(stage), self._state.owner(loop)
        if nest.buffer.scope == "global" or consumer not in self._state.consumers(nest):
            raise Illegal(
                f"{stage.name} must be a shared, local or fragment stage from cache_read on {loop.stage.name}"
            )
        if nest.definition.reducer or not (nest.attach or self._state.is_untouched(nest)):
            raise Illegal(f"{stage.name} must be a plain copy, whose own loops are not scheduled")
        if nest.definition.indices not in ((), nest.definition.axes):
            raise Illegal(f"the axes of {stage.name} were merged or split, so a tile is no longer a box of them")
        if tile_forms(consumer.definition, nest.buffer) is None:
            raise Illegal(f"{stage.name} must be read at one linear index; merge axes before cache_read")
        nest.attach = loop

    @primitive
    def reverse_compute_at(self, stage: Stage, loop: Loop) -> None:
        """Computes a consumer at the end of a loop of its producer, on the finished tile.

        It may also read the stages that are already there, and reduce along axes that the tile has all of.
        """
        nest, root = self._state.nest(stage), self._state.owner(loop)
        others = [each for each in self._state.attached(root) if each.is_epilogue]
        if root.buffer.scope not in ("local", "fragment"):
            raise Illegal(f"{stage.name} must be a consumer of a result that cache_write made local")
        if not self._state.is_untouched(nest) or any(each.attach is not loop for each in others):
            raise Illegal(f"{stage.name} must be unscheduled, and go to the same loop as the other consumers")
        try:
            placed_on(root.definition, tuple(x.definition for x in self._state.nests.values() if x in (nest, *others)))
        except Mismatch as error:
            raise Illegal(str(error)) from None
        nest.attach, nest.is_epilogue = loop, True

    @primitive
    def compute_with(self, stage: Stage, loop: Loop) -> None:
        """Runs a stage inside another's outer loops, down to `loop`, which its own outer loops must match.

        What the stages read of each other stays in registers. A stage that has no loop over threadIdx.x,
        or none over threadIdx.y, is repeated by each of those threads.
        """
        nest, owner = self._state.nest(stage), self._state.owner(loop)
        if (
            nest is owner
            or nest.attach
            or self._state.attached(nest)
            or self._state.is_sharing(nest)
            or owner.shared_loop
        ):
            raise Illegal(f"{stage.name} must stand on its own, and `loop` be that of another stage which does")
        if not self._searching:  # a search plans each draw, which checks the same
            trial = self._state.copy()
            trial.nest(stage).shared_loop = loop
            check_sharing(kernel := kernel_of(trial, trial.nest(owner.stage)), steps_of(kernel))
        nest.shared_loop = loop

    @primitive
    def compute_in(self, stage: Stage, loop: Loop, axes: Sequence[int | None]) -> None:
        """Runs a stage inside a loop of another. It keeps a loop for each axis, after its versions of those around it.

        `axes` has, for each of its axes, the position of the other's axis that it goes along with, or None.
        It inherits those digits of the outer loops, and is repeated for the others.
        """
        nest, host = self._state.nest(stage), self._state.owner(loop)
        own, theirs = nest.definition.axes, host.definition.axes
        if nest is host or not self._state.is_untouched(nest):
            raise Illegal(f"{stage.name} must be unscheduled, and `loop` be that of another stage")
        if len(axes) != len(own) or not all(x is None or (type(x) is int and 0 <= x < len(theirs)) for x in axes):
            raise Illegal(f"`axes` must have {len(own)} items, each None or a position below {len(theirs)}")
        along = {theirs[position]: axis for axis, position in zip(own, axes) if position is not None}
        if len(along) + axes.count(None) < len(own) or any(a.extent != b.extent for a, b in along.items()):
            raise Illegal("axes that go along with each other must be distinct, and of the same extent")
        depth = host.loops.index(loop) + 1
        inherited = [_inherited(stage, each, along) for each in host.loops[:depth]]
        inner, tile = digits_of(host.loops[depth:]), {axis: axis.extent for axis in own}
        for axis, mine in along.items():
            tile[mine] = volume(digits := [digit for digit in inner if digit.axis is axis])
            if any(digit.stride >= tile[mine] for digit in digits):
                raise Illegal(f"the loops of {axis.name} inside `loop` must be its innermost parts")
        nest.kinds = {mine: host.kinds[each] for mine, each in zip(inherited, host.loops) if each in host.kinds}
        nest.loops = [*inherited, *(Loop(stage, (Digit(axis, extent, 1),), extent) for axis, extent in tile.items())]
        nest.shared_loop = loop

    @primitive
    def vector_width(self, stage: Stage, width: int | Choice) -> None:
        """Moves an attached stage's elements `width` at a time, where they are contiguous and aligned."""
        nest = self._attached(stage)
        nest.transfer = nest.transfer._replace(vector_width=positive(width, "the width"))

    @primitive
    def pad_rows(self, stage: Stage, elements: int | Choice) -> None:
        """Leaves a gap after each row of a tile, to spread its columns over the shared memory banks."""
        if value_of(elements) < 0:
            raise Illegal("the gap cannot be negative")
        nest = self._attached(stage)
        nest.layout = nest.layout._replace(row_gap=value_of(elements))

    @primitive
    def skew_rows(self, stage: Stage, rows: int | Choice, unit: int | Choice) -> None:
        """Pads every so many rows of a tile to an odd multiple of `unit` elements, in place of `pad_rows`.

        Threads that read down a column, `rows` apart, then meet different banks.
        """
        nest = self._attached(stage)
        if nest.is_epilogue:
            raise Illegal(f"{stage.name} must be a cache")
        nest.layout = nest.layout._replace(skew=(positive(rows, "rows"), positive(unit, "the unit")))

    @primitive
    def store_along(self, stage: Stage, dimension: int | Choice) -> None:
        """Stores a tile with this dimension last, so that a thread can read along it in vectors.

        If that transposes the tile, it is filled one element at a time.
        """
        nest, last = self._attached(stage), value_of(dimension)
        if nest.is_epilogue or not 0 <= last < len(nest.buffer.shape):
            raise Illegal(f"{stage.name} must be a cache that has the dimension {last}")
        nest.layout = nest.layout._replace(along=last if last < len(nest.buffer.shape) - 1 else None)

    @primitive
    def pack(self, stage: Stage) -> None:
        """Lays a tile out in the order in which its consumer's loops read it."""
        nest = self._attached(stage)
        forms = None if nest.is_epilogue else self._state.consumers(nest)[0].definition.linear_read(nest.buffer)
        if forms is None or len({form.only_atom for form in forms} - {None}) != len(forms):
            raise Illegal(f"{stage.name} must be a cache indexed by plain axes; use cache_read with gather=True")
        nest.layout = nest.layout._replace(packed=True)

    def _attached(self, stage: Stage) -> Nest:
        nest = self._state.nest(stage)
        if not nest.attach:
            raise Illegal(f"{stage.name} must be attached first")
        return nest


def _inherited(stage: Stage, loop: Loop, along: dict[Axis, Axis]) -> Loop:
    digits = tuple([digit._replace(axis=along.get(digit.axis, digit.axis)) for digit in loop.digits])
    is_repeated = any(digit.axis.reduces and digit.axis not in along for digit in loop.digits)
    if is_repeated or len({digit.axis.reduces for digit in digits}) > 1:
        raise Illegal(f"{stage.name} needs an axis for each reduce loop around it, and of one kind for each loop")
    return Loop(stage, digits, loop.extent)
