"""Writes the calls of a piece as workloads, which run one after another.

Most pieces are one workload. A product's factor that does not lie as the product needs it is copied by one before it,
and a result that must lie otherwise by one after it.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from metasched.compute import reductions
from metasched.compute.derivatives.fields import Field, with_fields
from metasched.compute.factoring import factored
from metasched.compute.tensor import Tensor, placeholder
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.ir.dtype import BOOL, DType
from metasched.ir.expr import Access, Buffer, Expr, unravel
from metasched.ir.extent import is_fixed, larger
from metasched.pytorch.aten.anchors import ANCHORS, Anchor, Results, factors_of
from metasched.pytorch.aten.calls import AtenCall, dtype_for
from metasched.pytorch.aten.interpreter import Interpreter
from metasched.pytorch.aten.scatters import MEANINGS as SCATTERS
from metasched.pytorch.aten.sorting import SORTS
from metasched.pytorch.aten.terms import Order, Term, reduced, tensors_under
from metasched.pytorch.flow import chain_of, is_view, maker_of, operands_of, producers_of
from metasched.pytorch.nodes import Sizes, Unsupported, evaluated, extent_of, name_of, shape_at, traced
from metasched.pytorch.precision import tf32_setting
from metasched.pytorch.training.attention import attention_gradients
from metasched.space.structure import Contraction
from metasched.workloads.gemm import matmul
from metasched.workloads.registry import describe

_LONGEST_TITLE = 16  # in calls; a longer one names each kind once


class Subgraph(NamedTuple):
    """Some calls of a graph, and how their tensors lie."""

    nodes: list[Node]
    inputs: dict[Node, Order]
    settings: list[Node]  # the inputs that are sizes
    outputs: dict[Node, Order | None]  # None: in whatever order suits the kernel
    is_chain: bool = False  # whether products among them feed another, so that none has its operands copied
    updated: tuple[Node, ...] = ()  # for each output, the input that it is written over
    rounded: Node | None = None  # a value that is a stage in its own dtype, in case it has to reach memory


class WorkloadStep(NamedTuple):
    """Arrays are numbered: first the piece's inputs, and then the results of each step."""

    workload: Workload
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Translation:
    """`results` has an array for each output. If indices may be out of range, a last one says that none was.

    With dynamic sizes, it holds where each of its `assumptions` is positive.
    """

    def __init__(self, excerpt: Subgraph, sizes: Sizes) -> None:
        self.steps: list[WorkloadStep] = []
        self._count, self._arrays = len(excerpt.inputs), dict[Buffer, int]()
        self._factors: dict[tuple[int | Expr, tuple[int, ...]], Tensor] = {}
        self._products: list[Tensor] = []
        self._heading, self._has_bias, self._is_chain = "", False, excerpt.is_chain
        values: dict[Node, Any] = {node: evaluated(extent_of(traced(node)), sizes) for node in excerpt.settings} | {
            node: self._term(number, shape_at(node, sizes), order, dtype_for(traced(node)))
            for number, (node, order) in enumerate(excerpt.inputs.items())
        }
        interpreter = Interpreter(values, sizes, self._anchored)
        for node in excerpt.nodes:
            if self._products and node is excerpt.nodes[-1] and node.target in SCATTERS:
                source = operands_of(node)[-1]
                values[source] = _as_epilogue(values[source], "terms")
            interpreter.run([node])
            if node is excerpt.rounded:
                values[node] = _as_epilogue(values[node], "rounded")
        self.assumptions = [x for x in dict.fromkeys(interpreter.assumptions) if not is_fixed(x)]
        terms: list[Term] = [interpreter.values[node] for node in excerpt.outputs]
        self.orders = [x.order if wanted is None else wanted for x, wanted in zip(terms, excerpt.outputs.values())]
        # An epilogue stores its elements where its product has them.
        own = [term.order for term in terms] if self._products else self.orders
        updated = [values[old].lies_in(order) for old, order in zip(excerpt.updated, own)]
        if any(node.target is attention_gradients for node in excerpt.nodes):
            made = self._steps_apart(list(zip(terms, own)), excerpt.nodes)
        else:
            made = self._step(list(zip(terms, own)), self._title(excerpt.nodes), excerpt.nodes, updated)
        stored = (self._term(array, term.shape, order, term.dtype) for array, term, order in zip(made, terms, own))
        self.results = list(map(self._dense, stored, self.orders))
        if interpreter.checks:
            self.results += self._step([(_all_hold(interpreter.checks), (0,))], "indices in range")

    def _term(self, array: int, shape: Sequence[int], order: Order, dtype: DType) -> Term:
        if 0 in shape:
            return Term.empty(shape, dtype)
        self._arrays[tensor := placeholder([shape[dim] for dim in order], dtype)] = array
        return Term.in_memory(tensor, shape, order, tensor.dtype)

    def _dense(self, term: Term, order: Order) -> int:
        """The array that holds it in this order. A step makes one, if there is none."""
        tensor = term.lies_in(order)
        return self._arrays[tensor] if tensor in self._arrays else self._step([(term, order)], "copy")[0]

    def _anchored(self, call: AtenCall) -> Results:
        anchor = ANCHORS[call.target](call)
        if anchor.several:
            return anchor.several()
        if anchor.in_chain and (self._is_chain or not anchor.operands):
            chained = anchor.in_chain()
            self._products += [] if self._is_chain else tensors_under(chained.value)[:1]
            return Term.of(call.shape, call.dtype, lambda *index: anchor.finished(chained[index], index))
        plain = operator_of(anchor, call)
        result = plain.outputs[0]
        if anchor.op == "gemm":
            left, right = (self._factor(*x, like) for x, like in zip(anchor.operands, plain.inputs))
            result = matmul(left, right, anchor.keys["layout"])
        else:
            self._arrays |= zip(plain.inputs, (self._dense(term, order) for term, order in anchor.operands))
        self._products.append(result)
        self._heading = plain.name.replace(" out_dtype=float32", "")
        self._has_bias |= anchor.bias is not None
        product = Term.in_memory(result, call.shape, anchor.order, call.dtype)
        return Term.of(call.shape, call.dtype, lambda *index: anchor.finished(product[index], index))

    def _factor(self, term: Term, order: Order, like: Tensor) -> Tensor:
        """A stage, if it is computed here, and otherwise a dense array. Two products may share it."""
        if not isinstance(term.value, Access):
            if (key := (term.value, order)) not in self._factors:
                self._factors[key] = term.stored(order, "factor")
            return self._factors[key]
        array = self._dense(term, order)
        self._arrays[tensor := self._factors.setdefault((array, like.shape), like)] = array
        return tensor

    def _step(
        self, results: list[tuple[Term, Order]], title: str, nodes: Sequence[Node] = (), updated: Sequence[Buffer] = ()
    ) -> list[int]:
        outputs: list[Tensor] = []
        for term, order in results:
            outputs.append(own_stage(term, order, outputs))
        tensors = tensors_under(*(tensor.at() for tensor in outputs))
        products = [x for x in self._products if x in tensors]
        whole = *products, *known_by_form(tensors), *(outputs if updated else ())
        fixed = tensors_under(*(tensor.at() for tensor in whole))
        inputs = [tensor for tensor in dict.fromkeys([*fixed, *tensors]) if tensor.body is None]
        updates = {new: x for new, old in zip(outputs, updated) for x in inputs if x is old}
        workload = factored(Workload(inputs, outputs, title, math=liberties_of(nodes, tensors), updates=updates), fixed)
        if not (products and self._heading):
            largest = max((*workload.outputs, *workload.inputs), key=lambda tensor: tensor.size)
            shape = "x".join(str(n) if is_fixed(n) else f"({n})" for n in largest.shape)
            workload.name += f" shape={shape} dtype={outputs[0].dtype}"
        writes = range(self._count, self._count + len(outputs))
        self.steps.append(WorkloadStep(workload, tuple(self._arrays[tensor] for tensor in inputs), tuple(writes)))
        self._count += len(outputs)
        return list(writes)

    def _steps_apart(self, results: list[tuple[Term, Order]], nodes: list[Node]) -> list[int]:
        """Results that would share no kernel are tuned far sooner apart. Their statistics come first.

        The gradients of keys and values, which are both sums over the queries, may share one.
        """
        outputs = [term.stored(order, "out") for term, order in results]
        tensors, title = tensors_under(*(tensor.at() for tensor in outputs)), self._title(nodes)
        fields = dict[Buffer, Field]()
        for statistic in (x for x in tensors if x.reducer and not Contraction.of(x.definition)):
            term, order = Term.row_major(statistic), tuple(range(len(statistic.shape)))
            stored = self._term(self._step([(term, order)], f"row sums for {title}")[0], term.shape, order, term.dtype)
            fields[statistic] = Field(stored.axes, stored.value)
        found, made = with_fields(Workload([x for x in tensors if x.body is None], outputs), fields), list[int]()
        for name, own in ("first", found[:-2]), ("last", found[-2:]):
            if wanted := [(Term.row_major(x), tuple(range(len(x.shape)))) for x in own]:
                made += self._step(wanted, f"{name} results of {title}", nodes)
        return made

    def _title(self, nodes: list[Node]) -> str:
        calls = [node for node in nodes if node.target is not operator.getitem and not is_view(node)]
        anchors = [node for node in calls if node.target in ANCHORS]
        first = [maker_of(chain_of(factors_of(anchors[0])[0])[0])] if self._heading else []
        for node in first:
            first += [each for each in producers_of(node) if each not in first] if node in calls else []
        before = [name_of(node) for node in calls if node in first]
        after = [name_of(x) for x in calls if x not in first and not (self._heading and x is anchors[0])]
        after = list(dict.fromkeys(after)) if len(after) > _LONGEST_TITLE else after
        title = " then ".join(filter(None, (self._heading, "+".join(["bias"] * self._has_bias + after))))
        return f"{title} after {'+'.join(before)}" if before else title


def _as_epilogue(term: Term, name: str) -> Term:
    return Term.in_memory(term.stored(term.order, name), term.shape, term.order, term.dtype)


def operator_of(anchor: Anchor, call: AtenCall) -> Workload:
    """The built-in operator that computes it from dense operands, in float32."""
    plain = describe(anchor.op, anchor.keys | {"dtype": anchor.operands[0][0].dtype, "out_dtype": "float32"}).workload
    if [x.size for x in (*plain.inputs, *plain.outputs)] != [*(x.size for x, _ in anchor.operands), call.size]:
        raise Unsupported("its windows do not cover its input")
    return plain


def own_stage(term: Term, order: Order, taken: Sequence[Tensor], keeps_shape: bool = False) -> Tensor:
    """One that holds the term in this order, and can be an output beside those."""
    tensor = term.lies_in(order)
    if not isinstance(tensor, Tensor) or tensor.body is None or tensor in taken:
        return term.stored(order, "out")
    return term.stored(order, "out") if keeps_shape and tensor.shape != term.shape else tensor


def known_by_form(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Scans, scatters and the readers of those. Other shapes would hide their form from the rules."""
    stages = [x for x in tensors if x.body is not None]
    scatters = [x for x in stages if x.definition.scatter]
    return [x for x in stages if x.definition.scan or x in scatters or not x.definition.reads.isdisjoint(scatters)]


def liberties_of(calls: Sequence[Node], tensors: Sequence[Tensor]) -> str:
    """The `math` that PyTorch's settings allow. A sort is alone in its workload."""
    adds_floats = any(x.body is not None and x.definition.scatter and x.dtype.is_float for x in tensors)
    allowed = {
        "tf32": any(allows and allows() for allows in map(tf32_setting, calls)),
        "permutes": any(call.target in SORTS for call in calls),
        "atomic": adds_floats and not torch.are_deterministic_algorithms_enabled(),
    }
    return "+".join(word for word, is_allowed in allowed.items() if is_allowed) or "ieee"


def _all_hold(checks: list[Term]) -> Term:
    """By one reduction, which goes through the shorter ones again and again."""

    def element(place: Value) -> Value:
        return reduce(operator.and_, (x[list(map(Value, unravel((place % x.size).expr, x.shape)))] for x in checks))

    return reduced(
        "in_range", BOOL, reductions.min, Term.of([reduce(larger, (x.size for x in checks))], BOOL, element), [0]
    )
