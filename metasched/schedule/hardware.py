"""Primitives that hand work to a GPU's special units."""

import math
from collections.abc import Sequence

from metasched.errors import Mismatch
from metasched.hardware.atoms import ATOMS, STAGING, WGMMA_MAX_N
from metasched.hardware.tma import Box, tma_source
from metasched.ir.stmt import BLOCK
from metasched.schedule.recorder import Recorder, primitive
from metasched.stages.state import Choice, Illegal, Loop, Stage, Tensorized, positive, value_of
from metasched.stages.tree import member_of


class HardwarePrimitives(Recorder):
    @primitive
    def tensorize(self, loops: Sequence[Loop], atom: str) -> None:
        """Runs the three innermost loops, over m, n and k in this order, on tensor cores.

        The operands are swapped if m runs along the result's columns, and n along its rows.
        """
        if atom not in ATOMS:
            raise Illegal(f"the atom must be one of {', '.join(ATOMS)}, not {atom!r}")
        if len(loops) != 3 or any(len(loop.digits) != 1 or loop.digits[0].stride != 1 for loop in loops):
            raise Illegal("it needs three loops, each the innermost part of one axis")
        nest, unit = self._state.owner(loops[0]), ATOMS[atom]
        definition, (m, n, k) = nest.definition, (loop.digits[0].axis for loop in loops)
        if nest.loops[-3:] != list(loops) or any(loop in nest.kinds for loop in loops):
            raise Illegal("the loops must be the innermost three, in order, and serial")
        if not definition.products or not all(unit.multiplies(x, nest.buffer.dtype) for x in definition.products):
            kinds = " or both ".join(unit.dtypes) if unit.accumulator.is_float else "bytes"
            raise Illegal(f"{atom} sums products of two operands, both {kinds}, in {unit.accumulator}")
        if objection := unit.objection(self.workload):
            raise Illegal(objection)
        axes = dict(zip(definition.operands, definition.operand_axes))
        used = [{axes[factor] & {m, n, k} for factor in product} for product in definition.products]
        if (
            any(each != {frozenset((m, k)), frozenset((n, k))} for each in used)
            or m.reduces
            or n.reduces
            or not k.reduces
        ):
            raise Illegal("one operand must use the first and third loops, and the other the second and third")
        rows, columns, depth = (loop.extent for loop in loops)
        if not unit.covers(rows, columns, depth):
            shapes = f"takes multiples of {unit.m} × {unit.min_n} × {unit.k}"
            if unit.is_warpgroup:
                shapes = f"is {unit.m} × n × {unit.k}, with n a multiple of {unit.min_n} up to {WGMMA_MAX_N}"
                shapes += "" if unit.accumulator.is_float else ", and of 16 from 32 on"
            raise Illegal(f"{atom} {shapes}, not {rows} × {columns} × {depth}")
        nest.tensorized = Tensorized(unit, *loops)

    @primitive
    def copy_with(self, stage: Stage, engine: str, parts: int | Choice = 1) -> None:
        """Fills a shared tile, or stores an attached epilogue, with `"tma"` or, by default, `"threads"`.

        `"staged"` takes an epilogue through shared memory as TMA does, but leaves the stores to threads. Either may do
        so in several `parts`, which takes less room. `"stream"` fills a fragment with loads that pass by L1.
        """
        nest, count = self._state.nest(stage), positive(parts, "parts")
        engines = {"fragment": ["stream"], "shared": ["tma", "threads"]}.get(nest.buffer.scope, [])
        if engine not in ([*STAGING, "threads"] if nest.is_epilogue else engines):
            raise Illegal(
                "it needs a shared stage or an attached epilogue, with 'tma' or 'threads', an epilogue with 'staged',"
                " or a fragment, with 'stream'"
            )
        if count > 1 and not (nest.is_epilogue and engine in STAGING):
            raise Illegal("only an epilogue that goes through shared memory has parts")
        if engine in STAGING and nest.is_epilogue and nest.buffer.size < self._state.root_of(nest).buffer.size:
            raise Illegal(f"{stage.name} has no whole tiles to take through shared memory")
        if engine in STAGING and nest.is_epilogue and nest.definition.buffers[1:]:
            raise Illegal(f"{stage.name} has several results, which threads must store")
        try:
            if engine == "tma" and nest.is_epilogue:
                member = member_of(self._state, nest)
                Box.of_store(member.placed[member.epilogues.index(nest)].targets[0], member.root.definition)
            elif engine == "tma":
                tma_source(nest.definition)
        except Mismatch as error:
            raise Illegal(f"TMA cannot move {stage.name}: {error}") from None
        nest.transfer = nest.transfer._replace(engine=engine, parts=count)

    @primitive
    def stream(self, stage: Stage) -> None:
        """Tells L2 that the tiles which TMA fills are not read again, so it fetches no more and drops them first."""
        nest = self._state.nest(stage)
        if nest.is_epilogue or nest.transfer.engine != "tma":
            raise Illegal(f"{stage.name} must be a tile that TMA fills")
        nest.transfer = nest.transfer._replace(streamed=True)

    @primitive
    def pipeline(self, loop: Loop, depth: int | Choice) -> None:
        """Keeps `depth` copies of the shared tiles at `loop`, and fills them ahead, asynchronously."""
        self._state.owner(loop).annotate(loop, pipeline=positive(depth, "the depth"))

    @primitive
    def specialize(self, loop: Loop, teams: int | Choice = 1) -> None:
        """Gives the copies of a pipelined loop to a producer warpgroup of their own.

        Several `teams` of consumers take a persistent block's tiles in turn: while one finishes, the next multiplies.
        """
        nest = self._state.owner(loop)
        if not nest.options_of(loop).pipeline:
            raise Illegal("the loop must be pipelined first")
        nest.annotate(loop, specialize=True, teams=positive(teams, "teams"))

    @primitive
    def lag(self, loop: Loop, steps: int | Choice = 1, ping_pong: int | Choice = 0) -> None:
        """Starts a stage's products one step late, or none, so that they run under the epilogues of its guests.

        With `ping_pong`, the consumers take turns at starting a step's products, which keeps their epilogues apart.
        """
        nest, late, in_turn = self._state.owner(loop), value_of(steps), value_of(ping_pong)
        if not nest.options_of(loop).specialize or not {late, in_turn} <= {0, 1}:
            raise Illegal("the loop must be specialized first, and both numbers be 0 or 1")
        if loop.extent > 1:
            nest.annotate(loop, lag=bool(late), ping_pong=bool(in_turn))

    @primitive
    def cluster(self, loop: Loop, factors: Sequence[int | Choice]) -> None:
        """Runs consecutive blocks, as many as the product of `factors`, as a cluster.

        Of a tile that TMA fills alike for all of them, each loads a slice, and multicasts it to the others.
        """
        nest, size = self._state.owner(loop), math.prod(positive(factor, "a factor") for factor in factors)
        if loop.extent % size:
            raise Illegal(f"a cluster of {size} blocks does not divide the loop's {loop.extent}")
        if size > 1 or loop in nest.loop_options:
            nest.annotate(loop, cluster=size)

    @primitive
    def prologue(self, loop: Loop) -> None:
        """Runs a kernel of one block at the start of each block of the kernel that reads its results.

        Those stay in shared memory. The reader needs at least as many threads.
        """
        nest = self._state.owner(loop)
        if nest.kind(loop) != BLOCK or loop.extent != 1 or loop is not nest.loops[0] or nest.shared_loop:
            raise Illegal(f"it needs a kernel's outermost loop, bound to {BLOCK}, with one iteration")
        nest.annotate(loop, prologue=True)

    @primitive
    def persist(self, loop: Loop, blocks_per_sm: int | Choice = 1) -> None:
        """Launches no more blocks than stay resident; each takes its share of the block loop in turn."""
        self._state.owner(loop).annotate(loop, blocks_per_sm=positive(blocks_per_sm, "blocks_per_sm"))
