"""Lowers a warpgroup's work to threads: wgmma instructions, and fragments spread over registers."""

from collections.abc import Mapping

from metasched.errors import BuildError
from metasched.hardware.atoms import (
    STAGING,
    SWIZZLE_ROWS,
    VECTOR_BYTES,
    WGMMA,
    WGMMA_FROM_REGISTERS,
    WGMMA_STARTING,
    keeps_to_panels,
)
from metasched.hardware.target import WARPGROUP_THREADS, Target
from metasched.ir.affine import affine
from metasched.ir.dtype import DType
from metasched.ir.expr import ZERO, Access, Const, Expr, Var, cast, op, substitute, variables
from metasched.ir.stmt import THREAD, WARPGROUP, Alloc, Attrs, Block, Body, Call, For, Let, Stmt, int_attr, without
from metasched.ir.trees import allocations, map_bodies, statements, transform
from metasched.lower.clearing import without_clearing
from metasched.lower.fragments import (
    AtomProduct,
    exchanged,
    in_registers,
    is_atom_product,
    is_exchange,
    own_elements,
    touches_fragment,
)
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.lower.promotion import promote_runs
from metasched.lower.staging import StagedStore
from metasched.lower.tma import tile_swizzle
from metasched.lower.vectors import load_vectors_ahead


def lower_tensor_cores(kernel: Body, target: Target) -> Body:
    team = launch_loops(kernel)[1]
    if team.kind != WARPGROUP:
        return kernel
    products = [AtomProduct.of(x) for x in statements(kernel) if isinstance(x, Block) and is_atom_product(x)]
    if not products:
        raise BuildError("a loop can be bound to warpgroups only around a stage that is tensorized")
    if (is_swapped := any(x.is_swapped for x in products)) and not _may_swap(products, kernel):
        raise BuildError("wgmma can swap its operands only in all products of a kernel that holds whole matrices")
    teams = max(int_attr(stmt.attrs, "teams", 1) for stmt in statements(kernel) if isinstance(stmt, For))
    thread, groups, staged = Var("thread"), team.count * teams, list[StagedStore]()
    group = team.var if teams == 1 else Var("group")

    def change(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Alloc) and stmt.buffer.scope == "shared":
            return (Alloc(stmt.buffer, {"swizzle": tile_swizzle(stmt.buffer)}),)
        if not isinstance(stmt, Block) or not touches_fragment(stmt):
            return None
        if is_atom_product(stmt):
            return (_instruction(stmt),)
        if is_exchange(stmt):
            barrier = Call("consumer_barrier", attrs={"threads": groups * WARPGROUP_THREADS})
            return exchanged(stmt, WGMMA, thread, [team], barrier)
        if stmt.attrs.get("engine") in STAGING:
            return None
        return (Block(stmt.name, own_elements(stmt, WGMMA, thread, is_swapped)),)

    def with_staging(body: Body) -> Body:
        """What is prefetched for an epilogue is asked for at the start of its tile, once the tile's place is known."""
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Block) and stmt.attrs.get("engine") in STAGING and touches_fragment(stmt):
                staged.append(store := StagedStore(stmt, thread, group, groups, is_swapped))
                known = max((n + 1 for n, earlier in enumerate(result) if isinstance(earlier, Let)), default=0)
                result[known:known] = store.before
                result += store.after
            else:
                result.append(map_bodies(stmt, with_staging))
        return tuple(result)

    body = without_clearing(promote_runs(load_vectors_ahead(team.body, thread), _instruction, thread), _instruction)
    body = with_staging(transform(body, change))
    body = *(x for each in staged for x in each.first), *body, *(x for each in staged for x in each.last)
    body = in_registers(body, [alloc.buffer for alloc in allocations(body, "fragment")], WGMMA, is_swapped)
    # Known to be uniform, the group's number stays in the uniform registers that descriptors are read from.
    numbers = [Let(group, op("warp_uniform", thread // WARPGROUP_THREADS))]
    numbers += [Let(team.var, group % team.count)] * (teams > 1)
    return with_thread_loop(kernel, For(thread, Const(groups * WARPGROUP_THREADS), (*numbers, *body), THREAD))


def _may_swap(products: list[AtomProduct], kernel: Body) -> bool:
    are_plain = all(x.is_swapped and not x.atom.is_coarse and x.operands[0].buffer.scope == "shared" for x in products)
    return are_plain and all(len(alloc.buffer.shape) == 2 for alloc in allocations(kernel, "fragment"))


def _instruction(block: Block, into: Access | None = None, *adds: Expr) -> Call:
    atom, (m, n, k), accumulator, (a, b), *_ = AtomProduct.of(block)
    transposed = [k.var not in variables(operand.indices[-1]) for operand in (a, b)]
    is_held = a.buffer.scope == "fragment" and atom is WGMMA and not transposed[0]
    are_there = (is_held or a.buffer.scope == "shared") and b.buffer.scope == "shared"
    if not atom.is_warpgroup or not are_there or (any(transposed) and not a.dtype.is_half):
        raise BuildError(
            f"{block.name} is not the product of two shared tiles, or of a fragment and a tile, that wgmma computes"
        )
    for operand, side, is_transposed in zip((a, b), (m, n), transposed):
        if is_transposed and not keeps_to_panels(side.count, operand.buffer.shape[-1], operand.dtype.itemsize):
            raise BuildError(f"a wgmma of {side.count} columns would cut across the panels of {operand.buffer.name}")
    corner = dict.fromkeys((m.var, n.var, k.var), ZERO)
    sums, right = op("address", into or substitute(accumulator, corner)), _descriptor(b, corner)
    attrs: Attrs = {} if a.dtype.is_float else {"signed_a": a.dtype is DType.INT8, "signed_b": b.dtype is DType.INT8}
    if atom is WGMMA:
        attrs = {"bfloat16": a.dtype is DType.BFLOAT16, "transpose_a": transposed[0], "transpose_b": transposed[1]}
    if e5m2 := (a.dtype is DType.E5M2) + 2 * (b.dtype is DType.E5M2):
        attrs = {"e5m2": e5m2}
    if is_held:
        left = op("address", substitute(a, corner))
        return Call(WGMMA_FROM_REGISTERS, (sums, left, right), {"n": n.count, **without(attrs, "transpose_a")})
    name = WGMMA_STARTING if adds and atom is WGMMA else atom.name
    return Call(name, (sums, _descriptor(a, corner), right, *adds), {"n": n.count, **attrs})


def _descriptor(operand: Access, corner: Mapping[Var, Expr]) -> Expr:
    """A tile is stored as panels, each one swizzle wide; see `memory.flatten`.

    The instruction swizzles addresses itself. So rows into a pattern are added to the descriptor, in its own unit.
    """
    (top, left), tile = (substitute(index, corner) for index in operand.indices), operand.buffer
    width, (patterns, rest) = tile_swizzle(tile), affine(top).divmod(SWIZZLE_ROWS)
    is_shifted = bool(rest.terms or rest.constant)
    start = op("address", tile.at(patterns.expr() * SWIZZLE_ROWS if is_shifted else top, left))
    descriptor = op("matrix_descriptor", start, tile.shape[0] * width, SWIZZLE_ROWS * width, width)
    return descriptor + cast(rest.expr() * (width // VECTOR_BYTES), descriptor.dtype) if is_shifted else descriptor
