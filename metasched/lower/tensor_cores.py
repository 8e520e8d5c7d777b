"""Lowers a warpgroup's work to threads: tensor-core instructions, and fragments spread over registers."""

from metasched.errors import BuildError
from metasched.ir.affine import affine
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import ZERO, Access, Buffer, Const, Expr, Var, accesses, cast, op, substitute, total, variables
from metasched.ir.stmt import THREAD, UNROLLED, VECTORIZED, WARPGROUP, Alloc, Block, Body, Call, For, Let, Stmt, Store
from metasched.ir.trees import (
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
            return (_instruction(stmt, atom),)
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


def _instruction(block: Block, atom: Atom) -> Call:
    (m, n, k), store, (a, b) = _product(block, atom)
    corner = dict.fromkeys((m.var, n.var, k.var), ZERO)
    transposed = [k.var not in variables(operand.indices[-1]) for operand in (a, b)]
    descriptors = [_descriptor(operand, substitute(operand, corner)) for operand in (a, b)]
    attrs = {
        "n": n.count,
        "bfloat16": a.dtype == "bfloat16",
        "transpose_a": transposed[0],
        "transpose_b": transposed[1],
    }
    return Call("wgmma", (op("address", substitute(store.target, corner)), *descriptors), attrs)


def _product(block: Block, atom: Atom) -> tuple[list[For], Store, list[Access]]:
    """The loops, the update and the operands A and B of a block, which must do just what the atom does."""
    loops, body = perfect_nest(block.body)
    if len(loops) == 3 and len(body) == 1 and isinstance(store := body[0], Store):
        m, n, k = loops
        operands = sorted(accesses(store.value)[1:], key=lambda access: n.var in variables(access))
        terms = [[cast(operand, FLOAT32) for operand in order] for order in (operands, operands[::-1])]
        if (
            len(operands) == 2
            and store.value in [store.target + left * right for left, right in terms]
            and (m.count, k.count) == (atom.m, atom.k)
            and n.count in range(atom.min_n, atom.max_n + 1, atom.min_n)
            and {(x.buffer.scope, x.dtype) for x in operands} in [{("shared", dtype)} for dtype in atom.dtypes]
            and _is_matrix(store.target, m, n)
            and all(_is_matrix(x, side, k) or _is_matrix(x, k, side) for x, side in zip(operands, (m, n)))
        ):
            return loops, store, operands
    raise BuildError(f"{block.name} is not the product of two shared tiles that {atom.name} computes")


def _is_matrix(access: Access, *loops: For) -> bool:
    """Whether each index is one loop's variable, from a corner that is a multiple of its extent."""
    corners = [affine(index - loop.var) for index, loop in zip(access.indices, loops)]
    return len(access.indices) == len(loops) and all(
        corner.is_multiple_of(x.count) for corner, x in zip(corners, loops)
    )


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
