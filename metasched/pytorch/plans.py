"""How a run is launched for inputs of given strides: what is copied first, what is allocated, and where all lies."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from metasched.errors import Error
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.ir.dtype import DType
from metasched.pytorch.flow import shares_memory
from metasched.pytorch.nodes import Unsupported, extracted
from metasched.pytorch.pieces import Arrangement, Piece, has_memory, require_in_range
from metasched.runtime.arena import Arena
from metasched.runtime.arrays import torch_library
from metasched.runtime.kernel import Kernel
from metasched.runtime.steps import (
    Memory,
    Place,
    Step,
    Temporary,
    assertion_step,
    steps_of,
    with_bundles,
    with_early_loads,
    with_others,
)

Read = tuple[Node, Arrangement]
_address = torch.Tensor.data_ptr


def is_usable(tensor: Any) -> bool:
    """Whether its address and its strides say all about its values."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and has_memory(tensor) and not tensor.is_neg()


def simulated(node: Node, values: Mapping[Node, Any]) -> Any:
    return node.target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))


class _Layout:
    """A run's values as meta tensors, which have strides and know whose memory they share, but hold nothing."""

    def __init__(self, graph: Graph, pieces: Mapping[Node, Piece], inputs: Sequence[torch.Tensor]) -> None:
        self.inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs]
        self.results: dict[Node, dict[int, torch.Tensor]] = {}
        self.updated: list[torch.Tensor] = []
        self.values: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), self.inputs))
        for node in (
            node for node in graph.nodes if node.op == "call_function" and node.target is not require_in_range
        ):
            if piece := pieces.get(node):
                own = [dict(piece.arguments)[at].arranged(self.values[node.args[at]]) for at in piece.updated]
                self.results[node] = piece.fixed.empty_arrays("meta", own)
                self.updated += own
            self.values[node] = piece.fixed.restored(self.results[node]) if piece else simulated(node, self.values)
        self.outputs = [self.values[node] for node in graph.output_node().args[0]]


def kernels_of(pieces: Mapping[Node, Piece]) -> list[Kernel]:
    return [launch.kernel for piece in pieces.values() for launch in piece.fixed.launches]


class Plan:
    """A call's addresses are those of its inputs, their copies, the results that leave the run, and the arena."""

    def __init__(
        self, graph: Graph, pieces: Mapping[Node, Piece], inputs: Sequence[torch.Tensor], has_bundles: bool = True
    ) -> None:
        layout, place = _Layout(graph, pieces, inputs), next(iter(pieces.values())).place
        self._library = torch_library(place.index if place.type == "cuda" else None)
        self.kernels = kernels_of(pieces)
        updated = set(map(_memory, layout.updated))
        self._updated = [number for number, x in enumerate(layout.inputs) if _memory(x) in updated]
        results = [x for own in layout.results.values() for x in own.values() if _memory(x) not in updated]
        leaving = [x for x in results if any(shares_memory(x, output) for output in layout.outputs)]
        memories: dict[int, Memory] = {_memory(x): Temporary(x.nbytes) for x in results}
        # An input that is misaligned now, as a part of a larger tensor, will be so again. It is copied.
        self._alignment = VECTOR_BYTES if place.type == "cuda" else 1
        self._misaligned = [number for number, x in enumerate(inputs) if _address(x) % self._alignment]
        memories |= {_memory(x): number for number, x in enumerate(layout.inputs) if number not in self._misaligned}

        def is_in_place(node: Node, arrangement: Arrangement) -> bool:
            return _memory(layout.values[node]) in memories and arrangement.fits(layout.values[node])

        reads = {call: {at: (call.args[at], how) for at, how in piece.arguments} for call, piece in pieces.items()}
        copied = list(dict.fromkeys(x for own in reads.values() for x in own.values() if not is_in_place(*x)))
        changed = {_memory(inputs[number]) for number in self._updated}  # which other inputs may be views of
        changing = {_memory(meta) for meta, given in zip(layout.inputs, inputs) if _memory(given) in changed}
        if len(self._updated) < len(updated) or any(_memory(layout.values[node]) in changing for node, _ in copied):
            raise Unsupported("a copy would miss an update in place")
        self._copy = _copier(graph, copied) if copied else None
        memories |= {_memory(x): number for number, x in enumerate(leaving, len(inputs) + len(copied))}

        def place_of(tensor: torch.Tensor) -> Place:
            return Place(memories[_memory(tensor)], tensor.storage_offset() * tensor.itemsize)

        def place_of_read(read: Read) -> Place:
            return Place(len(inputs) + copied.index(read)) if read in copied else place_of(layout.values[read[0]])

        first = dict[int, int]()
        aliases = {number: first.setdefault(_memory(x), number) for number, x in enumerate(inputs)}
        steps, spared = list[Step](), [aliases[number] for number in self._updated]
        for node in graph.nodes:
            if node.target is require_in_range:
                flags = (place_of(layout.values[flag]) for flag in node.args)
                steps += (assertion_step(flag, self.kernels[0].target, spared) for flag in flags)
            elif node in pieces:
                arrays = {at: place_of_read(read) for at, read in reads[node].items()}
                arrays |= {number: place_of(result) for number, result in layout.results[node].items()}
                for x in pieces[node].fixed.launches:
                    steps += steps_of(x.kernel, [arrays[number] for number in (*x.reads, *x.outputs)], aliases)
        self._single_steps, self._aliases, self._arena_base = steps, aliases, len(inputs) + len(copied) + len(leaving)
        self._result_makers, self._views = self._allocation(leaving, layout.outputs)
        self.copies_inputs = bool(copied)
        self.result_bases = [len(inputs) + len(copied) + home for home, _ in self._views]  # of the outputs
        self._link(self._overlapped(steps, has_bundles))

    def _overlapped(self, steps: list[Step], has_bundles: bool) -> list[Step]:
        return with_early_loads(with_bundles(steps) if has_bundles else steps, self._aliases)

    def _link(self, steps: list[Step]) -> None:
        self.steps, self.arena = steps, Arena(steps, self._arena_base)
        self._launch = self.arena.launcher(self._library.device)
        own = [self._library.maker((self.arena.nbytes,), DType.UINT8)] if self.arena.nbytes else []
        self._makers = self._result_makers + own

    def rehearsed_steps(self, others: Mapping[Kernel, Kernel], has_bundles: bool) -> list[Step]:
        """They lack the assertions, which write nothing: a rehearsal's indices need not be in range."""
        writing = (step for step in self._single_steps if step.writes)
        return self._overlapped(list(with_others(writing, others, self._aliases)), has_bundles)

    def with_steps(self, steps: list[Step]) -> "Plan":
        (plan := copy.copy(self))._link(steps)
        return plan

    def spare_inputs(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """With copies, in the same strides, of those that a call changes."""
        return tuple(
            x.new_empty_strided(x.shape, x.stride()).copy_(x) if number in self._updated else x
            for number, x in enumerate(inputs)
        )

    def _allocation(
        self, leaving: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> tuple[list[Callable[[], torch.Tensor]], list[tuple[int, tuple[Any, ...] | None]]]:
        """What makes the memory of each result; and for each output, its result and its view of that, if any."""
        homes = [next(n for n, result in enumerate(leaving) if shares_memory(x, result)) for x in outputs]
        views: list[tuple[Any, ...] | None] = [(x.shape, x.stride(), x.storage_offset()) for x in outputs]
        shapes = list(leaving)
        for number, (home, output) in enumerate(zip(homes, outputs)):
            if homes.count(home) == 1 and _span(output) == leaving[home].numel():
                shapes[home], views[number] = output, None
        dtypes = (DType(str(x.dtype).removeprefix("torch.")) for x in shapes)
        makers = [self._library.maker(tuple(x.shape), dtype, x.stride()) for x, dtype in zip(shapes, dtypes)]
        return makers, list(zip(homes, views))

    def __call__(self, inputs: tuple[torch.Tensor, ...]) -> list[torch.Tensor] | None:
        """None if another input is misaligned, or a launch is refused: the pieces then deal with that one by one."""
        library = self._library
        if not library.is_selected():
            with torch.cuda.device(library.device):
                return self(inputs)
        copies = self._copy(*inputs) if self._copy else ()
        made = [make() for make in self._makers]
        addresses = list(map(_address, (*inputs, *copies, *made)))
        for number in self._misaligned:
            addresses[number] = 0
        if reduce(operator.or_, addresses) % self._alignment:
            return None
        if self._updated:  # by this autograd knows that what it saved is gone
            torch._C._increment_version([inputs[number] for number in self._updated])
        try:
            self._launch(addresses, library.stream())
        except Error:
            if self._updated:  # which must not be done twice
                raise
            return None
        # Autograd would not let users write to what it knows to be a view.
        return [made[home].as_strided(*view).detach() if view else made[home] for home, view in self._views]


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _span(tensor: torch.Tensor) -> int:
    """The elements of memory from its first to its last."""
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int(1 + sum(steps)) if tensor.numel() else 0


def _copier(graph: Graph, reads: list[Read]) -> Callable[..., Sequence[torch.Tensor]]:
    """From a run's inputs, it makes dense copies of these views of them."""
    needed = [node for node, _ in reads]
    for node in needed:
        needed += [source for source in node.all_input_nodes if source not in needed]
    views = [node for node in graph.nodes if node in needed and node.op != "placeholder"]
    module: GraphModule = extracted(views, graph.find_nodes(op="placeholder"), [node for node, _ in reads])[0]
    forward = module.forward
    return lambda *inputs: [how.arranged(tensor) for tensor, (_, how) in zip(forward(*inputs), reads)]
