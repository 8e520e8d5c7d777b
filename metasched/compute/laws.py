"""Tries the laws that schedules rely on a reducer for, with a few small operands, among which ties are common."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from metasched.compute.arrays import Array
from metasched.compute.reference import combined, foreign_operations, working_dtype
from metasched.errors import DefinitionError
from metasched.ir.dtype import BOOL, INDEX, DType
from metasched.ir.expr import Const, Expr, Op, accesses, uncast, variables
from metasched.ir.reducer import Reducer

_PROBES = 256
_Partial = list[Array]  # an array for each result of a reducer
_Law = tuple[str, list[_Partial], _Partial, _Partial]  # its wording, its operands and the sides that must agree


def check_reducer(reducer: Reducer, values: Sequence[Expr], name: str, is_ordered: bool = False) -> None:
    """Raises `DefinitionError` unless it can reduce `values` in any order or grouping, with identities among them."""
    if any(accesses(x) or not {*variables(x)} <= {*reducer.left, *reducer.right} for x in reducer.results):
        raise DefinitionError(f"the function of {name} may use only its two arguments")
    a, b, c = _operands(values, may_be_negative=True)
    with np.errstate(all="ignore"):
        broken = _first_broken([*_identity_laws(reducer, a), *list(_order_laws(reducer, a, b, c))[is_ordered:]])
    if broken:
        raise DefinitionError(f"{name} may run in any {'grouping' if is_ordered else 'order'}, so {broken}")


@lru_cache(maxsize=256)
def order_fault(reducer: Reducer) -> str | None:
    """Why the order of its operands matters, if trials show that. Their range is unknown, so all are positive."""
    if foreign_operations(*reducer.results):
        return None
    with np.errstate(all="ignore"):
        return _first_broken(list(_order_laws(reducer, *_operands(reducer.left, may_be_negative=False))))


def _identity_laws(reducer: Reducer, a: _Partial) -> Iterator[_Law]:
    nothing = [np.full(_PROBES, start.value, working_dtype(start.dtype)) for start in reducer.identity]
    yield "combine(identity, identity) must be the identity", [], combined(reducer, nothing, nothing), nothing
    yield "combine(identity, a) must be a", [a], combined(reducer, nothing, a), a
    yield "combine(a, identity) must be a", [a], combined(reducer, a, nothing), a


def _order_laws(reducer: Reducer, a: _Partial, b: _Partial, c: _Partial) -> Iterator[_Law]:
    ab, ba, bc = combined(reducer, a, b), combined(reducer, b, a), combined(reducer, b, c)
    yield "combine(a, b) must equal combine(b, a), ties included", [a, b], ab, ba
    yield "combine must be associative", [a, b, c], combined(reducer, ab, c), combined(reducer, a, bc)


def _first_broken(laws: Sequence[_Law]) -> str | None:
    for law, operands, found, expected in laws:
        agree = np.all(
            [np.isclose(x, y, rtol=1e-5, atol=1e-6, equal_nan=True) for x, y in zip(found, expected)], axis=0
        )
        if not agree.all():
            *given, one, other = ([x[agree.argmin()].item() for x in each] for each in (*operands, found, expected))
            case = "".join(f"{letter} = {value}, " for letter, value in zip("abc", given))
            return f"{law}; but {case}{one} is not {other}"
    return None


def _operands(values: Sequence[Expr], may_be_negative: bool) -> Iterator[_Partial]:
    rng = np.random.default_rng(0)
    for _ in "abc":
        draws = {value: _probes(value, may_be_negative, rng) for value in values}
        yield [np.full(_PROBES, draws[value]).astype(working_dtype(value.dtype)) for value in values]


def _probes(value: Expr, may_be_negative: bool, rng: np.random.Generator) -> Array | float:
    source = uncast(value)
    if isinstance(source, Const) or source.dtype is BOOL:
        return source.value if isinstance(source, Const) else rng.integers(0, 2, _PROBES)
    name, args = (source.name, source.args) if isinstance(source, Op) else ("", ())
    is_square = name == "mul" and args[0] == args[1]
    is_positive = source.dtype in (INDEX, DType.UINT8) or name in ("abs", "exp", "sqrt") or is_square
    return rng.integers(-2, 3, _PROBES) if may_be_negative and not is_positive else rng.integers(1, 4, _PROBES)
