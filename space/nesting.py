"""Chooses what else runs inside the loops of a product: what makes its left operand, and products that it is added to.

The left operand then never leaves registers. It may come from other products, as in an MLP or attention, or from rows
that are reduced on the way, as after a norm.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import groupby
from operator import attrgetter

from metasched.compute.definition import Axis
from metasched.compute.separation import written_out
from metasched.errors import Mismatch, ScheduleError
from metasched.ir.expr import Access, Buffer, Var, accesses, variables
from metasched.ir.extent import at_most
from metasched.ir.simplify import simplify
from metasched.schedule.algebra import picked_dims
from metasched.schedule.loops import vector_and_matrix
from metasched.schedule.schedule import Schedule
from metasched.space.chains import (
    WIDEST_TILE,
    Chain,
    Matrix,
    epilogues_of,
    is_read_outside,
    longest_chain,
    may_scale_later,
    run_sums_online,
    scale_maxima_last,
)
from metasched.space.fusion import absorb_producers, is_worth_keeping
from metasched.space.guests import Guest, Nesting
from metasched.space.products import Sides, left_operand, merged_sides, outline_factors
from metasched.space.structure import MOST_STREAMING_READS, Contraction, is_streaming, merged
from metasched.stages.masks import index_tests
from metasched.stages.sharing import same_places
from metasched.stages.state import Stage

_MOST_GUESTS = 4
_TALL, _EVEN = 128, 512  # rows that fill a tile, and a multiple of the usual tiles
# Merges a stage's axes, but for some that are to stay apart, if the target can nest such a product.
SidesOf = Callable[[Schedule, Stage, Collection[Var]], Sides | None]


def nestings(sch: Schedule, stage: Stage, sides_of: SidesOf, scope: str) -> Iterator[tuple[str, Schedule, Nesting]]:
    """Those that take `stage` in, each with the start of its name and its own schedule."""
    ways = {"": _Chooser.in_one_pass, "two-pass ": _Chooser.in_two_passes, "side by side, ": _Chooser.side_by_side}
    for root in hosts_near(sch, stage):
        with suppress(Mismatch, ScheduleError):
            own = _Chooser(variant := sch.copy(), root, sides_of, scope).part_that_follows(stage)
            yield "distributed, ", variant, _Chooser(variant, own, sides_of, scope).in_one_pass()
        for prefix, choose in ways.items():
            try:
                nesting = choose(_Chooser(variant := sch.copy(), root, sides_of, scope))
            except (Mismatch, ScheduleError):
                continue
            if stage in nesting.stages:
                yield prefix, variant, nesting


def plain_sides(sch: Schedule, stage: Stage, apart: Collection[Var]) -> Sides | None:
    """For a target's ordinary cores, which take any product."""
    return merged_sides(sch, stage, apart) if outline_factors(sch, stage) else None


def cached_operand(sch: Schedule, stage: Stage, scope: str, is_left: bool) -> Stage:
    """As floats, for ordinary cores."""
    definition = sch.definition(stage)
    position = [read == left_operand(definition) for read in definition.operands].index(is_left)
    absorb_producers(sch, cache := sch.cache_read(stage, position, scope, gather=True, widen=True))
    return cache


def hosts_near(sch: Schedule, stage: Stage) -> list[Stage]:
    """The products that might take it in. If it has vectors for rows, as with a single query, so do they."""
    following = sch.descendants([stage])
    if vector_and_matrix(sch.definition(stage)) and sch.is_untouched(stage):
        hosts = [x for x in following if sch.is_untouched(x) and vector_and_matrix(sch.definition(x))]
        for each in (stage, *hosts) if hosts else ():
            sch.add_row_axis(each)
    near = dict.fromkeys([*following, *(producer for each in following for producer in sch.producers(each))])
    return [each for each in near if each is not stage and _is_product(sch, each)][:_MOST_GUESTS]


def online_softmax(sch: Schedule, root: Stage) -> tuple[list[Stage], Stage] | None:
    """The products that feed the root, and the one maximum that it then runs online against, if there is one."""
    chooser = _Chooser(sch, root, lambda *_: None, "global")
    is_online = chooser.sources and len(chooser.maxima) == 1 and root in chooser.without_waiting()
    return (chooser.sources, chooser.maxima[0]) if is_online else None


def _is_product(sch: Schedule, stage: Stage) -> bool:
    """With few rows and no batch, it fills a GPU only if it is split, which takes a maximum to run online against.

    With few columns, it may still ride along with another.
    """
    definition = sch.definition(stage)
    if not sch.is_untouched(stage) or definition.reducer_name != "sum":
        return False
    roles = Contraction.of(definition)
    is_tall = roles and (roles.batch or math.prod(axis.extent for axis in roles.m) > MOST_STREAMING_READS)
    may_split = roles and any(each.reducer_name == "max" for each in sch.workload.stages)
    return not is_streaming(definition) or bool(is_tall or may_split)


class _Chooser:
    """Its methods raise `Mismatch` if the stages around the root are not of their form."""

    def __init__(self, sch: Schedule, root: Stage, sides_of: SidesOf, scope: str) -> None:
        self.sch, self.root, self.sides_of, self.scope = sch, root, sides_of, scope
        self.taken: list[Stage] = []  # as the epilogues of guests
        self.batch = set[Var]()  # the root's axes, once they are merged
        self._outline()
        left = left_operand(sch.definition(root)).buffer
        found = [each for each in sch.producers(root) if left in sch.definition(each).buffers]
        for stage in found:
            if sch.is_untouched(stage) and not _is_product(sch, stage):
                found += [each for each in sch.producers(stage) if each not in found]
        # The stages that its left operand comes from, as far back as other products. Producers come first.
        self.upstream = sch.in_order(filter(sch.is_untouched, found))
        self.sources = [stage for stage in self.upstream if _is_product(sch, stage)]
        self.reductions = [x for x in self.upstream if sch.definition(x).reducer and x not in self.sources]
        self.maxima = [stage for stage in self.reductions if sch.definition(stage).reducer_name == "max"]
        self.is_masked = self._has_mask()

    def in_one_pass(self) -> Nesting:
        if not self.sources and not self.reductions:
            raise Mismatch("only copies come before it")
        sources = self.sources or [self._copy_of_rows(self.upstream)]
        online = self.without_waiting()
        product, chain, partners = self._root()
        feeders = [self._feeder(each, product, sources[n + 1 :]) for n, each in enumerate(sources)]
        repeated = sum(map(self._work, sources)) * (-(-product.n.extent // WIDEST_TILE) - 1)
        if repeated > sum(map(self._work, [self.root, *sources, *(each.matrix.stage for each in partners)])):
            raise Mismatch("its tiles of columns would repeat more work than there is")
        is_short, can_run = at_most(product.k.extent, WIDEST_TILE), self._can_run(feeders, online)
        riders = [rider for x in feeders if len(partners) == 1 and (rider := self._rider(x, partners[0]))]
        if is_short and len(riders) == len(feeders):
            return Nesting(self.root, product, chain, [partners[0]._replace(riders=tuple(riders))], [], True)
        if len(partners + feeders) > _MOST_GUESTS or not (can_run or is_short):
            raise Mismatch("it has too many guests, or they need rows that are too long")
        chain = self._with_companion(chain, feeders) if can_run and not (online or partners) else chain
        return Nesting(self.root, product, chain, partners, feeders, not can_run, self.is_masked)

    def _with_companion(self, chain: Chain, feeders: list[Guest]) -> Chain:
        """Another product whose left operand the feeders make too becomes a second sum of the root."""
        sch, made = self.sch, [stage for feeder in feeders for stage in feeder.epilogues]
        readers = (x for stage in made for x in sch.consumers(stage) if x is not self.root and _is_product(sch, x))
        if self.scope != "fragment" or not (other := next(readers, None)):
            return chain
        if not any(sch.definition(x).buffer is left_operand(sch.definition(other)).buffer for x in made):
            return chain
        product = self._as_product(other, self._unmerged(other))
        own = longest_chain(sch, Matrix.of(other, product), self.scope, 0, but=chain.stages)
        sch.join_stages(self.root, other)
        return chain._replace(stages=sch.in_order([*chain.stages, *own.stages]))

    def in_two_passes(self) -> Nesting:
        """Each reduction goes through the rows on its own, before the root does."""
        if self.sources or not 0 < len(self.reductions) < _MOST_GUESTS or self.upstream[-1] in self.reductions:
            raise Mismatch("only rows that are in memory are read twice")
        readers = [*self.reductions, self.upstream[-1]]
        for stage in readers:
            absorb_producers(self.sch, stage)
        *copies, last = (self._copy_of_rows([stage]) for stage in readers)
        product, chain, partners = self._root()
        read, columns = self._read_of(last), product.k.digits[0].axis
        passes = [self._copier(copy, read, product, [*copies[n + 1 :], last]) for n, copy in enumerate(copies)]
        passes = [x._replace(along={a: b for a, b in x.along.items() if b is not columns}) for x in passes]
        return Nesting(self.root, product, chain, passes + partners, [self._feeder(last, product, [])], False)

    def part_that_follows(self, source: Stage) -> Stage:
        """A sum runs online against one maximum. With two, as in a difference of softmaxes, it becomes two sums."""
        if len(self.maxima) != 2 or source not in self.sources or not may_scale_later(self.sch, self.root):
            raise Mismatch("it need not be distributed, or must not")
        self._absorb()
        other, _ = self.sch.distribute(self.root)
        for part in self.root, other:
            outline_factors(self.sch, part, whole=True)
        return self.root if self.root in self.sch.descendants([source]) else other

    def side_by_side(self) -> Nesting:
        product, chain, partners = self._root()
        if not 0 < len(partners) <= _MOST_GUESTS:
            raise Mismatch("its epilogues read no other products, or too many")
        return Nesting(self.root, product, chain, partners, [], False)

    def _root(self) -> tuple[Sides, Chain, list[Guest]]:
        """With the products that its epilogues read. One that shares an operand with it is for `join_sums`."""
        self._outline()
        product = self._as_product(self.root, self._unmerged(self.root))
        sch, matrix = self.sch, Matrix.of(self.root, product)
        self.batch = {loop.digits[0].axis for loop in product.batch}
        chain, own = longest_chain(sch, matrix, self.scope, WIDEST_TILE), sch.definition(self.root).reads
        reads = {read.buffer: read for each in epilogues_of(sch, matrix, chain.stages) for read in each.reads}
        read = dict.fromkeys(x for each in chain.stages for x in sch.producers(each) if x not in self.sources)
        others = [x for x in read if _is_product(sch, x) and own.isdisjoint(sch.definition(x).reads)]
        return product, chain, [self._product(each, reads[sch.definition(each).buffer], []) for each in others]

    def _outline(self) -> None:
        """Its left operand gets the dimensions of the stages before it, even if one of its own axes was split."""
        definition = self.sch.definition(self.root)
        outline_factors(self.sch, self.root, whole=definition.indices != definition.spatial_axes)

    def _has_mask(self) -> bool:
        root = self.sch.definition(self.root)
        with suppress(Mismatch):
            left = written_out(left_operand(root), map(self.sch.definition, self.upstream))
            used = (set(variables(simplify(test, root.ranges))) for test in index_tests(left, root.reduce_axes))
            return any({axis in root.reduce_axes for axis in axes} == {True, False} for axes in used)
        return False

    def _unmerged(self, stage: Stage) -> list[Axis]:
        """Tiles within one axis skip more of a mask, and suit TMA whatever the strides of the others."""
        if not (roles := Contraction.of(self.sch.definition(stage))):
            return []
        rows = roles.m[-1].extent
        are_apart = rows >= _TALL if self.is_masked else roles.batch and rows % _EVEN == 0
        *others, longest = sorted(roles.k, key=attrgetter("extent"))
        has_rounds = self.scope == "fragment" and self.sources and not self.maxima and longest.extent >= _TALL
        rounds = [axis for axis in others if has_rounds and axis.extent > 1]  # each is a loop around the steps
        return [*(roles.m if are_apart else ()), *rounds]

    def _as_product(self, stage: Stage, apart: Collection[Var]) -> Sides:
        if not (product := self.sides_of(self.sch, stage, apart)) or 1 in (product.n.extent, product.k.extent):
            raise Mismatch("it is no product of matrices that can be nested")
        return product

    def _work(self, stage: Stage) -> int:
        return math.prod(axis.extent for axis in self.sch.definition(stage).axes)

    def _absorb(self) -> None:
        """Writes into the root what is computed from the reductions for it alone."""
        sch, waiting = self.sch, self.sch.descendants(self.reductions)
        before = {producer for stage in (self.root, *waiting) for producer in sch.producers(stage)}
        absorb_producers(sch, self.root, but=[x for x in before if x not in waiting or is_worth_keeping(sch, x)])

    def without_waiting(self) -> set[Stage]:
        """Rewrites the root so that it need not wait for the reductions. Gives the sums that now run online."""
        sch = self.sch
        self._absorb()
        scale_maxima_last(sch, self.reductions)
        if may_scale_later(sch, self.root):
            with suppress(ScheduleError):
                sch.factor_out(self.root)
        # A sum beside the root, such as one that its result is divided by, runs along with it.
        after = sch.descendants([self.root])
        beside = (x for x in sch.descendants(self.reductions) if x not in after and sch.definition(x).reducer)
        return run_sums_online(sch, sch.in_order({*self.reductions, *beside}))

    def _can_run(self, feeders: list[Guest], online: set[Stage]) -> bool:
        """Whether it may take a part of each row at a time."""
        sch, inside = self.sch, [self.root, *(stage for each in feeders for stage in each.epilogues)]
        placed = (pair for x in feeders for pair in zip(x.epilogues, epilogues_of(sch, x.matrix, x.epilogues)))
        waiting = set(sch.descendants((stage for stage, each in placed if each.reduce_axes))) & set(inside)
        size = sch.definition(feeders[-1].matrix.stage).buffer.size
        tiles = (stage for stage in waiting - {self.root} if sch.definition(stage).buffer.size == size)
        is_stored = any(is_read_outside(sch, stage, inside) for stage in tiles)
        return not is_stored and online.issuperset(stage for stage in waiting if sch.definition(stage).reducer)

    def _copy_of_rows(self, readers: list[Stage]) -> Stage:
        """One copy, for all of them, of the largest tensor that they read from elsewhere."""
        sch = self.sch
        made = {buffer for stage in readers for buffer in sch.definition(stage).buffers}
        outside = [x.buffer for stage in readers for x in sch.definition(stage).operands if x.buffer not in made]
        if not outside or not (tensor := max(outside, key=lambda buffer: buffer.size)).dtype.is_half:
            raise Mismatch("they read no tensor of halves")
        (first, position), *others = _whole_reads(sch, readers, tensor)
        copy = sch.cache_read(first, position, "global", whole=True)
        for stage, position in others:
            sch.share_read(stage, position, copy)
        return copy

    def _read_of(self, stage: Stage) -> Access:
        """Where the root's left operand reads it, over the root's axes."""
        sch, root = self.sch, self.sch.definition(self.root)
        between = [sch.definition(each) for each in sch.descendants([stage])]
        reads = accesses(written_out(left_operand(root), between))
        reads = [x for x in reads if x.buffer is sch.definition(stage).buffer and root.reduce_axes[0] in variables(x)]
        if len(reads) != 1:
            raise Mismatch("the left operand must read it at one place")
        return reads[0]

    def _feeder(self, stage: Stage, host: Sides, later: list[Stage]) -> Guest:
        read = self._read_of(stage)
        return self._product(stage, read, later) if stage in self.sources else self._copier(stage, read, host, later)

    def _product(self, stage: Stage, read: Access, later: list[Stage]) -> Guest:
        dims = zip(self.sch.definition(stage).indices, map(variables, read.indices))
        apart = [axis for index, used in dims if used and self.batch.issuperset(used) for axis in variables(index)]
        matrix, own = Matrix.of(stage, product := self._as_product(stage, apart)), self.sch.definition(stage)
        along = same_places(own, own.indices, self.sch.definition(self.root), read.indices)
        if along is None or matrix.columns not in along:
            raise Mismatch("its axes are not those of the root")
        units = [(matrix.rows, self._rows())] if matrix.rows.extent == 1 else []
        return Guest(matrix, product, self._epilogues(matrix, later), {**dict(units), **along})

    def _rows(self) -> Axis:
        roles = Contraction.of(self.sch.definition(self.root))
        assert roles
        return roles.m[-1]

    def _copier(self, stage: Stage, read: Access, host: Sides, later: list[Stage]) -> Guest:
        """Its axes are merged as those of the root are."""
        own: dict[Var, Axis] = {}
        for used, dims in groupby(zip(self.sch.loops(stage), map(variables, read.indices)), key=lambda dim: dim[1]):
            own |= dict.fromkeys(used, merged(self.sch, [loop for loop, _ in dims]).digits[0].axis)
        rows, columns = (own.get(loop.digits[0].axis) for loop in (host.m, host.k))
        if not rows or self.sch.definition(stage).axes[-1] is not columns or len(set(own.values())) < len(own):
            raise Mismatch("the root does not read it row by row")
        matrix = Matrix(stage, rows, columns)
        return Guest(matrix, None, self._epilogues(matrix, later), {mine: theirs for theirs, mine in own.items()})

    def _epilogues(self, matrix: Matrix, later: list[Stage]) -> list[Stage]:
        """A stage that needs several guests goes to the last of them."""
        others = [self.root, *self.sch.descendants([self.root, *later]), *self.taken]
        self.taken += (stages := longest_chain(self.sch, matrix, self.scope, math.inf, but=others).stages)
        return stages

    def _rider(self, feeder: Guest, host: Guest) -> Guest | None:
        own, theirs = (self.sch.definition(each.matrix.stage) for each in (feeder, host))
        if not feeder.product or (read := left_operand(own)).buffer is not left_operand(theirs).buffer:
            return None
        along = same_places(own, read.indices, theirs, left_operand(theirs).indices)
        return feeder._replace(along={**along, feeder.matrix.rows: host.matrix.rows}) if along else None


def _whole_reads(sch: Schedule, readers: list[Stage], tensor: Buffer) -> list[tuple[Stage, int]]:
    reads = (
        (stage, position, read) for stage in readers for position, read in enumerate(sch.definition(stage).operands)
    )
    found = [(stage, position) for stage, position, read in reads if read.buffer is tensor and not picked_dims(read)]
    if not found:
        raise Mismatch("they only pick elements of it")
    return found
