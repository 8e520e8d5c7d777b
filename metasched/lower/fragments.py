"""What all tensor-core instructions share: the product that a block stands for, and accumulators in registers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from metasched.errors import BuildError
from metasched.hardware.atoms import ATOMS, Atom, FragmentPlace
from metasched.ir.affine import affine
from metasched.ir.expr import ZERO, Access, Buffer, Const, Expr, Op, Var, accesses, cast, op, ravel, total, variables
from metasched.ir.stmt import UNROLLED, VECTORIZED, Alloc, AllReduce, Block, Body, Call, For, If, Let, Stmt, Store
from metasched.ir.trees import (
    accumulate,
    all_accesses,
    loop_nest,
    perfect_nest,
    replace_buffers,
    stores,
    substitute_body,
)


class AtomProduct(NamedTuple):
    atom: Atom
    loops: list[For]  # over m, n and k
    accumulator: Access
    operands: list[Access]  # A, then B
    is_swapped: bool  # the accumulator's rows are the instruction's columns
    scale: Expr | None  # of each product, for an atom whose runs threads add up

    @staticmethod
    def of(block: Block) -> "AtomProduct":
        """The block must do just what its atom does."""
        atom, (loops, body) = ATOMS[str(block.attrs["atom"])], perfect_nest(block.body)
        if len(loops) == 3 and len(body) == 1 and isinstance(store := body[0], Store):
            m, n, k = loops
            value, scale = store.value, None
            match value:
                case Op("add", (total, Op("mul", (Op("mul") as term, by)))) if (
                    atom.is_coarse and k.var not in variables(by)
                ):
                    value, scale = total + term, by
            operands = sorted(accesses(value)[1:], key=lambda access: n.var in variables(access))
            terms = [[cast(x, atom.accumulator) for x in order] for order in (operands, operands[::-1])]
            if (
                atom.multiplies(operands, store.target.dtype)
                and value in [store.target + left * right for left, right in terms]
                and atom.covers(m.count, n.count, k.count)
                and store.target.buffer.scope == "fragment"
                and _is_matrix(store.target, (m, n))
                and all(_is_matrix(x, (side, k)) or _slides(x, side, k, atom) for x, side in zip(operands, (m, n)))
            ):
                is_swapped = m.var in variables(store.target.indices[1])
                return AtomProduct(atom, loops, store.target, operands, is_swapped, scale)
        raise BuildError(
            f"{block.name} is not the product of two shared tiles, or fragments, that {atom.name} computes"
        )


def _is_matrix(access: Access, loops: tuple[For, For]) -> bool:
    """Whether each index is one loop's variable, from a corner that is a multiple of its extent."""
    return len(access.indices) == 2 and any(
        all(affine(index - loop.var).is_multiple_of(loop.count) for index, loop in zip(access.indices, order))
        for order in (loops, loops[::-1])
    )


def _slides(access: Access, side: For, k: For, atom: Atom) -> bool:
    """wgmma swizzles whole addresses, so a shared matrix that runs along the sum may start at any row."""
    if not atom.is_warpgroup or access.buffer.scope != "shared" or len(access.indices) != 2:
        return False
    top, left = (affine(index - loop.var) for index, loop in zip(access.indices, (side, k)))
    return left.is_multiple_of(k.count) and {side.var, k.var}.isdisjoint(variables(*top.terms, *left.terms))


def is_atom_product(stmt: Stmt) -> bool:
    return isinstance(stmt, Block) and "atom" in stmt.attrs


def touches_fragment(block: Block) -> bool:
    return any(access.buffer.scope == "fragment" for access in all_accesses(block.body))


def in_registers(body: Body, accumulators: Iterable[Buffer], atom: Atom, is_swapped: bool = False) -> Body:
    """Replaces accumulators by each thread's part of them. One value for each row lies as a first column would."""
    order = -1 if is_swapped else 1

    def own_part(fragment: Buffer) -> Buffer:
        rows, columns = (*fragment.shape, atom.min_n)[:2][::order]
        return Buffer(fragment.name, (rows // atom.m, columns // atom.min_n, atom.registers), fragment.dtype, "local")

    def register(index: Expr, places: tuple[FragmentPlace, ...]) -> Expr:
        terms = []
        for place in places:
            if place.holder == "register":
                terms.append(index % place.extent * place.stride)
            index //= place.extent
        return total(terms)

    def own_indices(access: Access) -> list[Expr]:
        row, column = (*access.indices, ZERO)[:2][::order]
        return [row // atom.m, column // atom.min_n, register(row, atom.rows) + register(column, atom.columns)]

    return replace_buffers(body, {fragment: own_part(fragment) for fragment in accumulators}, own_indices)


def own_elements(block: Block, atom: Atom, thread: Var, is_swapped: bool = False) -> Body:
    """Narrows loops over whole accumulators, or over their rows, to the elements that this thread holds."""
    loops, body = perfect_nest(block.body)
    if len(loops) == 1:
        return _own_rows(block, atom, thread)
    rows, columns = loops[::-1] if is_swapped else loops
    along_rows, along_columns = _Side.of(rows, atom.rows, thread), _Side.of(columns, atom.columns, thread)
    registers = along_rows.registers | along_columns.registers
    *outer, adjacent = (registers[stride] for stride in sorted(registers, reverse=True))
    body = substitute_body(body, {rows.var: along_rows.position, columns.var: along_columns.position})
    return loop_nest(
        [along_rows.repeats, along_columns.repeats, *outer], loop_nest([adjacent], body, VECTORIZED), UNROLLED
    )


class _Side(NamedTuple):
    """A loop over rows or columns, as the digits that are left for one thread."""

    repeats: tuple[Var, int]  # of the narrowest instruction
    registers: dict[int, tuple[Var, int]]  # by their strides
    position: Expr

    @staticmethod
    def of(loop: For, places: tuple[FragmentPlace, ...], thread: Var) -> "_Side":
        position: Expr = loop.var
        registers = {x.stride: (Var(f"register{x.stride}"), x.extent) for x in places if x.holder == "register"}
        for place in reversed(places):
            digit = registers[place.stride][0] if place.holder == "register" else thread // place.stride % place.extent
            position = position * place.extent + digit
        return _Side((loop.var, loop.count // math.prod(place.extent for place in places)), registers, position)

    def around(self, body: Body) -> Body:
        body = substitute_body(body, {self.repeats[0]: self.position})
        return loop_nest([self.repeats, *self.registers.values()], body, UNROLLED)


def _own_rows(block: Block, atom: Atom, thread: Var) -> Body:
    """All threads that share a row get its value. A reduction drops the digits of columns: registers, then lanes."""
    (rows,), body = perfect_nest(block.body)
    lanes = next(place for place in atom.columns if place.holder == "thread")
    if block.attrs.get("reduces"):
        *starts, columns = body
        if not isinstance(columns, For):
            raise BuildError(f"{block.name} must start each result of a row, and then go along the row")
        has_terms = bool(stores(columns.body))  # a mask may be known to hide them all
        distances = [lanes.stride << bit for bit in range(lanes.extent.bit_length() - 1) if has_terms]
        exchanges = (x for distance in distances for x in _with_terms_of_others(block, starts, columns, distance))
        body = *starts, *_Side.of(columns, atom.columns, thread).around(columns.body), *exchanges
    return _Side.of(rows, atom.rows, thread).around(body)


def is_exchange(block: Block) -> bool:
    """Whether it combines a value for each row across warps or warpgroups."""
    loops, body = perfect_nest(block.body)
    return len(loops) == len(body) == 1 and isinstance(body[0], AllReduce)


def exchanged(block: Block, atom: Atom, thread: Var, groups: Sequence[For], barrier: Call) -> Body:
    """Each of the `groups` posts its values, and then reads all of its peers' in the same order."""
    (rows,), (stmt,) = perfect_nest(block.body)
    assert isinstance(stmt, AllReduce)
    peers, extents = next(loop for loop in groups if loop.var is stmt.over), [loop.count for loop in groups]
    shape = math.prod(extents), rows.count
    posts = [Buffer(f"{target.buffer.name}_posts", shape, target.dtype, "shared") for target in stmt.targets]

    def posted(by: Expr) -> list[Access]:
        group = ravel([by if loop is peers else loop.var for loop in groups], extents)
        return [post.at(group, rows.var) for post in posts]

    def each_row(body: Iterable[Stmt]) -> Block:
        return Block(block.name, _own_rows(Block(block.name, (replace(rows, body=tuple(body)),)), atom, thread))

    others = (x for peer in range(1, peers.count) for x in accumulate(stmt.reducer, stmt.targets, posted(Const(peer))))
    publish = each_row(map(Store, posted(peers.var), stmt.targets))
    collect = each_row([*map(Store, stmt.targets, posted(ZERO)), *others])
    return *map(Alloc, posts), barrier, publish, barrier, collect  # the first waits for the last round's readers


def _with_terms_of_others(block: Block, starts: list[Stmt], columns: For, distance: int) -> Body:
    """A step of the reduction, whose terms are what the lane at this distance has so far."""
    step = columns.body
    while len(step) == 1 and isinstance(step[0], If):
        step = step[0].body
    terms, results = [x.var for x in step[: len(starts)] if isinstance(x, Let)], stores(tuple(starts))
    if not len(terms) == len(results) == len(starts):
        raise BuildError(f"each step of {block.name} must first name a term for each of its results")
    names: dict[Var, Var] = {x.var: Var(x.var.name, x.var.dtype) for x in step if isinstance(x, Let)}
    theirs = (Let(names[term], op("shuffle_xor", x.target, distance)) for term, x in zip(terms, results))
    rest = substitute_body(step[len(terms) :], names)
    return *theirs, *(replace(x, var=names[x.var]) if isinstance(x, Let) else x for x in rest)
