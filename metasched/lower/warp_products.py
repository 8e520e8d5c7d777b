"""Lowers a warp's work to its threads: mma.sync instructions, and the fragments that they take and give.

A row of an operand is spread over four threads. Which of its elements each one takes does not matter to a sum, as long
as both operands agree. So where no ldmatrix fixes the order, a thread takes runs that it can load as whole vectors.
"""

import math
from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.atoms import VECTOR_BYTES, WARP_ATOMS, swizzle_bytes
from metasched.hardware.target import REGISTER_BYTES, WARP, Target
from metasched.ir.affine import affine
from metasched.ir.dtype import DType
from metasched.ir.expr import ZERO, Access, Buffer, Const, Expr, Var, accesses, op, ravel, substitute, variables
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.ir.stmt import (
    BLOCKS,
    THREAD,
    THREADS,
    UNROLLED,
    VECTORIZED,
    Alloc,
    AllReduce,
    Block,
    Body,
    Call,
    For,
    Stmt,
    Store,
)
from metasched.ir.trees import (
    accumulate,
    all_accesses,
    allocations,
    loop_nest,
    perfect_nest,
    statements,
    transform,
    written,
)
from metasched.lower.fragments import AtomProduct, exchanged, in_registers, is_exchange, own_elements, touches_fragment
from metasched.lower.wide_sums import with_wide_sums

_GROUP_ROWS, _ROW_THREADS = 8, 4  # a register holds part of a row, for each row of a group
_POWERS = [2**n for n in range(8)]


def lower_warp_products(kernel: Body, target: Target) -> Body:
    blocks = [stmt for stmt in statements(kernel) if isinstance(stmt, Block)]
    products = [block for block in blocks if block.attrs.get("atom") in [atom.name for atom in WARP_ATOMS]]
    if not products:
        return kernel
    bound = [loop for loop in perfect_nest(kernel)[0] if loop.kind in (*BLOCKS, *THREADS)]
    atom, warps = AtomProduct.of(products[0]).atom, [loop for loop in bound if loop.kind in THREADS]
    if not warps or warps[-1].kind == THREAD or target.capability not in atom.capabilities:
        raise BuildError(f"{atom.name} needs sm_80, and its products in warps that threadIdx.y or z counts")
    lowering = _Lowering(products, warps, blocks)
    lanes = For(lowering.lane, Const(WARP), lowering.body(warps[-1].body), THREAD)

    def with_lanes(stmt: Stmt) -> Body | None:
        return (replace(stmt, body=(lanes,)),) if isinstance(stmt, For) and stmt.var is warps[-1].var else None

    return transform(kernel, with_lanes)


class _Operand:
    """A or B. Its registers are in the order in which the instructions take them."""

    def __init__(self, read: Access, side: For, k: For, groups: int, blocks: list[Block]) -> None:
        self.tile, self.rows, self.depth, self.groups = read.buffer, side.count, k.count, groups
        self.per_register = REGISTER_BYTES // read.dtype.itemsize
        self.runs_along_k = k.var in variables(read.indices[1])
        self.row, self.k = side.var, k.var
        self.element: Expr = read
        self.fill = next((block for block in blocks if self.tile in written(block.body)), None)
        sources = {access.buffer for access in all_accesses(self.fill.body if self.fill else ())} - {self.tile}
        self.is_held = self.tile.scope == "fragment" and any(source.scope != "global" for source in sources)
        if self.is_held and not (groups == 2 and self.runs_along_k and read.dtype.is_half):
            raise BuildError(f"{self.tile.name} lies as accumulators do, so it must be a left operand, of halves")
        if self.tile.scope != "shared" and not self.is_held:
            self.take_in_fill(read)
        steps = self.depth // (2 * _ROW_THREADS * self.per_register)
        shape = steps, self.rows // (_GROUP_ROWS * groups), 2, groups, self.per_register
        self.registers = Buffer(f"{self.tile.name}_registers", shape, read.dtype, "local")

    def take_in_fill(self, read: Access) -> None:
        """A fragment's elements are computed straight into registers, by the threads that hold them."""
        loops, body = perfect_nest(self.fill.body if self.fill else ())
        match body:
            case (Store(target, value),) if (
                target.indices == tuple(loop.var for loop in loops)
                and set(read.indices) == {self.row, self.k}
                and self.tile.shape == tuple(loop.count for loop in loops)
                and all(access.buffer.scope == "global" for access in accesses(value))
            ):
                self.element = substitute(value, {loop.var: index for loop, index in zip(loops, read.indices)})
            case _:
                raise BuildError(f"{self.tile.name} must be shared, or a fragment that is filled from global memory")

    @property
    def suits_ldmatrix(self) -> bool:
        has_whole_rows = self.tile.shape[-1] * self.tile.dtype.itemsize % VECTOR_BYTES == 0
        return self.tile.scope == "shared" and has_whole_rows and (self.runs_along_k or self.tile.dtype.is_half)

    def uses_ldmatrix(self, run: int) -> bool:
        return self.suits_ldmatrix and run == self.per_register

    def vector(self, run: int) -> int:
        """How many of a thread's elements in a row one load can give: more than it holds, if they are packed."""
        own, most = Var("own"), self.depth // _ROW_THREADS
        reads = (access for access in accesses(self.element) if self.k in variables(access))
        offsets = {substitute(ravel(x.indices, x.buffer.shape), {self.k: _along(own, ZERO, run)}): x for x in reads}
        counts = (n for n in _POWERS[::-1] if most % n == 0 and offsets)
        return next((n for n in counts if all(_is_one_load(*each, own, n) for each in offsets.items())), 1)

    def loads(self, run: int) -> float:
        """Of a thread, for each of its elements along the sum."""
        return self.rows / (4 * self.per_register if self.uses_ldmatrix(run) else self.vector(run))

    def by_elements(self, lane: Var, run: int) -> Body:
        turn, group, within, width = Var("turn"), Var("group"), Var("v"), self.vector(run)
        own, each = turn * width + within, self.per_register
        k = _along(own, lane, run)
        value = substitute(self.element, {self.row: group * _GROUP_ROWS + lane // _ROW_THREADS, self.k: k})
        place = own // (2 * each), group // self.groups, own // each % 2, group % self.groups, own % each
        vector = loop_nest([(within, width)], (Store(self.registers.at(*place), value),), VECTORIZED)
        loops = [(turn, self.depth // _ROW_THREADS // width), (group, self.rows // _GROUP_ROWS)]
        is_streamed = self.fill and self.fill.attrs.get("engine") == "stream" and "cached" not in self.fill.attrs
        return (Block(self.tile.name, loop_nest(loops, vector, UNROLLED), {"streamed": True} if is_streamed else {}),)

    def by_ldmatrix(self, lane: Var) -> Body:
        """Eight threads name the rows of each register's matrix."""
        step, turn, half_depth = Var("step"), Var("turn"), _ROW_THREADS * self.per_register
        taken = math.gcd(self.rows // _GROUP_ROWS, 2)  # groups of rows, each with two halves of k
        matrix, line = lane // _GROUP_ROWS % (2 * taken), lane % _GROUP_ROWS
        half, group = (matrix // 2, matrix % 2) if self.groups == 2 else (matrix % 2, matrix // 2)
        row, k = (turn * taken + group) * _GROUP_ROWS, (step * 2 + half) * half_depth
        at = {self.row: row + line, self.k: k} if self.runs_along_k else {self.row: row, self.k: k + line}
        addresses = self.address(step, turn * (taken // self.groups)), op("address", substitute(self.element, at))
        load = Call("ldmatrix", addresses, {"count": 2 * taken, "transpose": not self.runs_along_k})
        return loop_nest(
            [(step, self.registers.shape[0]), (turn, self.rows // _GROUP_ROWS // taken)], (load,), UNROLLED
        )

    def address(self, step: Expr, instruction: Expr) -> Expr:
        if self.is_held:  # two instructions' accumulators, side by side, are one's left operand
            corner = {
                self.row: instruction * (_GROUP_ROWS * self.groups),
                self.k: step * (self.depth // self.registers.shape[0]),
            }
            return op("address", substitute(self.element, corner))
        return op("address", self.registers.at(step, instruction, 0, 0, 0))


def _along(own: Expr, lane: Expr, run: int) -> Expr:
    """Where along the sum a thread's element is, if it takes `run` of a row at a time."""
    return (own // run * _ROW_THREADS + lane % _ROW_THREADS) * run + own % run


def _is_one_load(offset: Expr, read: Access, own: Var, count: int) -> bool:
    """Whether a thread's first `count` elements come from one vector, each element of which may serve several."""
    offset = substitute(offset, {var: ZERO for var in variables(offset) if var is not own})
    form = affine(simplify(offset, Ranges.of_extents({own: count})))
    moving = {term: step for term, step in form.terms.items() if own in variables(term)}
    sharers = (n for n in _POWERS if n < count and count // n * read.dtype.itemsize <= VECTOR_BYTES)
    return not moving or any(moving == {own // n if n > 1 else own: 1} for n in sharers)


class _Lowering:
    def __init__(self, products: list[Block], warps: list[For], blocks: list[Block]) -> None:
        self.blocks, self.warps, self.lane = blocks, warps, Var("lane")
        parsed = list(map(AtomProduct.of, products))
        self.atom, self.is_swapped = parsed[0].atom, any(each.is_swapped for each in parsed)
        if self.is_swapped and not all(each.is_swapped for each in parsed):
            raise BuildError("in a kernel of several products, m and n must be in one order in all results")
        # Fragments that are loaded where they are used have no registers of their own.
        operands = (operand for each in parsed for operand in self.operands(each))
        self.loaded = {each.tile for each in operands if each.tile.scope == "fragment" and not each.is_held}
        self.tiles = {
            x.buffer
            for x in all_accesses(tuple(each for each in blocks if touches_fragment(each)))
            if x.buffer.scope == "shared"
        }

    def operands(self, product: AtomProduct) -> tuple[_Operand, _Operand]:
        (m, n, k), (a, b) = product.loops, product.operands
        return _Operand(a, m, k, product.atom.m // _GROUP_ROWS, self.blocks), _Operand(b, n, k, 1, self.blocks)

    def body(self, body: Body) -> Body:
        body = transform(body, self.stmt)
        body = in_registers(body, [alloc.buffer for alloc in allocations(body, "fragment")], self.atom, self.is_swapped)
        return with_wide_sums(body) if self.atom.is_wide else body

    def stmt(self, stmt: Stmt) -> Body | None:
        if isinstance(stmt, Alloc) and stmt.buffer in self.tiles:
            width = swizzle_bytes(stmt.buffer.shape[-1] * stmt.buffer.dtype.itemsize)
            return (Alloc(stmt.buffer, {"swizzle": width} if width else {}),)
        if isinstance(stmt, Alloc) and stmt.buffer in self.loaded:
            return ()
        if not isinstance(stmt, Block) or not touches_fragment(stmt):
            return None
        if "atom" in stmt.attrs:
            return (Block(stmt.name, self.instructions(AtomProduct.of(stmt))),)
        if not written(stmt.body).isdisjoint(self.loaded):
            return ()
        if is_exchange(stmt):
            return exchanged(stmt, self.atom, self.lane, self.warps, Call("barrier"))
        loops, body = perfect_nest(stmt.body)
        if len(loops) == 1:
            return (Block(stmt.name, own_elements(stmt, self.atom, self.lane)),)
        exchanges: list[Stmt] = []
        while isinstance(body[0], AllReduce):
            exchanges, body = [*exchanges, *self.across_warps(body[0], loops)], body[1:]
        return *exchanges, self.for_own_elements(stmt.name, loops, body)

    def for_own_elements(self, name: str, loops: list[For], body: Body) -> Block:
        whole = Block(name, loop_nest([(loop.var, loop.count) for loop in loops], body))
        return Block(name, own_elements(whole, self.atom, self.lane, self.is_swapped))

    def instructions(self, product: AtomProduct) -> Body:
        atom, loops, accumulator, *_ = product
        (a, b), (step, i, j) = self.operands(product), map(Var, ("step", "i", "j"))
        is_in_order = a.is_held or a.tile.scope == b.tile.scope == "shared"
        runs = (n for n in _POWERS if n >= a.per_register and a.depth // _ROW_THREADS % n == 0)
        run = a.per_register if is_in_order else min(runs, key=lambda n: a.loads(n) + b.loads(n))
        body: list[Stmt] = []
        for operand in (b,) if a.is_held else (a, b):
            body.append(Alloc(operand.registers))
            body += (
                operand.by_ldmatrix(self.lane) if operand.uses_ldmatrix(run) else operand.by_elements(self.lane, run)
            )
        corner = substitute(accumulator, {loops[0].var: i * atom.m, loops[1].var: j * atom.min_n})
        attrs = {"bfloat16": a.tile.dtype is DType.BFLOAT16, "compensated": atom.math == "3xtf32"}
        addresses = op("address", corner), a.address(step, i), b.address(step, j)
        call = Call(atom.name, addresses) if atom.is_wide else Call("mma", addresses, attrs)
        counts = [(step, a.depth // atom.k), (i, a.rows // atom.m), (j, b.rows // atom.min_n)]
        return *body, *loop_nest(counts, (call,), UNROLLED)

    def across_warps(self, stmt: AllReduce, loops: list[For]) -> Body:
        """Combines whole accumulators at once, through shared memory in which a warp's lanes lie side by side."""
        targets, team = stmt.targets, next(loop for loop in self.warps if loop.var is stmt.over)
        if team.count == 1:
            return ()
        atom, extents, tile = self.atom, [loop.count for loop in self.warps], targets[0].buffer
        rows, columns = (loop.var for loop in (loops[::-1] if self.is_swapped else loops))
        across = tile.shape[0 if self.is_swapped else 1] // atom.min_n
        register = (rows // _GROUP_ROWS * across + columns // atom.min_n) * 2 + columns % 2
        shape = tile.size // WARP, math.prod(extents), WARP
        posts = [Buffer(f"{target.buffer.name}_posts", shape, target.dtype, "shared") for target in targets]

        def posted(member: Expr) -> list[Access]:
            warp = ravel([member if loop is team else loop.var for loop in self.warps], extents)
            return [post.at(register, warp, self.lane) for post in posts]

        others = (accumulate(stmt.reducer, targets, posted(Const(member))) for member in range(1, team.count))
        collect = *map(Store, targets, posted(ZERO)), *(step for steps in others for step in steps)
        barrier = Call("barrier")  # the first waits for whoever still reads the last round's
        publish = self.for_own_elements("publish", loops, tuple(map(Store, posted(team.var), targets)))
        return *map(Alloc, posts), barrier, publish, barrier, self.for_own_elements("collect", loops, collect)
