"""Finds steps that serve all values of a piece's dynamic sizes, by translating it at two sets of values."""

import math
import re
from collections.abc import Sequence
from typing import Any

import sympy

from metasched.compute.size import Size
from metasched.compute.workload import Workload
from metasched.pytorch.definition import Subgraph, Translation, WorkloadStep
from metasched.pytorch.flow import is_view
from metasched.pytorch.nodes import Extent, Sizes, Unsupported, evaluated, extent_of, is_tensor, shape_of, traced

NAME = "batch"
# Large primes: no dimension of one element is dropped, and an extent shows which sizes it is the product of.
_PRIMES = list(map(int, sympy.primerange(1000, 1400)))


def extents_of(excerpt: Subgraph) -> list[Extent]:
    shapes = (shape_of(node) for node in (*excerpt.inputs, *excerpt.nodes) if is_tensor(node))
    return [extent for shape in shapes for extent in shape] + [extent_of(traced(node)) for node in excerpt.settings]


def symbols_of(excerpt: Subgraph) -> list[Any]:
    return sorted({x for extent in extents_of(excerpt) for x in getattr(extent, "free_symbols", ())}, key=str)


def generalised(excerpt: Subgraph, tuned_at: Sequence[Sizes]) -> tuple[Translation, list[Extent | None]]:
    """Each step has at most one dynamic axis, whose extent is given too. Raises an error if there are no such steps.

    Two sets of values speak for all only where sizes enter as products, and as nothing but shapes.
    """
    uses = (user for node in excerpt.settings for user in node.users if user in excerpt.nodes)
    if not all(map(_is_product, extents_of(excerpt))) or not all(map(is_view, uses)):
        raise Unsupported("it computes with a size")
    symbols = symbols_of(excerpt)
    probes = dict(zip(symbols, _PRIMES[::2])), dict(zip(symbols, _PRIMES[1::2]))
    one, other = (Translation(excerpt, sizes) for sizes in probes)
    found = [_generalised(a, b, probes, tuned_at) for a, b in zip(one.steps, other.steps, strict=True)]
    one.steps = [step for step, _ in found]
    return one, [extent for _, extent in found]


def _generalised(
    one: WorkloadStep, other: WorkloadStep, probes: Sequence[Sizes], tuned_at: Sequence[Sizes]
) -> tuple[WorkloadStep, Extent]:
    first, second = one.workload, other.workload
    pairs = [list(zip(a, b, strict=True)) for a, b in zip(first.extents, second.extents, strict=True)]
    if one.reads != other.reads or first.resized(second.extents, "").key != second.key:
        raise Unsupported("its definition changes with a size")
    if not (changing := {pair for each in pairs for pair in each if pair[0] != pair[1]}):
        return one, None
    ((value, other_value),) = changing
    extent = math.prod(symbol ** sympy.multiplicity(prime, value) for symbol, prime in probes[0].items())
    extent *= value // evaluated(sympy.sympify(extent), probes[0])
    if evaluated(extent, probes[1]) != other_value:
        raise Unsupported("an extent is no product of sizes")
    size = Size(NAME, [evaluated(extent, sizes) for sizes in tuned_at])
    extents = [[a if a == b else size for a, b in each] for each in pairs]
    return one._replace(workload=first.resized(extents, _name(first, second))), extent


def _name(one: Workload, other: Workload) -> str:
    words = zip(*(re.split(r"(\d+)", each.name) for each in (one, other)))
    return "".join(a if a == b else NAME for a, b in words)


def _is_product(extent: Extent) -> bool:
    factors = () if isinstance(extent, int) else sympy.Mul.make_args(extent)
    return all(factor.is_Integer or factor.is_Symbol for factor in factors)
