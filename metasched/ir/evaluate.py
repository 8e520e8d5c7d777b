"""Evaluates integer and boolean expressions at many points at once."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metasched.ir.affine import Affine, affine
from metasched.ir.expr import Access, Const, Expr, Op, Var, ravel, variables
from metasched.ir.stmt import For

Points = NDArray[Any]
_MOST_POINTS = 2**18

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "floordiv", "mod", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "truncmod": np.fmod,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "shl": lambda value, count: value << count % (8 * value.itemsize),
    "shr": lambda value, count: value >> count % (8 * value.itemsize),
    "min": np.minimum,
    "max": np.maximum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
    "warp_uniform": np.asarray,
}


def are_distinct(access: Access, loops: Sequence[For]) -> bool:
    """Whether each iteration of these loops surely meets another element, whatever the loops around them do."""
    if not all(isinstance(loop.extent, Const) and loop.count > 0 for loop in loops):
        return False
    own, counts = {loop.var for loop in loops}, [loop.count for loop in loops]
    if math.prod(counts) > _MOST_POINTS:
        return False
    terms = affine(ravel(access.indices, access.buffer.shape)).terms
    moving = Affine({atom: scale for atom, scale in terms.items() if own.intersection(variables(atom))})
    places = evaluate(moving.expr(), dict(zip((loop.var for loop in loops), np.indices(counts))))
    return places is not None and len(np.unique(places)) == math.prod(counts)


def evaluate(expr: Expr, known: Mapping[Var, Points]) -> Points | None:
    """None if the value depends on memory, on floats or on a variable that is not `known`."""
    if isinstance(expr, Var):
        return known.get(expr)
    if expr.dtype.is_float:
        return None
    if isinstance(expr, Const):
        return np.asarray(expr.value, expr.dtype.numpy)
    if not isinstance(expr, Op) or (expr.name not in _FUNCTIONS and expr.name != "cast"):
        return None
    args = []
    for arg in expr.args:
        if (value := evaluate(arg, known)) is None:
            return None
        args.append(value)
    with np.errstate(all="ignore"):
        return np.asarray(args[0] if expr.name == "cast" else _FUNCTIONS[expr.name](*args)).astype(expr.dtype.numpy)
