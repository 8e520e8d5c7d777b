"""Splits a CPU's loops at the edge of a tensor, so that a micro-kernel or a copy needs no mask before it."""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.affine import affine
from metasched.ir.dtype import INDEX
from metasched.ir.expr import Const, Expr, Op, Var, accesses, all_of, flattened, op, substitute, variables
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.ir.stmt import PARALLEL, SERIAL, VECTORIZED, Body, For, If, Let, Stmt, Store
from metasched.ir.trees import added_term, inside, map_bodies, perfect_nest, substitute_body
from metasched.lower.accumulators import promote_accumulators

_SHORTEST_COPY = 16  # the C compiler unrolls a shorter one whole, if it knows the count


def peel_edges(kernel: Body, target: Target) -> Body:
    """It follows `cascade_sums`, which would not know a sum that has been split."""
    result: list[Stmt] = []
    for stmt in kernel:
        match perfect_nest((stmt,)):
            case ([*_, For(kind=kind)] as loops, (If(mask, (Store() as update,), ()),)) if (
                kind == VECTORIZED and added_term(update) and _repeats(loops, update)
            ):
                peeled = _peeled(loops, flattened(mask, "and"), update)
                result += promote_accumulators(peeled, target, may_be_empty=update.target.buffer.scope == "local")
            case ([For(extent=Const(count)) as loop], _) if loop.kind == SERIAL and count > _SHORTEST_COPY:
                result += _peeled_copy(loop) or [map_bodies(stmt, lambda body: peel_edges(body, target))]
            case _:
                result.append(map_bodies(stmt, lambda body: peel_edges(body, target)))
    return tuple(result)


def _repeats(loops: list[For], update: Store) -> bool:
    are_plain = loops[0].kind == SERIAL and all(isinstance(x.extent, Const) and x.kind != PARALLEL for x in loops[1:])
    are_plain &= not accesses(loops[0].extent)
    return are_plain and any(loop.var not in variables(update.target) for loop in loops)


def _peeled(loops: list[For], tests: list[Expr], update: Store) -> Body:
    """A test is decided at the outermost serial loop that it depends on, or else before them all."""
    guarded, last = (If(all_of(tests), (update,)),), {x.var: x.extent - 1 for x in loops}
    rising, serial = [x for x in tests if _is_bound(x, loops)], {x.var for x in loops if x.kind == SERIAL}
    if not rising:
        return inside(loops, guarded if tests else (update,))
    if steady := [x for x in rising if serial.isdisjoint(variables(x))]:
        whole = _peeled(loops, [x for x in tests if x not in steady], update)
        return (If(substitute(all_of(steady), last), whole, inside(loops, guarded)),)
    outer, *inner = loops
    own = [x for x in rising if outer.kind == SERIAL and outer.var in variables(x)]
    whole_tiles = replace(outer, body=_peeled(inner, [x for x in tests if x not in own], update))
    if not own:
        return (whole_tiles,)
    count, step = _steps_within(outer, own, last), Var(outer.var.name)
    edge = substitute_body(inside(inner, guarded), {outer.var: count + step})
    return replace(whole_tiles, extent=count), For(step, outer.extent - count, edge)


def _peeled_copy(loop: For) -> Body:
    """The C compiler makes no vectors of a loop that tests each element. Empty unless this rids it of all tests."""
    beyond: Body = ()
    match loop.body:
        case (Store(place, Op("select", (mask, value, padding))),):
            within, beyond = Store(place, value), (Store(place, padding),)
        case (If(mask, (Store() as within,), ()),):
            pass
        case _:
            return ()
    tests = flattened(mask, "and")
    own = [x for x in tests if loop.var in variables(x)]
    if not own or accesses(mask) or not all(_is_bound(x, [loop]) for x in own):
        return ()
    count = op("select", all_of(x for x in tests if x not in own), _steps_within(loop, own, {}), 0)
    steps, step = Let(Var("within"), count), Var(loop.var.name)
    edge = For(step, loop.extent - steps.var, substitute_body(beyond, {loop.var: steps.var + step}))
    return steps, replace(loop, extent=steps.var, body=(within,)), *([edge] if beyond else [])


def _steps_within(loop: For, bounds: list[Expr], last: dict[Var, Expr]) -> Expr:
    """How many of its first steps keep the bounds, even at the `last` steps of the loops inside."""
    count = loop.extent
    for test in bounds:
        room = test.children[1] - test.children[0]
        at_first = substitute(room, {**last, loop.var: Const(0)}) - 1
        count = op("min", count, at_first // -affine(room).terms[loop.var] + 1)
    return simplify(op("max", count, 0), Ranges())


def _is_bound(test: Expr, loops: list[For]) -> bool:
    """Whether it holds for all earlier iterations of these loops, if it does for one."""
    if not (isinstance(test, Op) and test.name == "lt" and test.args[0].dtype is INDEX) or accesses(test):
        return False
    own, terms = {loop.var for loop in loops}, affine(test.args[0] - test.args[1]).terms
    rising = {term for term, scale in terms.items() if term in own and scale > 0}
    return own.intersection(variables(test)) <= rising and own.isdisjoint(variables(*terms.keys() - rising))
