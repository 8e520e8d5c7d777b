"""Lowers a warpgroup's work to threads: tensor-core instructions, and fragments spread over registers."""

from metasched.ir.expr import ZERO, Access, Buffer, Const, Expr, Var, accesses, op, substitute, total, variables
from metasched.ir.stmt import (
    THREAD,
    UNROLLED,
    VECTORIZED,
    WARPGROUP,
    Alloc,
    Block,
    Body,
    Call,
    For,
    Let,
    Stmt,
    Store,
    all_accesses,
    allocations,
    loop_nest,
    perfect_nest,
    replace_buffers,
    statements,
    substitute_body,
    transform,
)
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.lower.tma import StagedStore, tile_swizzle
from metasched.schedule.atoms import ATOMS, Atom, Place
from metasched.target import WARPGROUP_THREADS, Target

_CORE_ROWS = 8  # wgmma reads shared memory in blocks of this many rows


def lower_tensor_cores(kernel: Body, target: Target) -> Body:
    groups = launch_loops(kernel)[1]
    if groups.kind != WARPGROUP:
        return kernel
    blocks = [stmt for stmt in statements(kernel) if isinstance(stmt, Block)]
    atom = next(ATOMS[str(block.attrs["atom"])] for block in blocks if "atom" in block.attrs)
    thread, at_exit = Var("thread"), list[Stmt]()

    def change(stmt: Stmt) -> Body | None:
        if isinstance(stmt, Alloc) and stmt.buffer.scope == "shared":
            return (Alloc(stmt.buffer, {"swizzle": tile_swizzle(stmt.buffer)}),)
        if not isinstance(stmt, Block) or all(a.buffer.scope != "fragment" for a in all_accesses(stmt.body)):
            return None
        if "atom" in stmt.attrs:
            return (_instruction(stmt),)
        if stmt.attrs.get("engine") != "tma":
            return (Block(stmt.name, _own_elements(stmt, atom, thread)),)
        staged = StagedStore(stmt, groups, is_leader=op("eq", thread % WARPGROUP_THREADS, 0))
        at_exit.append(staged.wait)
        return staged.around(_own_elements(staged.epilogue, atom, thread))

    body = transform(groups.body, change)
    registers = {alloc.buffer: _registers(alloc.buffer, atom) for alloc in allocations(body, "fragment")}
    body = replace_buffers(body, registers, lambda access: _register_indices(access, atom))
    # Known to be uniform, the group's number stays in the uniform registers that descriptors are read from.
    group = Let(groups.var, op("warp_uniform", thread // WARPGROUP_THREADS))
    threads = For(thread, Const(groups.count * WARPGROUP_THREADS), (group, *body, *at_exit), THREAD)
    return with_thread_loop(kernel, threads)


def _instruction(block: Block) -> Call:
    (m, n, k), (store,) = perfect_nest(block.body)
    assert isinstance(store, Store)
    corner = dict.fromkeys((m.var, n.var, k.var), ZERO)
    operands = [access for access in accesses(store.value) if access.buffer.scope == "shared"]
    a, b = sorted(operands, key=lambda access: n.var in variables(access))
    transposed = [k.var not in variables(operand.indices[-1]) for operand in (a, b)]
    descriptors = [_descriptor(operand, substitute(operand, corner)) for operand in (a, b)]
    attrs = {
        "n": n.count,
        "bfloat16": a.dtype == "bfloat16",
        "transpose_a": transposed[0],
        "transpose_b": transposed[1],
    }
    return Call("wgmma", (op("address", substitute(store.target, corner)), *descriptors), attrs)


def _descriptor(operand: Access, corner: Expr) -> Expr:
    """A tile is stored as panels, each one swizzle wide; see `memory.flatten`."""
    width, rows = tile_swizzle(operand.buffer), operand.buffer.shape[0]
    return op("matrix_descriptor", op("address", corner), rows * width, _CORE_ROWS * width, width)


def _registers(fragment: Buffer, atom: Atom) -> Buffer:
    rows, columns = fragment.shape
    return Buffer(fragment.name, (rows // atom.m, columns // atom.min_n, atom.registers), fragment.dtype, "local")


def _register_indices(access: Access, atom: Atom) -> list[Expr]:
    def register(index: Expr, places: tuple[Place, ...]) -> Expr:
        terms = []
        for place in places:
            if place.holder == "register":
                terms.append(index % place.extent * place.stride)
            index //= place.extent
        return total(terms)

    row, column = access.indices
    return [row // atom.m, column // atom.min_n, register(row, atom.rows) + register(column, atom.columns)]


def _own_elements(block: Block, atom: Atom, thread: Var) -> Body:
    """Narrows loops over a whole fragment to the elements that this thread holds."""
    (rows, columns), body = perfect_nest(block.body)
    register_loops: dict[int, tuple[Var, int]] = {}

    def position(repeat: Var, places: tuple[Place, ...]) -> Expr:
        result: Expr = repeat
        for place in reversed(places):
            digit = thread // place.stride % place.extent
            if place.holder == "register":
                digit = Var(f"register{place.stride}")
                register_loops[place.stride] = digit, place.extent
            result = result * place.extent + digit
        return result

    values = {rows.var: position(rows.var, atom.rows), columns.var: position(columns.var, atom.columns)}
    *outer, adjacent = (register_loops[stride] for stride in sorted(register_loops, reverse=True))
    repeats = [(rows.var, rows.count // atom.m), (columns.var, columns.count // atom.min_n)]
    pair = loop_nest([adjacent], substitute_body(body, values), VECTORIZED)
    return loop_nest([*repeats, *outer], pair, UNROLLED)
