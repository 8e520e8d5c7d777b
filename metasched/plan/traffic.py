"""How a kernel's reads and writes meet memory: tile sizes, contiguous runs and bank conflicts."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from metasched.compute.definition import Definition
from metasched.hardware.atoms import CP_ASYNC_BYTES, SWIZZLE_ROWS, VECTOR_BYTES, swizzle_bytes
from metasched.hardware.target import WARP
from metasched.ir.affine import Affine
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import Access, Buffer, Expr, accesses, map_children, ravel, row_major_strides, variables
from metasched.ir.loads import loaded_indices
from metasched.ir.stmt import BLOCKS, PARALLEL, THREAD, THREADS, UNROLLED, VECTORIZED, VTHREAD
from metasched.ir.symbols import at_samples
from metasched.stages.state import Digit, Loop, Nest
from metasched.stages.tiles import Tile, bounding_box, digits_of, loops_inside, read_tile, volume
from metasched.stages.tree import KernelTree

_BANKS, _BANK_BYTES, _SECTOR_BYTES, _LINE_BYTES = 32, 4, 32, 128
_TASKS = frozenset((*BLOCKS, PARALLEL))


class Stride(NamedTuple):
    """How a digit moves through an operand."""

    kind: str
    extent: int
    nbytes: int


class Traffic(NamedTuple):
    """One operand of a kernel's root stage."""

    scope: str  # where the root stage reads it; "held" if another member hands it over
    itemsize: int
    tensor_bytes: int
    reads: int  # distinct elements that one thread reads for each pass over its innermost loops
    register_reads: int  # vectors or scalars read for each pass over the loops marked as unrolled
    read_width: int = 1  # how many elements one instruction can read
    wavefronts: int = 1  # memory cycles for one such instruction of a warp
    # The rest describes its tile, if it has one.
    engine: str = ""  # "tma", "async" or "threads"
    tile_shape: tuple[int, ...] = ()
    stored_bytes: int = 0
    fills: float = 0  # how often a block, or a CPU task, fills it on average
    fill_width: int = 1  # elements in each access of the copy
    fill_cost: int = 0  # the size of the expression that gives each element
    run: int = 1  # how many of its elements lie in a row in the tensor
    sharers: int = 1  # the blocks to which it is multicast
    axes: tuple[int, ...] = ()  # the positions of the stage's axes that it depends on
    reads_along_sum: bool = False  # then all lanes of a vector meet the same accumulators
    fill_wavefronts: int = 1  # memory cycles for a warp's stores into a tile that is transposed
    alignment: int = 0  # of the rows that it is filled from, in bytes
    depth: int = 1  # copies of it in shared memory
    walk: tuple[Stride, ...] = ()  # on a CPU, the digits of a task from the innermost
    lookups: float = 1  # how often loaded indices pick each part of its tensor, on average

    @property
    def swizzle(self) -> int | None:
        """The width in bytes that its tile's rows allow."""
        return swizzle_bytes(next(extent for extent in reversed(self.tile_shape) if extent > 1) * self.itemsize)


class Digits(NamedTuple):
    """A kernel's digits, by who counts them."""

    threads: list[Digit]
    innermost: list[Digit]  # those that one thread runs through with nothing else in between
    unrolled: list[Digit]

    @staticmethod
    def of(kernel: KernelTree, first_inner: int) -> "Digits":
        root, by_kind = kernel.root, defaultdict[str, list[Loop]](list)
        for loop in filter(root.kinds.__contains__, root.loops):
            by_kind[THREAD if root.kinds[loop] in THREADS else root.kinds[loop]].append(loop)
        virtual, threads = by_kind[VTHREAD], [] if root.atom else digits_of(by_kind[THREAD])
        return Digits(threads, digits_of([*virtual, *root.loops[first_inner:]]), digits_of(by_kind[UNROLLED]))


class MemberTraffic(NamedTuple):
    """A member of a kernel, and how it reads its operands."""

    tree: KernelTree
    operands: tuple[Traffic, ...]
    digits: Digits
    first_inner: int  # the position of the loop from which on one thread does nothing but the stage's own work


def with_walk(traffic: Traffic, root: Nest, position: int) -> Traffic:
    steps, loops = root.definition.operand_steps[position], [x for x in root.loops if root.kind(x) != PARALLEL]
    digits = ((root.kind(loop), *digit) for loop in loops for digit in digits_of([loop]))
    walk = [Stride(kind, count, abs(steps.get(axis, 0)) * by * traffic.itemsize) for kind, axis, count, by in digits]
    return traffic._replace(walk=tuple(walk[::-1]))


def operand_traffic(kernel: KernelTree, position: int, digits: Digits, spread: int) -> Traffic:
    """`spread` is how many of the root's outermost loops are bound or parallel."""
    root = kernel.root
    buffer, forms = root.definition.operands[position].buffer, root.definition.operand_forms[position]
    own = [digit for digit in digits.innermost if digit.axis in root.definition.operand_axes[position]]
    itemsize, cache = buffer.dtype.itemsize, kernel.tiles.get(buffer)
    reads = min(volume(own), math.prod(bounding_box(forms, own))) if forms else volume(own)
    register_reads = volume(digit for digit in digits.unrolled if digit in own)
    if buffer in kernel.held:
        return Traffic("held", itemsize, 0, reads, register_reads)
    if cache is None:
        steps = root.definition.operand_steps[position]
        sectors, width = _sectors(_lanes(digits.threads, steps), itemsize), _vector_width(root, steps, itemsize)
        if forms is None and digits.threads:
            vector = digits_of(loop for loop in root.loops[-1:] if root.kind(loop) == VECTORIZED)
            pattern = _divided_pattern(root.definition.operands[position], tuple(digits.threads), tuple(vector))
            width, sectors = pattern or (width, sectors)
        used = root.definition.operand_axes[position]  # a pivot or a gather reads only part of its tensor
        reached = math.prod([axis.extent for axis in root.definition.axes if axis in used])
        return Traffic("global", itemsize, min(buffer.size, reached) * itemsize, reads, register_reads, width, sectors)
    tile, is_packed, options = read_tile(root, cache), cache.layout.packed, kernel.level_of(cache.attach).options
    if buffer in kernel.borrowed:
        return Traffic(buffer.scope, itemsize, 0, reads, register_reads, tile_shape=tile.shape)
    asynchronous = options.depth > 1 or options.specialize
    width = _fill_width(cache, tile) if tile.along is None else 1
    engine = "tma" if cache.transfer.engine == "tma" else "threads"
    if engine == "threads" and asynchronous and buffer.scope != "fragment" and width * itemsize in CP_ASYNC_BYTES:
        engine = "async"
    read_width, wavefronts, reads_along_sum = 1, 1, False
    if digits.threads and (tile.period or forms is None):
        place = ravel(tile.place([form.expr() for form in tile.forms]), tile.stored_shape)
        wavefronts = _conflicts(_evaluated(place, digits.threads) or [0], 1, itemsize)
    elif digits.threads and not is_packed:
        strides = _axis_strides(tile.stored(tile.forms), tile.stored_shape)
        read_width = _read_width(tile.digits, [d for d in own if d in tile.digits], strides, itemsize)
        wavefronts = _wavefronts(_lanes(digits.threads, strides), read_width, itemsize)
        reads_along_sum = read_width > 1 and any(d.axis.reduces and d.stride * strides[d.axis] == 1 for d in own)
    return Traffic(
        scope=buffer.scope,
        itemsize=itemsize,
        tensor_bytes=(tensor_bytes := _reached_bytes(cache.definition)),
        reads=reads,
        register_reads=register_reads,
        read_width=read_width,
        wavefronts=wavefronts,
        engine=engine,
        tile_shape=tile.shape,
        stored_bytes=math.prod(tile.stored_shape) * itemsize,
        fills=volume(root.loops[spread:]) // volume(loops_inside(root, cache.attach)),
        fill_width=width,
        fill_cost=_fill_cost(cache.definition, _summed(root, tile)) - len(tile.forms),
        run=_run(bounding_box(tile.forms, tile.digits) if is_packed else tile.shape, buffer.shape),
        sharers=_sharers(kernel, tile) if engine == "tma" else 1,
        axes=tuple(n for n, axis in enumerate(root.definition.axes) if axis in root.definition.operand_axes[position]),
        reads_along_sum=reads_along_sum,
        fill_wavefronts=1 if tile.along is None else _fill_wavefronts(tile, itemsize),
        alignment=row_alignment(cache.definition.reads),
        depth=options.depth,
        lookups=max(1, buffer.nbytes / tensor_bytes) if _looks_up(cache.definition) else 1,
    )


@lru_cache(maxsize=256)
def _reached_bytes(copy: Definition) -> int:
    """Of the tensors that it reads. A slice, such as one of two stacked matrices, counts only as far as it goes."""
    reached = Counter[Buffer]()
    for read in copy.operands:
        spans = (copy.ranges.of(at_samples(index)) for index in read.indices)
        counts = [min(high - low + 1, size) for (low, high), size in zip(spans, read.buffer.shape)]
        reached[read.buffer] += math.prod(counts)
    return sum(min(count, tensor.size) * tensor.dtype.itemsize for tensor, count in reached.items())


@lru_cache(maxsize=256)
def _looks_up(copy: Definition) -> bool:
    return any(loaded_indices(copy.body))


def _summed(root: Nest, tile: Tile) -> tuple[bool, ...]:
    return tuple(not set(variables(*form.terms)).isdisjoint(root.definition.reduce_axes) for form in tile.forms)


@lru_cache(maxsize=256)
def _fill_cost(copy: Definition, summed: tuple[bool, ...]) -> int:
    """A loaded index that is the same all along the sum is worked out once for a tile, and so counts as nothing."""
    moving = {axis for axis, moves in zip(copy.axes, summed) if moves}
    steady = {x for x in loaded_indices(copy.body) if moving.isdisjoint(variables(x))}

    def nodes(expr: Expr) -> int:
        return 1 if expr in steady else 1 + sum(map(nodes, expr.children))

    return nodes(copy.body)


@lru_cache(maxsize=256)
def row_alignment(tensors: frozenset[Buffer]) -> int:
    """How well the rows of the largest tensor start on cache lines."""
    largest = max(tensors, key=lambda tensor: (tensor.nbytes, tensor.shape), default=None)
    return math.gcd(_LINE_BYTES, largest.shape[-1] * largest.dtype.itemsize) if largest and largest.shape else 0


def result_run(kernel: KernelTree) -> int:
    root, writer = kernel.root, kernel.writer
    last, loops = root.definition.spatial_axes[-1], [x for x in root.loops if root.kinds.get(x) not in _TASKS]
    return volume([x for loop in loops for x in loop.digits if x.axis is last]) * writer.buffer.dtype.itemsize


def store_pattern(kernel: KernelTree, digits: Digits) -> tuple[int, int]:
    """The elements in each store of the result, and the sectors that one store of a warp touches."""
    definition, writer = kernel.root.definition, kernel.writer
    last, steps, itemsize = definition.spatial_axes[-1], definition.result_steps, writer.buffer.dtype.itemsize
    run = volume(digit for digit in digits.innermost if digit.axis is last and digit.stride == 1)
    width = math.gcd(writer.transfer.vector_width or 1, run, last.extent)
    width = width if kernel.epilogues else _vector_width(kernel.root, steps, itemsize)
    return width, _sectors(_lanes(digits.threads, steps), itemsize)


def _sharers(kernel: KernelTree, tile: Tile) -> int:
    """The blocks of a cluster, if they all read the same tile."""
    size = remaining = kernel.levels[0].options.cluster
    for axis, extent, _ in reversed(digits_of(kernel.root.loops[:1])):
        if remaining > 1 and (
            any(axis in form.terms for form in tile.forms) or max(extent, remaining) % min(extent, remaining)
        ):
            return 1
        remaining //= math.gcd(extent, remaining)
    rows = next((extent for extent in tile.shape if extent > 1), 1)
    return size if rows % (size * SWIZZLE_ROWS) == 0 else 1


def _vector_width(root: Nest, steps: Mapping[Expr, int], itemsize: int) -> int:
    """The elements in each access of a vectorized loop to a tensor in which the axes move by `steps`."""
    loop = root.loops[-1]
    is_run = root.kind(loop) == VECTORIZED and steps.get(loop.digits[-1].axis, 0) * loop.digits[-1].stride == 1
    return loop.extent if is_run and loop.extent * itemsize <= VECTOR_BYTES else 1


@lru_cache(maxsize=1024)
def _divided_pattern(read: Access, threads: tuple[Digit, ...], vector: tuple[Digit, ...]) -> tuple[int, int] | None:
    """The width and the sectors of a read that divides its axes, whose first steps say little of the later ones.

    None if data decides where it reads, other than through a clamped index.
    """
    lanes, itemsize = volume(vector), read.dtype.itemsize
    offsets = _evaluated(_scattered_offset(read), [*threads, *vector], WARP * lanes)
    if offsets is None:
        return None
    starts = offsets[::lanes]
    is_run = lanes * itemsize <= VECTOR_BYTES and offsets == [start + n for start in starts for n in range(lanes)]
    return lanes if is_run else 1, len({start * itemsize // _SECTOR_BYTES for start in starts})


def _scattered_offset(read: Access) -> Expr:
    """As if indices that are loaded from different places were far apart."""
    loaded = {x for index in read.indices for x in loaded_indices(index)}

    def visit(node: Expr) -> Expr:
        return _scattered_offset(accesses(node)[0]) * _LINE_BYTES if node in loaded else map_children(node, visit)

    return ravel(list(map(visit, read.indices)), read.buffer.shape)


def _evaluated(index: Expr, digits: Sequence[Digit], count: int = WARP) -> list[int] | None:
    """The first values of `index` as the digits count, the last one fastest."""
    rest = np.arange(min(count, volume(digits)))
    axes = {axis: np.zeros_like(rest) for axis in variables(index)}
    for axis, extent, stride in reversed(digits):
        if axis in axes:
            axes[axis] += rest % extent * stride
        rest = rest // extent
    values = evaluate(at_samples(index), axes)
    return None if values is None else list(np.broadcast_to(values, rest.shape).tolist())


def _fill_width(cache: Nest, tile: Tile) -> int:
    width, shape, tensor = cache.transfer.vector_width or 1, tile.shape, cache.buffer.shape
    rows = (shape[-1], tile.stored_shape[-1], tensor[-1]) if shape else (1,)
    if tile.period:  # a vector may run on from one whole row into the next
        cut = max((dim for dim, extent in enumerate(shape) if extent != tensor[dim]), default=0)
        rows = math.prod(shape[cut:]), tile.period, math.prod(tensor[cut:])
    return width if width & (width - 1) == 0 and all(row % width == 0 for row in rows) else 1


def _fill_wavefronts(tile: Tile, itemsize: int) -> int:
    """Threads take the elements in the tensor's order."""
    stored = tile.stored(tile.shape) if tile.period else tile.stored_shape
    steps = dict(zip(tile.stored(range(len(tile.shape))), row_major_strides(stored)))
    lanes = tuple((min(extent, WARP), steps[dim]) for dim, extent in enumerate(tile.shape))
    return _wavefronts(lanes[::-1], 1, itemsize)


def _run(tile: Sequence[int], tensor: Sequence[int]) -> int:
    run = 1
    for extent, whole in zip(reversed(tile), reversed(tensor)):
        run *= extent
        if extent < whole:
            break
    return run


def _axis_strides(forms: Sequence[Affine], shape: Sequence[int]) -> dict[Expr, int]:
    strides: dict[Expr, int] = {}
    for form, stride in zip(forms, row_major_strides(shape)):
        for axis, coefficient in form.terms.items():
            strides[axis] = strides.get(axis, 0) + coefficient * stride
    return strides


def _read_width(all_digits: list[Digit], own: list[Digit], strides: Mapping[Expr, int], itemsize: int) -> int:
    """The widest aligned vector in which a thread's own digits read consecutive elements."""
    steps = {digit: digit.stride * strides[digit.axis] for digit in all_digits}
    run, contiguous = 1, []
    for digit in sorted(own, key=lambda each: abs(steps[each])):
        if steps[digit] == run:
            run *= digit.extent
            contiguous.append(digit)
    return math.gcd(run, VECTOR_BYTES // itemsize, *(step for d, step in steps.items() if d not in contiguous))


def _lanes(threads: list[Digit], strides: Mapping[Expr, int]) -> tuple[tuple[int, int], ...]:
    """The extent and the step, in elements, of each digit that varies within a warp, the fastest first."""
    lanes, count = [], 1
    for axis, extent, stride in reversed(threads):
        if count < WARP:
            lanes.append((min(extent, WARP), stride * strides.get(axis, 0)))
        count *= extent
    return tuple(lanes)


def _addresses(lanes: tuple[tuple[int, int], ...]) -> set[int]:
    addresses = [0]
    for extent, step in lanes:
        addresses = [address + n * step for n in range(extent) for address in addresses][:WARP]
    return set(addresses)


@lru_cache(maxsize=1 << 16)
def _sectors(lanes: tuple[tuple[int, int], ...], itemsize: int) -> int:
    return len({address * itemsize // _SECTOR_BYTES for address in _addresses(lanes)})


@lru_cache(maxsize=1 << 16)
def _wavefronts(lanes: tuple[tuple[int, int], ...], width: int, itemsize: int) -> int:
    return _conflicts(_addresses(lanes), width, itemsize)


def _conflicts(addresses: Iterable[int], width: int, itemsize: int) -> int:
    """The most distinct words that a warp asks of one bank."""
    each = range(0, width * itemsize, _BANK_BYTES)
    words = {(address * itemsize + offset) // _BANK_BYTES for address in addresses for offset in each}
    return max(Counter(word % _BANKS for word in words).values())
