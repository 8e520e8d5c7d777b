"""What a GPU had better compute at once and in any case, though the program says so twice, or only in a branch."""

from collections import Counter
from collections.abc import Iterator

from metasched.compute.definition import COSTLY
from metasched.ir.dtype import FLOAT32, INDEX
from metasched.ir.expr import Access, Const, Expr, Op, Var, accesses, walk


def repeated_functions(value: Expr) -> list[Op]:
    """The costly ones that it has twice and always evaluates, inner ones first.

    Compilers do not merge them once inline PTX is among their arguments.
    """
    counts = Counter(filter(_is_costly, walk(value)))
    if max(counts.values(), default=0) < 2:
        return []
    functions = (node for node in _always_evaluated(value) if isinstance(node, Op) and _is_costly(node))
    return list(dict.fromkeys(node for node in functions if counts[node] > 1))


def _always_evaluated(expr: Expr) -> Iterator[Expr]:
    is_lazy = isinstance(expr, Op) and expr.name in ("select", "and", "or") and not is_better_unbranched(expr)
    for child in expr.children[: 1 if is_lazy else None]:
        yield from _always_evaluated(child)
    yield expr


def is_better_unbranched(choice: Op) -> bool:
    """For a `select`, an `and` or an `or` on data, whose later arguments need nothing more from memory.

    A warp's threads go both ways, and a branch would keep the elements of one thread from overlapping.
    """
    test, *later = choice.args
    if choice.lanes > 1 or choice.name != "select":
        return choice.lanes == 1 and _compares_values(later[0])
    if not (choice.dtype is FLOAT32 and isinstance(test, Op) and test.args[0].dtype is FLOAT32):
        return False
    nodes, tested = [node for branch in later for node in walk(branch)], accesses(test)
    return any(map(_is_costly, nodes)) and all(x in tested or _is_register(x) for x in nodes if isinstance(x, Access))


def _compares_values(test: Expr) -> bool:
    if isinstance(test, Op) and test.name in ("and", "or"):
        return all(map(_compares_values, test.args))
    are_at_hand = all(isinstance(x, Var | Const) or _is_register(x) for x in test.children)
    return isinstance(test, Op) and are_at_hand and test.args[0].dtype is not INDEX


def _is_costly(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name in COSTLY and expr.lanes == 1


def _is_register(expr: Expr) -> bool:
    return isinstance(expr, Access) and expr.buffer.scope == "local" and len(accesses(expr)) == 1
