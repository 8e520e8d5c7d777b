"""Lowers a warpgroup's work to threads: wgmma instructions, and fragments spread over registers."""

from metasched.errors import BuildError
from metasched.ir.expr import ZERO, Access, Const, Expr, Var, op, substitute, variables
from metasched.ir.stmt import THREAD, WARPGROUP, Alloc, Block, Body, Call, For, Let, Stmt
from metasched.ir.trees import allocations, statements, transform
from metasched.lower.fragments import Product, in_registers, own_elements, touches_fragment
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.lower.tma import StagedStore, tile_swizzle
from metasched.schedule.atoms import WGMMA
from metasched.target import WARPGROUP_THREADS, Target

_CORE_ROWS = 8  # wgmma reads shared memory in blocks of this many rows


def lower_tensor_cores(kernel: Body, target: Target) -> Body:
    groups = launch_loops(kernel)[1]
    if groups.kind != WARPGROUP:
        return kernel
    if not any(isinstance(stmt, Block) and "atom" in stmt.attrs for stmt in statements(kernel)):
        raise BuildError("a loop can be bound to warpgroups only around a stage that is tensorized")
    thread, at_exit = Var("thread"), list[Stmt]()

    def change(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Alloc) and stmt.buffer.scope == "shared":
            return (Alloc(stmt.buffer, {"swizzle": tile_swizzle(stmt.buffer)}),)
        if not isinstance(stmt, Block) or not touches_fragment(stmt):
            return None
        if "atom" in stmt.attrs:
            return (_instruction(stmt),)
        if stmt.attrs.get("engine") != "tma":
            return (Block(stmt.name, own_elements(stmt, WGMMA, thread)),)
        staged = StagedStore(stmt, groups, is_leader=op("eq", thread % WARPGROUP_THREADS, 0))
        at_exit.append(staged.wait)
        return staged.around(own_elements(staged.epilogue, WGMMA, thread))

    body = transform(groups.body, change)
    body = in_registers(body, [alloc.buffer for alloc in allocations(body, "fragment")], WGMMA)
    # Known to be uniform, the group's number stays in the uniform registers that descriptors are read from.
    group = Let(groups.var, op("warp_uniform", thread // WARPGROUP_THREADS))
    threads = For(thread, Const(groups.count * WARPGROUP_THREADS), (group, *body, *at_exit), THREAD)
    return with_thread_loop(kernel, threads)


def _instruction(block: Block) -> Call:
    atom, (m, n, k), accumulator, (a, b), is_swapped = Product.of(block)
    if atom is not WGMMA or is_swapped or {a.buffer.scope, b.buffer.scope} != {"shared"}:
        raise BuildError(f"{block.name} is not the product of two shared tiles that wgmma computes")
    corner = dict.fromkeys((m.var, n.var, k.var), ZERO)
    transposed = [k.var not in variables(operand.indices[-1]) for operand in (a, b)]
    descriptors = [_descriptor(operand, substitute(operand, corner)) for operand in (a, b)]
    attrs = {
        "n": n.count,
        "bfloat16": a.dtype == "bfloat16",
        "transpose_a": transposed[0],
        "transpose_b": transposed[1],
    }
    return Call("wgmma", (op("address", substitute(accumulator, corner)), *descriptors), attrs)


def _descriptor(operand: Access, corner: Expr) -> Expr:
    """A tile is stored as panels, each one swizzle wide; see `memory.flatten`."""
    width, rows = tile_swizzle(operand.buffer), operand.buffer.shape[0]
    return op("matrix_descriptor", op("address", corner), rows * width, _CORE_ROWS * width, width)
