"""Joins pieces that follow each other, with the views around them, into runs. One native call launches a run.

The layouts within a run are worked out on meta tensors. A run ends where PyTorch must read a result, or copy one.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from metasched.pytorch.flow import is_view, shares_memory
from metasched.pytorch.mutations import aliases_of
from metasched.pytorch.nodes import extracted, inserted, is_tensor, results_of, traced
from metasched.pytorch.pieces import Piece, require_in_range
from metasched.pytorch.plans import Plan, is_usable, kernels_of, simulated
from metasched.pytorch.repeats import is_mutation
from metasched.runtime.kernel import Kernel

_MOST_PLANS = 8


class Run:
    """`plain` makes the same calls one by one, which is right for any inputs."""

    def __init__(self, plain: GraphModule, pieces: Mapping[Node, Piece], has_bundles: bool = True) -> None:
        self._plain, self._pieces, self.has_bundles = plain, pieces, has_bundles
        self._plans: list[tuple[Callable[..., bool], Plan | None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._plain, self._pieces, self.has_bundles)

    @property
    def place(self) -> torch.device:
        return next(iter(self._pieces.values())).place

    @property
    def kernels(self) -> list[Kernel]:
        return kernels_of(self._pieces)

    def planned(self, inputs: Sequence[torch.Tensor]) -> Plan:
        return Plan(self._plain.graph, self._pieces, inputs, self.has_bundles)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        for fits, known in self._plans:
            if fits(*inputs):
                plan = known
                break
        else:
            plan = self._new_plan(inputs)
        results = plan(inputs) if plan else None
        return self._plain(*inputs) if results is None else results

    def _new_plan(self, inputs: tuple[torch.Tensor, ...]) -> Plan | None:
        """It serves all tensors of these kinds, devices and strides."""
        has_repeats = len(set(map(id, inputs))) < len(inputs)  # which PyTorch's guards never accept
        if len(self._plans) == _MOST_PLANS or has_repeats or not all(map(is_usable, inputs)):
            return None
        plan: Plan | None
        try:
            plan = self.planned(inputs)
        except Exception:  # a kernel does not load, and its piece will say so
            plan = None
        guards = torch._C._dynamo.guards.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._plans.append((guards.check, plan))
        return plan


def runs_of(graph: Graph) -> dict[Node, Run]:
    owners = {node: getattr(node.target, "__self__", None) for node in graph.nodes}
    return {node: owner for node, owner in owners.items() if isinstance(owner, Run)}


def join_runs(graph: Graph, calls: Mapping[Node, Piece], ends: Collection[Node] = ()) -> None:
    """`calls` has all pieces. Those join that have fixed sizes and have won their trials, up to each of the `ends`."""
    pieces = {call: piece for call, piece in calls.items() if piece.has_won and not piece.failure and not piece.symbols}
    changing = set[Node]()  # what the open run updates
    members: dict[Node, Any] = {}  # of the open run, with their meta values

    def close(before: Node) -> None:
        if members:
            readers = sorted({user for member in members for user in member.users if user in pieces})
            for update in [x for x in readers if x > before and _can_move_up(x, before, members, pieces)]:
                before.prepend(update)
                members[update] = None
            _replace(graph, list(members), pieces, before)
            members.clear()
            changing.clear()

    for node in list(graph.nodes):
        if node in members or node._erased:
            continue
        reads_run = any(each in members for each in node.all_input_nodes)
        if piece := pieces.get(node):
            if any(end in members for end in ends) or not _can_follow(node, piece, members, pieces):
                close(node)
            value = piece.fixed.restored(piece.fixed.empty_arrays("meta"))
            changing.update(alias for at in piece.updated for alias in aliases_of(node.args[at]))
        elif node.target is require_in_range and all(flag in members for flag in node.args):
            value = []
        elif not (reads_run and _may_be_view(node) and (value := _view_of_member(node, members)) is not None):
            # An open run would be launched after a write, or after the read of what it is to change.
            writes = is_mutation(node) or (node in calls and calls[node].updated)
            is_early = node not in changing and not changing.isdisjoint(node.all_input_nodes)
            if reads_run or writes or is_early or node.op == "output":
                close(node)
            continue
        members[node] = value
        members |= {result: value[number] for number, result in results_of(node).items()}


def _can_follow(call: Node, piece: Piece, members: Mapping[Node, Any], pieces: Mapping[Node, Piece]) -> bool:
    """Whether it is on the run's device, and takes the run's results as they lie."""
    if members and pieces[next(iter(members))].place != piece.place:
        return False
    return all(how.fits(members[call.args[at]]) for at, how in piece.arguments if call.args[at] in members)


def _can_move_up(call: Node, end: Node, members: Mapping[Node, Any], pieces: Mapping[Node, Piece]) -> bool:
    """Whether it only writes the run's results to inputs. If it joins the run, those need no tensors of their own."""
    piece, inputs = pieces[call], [x for x in call.all_input_nodes if x not in members]
    if not piece.updated or piece.is_checked or any(x.op != "placeholder" for x in inputs):
        return False
    users = (user for x in inputs for alias in aliases_of(x) for user in alias.users)
    checks = call.graph.find_nodes(op="call_function", target=require_in_range)
    must_wait = any(end <= x < call for x in users) or any(min(x.args) < end <= x for x in checks)
    return not must_wait and _can_follow(call, piece, members, pieces)


def _may_be_view(node: Node) -> bool:
    return len(node.all_input_nodes) == 1 and is_view(node)


def _view_of_member(node: Node, members: Mapping[Node, Any]) -> Any:
    """None if it would be a copy."""
    value, source = simulated(node, members), members[node.all_input_nodes[0]]
    return (
        value
        if all(shares_memory(x, source) for x in (value if isinstance(value, list | tuple) else [value]))
        else None
    )


def _replace(graph: Graph, members: list[Node], pieces: Mapping[Node, Piece], before: Node) -> None:
    inside = set(members)
    for node in members:  # it grows by the views that only the run reads, such as the transposes of weights
        for source in node.all_input_nodes:
            if source not in inside and _is_private_view(source, inside):
                inside.add(source)
                members.append(source)
    members.sort()
    inputs = list(dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in inside))
    outputs = [node for node in members if not inside.issuperset(node.users)]
    plain, copies = extracted(members, inputs, outputs)
    run = Run(plain, {copies[node]: pieces[node] for node in members if node in pieces})
    with graph.inserting_before(before):
        call = inserted(graph, None, run.__call__, *inputs)
        for number, output in enumerate(outputs):
            result = inserted(graph, traced(output), operator.getitem, call, number)
            output.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(members):
        graph.erase_node(node)


def _is_private_view(node: Node, inside: set[Node]) -> bool:
    return _may_be_view(node) and is_tensor(node.all_input_nodes[0]) and inside.issuperset(node.users)
