"""Primitives that hand work to a GPU's special units."""

from collections.abc import Sequence

from metasched.ir.expr import variables
from metasched.schedule.atoms import ATOMS, WGMMA, WGMMA_MAX_N, tma_load_obstacle, tma_store_obstacle
from metasched.schedule.recorder import Recorder, primitive
from metasched.schedule.state import Choice, Illegal, Loop, Stage, positive


class HardwarePrimitives(Recorder):
    @primitive
    def tensorize(self, loops: Sequence[Loop], atom: str) -> None:
        """Runs the three innermost loops, over m, n and k in this order, on tensor cores."""
        if atom not in ATOMS:
            raise Illegal(f"the atom must be one of {', '.join(ATOMS)}, not {atom!r}")
        if len(loops) != 3 or any(len(loop.digits) != 1 or loop.digits[0].stride != 1 for loop in loops):
            raise Illegal("it needs three loops, each the innermost part of one axis")
        nest, unit = self._state.owner(loops[0]), ATOMS[atom]
        definition, (m, n, k) = nest.definition, (loop.digits[0].axis for loop in loops)
        if nest.loops[-3:] != list(loops) or any(loop in nest.kinds for loop in loops):
            raise Illegal("the loops must be the innermost three, in order, and serial")
        if not unit.multiplies(definition.factors, nest.buffer.dtype):
            kinds = " or both ".join(unit.dtypes) if unit.accumulator.is_float else "bytes"
            raise Illegal(f"{atom} sums products of two operands, both {kinds}, in {unit.accumulator}")
        if unit.math and unit.math not in self.workload.math:
            raise Illegal(f"{atom} rounds its operands, so the workload must have math={unit.math}")
        used = {frozenset(variables(factor)) & {m, n, k} for factor in definition.factors}
        if used != {frozenset((m, k)), frozenset((n, k))} or m.reduces or n.reduces or not k.reduces:
            raise Illegal("one operand must use the first and third loops, and the other the second and third")
        if unit is WGMMA and definition.axes.index(m) > definition.axes.index(n):
            raise Illegal("the m axis must come before the n axis in the result")
        rows, columns, depth = (loop.extent for loop in loops)
        if not unit.covers(rows, columns, depth):
            shapes = f"takes multiples of {unit.m} × {unit.min_n} × {unit.k}"
            if unit is WGMMA:
                shapes = f"is {unit.m} × n × {unit.k}, with n a multiple of {unit.min_n} up to {WGMMA_MAX_N}"
            raise Illegal(f"{atom} {shapes}, not {rows} × {columns} × {depth}")
        nest.attrs["atom"] = atom

    @primitive
    def copy_with(self, stage: Stage, engine: str) -> None:
        """Fills a shared tile, or stores an attached epilogue, with `"tma"` or, by default, `"threads"`.

        `"stream"` fills a fragment with loads that pass by L1, for what is read only once.
        """
        nest = self._state.nest(stage)
        if engine == "stream" and nest.buffer.scope == "fragment":
            nest.attrs["engine"] = engine
            return
        if engine not in ("tma", "threads") or not (nest.follows or nest.buffer.scope == "shared"):
            raise Illegal(
                "it needs a shared stage or an attached epilogue, with 'tma' or 'threads', or a fragment, with 'stream'"
            )
        if nest.follows and nest.attach:
            obstacle = tma_store_obstacle(self._state.owner(nest.attach).definition, nest.definition)
        else:
            obstacle = tma_load_obstacle(nest.definition)
        if engine == "tma" and obstacle:
            raise Illegal(f"TMA cannot move {stage.name}: {obstacle}")
        nest.attrs["engine"] = engine

    @primitive
    def pipeline(self, loop: Loop, depth: int | Choice) -> None:
        """Keeps `depth` copies of the shared tiles at `loop`, and fills them ahead, asynchronously."""
        self._state.owner(loop).annotate(loop, pipeline=positive(depth, "the depth"))

    @primitive
    def specialize(self, loop: Loop) -> None:
        """Gives the copies of a pipelined loop to a producer warpgroup of their own."""
        nest = self._state.owner(loop)
        if "pipeline" not in nest.loop_attrs.get(loop, {}):
            raise Illegal("the loop must be pipelined first")
        nest.annotate(loop, specialize=True)

    @primitive
    def persist(self, loop: Loop, blocks_per_sm: int | Choice = 1) -> None:
        """Launches no more blocks than stay resident; each takes its share of the block loop in turn."""
        self._state.owner(loop).annotate(loop, blocks_per_sm=positive(blocks_per_sm, "blocks_per_sm"))
