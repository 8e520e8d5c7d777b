"""What all tensor-core instructions share: the product that a block stands for, and accumulators in registers."""

from collections.abc import Iterable
from typing import NamedTuple

from metasched.errors import BuildError
from metasched.hardware.atoms import ATOMS, Atom, FragmentPlace
from metasched.ir.affine import affine
from metasched.ir.expr import Access, Buffer, Expr, Var, accesses, cast, total, variables
from metasched.ir.stmt import UNROLLED, VECTORIZED, Block, Body, For, Store
from metasched.ir.trees import all_accesses, loop_nest, perfect_nest, replace_buffers, substitute_body


class AtomProduct(NamedTuple):
    atom: Atom
    loops: list[For]  # over m, n and k
    accumulator: Access
    operands: list[Access]  # A, then B
    is_swapped: bool  # the accumulator's rows are the instruction's columns

    @staticmethod
    def of(block: Block) -> "AtomProduct":
        """The block must do just what its atom does."""
        atom, (loops, body) = ATOMS[str(block.attrs["atom"])], perfect_nest(block.body)
        if len(loops) == 3 and len(body) == 1 and isinstance(store := body[0], Store):
            m, n, k = loops
            operands = sorted(accesses(store.value)[1:], key=lambda access: n.var in variables(access))
            terms = [[cast(x, atom.accumulator) for x in order] for order in (operands, operands[::-1])]
            if (
                atom.multiplies(operands, store.target.dtype)
                and store.value in [store.target + left * right for left, right in terms]
                and atom.covers(m.count, n.count, k.count)
                and store.target.buffer.scope == "fragment"
                and all(map(_is_matrix, (store.target, *operands), ((m, n), (m, k), (n, k))))
            ):
                return AtomProduct(atom, loops, store.target, operands, m.var in variables(store.target.indices[1]))
        raise BuildError(
            f"{block.name} is not the product of two shared tiles, or fragments, that {atom.name} computes"
        )


def _is_matrix(access: Access, loops: tuple[For, For]) -> bool:
    """Whether each index is one loop's variable, from a corner that is a multiple of its extent."""
    return len(access.indices) == 2 and any(
        all(affine(index - loop.var).is_multiple_of(loop.count) for index, loop in zip(access.indices, order))
        for order in (loops, loops[::-1])
    )


def touches_fragment(block: Block) -> bool:
    return any(access.buffer.scope == "fragment" for access in all_accesses(block.body))


def in_registers(body: Body, accumulators: Iterable[Buffer], atom: Atom, is_swapped: bool = False) -> Body:
    """Replaces accumulators by each thread's part of them."""
    order = -1 if is_swapped else 1

    def own_part(fragment: Buffer) -> Buffer:
        rows, columns = fragment.shape[::order]
        return Buffer(fragment.name, (rows // atom.m, columns // atom.min_n, atom.registers), fragment.dtype, "local")

    def register(index: Expr, places: tuple[FragmentPlace, ...]) -> Expr:
        terms = []
        for place in places:
            if place.holder == "register":
                terms.append(index % place.extent * place.stride)
            index //= place.extent
        return total(terms)

    def own_indices(access: Access) -> list[Expr]:
        row, column = access.indices[::order]
        return [row // atom.m, column // atom.min_n, register(row, atom.rows) + register(column, atom.columns)]

    return replace_buffers(body, {fragment: own_part(fragment) for fragment in accumulators}, own_indices)


def own_elements(block: Block, atom: Atom, thread: Var, is_swapped: bool = False) -> Body:
    """Narrows loops over whole accumulators to the elements that this thread holds."""
    loops, body = perfect_nest(block.body)
    rows, columns = loops[::-1] if is_swapped else loops
    register_loops: dict[int, tuple[Var, int]] = {}

    def position(repeat: Var, places: tuple[FragmentPlace, ...]) -> Expr:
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
