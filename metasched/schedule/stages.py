"""Primitives that add and remove stages, and change what they store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from metasched.compute.definition import Axis, Definition
from metasched.hardware.resources import round_up
from metasched.ir.affine import affine
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.expr import (
    SCOPES,
    TRUE,
    ZERO,
    Access,
    Buffer,
    Expr,
    Op,
    Var,
    accesses,
    cast,
    flattened,
    in_bounds,
    op,
    rewrite,
    substitute,
    uncast,
    variables,
    walk,
    zero,
)
from metasched.ir.extent import ceil_div
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.schedule.recorder import Recorder, primitive, remembered
from metasched.stages.effects import is_start_of
from metasched.stages.sharing import same_places
from metasched.stages.state import Choice, Illegal, Nest, Stage, positive, value_of, whole_loops

_Reindex = Callable[[Sequence[Expr], Ranges], Sequence[Expr]]


class StagePrimitives(Recorder):
    @primitive
    def stage(self, position: int) -> Stage:
        """The stage at this place in the current order, where producers come before consumers."""
        if type(position) is not int or not 0 <= position < len(self._state.nests):
            raise Illegal(f"there are {len(self._state.nests)} stages, so none is at {position!r}")
        return list(self._state.nests)[position]

    @primitive
    def inline(self, stage: Stage, into: Stage) -> None:
        """Recomputes an elementwise stage wherever `into` reads it. A stage that none reads is dropped."""
        nest, consumer = self._state.nest(stage), self._state.nest(into)
        source = nest.definition
        if source.reducer or source.buffers[1:] or not all(isinstance(index, Axis) for index in source.indices):
            raise Illegal(f"{stage.name} is not an elementwise stage over its own axes, with one result")
        if nest.attach or self._state.attached(nest) or self._state.is_sharing(nest):
            raise Illegal(f"{stage.name} is attached, has stages attached, or shares loops")
        if source.buffer.scope != "global" or nest.update or is_start_of(source.buffer, consumer):
            raise Illegal(f"{stage.name} is a cache, a scatter or the start of one")
        if source.buffer not in consumer.definition.reads:
            raise Illegal(f"{into.name} does not read {stage.name}")
        consumer.definition = _inlined(source, consumer.definition)
        if not self._state.consumers(nest) and source.buffer not in self.workload.outputs:
            del self._state.nests[stage]

    @primitive
    def outline(self, stage: Stage, factor: int, *, dtype: str | None = None, whole: bool = False) -> Stage:
        """The inverse of `inline`: makes a stage of one factor of a product, which is then a plain operand.

        A float8 factor may be given a half-precision `dtype`, which holds all of its values.
        With `whole`, the parts of an axis that was split count as one again.
        """
        nest = self._state.nest(stage)
        before, factors = nest.definition, flattened(nest.definition.body, "mul")
        if type(factor) is not int or not 0 <= factor < len(factors) or not accesses(value := uncast(factors[factor])):
            raise Illegal(f"{stage.name} has no factor at {factor!r} that reads a tensor")
        if not self._state.is_untouched(nest) or len(before.buffers) > 1:
            raise Illegal(f"{stage.name} must have one result, and loops that are not yet scheduled")
        if dtype is not None:
            if not value.dtype.is_float8 or dtype not in (DType.FLOAT16, DType.BFLOAT16):
                raise Illegal("only float8 can change its dtype, to float16 or bfloat16")
            value = cast(cast(value, FLOAT32), DType(dtype))
        dims = zip(before.indices, before.buffer.shape) if whole else ()
        joins: dict[Var, Expr] = {Axis(variables(x)[0].name, extent=n): x for x, n in dims if isinstance(x, Op)}
        value = rewrite(value, lambda node: next((axis for axis, index in joins.items() if index == node), None))
        stored = _by_storage_order(max(accesses(value), key=lambda read: read.buffer.nbytes))
        indices = [*(var for var in variables(value) if var not in stored), *stored]
        axes = tuple(Axis(a.name, extent=a.extent) for a in indices if isinstance(a, Axis))
        buffer = Buffer(f"{stage.name}_factor", tuple(axis.extent for axis in axes), value.dtype)
        factors[factor] = cast(buffer.at(*(joins.get(x, x) for x in indices)), factors[factor].dtype)
        nest.definition = replace(before, body=reduce(Expr.__mul__, factors))
        producer = Nest.of(Definition((buffer,), axes, axes, substitute(value, dict(zip(indices, axes)))))
        self._state.insert(producer, nest, after=False)
        return producer.stage

    @primitive
    def compute_per_read(self, stage: Stage) -> list[Stage]:
        """Replaces a stage by one for each place at which its one reader, an elementwise stage, reads it.

        Each has the reader's axes. This is how the halves of a product become two that a kernel can compute together.
        """
        nest, readers = self._state.nest(stage), self._state.consumers(self._state.nest(stage))
        source = nest.definition
        if len(readers) != 1 or readers[0].definition.reducer or source.buffer in self.workload.outputs:
            raise Illegal(f"{stage.name} must be read by just one stage, which is elementwise")
        is_plain = source.indices == source.spatial_axes and len(source.buffers) == 1
        if not is_plain or not all(map(self._state.is_untouched, (nest, *readers))):
            raise Illegal(f"{stage.name} must have one result, and neither it nor its reader be scheduled")
        readers[0].definition, parts = _per_read(source, readers[0].definition)
        nests = list(map(Nest.of, parts))
        for each in nests:
            self._state.insert(each, readers[0], after=False)
        del self._state.nests[stage]
        return [each.stage for each in nests]

    @primitive
    def cache_read(
        self, stage: Stage, operand: int, scope: str, *, gather: bool = False, widen: bool = False, whole: bool = False
    ) -> Stage:
        """Adds a stage that copies one of a stage's distinct reads, counted from the left, into `scope`.

        The copy has the tensor's dimensions or, with `gather` or if the read is not linear and not `whole`,
        one for each axis that the read uses. With `widen` it holds values as the stage casts them.
        """
        nest = self._state.nest(stage)
        if nest.attach or nest.update or operand_at(nest, operand).buffer.scope != "global":
            raise Illegal("only a stage that is not attached can cache, and only from global memory")
        nest.definition, made = _with_cached_read(nest.definition, operand, checked_scope(scope), gather, widen, whole)
        copy = Nest.of(made)
        self._state.insert(copy, nest, after=False)
        return copy.stage

    @primitive
    def share_read(self, stage: Stage, operand: int, copy: Stage) -> None:
        """Makes one of a stage's reads use the copy that `cache_read` has made of the same elements for another."""
        nest, source = self._state.nest(stage), self._state.nest(copy).definition
        before, original = nest.definition, source.body
        read = operand_at(nest, operand)
        if source.reducer or not isinstance(original, Access) or original.buffer is not read.buffer or stage is copy:
            raise Illegal(f"{copy.name} must be a plain copy of {read.buffer.name}")
        indices = read.indices
        if source.indices != original.indices:
            pairs = same_places(source, original.indices, before, read.indices)
            if pairs is None or not pairs.keys() >= {axis for axis in source.axes if axis.extent > 1}:
                raise Illegal(f"{stage.name} does not read the elements that {copy.name} copies")
            # An axis of one element leaves no trace in an index, but a tile may pad it.
            units = dict(zip(variables(original), variables(read))) | pairs
            indices = tuple(
                substitute(index, {axis: units.get(axis, ZERO) for axis in source.axes}) for index in source.indices
            )
        if nest.attach or self._state.attached(nest):
            raise Illegal(f"{stage.name} must not be attached, nor have stages attached")
        nest.definition = replace(
            before, body=rewrite(before.body, lambda x: source.buffer.at(*indices) if x == read else None)
        )
        self._state.sort()

    @primitive
    def cache_write(self, stage: Stage, scope: str) -> Stage:
        """Makes a stage compute into `scope`, and adds the stage that writes the result back."""
        nest = self._state.nest(stage)
        if nest.attach or nest.buffer.scope != "global" or nest.update:
            raise Illegal(f"{stage.name} is attached, is a scatter, or does not write to global memory")
        if len(nest.definition.buffers) > 1:
            raise Illegal(f"{stage.name} has several results, which it always accumulates locally")
        nest.definition, made = _with_cached_write(nest.definition, checked_scope(scope))
        write_back = Nest.of(made)
        write_back.stage.name = nest.buffer.name
        self._state.insert(write_back, nest, after=True)
        return write_back.stage

    @primitive
    def transform_layout(self, stage: Stage, order: Sequence[int]) -> None:
        """Stores an intermediate result with its dimensions in this order."""
        nest = self._state.nest(stage)
        before, dims = nest.definition, [value_of(dim) for dim in order]
        if sorted(dims) != list(range(len(before.indices))):
            raise Illegal(f"the order must list each of the {len(before.indices)} dimensions of {stage.name} once")
        moved = {buffer: buffer.reshaped(buffer.shape[dim] for dim in dims) for buffer in before.buffers}
        self._redirect(nest, moved, lambda indices, _: [indices[dim] for dim in dims])
        indices = tuple(before.indices[dim] for dim in dims)
        nest.definition = replace(before, buffers=tuple(moved.values()), indices=indices)

    @primitive
    def align_rows(self, stage: Stage, multiple: int | Choice) -> None:
        """Stores an elementwise intermediate with zeros after each row, up to a multiple of so many elements."""
        nest = self._state.nest(stage)
        before, step = nest.definition, positive(multiple, "the multiple")
        if before.reducer or before.indices != before.axes or not self._state.is_untouched(nest):
            raise Illegal(f"{stage.name} must be an elementwise stage over its own axes, which are not yet scheduled")
        *outer, last = before.axes
        wide = Axis(last.name, extent=round_up(last.extent, step))
        buffer, axes = before.buffer.reshaped((*before.buffer.shape[:-1], wide.extent)), (*outer, wide)
        self._redirect(nest, {before.buffer: buffer})
        value = op("select", op("lt", wide, last.extent), substitute(before.body, {last: wide}), zero(buffer.dtype))
        nest.definition = Definition((buffer,), axes, axes, value)
        nest.loops = whole_loops(stage, nest.definition)

    @primitive
    def cut_dimension(self, stage: Stage, dimension: int, length: int | Choice) -> None:
        """Stores one dimension of an intermediate as two: pieces of this length, and the places in a piece.

        If the last piece sticks out, the stage computes it from zeros.
        """
        nest, size = self._state.nest(stage), positive(length, "the length")
        before, dim = nest.definition, value_of(dimension)
        old = before.indices[dim] if 0 <= dim < len(before.indices) else None
        if not isinstance(old, Axis) or not self._state.is_untouched(nest):
            raise Illegal(f"{stage.name} must be unscheduled, and have an axis for its dimension {dim}")
        part, place = Axis("part", extent=ceil_div(old.extent, size)), Axis(old.name, extent=size)
        axes = tuple(new for axis in before.axes for new in ((part, place) if axis is old else (axis,)))
        ranges, body = replace(before, axes=axes).ranges, substitute(before.body, {old: part * size + place})
        shape = *before.buffer.shape[:dim], part.extent, size, *before.buffer.shape[dim + 1 :]
        moved = {buffer: buffer.reshaped(shape) for buffer in before.buffers}

        def cut(indices: Sequence[Expr], known: Ranges) -> list[Expr]:
            pieces = (simplify(each, known) for each in (indices[dim] // size, indices[dim] % size))
            return [*indices[:dim], *pieces, *indices[dim + 1 :]]

        self._redirect(nest, moved, cut)
        indices = *before.indices[:dim], part, place, *before.indices[dim + 1 :]
        body = rewrite(body, lambda node: guarded(node, ranges)) if old.extent % size else body
        nest.definition = Definition(tuple(moved.values()), axes, indices, body, before.reducer)
        nest.loops = whole_loops(stage, nest.definition)

    def _redirect(self, nest: Nest, moved: Mapping[Buffer, Buffer], reindex: _Reindex = lambda same, _: same) -> None:
        """Makes a stage's consumers read other buffers."""
        if nest.buffer.scope != "global" or any(buffer in self.workload.outputs for buffer in moved):
            raise Illegal(f"{nest.stage.name} must be in global memory, and not an output")

        def move(ranges: Ranges, node: Expr) -> Expr | None:
            if isinstance(node, Access) and node.buffer in moved:
                return moved[node.buffer].at(*reindex(node.indices, ranges))
            return None

        if nest.update or any(is_start_of(nest.buffer, consumer) for consumer in self._state.consumers(nest)):
            raise Illegal(f"{nest.stage.name} shares its memory with a scatter")
        if any(consumer.offload for consumer in self._state.consumers(nest)):
            raise Illegal(f"a library reads {nest.stage.name}; change its layout before offload")
        for consumer in self._state.consumers(nest):
            body = rewrite(consumer.definition.body, partial(move, consumer.definition.ranges))
            consumer.definition = replace(consumer.definition, body=body)


@remembered
def _inlined(source: Definition, consumer: Definition) -> Definition:
    return replace(consumer, body=rewrite(consumer.body, source.value_at))


@remembered
def _per_read(source: Definition, reader: Definition) -> tuple[Definition, list[Definition]]:
    """The reader, and a stage for each of its reads."""
    parts: dict[Expr, Definition] = {}
    # A side of one element leaves no trace in a read, but a product needs an axis for it.
    units = [axis for axis in source.spatial_axes if axis.extent == 1]
    spatial = reader.axes if any(axis.extent == 1 for axis in reader.axes) else (*units[:1], *reader.axes)
    for read in (read for read in reader.operands if read.buffer is source.buffer):
        if guarded(read, reader.ranges) or any(map(accesses, read.indices)):
            raise Illegal(f"a read of {source.buffer.name} is masked, or looked up")
        own = {x: Axis(x.name, extent=x.extent, reduces=x.reduces) for x in (*spatial, *source.reduce_axes)}
        renamed, axes = dict[Var, Expr](own.items()), tuple(own.values())
        places = dict[Var, Expr](zip(source.spatial_axes, read.indices))
        places |= zip(units, (x for x in spatial if x.extent == 1))
        body = substitute(substitute(source.body, places), renamed)
        buffer = Buffer(f"{source.buffer.name}_{len(parts)}", tuple(x.extent for x in spatial), read.dtype)
        parts[read] = Definition((buffer,), axes, axes[: len(spatial)], body, source.reducer)
    place = [axis if axis in reader.axes else ZERO for axis in spatial]
    body = rewrite(reader.body, lambda node: parts[node].buffer.at(*place) if node in parts else None)
    return replace(reader, body=body), list(parts.values())


@remembered
def _with_cached_read(
    before: Definition, operand: int, scope: str, gather: bool, widen: bool, whole: bool
) -> tuple[Definition, Definition]:
    """The reader, and the copy."""
    read = before.operands[operand]
    if gather or (before.operand_forms[operand] is None and not whole):
        indices: tuple[Expr, ...] = _by_storage_order(read)
        axes = tuple(Axis(a.name, extent=a.extent) for a in indices if isinstance(a, Axis))
        value = rewrite(read, lambda node: guarded(node, before.ranges))
        value = substitute(value, dict(zip(variables(*indices), axes)))
    else:
        indices, axes = read.indices, _axes_of(read.buffer)
        value = read.buffer.at(*axes)
    casts = (node for node in walk(before.body) if isinstance(node, Op) and node.name == "cast")
    replaced = next((node for node in casts if node.args[0] == read), read) if widen else read
    cache = Buffer(f"{read.buffer.name}_{scope}", tuple(axis.extent for axis in axes), replaced.dtype, scope)
    body = rewrite(before.body, lambda node: cache.at(*indices) if node == replaced else None)
    return replace(before, body=body), Definition((cache,), axes, axes, cast(value, cache.dtype))


@remembered
def _with_cached_write(before: Definition, scope: str) -> tuple[Definition, Definition]:
    """The stage, and its write-back."""
    result, axes = before.buffer, _axes_of(before.buffer)
    cache = Buffer(f"{result.name}_{scope}", result.shape, result.dtype, scope)
    return replace(before, buffers=(cache,)), Definition((result,), axes, axes, cache.at(*axes))


def operand_at(nest: Nest, position: int) -> Access:
    operands = nest.definition.operands
    if type(position) is not int or not 0 <= position < len(operands):
        raise Illegal(f"{nest.stage.name} has {len(operands)} operands, so none is at {position!r}")
    return operands[position]


def guarded(node: Expr, ranges: Ranges) -> Expr | None:
    """A read that is safe anywhere: it is leaving the `where` that may have kept it in bounds."""
    if not isinstance(node, Access):
        return None
    guard = simplify(in_bounds(node.indices, node.buffer.shape), ranges)
    return None if guard == TRUE else op("select", guard, node, zero(node.dtype))


def checked_scope(scope: str) -> str:
    if scope not in SCOPES:
        raise Illegal(f"the scope must be one of {', '.join(SCOPES)}, not {scope!r}")
    return scope


def _axes_of(buffer: Buffer) -> tuple[Axis, ...]:
    return tuple(Axis(f"x{dim}", extent=extent) for dim, extent in enumerate(buffer.shape))


def _by_storage_order(read: Access) -> tuple[Var, ...]:
    """The axes of a read, ending with the one that moves through memory in the smallest steps."""
    places: dict[Var, tuple[int, int]] = {}
    for dim, index in enumerate(read.indices):
        terms = affine(index).terms
        for var in variables(index):
            places[var] = dim, -min((abs(scale) for term, scale in terms.items() if var in variables(term)), default=0)
    return tuple(sorted(places, key=places.__getitem__))
