"""Finds the sets of calls that one workload can compute: an anchor with its epilogue, or a norm with its neighbours.

A region will run in the place of its last call. So none of its values may be needed elsewhere before that.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from metasched.pytorch.anchors import ANCHORS, Anchor, anchor_of
from metasched.pytorch.frames import VIEWS, Frame
from metasched.pytorch.nodes import Unsupported, dtype_of, is_float_tensor, reason_of, results_of, shape_of, traced
from metasched.pytorch.norms import NORMS, REDUCTIONS, frame_of_rows
from metasched.pytorch.pointwise import POINTWISE

_MOST_CALLS = 32
_MOST_REDUCTIONS = 6  # the time to tune a chain of norms grows much faster than its length

Frames = dict[Node, Frame]


class Region(NamedTuple):
    frames: Frames  # of its calls, in their order
    anchors: dict[Node, Anchor]  # none for a norm

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys(x for node in self.frames for x in node.all_input_nodes if x not in self.frames))

    @property
    def outputs(self) -> list[Node]:
        return [node for node in self.frames if any(user not in self.frames for user in node.users)]


class Partition:
    """`refused` says why an anchor or a norm is in no region."""

    def __init__(self, graph: Graph) -> None:
        self.regions, self.refused = list[Region](), dict[Node, str]()
        self._place = {node: place for place, node in enumerate(graph.nodes)}
        self._free, self._anchors = set(self._place), dict[Node, Anchor]()
        for node in (node for node in graph.nodes if node.target in ANCHORS):
            try:
                self._anchors[node] = anchor_of(node)
            except Exception as error:
                self.refused[node] = reason_of(error)
        for node in self._anchors:
            self._claim(node, self._product_regions(node))
        for node in (node for node in graph.nodes if node.target in REDUCTIONS):
            self._claim(node, self._norm_regions(node))
        self.regions.sort(key=lambda region: self._place[next(reversed(region.frames))])

    def _claim(self, node: Node, candidates: Iterator[Region]) -> None:
        try:
            if node in self._free and (region := next(candidates, None)):
                self.regions.append(region)
                self._free -= region.frames.keys()
        except Exception as error:
            self.refused[node] = reason_of(error)

    def _product_regions(self, node: Node) -> Iterator[Region]:
        """The largest first. Each has one output, which comes of all its anchors."""
        for calls in [*([node, sibling] for sibling in self._siblings(node)), [node]]:
            anchors = {call: self._anchors[call] for call in calls}
            seeds = {each: anchor.frame for call, anchor in anchors.items() for each in (call, anchor.result)}
            for frames in self._prefixes(seeds, is_norm=False):
                region, last = Region(frames, anchors), next(reversed(frames))
                # The second of two products must not feed on the first, nor be added to it as a bias.
                are_apart = not any(x in frames for call in calls for x in call.all_input_nodes)
                if region.outputs == [last] and last.target not in VIEWS and are_apart:
                    yield region

    def _siblings(self, node: Node) -> Iterator[Node]:
        """Products like this one of the same left factor, as in a gated MLP."""
        anchor = self._anchors[node]
        for other, theirs in self._anchors.items() if anchor.op == "gemm" else ():
            is_alike = other is not node and other in self._free and theirs.keys == anchor.keys
            if is_alike and theirs.operands[0] == anchor.operands[0]:
                yield other

    def _norm_regions(self, node: Node) -> Iterator[Region]:
        """The largest first. A reduction makes a norm only if it is spread over its row again."""
        if (frame := frame_of_rows(node)) and _fits(node, frame):
            for frames in self._prefixes(dict.fromkeys([node, *results_of(node).values()], frame), is_norm=True):
                last, values = next(reversed(frames)), [x for x in frames if not results_of(x)]
                if all(self._waits(x, frames, last) for x in frames) and frame.shape in map(shape_of, values):
                    yield Region(self._with_producers(frames, last), {})
        elif node.target in NORMS:
            is_float = is_float_tensor(node.args[0], device := traced(node.args[0]).device)
            raise Unsupported(
                "it is not over rows of several elements, in one dtype"
                if is_float
                else f"it is {dtype_of(node.args[0])} on {device.type}"
            )

    def _prefixes(self, seeds: Frames, is_norm: bool) -> Iterator[Frames]:
        """Grows the seeds by their consumers, and then gives them up one by one from the last."""
        frames, seen = dict(seeds), set(seeds)
        while _has_room(frames) and (waiting := {x for node in frames for x in node.users} - seen):
            seen.add(node := min(waiting, key=self._place.__getitem__))
            if node in self._free and (frame := _frame_after(node, frames, is_norm)):
                frames |= dict.fromkeys([node, *results_of(node).values()], frame)
        calls = self._in_order(frames)
        while set(calls) >= seeds.keys():
            if all(result in calls for call in calls for result in results_of(call).values()):
                yield {call: frames[call] for call in calls}
            calls.pop()

    def _with_producers(self, frames: Frames, last: Node) -> Frames:
        """As the sum of a residual before a norm, or a second statistic of the same rows."""
        frame, calls, seen = frames[last], set(frames), set(frames)
        while _has_room(calls) and (waiting := {x for node in calls for x in node.all_input_nodes} - seen):
            seen.add(node := max(waiting, key=self._place.__getitem__))
            is_free = node in self._free and not results_of(node)
            if is_free and _belongs_to_norm(node, frame) and self._waits(node, calls, last):
                calls.add(node)
        return dict.fromkeys(self._in_order(calls), frame)

    def _waits(self, node: Node, calls: Iterable[Node], last: Node) -> bool:
        return all(user in calls or self._place[user] > self._place[last] for user in node.users)

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._place.__getitem__)


def _has_room(calls: Collection[Node]) -> bool:
    return len(calls) < _MOST_CALLS and sum(call.target in REDUCTIONS for call in calls) < _MOST_REDUCTIONS


def _frame_after(node: Node, frames: Frames, is_norm: bool) -> Frame | None:
    """That of a call which reads the region, if it can join."""
    frame, *others = {frames[each] for each in node.all_input_nodes if each in frames}
    if others:
        return None
    if is_norm:
        return frame if _belongs_to_norm(node, frame) else None
    if node.target in VIEWS:
        return frame.viewed(node)
    return frame if node.target in POINTWISE and _fits(node, frame) else None


def _belongs_to_norm(node: Node, frame: Frame) -> bool:
    is_known = frame_of_rows(node) == frame if node.target in REDUCTIONS else node.target in POINTWISE
    return is_known and _fits(node, frame)


def _fits(node: Node, frame: Frame) -> bool:
    """Whether all that it reads and gives are floats on one device, which broadcast against the frame."""
    tensors = [*(results_of(node).values() or [node]), *node.all_input_nodes]
    device = getattr(traced(tensors[0]), "device", None)
    return all(is_float_tensor(each, device) and frame.operand(each) for each in tensors)
