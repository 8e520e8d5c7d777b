"""Writes the calls of a region as a workload."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from metasched.compute.functions import cast
from metasched.compute.tensor import Tensor, placeholder
from metasched.compute.workload import Workload
from metasched.pytorch.anchors import Anchor
from metasched.pytorch.frames import VIEWS, Frame, Operand
from metasched.pytorch.nodes import Extent, Unsupported, arguments_of, dtype_of, name_of
from metasched.pytorch.norms import REDUCTIONS
from metasched.pytorch.pointwise import POINTWISE
from metasched.pytorch.precision import tf32_setting
from metasched.pytorch.regions import Region
from metasched.pytorch.terms import Term, mapped
from metasched.workloads.gemm import matmul
from metasched.workloads.registry import describe


class Translation:
    """`size` gives an int or a `Size` for each extent. Raises `Unsupported` or `DefinitionError`."""

    def __init__(self, region: Region, size: Callable[[Extent], Any]) -> None:
        self._region, self._size = region, size
        self._arguments: list[tuple[Operand, Tensor]] = []
        self._terms: dict[Node | Operand, Any] = {}  # of calls, and of the operands of elementwise ones
        self._heading = ""
        for node, frame in region.frames.items():
            self._terms[node] = self._translated(node, frame)
        self.arguments = [operand for operand, _ in self._arguments]
        self.results = [_operand(node, region.frames[node]) for node in region.outputs]
        self.workload = Workload(
            [tensor for _, tensor in self._arguments],
            list(map(self._stored, self.results)),
            self._name(),
            math="tf32" if any(allows and allows() for allows in map(tf32_setting, region.anchors)) else "ieee",
        )

    def _translated(self, node: Node, frame: Frame) -> Term | tuple[Term, ...]:
        def term(each: Node) -> Any:
            return self._terms[each] if each in self._region.frames else self._side_input(_operand(each, frame))

        if anchor := self._region.anchors.get(node):
            result = self._anchored(anchor)
            return result if anchor.result is node else (result, result)
        if node.target is operator.getitem:
            part: Term = term(node.args[0])[node.args[1]]
            return part
        if node.target in VIEWS:
            viewed: Term = term(node.args[0])
            return viewed
        if node.target in REDUCTIONS:
            return REDUCTIONS[node.target](map_arg(arguments_of(node), term))
        return mapped(name_of(node), POINTWISE[node.target], *map_arg(node.args, term), **map_arg(node.kwargs, term))

    def _anchored(self, anchor: Anchor) -> Term:
        keys = {key: self._sized(value) for key, value in anchor.keys.items()}
        keys["dtype"] = dtype_of(anchor.operands[0].node)
        if anchor.op == "gemm":
            # Two products share their left factor.
            left = self._arguments[0][1] if self._arguments else self._argument(anchor.operands[0], "A")
            result = matmul(left, self._argument(anchor.operands[1], "B"), keys["layout"])
            self._heading = " ".join(["gemm", *(f"{key}={value}" for key, value in keys.items())])
        else:
            plain = describe(anchor.op, keys | {"out_dtype": "float32"}).workload
            self._arguments += zip(anchor.operands, plain.inputs)
            result, self._heading = plain.outputs[0], plain.name.replace(" out_dtype=float32", "")
            if any(self._sized(operand.shape) != x.shape for operand, x in zip(anchor.operands, plain.inputs)):
                raise Unsupported("its windows do not cover its input")
        term = Term(result, tuple(range(len(result.shape))))
        return mapped("biased", operator.add, term, self._side_input(anchor.bias, "bias")) if anchor.bias else term

    def _side_input(self, operand: Operand, name: str = "input") -> Term:
        if operand not in self._terms:
            self._terms[operand] = Term(self._argument(operand, name), operand.axes)
        term: Term = self._terms[operand]
        return term

    def _argument(self, operand: Operand, name: str) -> Tensor:
        self._arguments.append((operand, placeholder(self._sized(operand.shape), dtype_of(operand.node), name)))
        return self._arguments[-1][1]

    def _sized(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._sized, value))
        return value if isinstance(value, int | str) else self._size(value)

    def _stored(self, result: Operand) -> Tensor:
        term, dtype = self._terms[result.node], dtype_of(result.node)
        stored: Tensor = (term if term.tensor.dtype == dtype else mapped("out", cast, term, dtype)).tensor
        if _without_ones(stored.shape) != _without_ones(self._sized(result.shape)):
            raise Unsupported("its result has another shape than the operator's")
        return stored

    def _name(self) -> str:
        frames, anchors = self._region
        first, frame = next(iter(frames.items()))
        calls = [node for node in frames if node is not first or not anchors]
        steps = [name_of(node) for node in calls if node.target not in (*VIEWS, operator.getitem)]
        steps = ["bias"] * any(anchor.bias is not None for anchor in anchors.values()) + steps
        if anchors:
            return f"{self._heading} then {'+'.join(steps)}" if steps else self._heading
        m, n = self._sized(frame.extents)
        return f"{'+'.join(steps)} m={m} n={n} dtype={dtype_of(next(reversed(self._region.outputs)))}"


def _operand(node: Node, frame: Frame) -> Operand:
    operand = frame.operand(node)
    assert operand, "a region has only calls that fit its frame"
    return operand


def _without_ones(shape: tuple[Any, ...]) -> list[Any]:
    return [extent for extent in shape if extent != 1]
