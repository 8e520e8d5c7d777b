"""Stages that share their outer loops. Each iteration keeps its own results, so it may read no others."""

from functools import lru_cache

from metasched.compute.definition import Axis, Definition
from metasched.ir.expr import Access, Var, substitute, variables
from metasched.ir.simplify import simplify
from metasched.ir.stmt import THREAD, THREAD_ROW, THREADS
from metasched.stages.state import Illegal, KernelTree, Loop, Nest


def shared_loops(kernel: KernelTree, member: Nest) -> list[Loop]:
    """The member's own versions of the loops that all share."""
    return member.loops[: len(shared_places(kernel, member))]


def shared_places(kernel: KernelTree, member: Nest) -> list[int]:
    """The positions of those among the root's loops. It may lack one over threadIdx.x or threadIdx.y."""
    root, last = kernel.root, next(nest.shared_loop for nest in kernel.members if nest.shared_loop)
    if last not in root.loops:
        raise Illegal(f"the shared loop of {root.stage.name} was split, fused or merged")
    kinds = [root.kind(loop) for loop in root.loops[: root.loops.index(last) + 1]]
    lacking = [kind for kind in (THREAD, THREAD_ROW) if kind in kinds and kind not in member.kinds.values()]
    return [place for place, kind in enumerate(kinds) if kind not in lacking[:1]]


@lru_cache(maxsize=1024)
def matching_axes(producer: Definition, consumer: Definition, read: Access) -> dict[Var, Var] | None:
    """Which of its own axes a consumer puts in the place of each of its producer's; None if it is not so simple."""
    made = [simplify(index, producer.ranges) for index in producer.indices]
    wanted = [simplify(index, consumer.ranges) for index in read.indices]
    pairs = dict(zip(variables(*made), variables(*wanted)))
    is_alike = all(isinstance(x, Axis) and isinstance(y, Axis) and x.extent == y.extent for x, y in pairs.items())
    return pairs if is_alike and [substitute(index, pairs) for index in made] == wanted else None


def check_sharing(kernel: KernelTree) -> None:
    root, outer = kernel.root, shared_loops(kernel, kernel.root)
    expected = [(root.kind(loop), loop.extent) for loop in outer]
    if kernel.tiles or kernel.epilogues or len({nest.shared_loop for nest in kernel.members}) > 2:
        raise Illegal(f"all must share one loop of {root.stage.name}, to which nothing may be attached")
    for member in kernel.members:
        name, own = member.stage.name, shared_loops(kernel, member)
        found = [(member.kind(loop), loop.extent) for loop in own]
        if found != [expected[place] for place in shared_places(kernel, member)]:
            raise Illegal(f"the outer loops of {name} are {found}, but those of {root.stage.name} are {expected}")
        if any(loop.reduces and member.kind(loop) not in THREADS for loop in own):
            raise Illegal(f"a reduce loop of {name} is shared, so its result would not be finished")
        if any(member.is_spread(loop) for loop in member.loops[len(own) :]):
            raise Illegal(f"every bound or parallel loop of {name} must be shared")
        for producer in kernel.members:
            for read in member.definition.operands:
                if read.buffer in producer.definition.buffers and not _is_own(kernel, producer, member, read):
                    raise Illegal(f"{name} reads elements of {producer.stage.name} that other iterations compute")


def _is_own(kernel: KernelTree, producer: Nest, consumer: Nest, read: Access) -> bool:
    def placement(nest: Nest, axis: Var | None) -> list[tuple[int, int, int, int]]:
        """How the shared loops move `axis`."""
        found = []
        for position, loop in zip(shared_places(kernel, nest), nest.loops):
            period = 1
            for digit in reversed(loop.digits):
                if digit.axis is axis and digit.extent > 1:
                    found.append((position, period, digit.extent, digit.stride))
                period *= digit.extent
        return found

    pairs = matching_axes(producer.definition, consumer.definition, read)
    return pairs is not None and all(
        placement(producer, axis) == placement(consumer, pairs.get(axis)) for axis in producer.definition.spatial_axes
    )
