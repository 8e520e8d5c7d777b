"""Primitives for scans and scatters, which then go through each of their terms once."""

from dataclasses import replace

from metasched.compute.definition import Axis, Definition, joined
from metasched.compute.forms import Scatter
from metasched.compute.sorting import Sorting
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import (
    Access,
    Buffer,
    Expr,
    Op,
    Var,
    all_of,
    in_bounds,
    op,
    ravel,
    rewrite,
    substitute,
    unravel,
    variables,
)
from metasched.ir.extent import ceil_div
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.schedule.recorder import Recorder, primitive
from metasched.stages.state import REPLACE, Choice, Illegal, Loop, Nest, Running, Stage, value_of, whole_loops


class EffectPrimitives(Recorder):
    @primitive
    def run_scan(self, stage: Stage, piece: int | Choice = 0) -> list[Stage]:
        """Makes a scan compute its terms into registers, and combine them in order. It gives the stages that it adds.

        The last ones store its results. They are to be attached to a serial loop along the scan, around its innermost
        parts, with at most a loop over threadIdx.x between the two. If it starts again at each `piece`, two stages come
        first: the total of each piece, and a scan of those.
        """
        nest, length = self._untouched(stage), value_of(piece)
        before, scan, reducer = nest.definition, nest.definition.scan, nest.definition.reducer
        if not scan or not reducer or length < 0:
            raise Illegal(f"{stage.name} must be a scan, and a piece not negative")
        held = tuple(Buffer(f"{x.name}_terms", x.shape, x.dtype, "local") for x in before.buffers)
        added = _before_each_piece(before, length) if length else []
        own = dict[Var, Expr]((axis, _like(axis)) for axis in before.spatial_axes)
        values: list[Expr] = [x.at(*own.values()) for x in held]
        if length:
            place = [own[axis] // length if axis is scan.axis else own[axis] for axis in own]
            values = reducer.combine([x.at(*place) for x in added[-1].buffers], values)
        wanted = {*self.workload.outputs}.union(*(x.definition.reads for x in self._state.consumers(nest)))
        axes = tuple(axis for axis in own.values() if isinstance(axis, Axis))
        stores = [Definition((x,), axes, axes, value) for x, value in zip(before.buffers, values) if x in wanted]
        _redefine(nest, Definition(held, before.spatial_axes, before.indices, joined(scan.terms)))
        nest.running = Running(scan.axis, reducer, length)
        return self._added([*added, *stores])

    @primitive
    def relay(self, loop: Loop) -> None:
        """Lets the blocks of a scan each take one piece of a row, and wait for the totals of the pieces before it.

        The loop goes through rows and then pieces. The stores are attached to the loop over threads inside it, so that
        a piece stays in registers. A small kernel runs first, and clears the memory through which totals are passed.
        """
        nest = self._state.owner(loop)
        if not nest.running:
            raise Illegal(f"{nest.stage.name} needs run_scan first")
        nest.annotate(loop, relay=True)

    @primitive
    def scatter(self, stage: Stage) -> list[Stage]:
        """Makes a scatter go through its terms, and combine each into its element. It gives the stages that it adds.

        One fills the result beforehand. A stage that only adds the result to a tensor is taken in, and if that is an
        input which it updates, nothing is filled. Threads that may meet at an element combine atomically.
        """
        nest = self._untouched(stage)
        before, scatter, reducer = nest.definition, nest.definition.scatter, nest.definition.reducer
        if not scatter or not reducer or not reducer.name:
            raise Illegal(f"{stage.name} must be a scatter")
        axes = tuple(map(_like, before.spatial_axes))
        start, readers = Definition((before.buffer,), axes, axes, reducer.identity[0]), self._state.consumers(nest)
        if len(readers) == 1 and before.buffer not in self.workload.outputs and self._state.is_untouched(readers[0]):
            reader, own = readers[0].definition, before.buffer.at(*readers[0].definition.axes)
            match reader.body:
                case Op("add", (old, new)) if new == own and reducer.name == "sum" and _is_pointwise(reader, before):
                    if before.buffer not in replace(reader, body=old).reads:
                        start = replace(reader, body=old)
                        del self._state.nests[readers[0].stage]
        return self._update(nest, before, scatter, start, reducer.name)

    @primitive
    def scatter_changes(self, stage: Stage, *, compares: bool = False) -> list[Stage]:
        """Makes a stage store only the elements that a scatter of maxima reaches. It gives the stages that it adds.

        It must choose the others from another tensor, as `ms.scatter` does. If it `compares` each term's place with all
        others, the scatter itself is not needed.
        """
        nest = self._untouched(stage)
        before = nest.definition
        source = next((x for x in self._state.producers(nest) if x.definition.scatter), None)
        if not source or not (parts := changes_of(before, source.definition)):
            raise Illegal(f"{stage.name} must change only the elements that a scatter of maxima reaches")
        (read, test, new, old), theirs = parts, source.definition
        assert theirs.scatter
        mine = dict[Var, Expr](zip(theirs.spatial_axes, read.indices))
        places = {mine[axis]: substitute(place, mine) for axis, place in theirs.scatter.places.items()}
        at = {axis: place for axis, place in places.items() if isinstance(axis, Var)}
        rivals = _rivals(theirs, theirs.scatter) if compares else None
        winner = rivals.buffer.at(*(mine.get(x, x) for x in _term_axes(theirs, theirs.scatter))) if rivals else read
        own = substitute(theirs.scatter.term, mine)
        test, new = (rewrite(x, lambda node: own if node == read else None) for x in (test, new))
        condition = all_of([substitute(theirs.scatter.condition, mine), op("eq", winner, own), test])
        changed = Scatter(at, substitute(condition, at), substitute(new, at))
        whole = replace(before, axes=(*before.axes, *theirs.reduce_axes))
        added = self._update(nest, whole, changed, replace(before, body=old), REPLACE)
        if not self._state.consumers(source) and source.buffer not in self.workload.outputs:
            del self._state.nests[source.stage]
        return [*self._added([rivals] if rivals else []), *added]

    @primitive
    def permute(self, stage: Stage) -> list[Stage]:
        """Makes a scatter store each term at its place, with nothing filled first. The `math` must have `permutes`.

        The stages that only go on from each of its elements do the same in its stead. It gives all that then store.
        """
        nest = self._untouched(stage)
        before, scatter = nest.definition, nest.definition.scatter
        if not scatter or "permutes" not in self.workload.math:
            raise Illegal(f'{stage.name} must be a scatter, in a workload with math="permutes"')
        readers = filter(self._state.is_untouched, self._state.consumers(nest))
        stores = [x for x in readers if _goes_on(x.definition, before)]
        for store in stores:
            reader = store.definition
            at = dict[Var, Expr]((x, scatter.places.get(y, y)) for x, y in zip(reader.axes, before.spatial_axes))
            term = rewrite(substitute(reader.body, at), lambda x: scatter.term if _reads(x, before) else None)
            moved = scatter._replace(term=simplify(term, before.ranges))
            _store_terms(store, before, moved, reader.buffer, _start_of(reader.buffer), REPLACE)
        if self._state.consumers(nest) or before.buffer in self.workload.outputs:
            _store_terms(nest, before, scatter, before.buffer, _start_of(before.buffer), REPLACE)
            stores.append(nest)
        else:
            del self._state.nests[stage]
        self._state.sort()
        return [store.stage for store in stores]

    @primitive
    def sort_terms(self, stage: Stage) -> list[Stage]:
        """Sorts the terms of a scatter by their places, and gives the stages that do.

        Each element then reduces one run of them, in a fixed order, and `skip_masked` leaves out the others.
        """
        nest = self._untouched(stage)
        before, scatter = nest.definition, nest.definition.scatter
        if not scatter or not before.reducer or not can_sort(before):
            raise Illegal(f"{stage.name} must be a scatter whose places depend only on its reduce axes")
        extents, shape = [axis.extent for axis in before.reduce_axes], [axis.extent for axis in _placed(before)]
        row = Axis("row", extent=before.terms_per_result)
        sources: dict[Var, Expr] = dict(zip(before.reduce_axes, unravel(row, extents)))
        place = list(map(scatter.places.get, _placed(before)))
        indices, count = [x for x in place if x], before.buffer.reshaped(shape).size
        key = op("select", op("and", in_bounds(indices, shape), scatter.condition), ravel(indices, shape), count)
        sorting = Sorting(row, substitute(key, sources), count + 1, 1)
        along, own = Axis("r", extent=row.extent, reduces=True), ravel(_placed(before), shape)
        is_own = op(
            "and", op("le", sorting.first_tile(own).expr, along), op("lt", along, sorting.first_tile(own + 1).expr)
        )
        term = substitute(substitute(scatter.term, sources), {row: sorting.row_of(along, 0).expr})
        body = op("select", is_own, term, before.reducer.identity[0])
        _redefine(nest, replace(before, axes=(*before.spatial_axes, along), body=body))
        return self._added(sorting.stages)

    def _update(self, nest: Nest, whole: Definition, scatter: Scatter, start: Definition, how: str) -> list[Stage]:
        """`start` gives the result's elements before the scatter."""
        result, updated = start.buffer, self.workload.updated.get(start.buffer)
        is_there = updated is not None and simplify(start.body, start.ranges) == simplify(
            updated.at(*start.axes), start.ranges
        )
        first = updated if updated and is_there else _start_of(result)
        _store_terms(nest, whole, scatter, result, first, how)
        return self._added([] if is_there else [replace(start, buffers=(first,))])

    def _untouched(self, stage: Stage) -> Nest:
        nest = self._state.nest(stage)
        if not self._state.is_untouched(nest) or nest.definition.indices != nest.definition.spatial_axes:
            raise Illegal(f"{stage.name} must be unscheduled")
        return nest

    def _added(self, definitions: list[Definition]) -> list[Stage]:
        nests = list(map(Nest.of, definitions))
        self._state.nests |= {nest.stage: nest for nest in nests}
        self._state.sort()
        return [nest.stage for nest in nests]


def _store_terms(nest: Nest, whole: Definition, scatter: Scatter, result: Buffer, first: Buffer, how: str) -> None:
    """The result goes on in the memory of `first`."""
    own: dict[Var, Axis] = {axis: _like(axis) for axis in _term_axes(whole, scatter)}
    place = tuple(substitute(scatter.places.get(axis, axis), own) for axis in whole.spatial_axes)
    ranges = Ranges.of_extents({axis: axis.extent for axis in own.values()})
    tests = (in_bounds(place, result.shape), substitute(scatter.condition, own))
    body = op("tuple", simplify(all_of(tests), ranges), first.at(*place), substitute(scatter.term, own))
    _redefine(nest, Definition((result,), tuple(own.values()), place, body))
    nest.update = how


def _start_of(result: Buffer) -> Buffer:
    return Buffer(f"{result.name}_start", result.shape, result.dtype)


def _reads(expr: Expr, stage: Definition) -> bool:
    return isinstance(expr, Access) and expr.buffer is stage.buffer


def _goes_on(reader: Definition, source: Definition) -> bool:
    """Whether each of its elements needs, of the source, only that at the same place."""
    if reader.reducer or reader.indices != reader.axes or reader.buffer.shape != source.buffer.shape:
        return False
    own = simplify(source.buffer.at(*reader.axes), reader.ranges)
    return all(simplify(read, reader.ranges) == own for read in reader.operands if _reads(read, source))


def changes_of(stage: Definition, maxima: Definition) -> tuple[Access, Expr, Expr, Expr] | None:
    """If it keeps the old value where no term arrives: its read of the maxima, its test, the new value and the old."""
    match stage.body, [read for read in stage.operands if read.buffer is maxima.buffer]:
        case Op("select", (test, new, old)), [read] if maxima.reducer and maxima.reducer_name == "max":
            least = maxima.reducer.identity[0]
            unreached = evaluate(rewrite(test, lambda x: least if x == read else None), {})
            extents = [(axis, axis.extent) for axis in stage.axes]
            is_plain = len(set(read.indices)) == len(read.indices) and not stage.reducer and not read.dtype.is_float
            is_plain = is_plain and all(pair in extents for pair in zip(read.indices, read.buffer.shape))
            if is_plain and unreached == 0 and maxima.buffer not in replace(stage, body=old).reads:
                return read, test, new, old
    return None


def can_sort(stage: Definition) -> bool:
    scatter = stage.scatter
    return bool(scatter and set(variables(*scatter.places.values(), scatter.condition)) <= set(stage.reduce_axes))


def _placed(stage: Definition) -> list[Axis]:
    return [axis for axis in stage.spatial_axes if stage.scatter and axis in stage.scatter.places]


def _term_axes(stage: Definition, scatter: Scatter) -> list[Axis]:
    """Its reduce axes stand where the first axis with a place does."""
    first = next(axis for axis in stage.spatial_axes if axis in scatter.places)
    parts = (stage.reduce_axes if x is first else () if x in scatter.places else (x,) for x in stage.spatial_axes)
    return [axis for part in parts for axis in part]


def _rivals(maxima: Definition, scatter: Scatter) -> Definition:
    """For each term, the maximum of those with its place."""
    own: dict[Var, Axis] = {axis: _like(axis) for axis in _term_axes(maxima, scatter)}
    at = {axis: substitute(scatter.places.get(axis, axis), own) for axis in maxima.spatial_axes}
    axes, body = tuple(own.values()), substitute(maxima.body, dict[Var, Expr](at.items()))
    buffer = Buffer(f"{maxima.buffer.name}_of_rivals", tuple(axis.extent for axis in axes), maxima.buffer.dtype)
    if maxima.terms_per_result == 1:
        return Definition((buffer,), axes, axes, substitute(scatter.term, own))
    return Definition((buffer,), (*axes, *maxima.reduce_axes), axes, body, maxima.reducer)


def _before_each_piece(whole: Definition, length: int) -> list[Definition]:
    """The totals of a scan's pieces, and what comes before each piece."""
    scan, reducer = whole.scan, whole.reducer
    assert scan and reducer

    def over_pieces(name: str, along: Axis, terms: list[Expr], own: dict[Var, Axis]) -> Definition:
        axes = tuple(own.values())
        buffers = tuple(Buffer(f"{x.name}_{name}", tuple(axis.extent for axis in axes), x.dtype) for x in whole.buffers)
        return Definition(buffers, (*axes, along), axes, joined(terms), reducer)

    def masked(test: Expr, terms: list[Expr]) -> list[Expr]:
        return [op("select", test, *pair) for pair in zip(terms, reducer.identity)]

    count = ceil_div(scan.axis.extent, length)
    first, second = ({x: _like(x, count if x is scan.axis else x.extent) for x in whole.spatial_axes} for _ in "12")
    step, other = Axis("step", extent=length, reduces=True), Axis("piece", extent=count, reduces=True)
    place = first[scan.axis] * length + step
    terms = [substitute(term, dict([*first.items(), (scan.axis, place)])) for term in scan.terms]
    terms = masked(op("lt", place, scan.axis.extent), terms) if scan.axis.extent % length else terms
    totals = over_pieces("totals", step, terms, dict(first.items()))
    earlier = [x.at(*(other - 1 if axis is scan.axis else second[axis] for axis in second)) for x in totals.buffers]
    terms = masked(op("le", other, second[scan.axis]), masked(op("lt", 0, other), list(earlier)))
    return [totals, over_pieces("before", other, terms, dict(second.items()))]


def _is_pointwise(reader: Definition, source: Definition) -> bool:
    is_alike = (reader.buffer.shape, reader.buffer.dtype) == (source.buffer.shape, source.buffer.dtype)
    return is_alike and not reader.reducer and reader.indices == reader.axes


def _like(axis: Axis, extent: int | None = None) -> Axis:
    return Axis(axis.name, extent=axis.extent if extent is None else extent)


def _redefine(nest: Nest, definition: Definition) -> None:
    nest.definition, nest.loops = definition, whole_loops(nest.stage, definition)
