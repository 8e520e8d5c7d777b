"""A workload: the stages between some inputs and some outputs."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from metasched.compute.definition import Definition
from metasched.compute.tensor import Tensor
from metasched.errors import ArgumentError, DefinitionError
from metasched.ir.caching import Caching
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, Var, walk
from metasched.ir.reducer import Reducer


class Workload(Caching):
    """A kernel's job: to compute `outputs` from `inputs`, which it takes in this order."""

    def __init__(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor], name: str | None = None) -> None:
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
        self.inputs, self.outputs = given, wanted
        self.name = "+".join(tensor.name for tensor in wanted) if name is None else str(name)

    def __repr__(self) -> str:
        return f"Workload({list(self.inputs)}, {list(self.outputs)}, name={self.name!r})"

    def __str__(self) -> str:
        return self.name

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
        ]
        return hashlib.sha256(json.dumps(structure).encode()).hexdigest()

    @cached_property
    def flops(self) -> int:
        """The arithmetic of the reductions (2·m·n·k for a GEMM), or of all stages if none reduces."""
        counted = [stage for stage in self.stages if stage.reducer] or self.stages
        return sum(
            math.prod(axis.extent for axis in stage.axes) * (_arithmetic(stage.body) + bool(stage.reducer))
            for stage in counted
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))


def check_workload(given: object) -> None:
    if not isinstance(given, Workload):
        raise ArgumentError(f"expected a Workload, not {given!r}; see ms.workload and ms.Workload")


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
