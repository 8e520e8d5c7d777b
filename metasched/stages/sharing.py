"""Whether the stages of a kernel may read each other as they do.

There is one rule: what an iteration reads was produced before, in that iteration or in one around it. A reduction that
runs along a loop is finished only after it. Inside, only a sum that runs online may count on its value.
"""

from collections.abc import Sequence
from functools import lru_cache

from metasched.compute.definition import Axis, Definition
from metasched.ir.expr import Access, Buffer, Expr, Var, substitute, variables
from metasched.ir.extent import is_fixed
from metasched.ir.simplify import simplify
from metasched.ir.stmt import THREADS
from metasched.stages.state import Illegal, Nest
from metasched.stages.steps import Step
from metasched.stages.tiles import digits_of, loops_inside, read_tile
from metasched.stages.tree import KernelTree


def holding_depth(kernel: KernelTree, member: KernelTree) -> int:
    """How many loops are around the results that a member keeps for the others."""
    if member.epilogues:
        return member.depth(member.finish)
    return max((member.shared_depth(other) for other in kernel.members if other.root is not member.root), default=0)


def paired_axes(producer: Step, consumer: KernelTree, read: Access) -> dict[Var, Var] | None:
    """Which of its own axes a consumer puts in the place of each of its producer's; None if it is not so simple."""
    pairs = same_places(producer.member.root.definition, producer.indices, consumer.root.definition, read.indices)
    if pairs is None or not producer.epilogue:
        return pairs
    # An axis of one element leaves no trace in a read, but a tile may pad it.
    both = zip(producer.member.levels, consumer.levels[: producer.member.shared_depth(consumer)])
    digits = (pair for a, b in both if a.own and b.own for pair in zip(a.own.digits, b.own.digits))
    units: dict[Var, Var] = {
        x.axis: y.axis for x, y in digits if x.axis.extent == 1 and x.axis in producer.epilogue.axes
    }
    return {**units, **pairs}


@lru_cache(maxsize=1024)
def same_places(
    one: Definition, at: tuple[Expr, ...], other: Definition, there: tuple[Expr, ...]
) -> dict[Var, Var] | None:
    """The axes of the other stage under which its indices are those of the one, if there are such."""
    made, wanted = [simplify(index, one.ranges) for index in at], [simplify(index, other.ranges) for index in there]
    pairs = dict(zip(variables(*made), variables(*wanted)))
    is_alike = all(isinstance(x, Axis) and isinstance(y, Axis) and x.extent == y.extent for x, y in pairs.items())
    return pairs if is_alike and [substitute(index, pairs) for index in made] == wanted else None


def check_sharing(kernel: KernelTree, steps: Sequence[Step]) -> None:
    for member in kernel.members:
        _check_loops(kernel, member)
        for buffer in member.borrowed:
            _check_borrowed(kernel, member, buffer)
    producers, done = {buffer: step for step in steps for buffer in step.nest.definition.buffers}, set[Nest]()
    for tile in (tile for member in kernel.members for tile in member.tiles.values()):
        if not tile.definition.reads.isdisjoint(producers):
            raise Illegal(f"{tile.stage.name} copies from memory what its own kernel has yet to compute")
    for step in steps:
        for read in step.reads:
            if not (producer := producers.get(read.buffer)) or producer.member.root is step.member.root:
                continue
            if producer.nest not in done or not _is_own(kernel, producer, step, read):
                reader, source = step.nest.stage.name, producer.nest.stage.name
                raise Illegal(f"{reader} reads elements of {source} that other iterations compute")
        done.add(step.nest)


def _check_loops(kernel: KernelTree, member: KernelTree) -> None:
    nest, inherited = member.root, member.levels[: member.inherited]
    name, outer = nest.stage.name, [level for level in inherited if level.own or level.kind not in THREADS]
    found = [(nest.kind(level.own), level.own.extent) for level in outer if level.own]
    if found != (expected := [(level.kind, level.loop.extent) for level in outer]):
        host = inherited[-1].owner.stage.name
        raise Illegal(f"the outer loops of {name} are {found}, but those of {host} are {expected}")
    if sum(level.own is None for level in inherited) > (not member.epilogues and not member.tiles):
        raise Illegal(f"the outer loops of {name} lack some of those of {kernel.root.stage.name}")
    for level in member.levels[: max(holding_depth(kernel, member), member.inherited)]:
        is_running = member.epilogues and not level.is_spread
        if level.own and level.own.reduces and level.kind not in THREADS and not is_running:
            raise Illegal(f"a reduce loop of {name} is shared, so its result would not be finished")
    held = (x.own for x in member.levels[holding_depth(kernel, member) :] if x.own and not x.own.reduces)
    is_kept = any(not x.root.definition.reads.isdisjoint(nest.definition.buffers) for x in kernel.members)
    if is_kept and not is_fixed(*(loop.extent for loop in held)):
        raise Illegal(f"registers cannot keep a dynamic number of the results of {name}")
    shared = min(filter(None, [len(inherited), *(guest.inherited for guest in member.guests)]), default=0)
    if any(level.is_spread for level in member.levels[shared:]):
        raise Illegal(f"every bound or parallel loop of {name} must be shared")
    if (nest.buffer.scope == "fragment") != (kernel.root.buffer.scope == "fragment"):
        raise Illegal(f"{name} and {kernel.root.stage.name} must both compute fragments, or neither")
    if nest.buffer.scope == "fragment":
        _matrix_axes(member)


def _check_borrowed(kernel: KernelTree, member: KernelTree, buffer: Buffer) -> None:
    def view(reader: KernelTree) -> object:
        tile = read_tile(reader.root, cache := reader.tiles[buffer])
        axes = [form.only_atom for form in tile.forms]
        return all(axes) and (tile.shape, [_placement(reader, x, reader.depth(cache.attach)) for x in axes])

    owner = next(each for each in kernel.members if buffer in each.tiles and buffer not in each.borrowed)
    if not (seen := view(member)) or seen != view(owner) or member.tiles[buffer].layout.packed:
        raise Illegal(f"{member.root.stage.name} and {owner.root.stage.name} read different tiles of {buffer.name}")


def _is_own(kernel: KernelTree, producer: Step, consumer: Step, read: Access) -> bool:
    source, reader = producer.member, consumer.member
    around = [level.loop for level in source.levels[: holding_depth(kernel, source)]]
    if producer.final_after not in consumer.loops:
        around = around[: producer.home] if producer.epilogue else around
    elif consumer.epilogue:
        return False
    pairs = paired_axes(producer, reader, read)
    if pairs is None or consumer.loops[: len(around)] != around or (source.epilogues and not producer.epilogue):
        return False
    axes = producer.epilogue.axes if producer.epilogue else source.root.definition.spatial_axes
    is_placed = all(_placement(source, x, len(around)) == _placement(reader, pairs.get(x), len(around)) for x in axes)
    if source.root.buffer.scope != "fragment":
        return is_placed
    # Threads hold the elements of a fragment by row and column, so the reader must mean the same by those.
    wanted = _matrix_axes(reader, of_operand=not consumer.epilogue)
    return is_placed and all(pairs.get(x) is y for x, y in zip(_matrix_axes(source), wanted) if x in axes)


def _matrix_axes(member: KernelTree, of_operand: bool = False) -> list[Axis]:
    """Those of the rows and the columns of its accumulators, or of its left operand."""
    root = member.root
    if root.tensorized:
        m, n, k = root.tensorized.axes
        return [m, k] if of_operand else sorted((m, n), key=root.definition.axes.index)
    inner = loops_inside(root, member.finish)
    axes, is_plain = [digit.axis for digit in digits_of(inner)], all(len(digits_of([loop])) < 2 for loop in inner)
    hosts = any(x.attach in inner for x in member.tiles.values()) or any(
        x.root.shared_loop in inner for x in member.guests
    )
    if hosts or not is_plain or len(axes) != 2 or axes != [x for x in root.definition.spatial_axes if x in axes]:
        raise Illegal(
            f"{root.stage.name} is a fragment, so it must be tensorized, or just go along rows and then columns"
        )
    return axes


def _placement(member: KernelTree, axis: Expr | None, depth: int) -> list[tuple[int, int, int, int]]:
    """How the outer loops move `axis`."""
    found = []
    for position, level in enumerate(member.levels[:depth]):
        period = 1
        for digit in reversed(level.own.digits if level.own else ()):
            if digit.axis is axis and digit.extent > 1:
                found.append((position, period, digit.extent, digit.stride))
            period *= digit.extent
    return found
