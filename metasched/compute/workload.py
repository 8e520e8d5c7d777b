"""A workload: the stages between some inputs and some outputs."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from metasched.compute.centring import with_pivots
from metasched.compute.definition import Definition
from metasched.compute.separable import dynamic_sizes
from metasched.compute.size import largest, shape_at
from metasched.compute.tensor import Tensor, placeholder
from metasched.compute.tensor import stage as new_stage
from metasched.errors import ArgumentError, DefinitionError, unknown
from metasched.ir.caching import Caching
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, Var, rewrite, substitute, walk
from metasched.ir.reducer import Reducer

LIBERTIES = ("tf32", "3xtf32", "fast")


class Workload(Caching):
    """A kernel's job: to compute `outputs` from `inputs`, which it takes in this order.

    `math` lets it trade precision for speed: `tf32` or `3xtf32` in products of float32, and `fast` in functions.
    """

    def __init__(
        self, inputs: Iterable[Tensor], outputs: Iterable[Tensor], name: str | None = None, *, math: str = "ieee"
    ) -> None:
        given, wanted = _tensors(inputs, "inputs"), _tensors(outputs, "outputs")
        if not wanted:
            raise DefinitionError("a workload needs at least one output")
        for tensor in given:
            if tensor.body is not None:
                raise DefinitionError(f"the input {tensor.name} is computed; inputs come from ms.placeholder")
        for tensor in wanted:
            if tensor.body is None:
                raise DefinitionError(f"the output {tensor.name} is a placeholder; outputs come from ms.compute")
        # Set first, so that pickle meets producers before consumers and does not recurse along the chain.
        self.stages: tuple[Definition, ...] = _producers_first(given, wanted)
        self.inputs, self.outputs, self.math = given, wanted, liberties(math)
        self.sizes = dynamic_sizes(given, self.stages)
        self.name = "+".join(tensor.name for tensor in wanted) if name is None else str(name)

    def __repr__(self) -> str:
        return f"Workload({list(self.inputs)}, {list(self.outputs)}, name={self.name!r})"

    def __str__(self) -> str:
        return self.name

    @property
    def samples(self) -> list[dict[str, int]]:
        """Each combination of the samples of its dynamic sizes, the largest last."""
        names = [size.name for size in self.sizes]
        return [dict(zip(names, values)) for values in product(*(size.samples for size in self.sizes))]

    @property
    def instances(self) -> list[Workload]:
        """The workload at each of its samples."""
        return [self.at(**sample) for sample in self.samples] if self.sizes else [self]

    def at(self, /, **sizes: int) -> Workload:
        """The workload with a value for each of its dynamic sizes."""
        if sizes.keys() != {size.name for size in self.sizes}:
            raise ArgumentError(f"{self} has the dynamic sizes {list(self.sizes)}, not {list(sizes)}")
        name = self.name
        for size in self.sizes:
            declared, given = f"{size.name}={size}", f"{size.name}={sizes[size.name]}"
            name = name.replace(declared, given) if declared in name else f"{name} {given}"
        return self.resized([shape_at(each, sizes) for each in self.extents], name)

    @property
    def extents(self) -> list[tuple[int, ...]]:
        """The shape of each input, and then the extents of each stage's axes."""
        return [x.shape for x in self.inputs] + [tuple(axis.extent for axis in x.axes) for x in self.stages]

    def resized(self, extents: Sequence[Sequence[Any]], name: str) -> Workload:
        """The same expressions over other `extents`."""
        inputs = [placeholder(shape, x.dtype, x.name) for x, shape in zip(self.inputs, extents)]
        tensors = dict[Buffer, Tensor](zip(self.inputs, inputs))

        def moved(node: Expr) -> Expr | None:
            return tensors[node.buffer].at(*node.indices) if isinstance(node, Access) else None

        for old, new in zip(self.stages, extents[len(inputs) :], strict=True):
            axes = [replace(axis, extent=extent) for axis, extent in zip(old.axes, new, strict=True)]
            values = [rewrite(substitute(value, dict(zip(old.axes, axes))), moved) for value in old.values]
            tensors.update(
                zip(old.buffers, new_stage([buffer.name for buffer in old.buffers], axes, values, old.reducer))
            )
        return Workload(inputs, map(tensors.__getitem__, self.outputs), name, math="+".join(self.math) or "ieee")

    @cached_property
    def stable_stages(self) -> tuple[Definition, ...]:
        """The stages as kernels compute them: the same outputs, by a way that loses less to rounding."""
        return with_pivots(self.stages, self.outputs)

    @cached_property
    def key(self) -> str:
        """Identifies the structure, shapes and dtypes, and ignores names. Databases store it."""
        results = [buffer for stage in self.stages for buffer in stage.buffers]
        numbers = {buffer: n for n, buffer in enumerate((*self.inputs, *results))}

        def node(expr: Expr, names: Sequence[Var]) -> list[object]:
            match expr:
                case Var():
                    return ["axis", names.index(expr)]
                case Const():
                    return ["const", expr.dtype, repr(expr.value)]
                case Access():
                    return ["read", numbers[expr.buffer]]
            assert isinstance(expr, Op)
            return [expr.name, expr.dtype]

        def reducer(of: Reducer | None) -> object:
            if of is None or of.name:
                return of and of.name
            return [[node(x, of.left + of.right) for x in walk(expr)] for expr in (*of.identity, *of.results)]

        structure = [
            [[tensor.shape, tensor.dtype] for tensor in self.inputs],
            [
                [
                    s.buffer.shape,
                    [axis.extent for axis in s.axes],
                    reducer(s.reducer),
                    [node(x, s.axes) for x in walk(s.body)],
                ]
                for s in self.stages
            ],
            [numbers[tensor] for tensor in self.outputs],
            *self.math,
        ]
        return hashlib.sha256(
            json.dumps(structure, default=lambda size: [size.name, size.samples]).encode()
        ).hexdigest()

    @cached_property
    def flops(self) -> int:
        """The arithmetic of the reductions (2·m·n·k for a GEMM), or of all stages if none reduces."""
        counted = [stage for stage in self.stages if stage.reducer] or self.stages
        return sum(
            math.prod(largest(axis.extent) for axis in stage.axes) * (_arithmetic(stage.body) + bool(stage.reducer))
            for stage in counted
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))


def check_workload(given: object, may_be_dynamic: bool = False) -> None:
    if not isinstance(given, Workload):
        raise ArgumentError(f"expected a Workload, not {given!r}; see ms.workload and ms.Workload")
    if given.sizes and not may_be_dynamic:
        example = ", ".join(f"{size.name}={size.samples[-1]}" for size in given.sizes)
        raise ArgumentError(f"{given} has dynamic sizes, and this takes fixed ones; give some, as with .at({example})")


def check_workloads(given: object) -> None:
    if not isinstance(given, list | tuple):
        raise ArgumentError(f"expected a list of workloads, not {given!r:.80}")
    for workload in given:
        check_workload(workload, may_be_dynamic=True)


def liberties(given: object) -> tuple[str, ...]:
    words = {word.strip().lower() for word in str(given).split("+")}
    for word in sorted(words.difference(("ieee", *LIBERTIES))):
        raise DefinitionError(unknown("math", word, ("ieee", *LIBERTIES)))
    if len(words & {"tf32", "3xtf32"}) > 1 or ("ieee" in words and len(words) > 1):
        raise DefinitionError(f"math={given} contradicts itself; only fast can be joined with tf32 or 3xtf32")
    return tuple(liberty for liberty in LIBERTIES if liberty in words)


def _arithmetic(expr: Expr) -> int:
    if not isinstance(expr, Op):
        return 0
    if expr.name == "select":
        return max(map(_arithmetic, expr.args[1:]))
    return (expr.name not in ("cast", "tuple")) + sum(map(_arithmetic, expr.args))


def _tensors(given: object, role: str) -> tuple[Tensor, ...]:
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else (given,)
    tensors = tuple(item for item in listed if isinstance(item, Tensor))
    if len(set(tensors)) != len(listed):
        raise DefinitionError(f"a workload's {role} must be distinct tensors from ms.placeholder or ms.compute")
    return tensors


def _producers_first(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> tuple[Definition, ...]:
    ordered: dict[Buffer, Definition] = {}
    pending = list(reversed(outputs))
    while pending:
        tensor = pending[-1]
        if tensor.body is None and tensor not in inputs:
            raise DefinitionError(f"the placeholder {tensor.name} is used, but is not among the workload's inputs")
        if tensor.body is None or tensor in ordered:
            pending.pop()
            continue
        definition = tensor.definition
        producers = [a.buffer for a in definition.operands if isinstance(a.buffer, Tensor)]
        if missing := [p for p in producers if p not in ordered and p not in inputs]:
            pending += reversed(missing)
        else:
            ordered.update(dict.fromkeys(definition.buffers, definition))
    return tuple(dict.fromkeys(ordered.values()))
