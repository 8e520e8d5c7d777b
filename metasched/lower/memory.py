"""Gives every element its address: flat indices, swizzles, padding, shared-memory offsets and scratch space."""

from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.resources import Room, round_up, shared_layout
from metasched.hardware.target import Target
from metasched.ir.expr import ZERO, Access, Buffer, Expr, op, ravel
from metasched.ir.extent import is_fixed
from metasched.ir.stmt import PARALLEL, Alloc, Body, For, KernelCall, Program, Stmt, int_attr
from metasched.ir.trees import allocations, replace_buffers, statements, transform
from metasched.lower.host import map_kernels
from metasched.lower.launch import launch_loops, with_thread_loop

_SWIZZLE_LINE_BYTES = 128  # the pattern changes from one such line to the next
_MAX_STACK_BYTES, _CACHE_LINE_BYTES = 16 * 1024, 64
_CROWDED_ROW_BYTES = 1024  # rows that are a multiple of this apart fall into at most four sets of L1


def flatten(program: Program, target: Target) -> Program:
    """Makes every buffer of the kernels one-dimensional."""
    return map_kernels(program, _flattened)


def _flattened(kernel: Program) -> Program:
    allocs = [stmt for stmt in statements(kernel.body) if isinstance(stmt, Alloc)]
    for alloc in (alloc for alloc in allocs if not is_fixed(alloc.buffer.size)):
        raise BuildError(f"{alloc.buffer.name} is on the chip, so its size cannot be dynamic")
    swizzles = {alloc.buffer: int_attr(alloc.attrs, "swizzle") for alloc in allocs}
    flat = {buffer: buffer.reshaped((buffer.size,)) for buffer in (*kernel.inputs, *kernel.outputs, *swizzles)}

    def offset(access: Access) -> list[Expr]:
        width = swizzles.get(access.buffer)
        return [_swizzled(access, width) if width else ravel(access.indices, access.buffer.shape)]

    inputs, outputs = (tuple(flat[buffer] for buffer in side) for side in (kernel.inputs, kernel.outputs))
    return replace(kernel, inputs=inputs, outputs=outputs, body=replace_buffers(kernel.body, flat, offset))


def _swizzled(access: Access, width: int) -> Expr:
    """The layout of TMA and wgmma: panels `width` bytes wide, whose 16-byte chunks are permuted by row."""
    *outer_shape, rows, columns = access.buffer.shape
    *outer, row, column = access.indices
    panel, chunk = width // access.dtype.itemsize, VECTOR_BYTES // access.dtype.itemsize
    twist = row // (_SWIZZLE_LINE_BYTES // width) % (panel // chunk)
    indices = [*outer, column // panel, row, op("xor", column % panel // chunk, twist), column % chunk]
    return ravel(indices, [*outer_shape, columns // panel, rows, panel // chunk, chunk])


def allocate_shared(kernel: Body, target: Target) -> Body:
    """Moves shared buffers to the top of the kernel, each at an offset in the block's dynamic memory."""
    shared = allocations(kernel, "shared")
    offsets, _ = shared_layout([Room(alloc.buffer.nbytes, "swizzle" in alloc.attrs) for alloc in shared])
    placed = [Alloc(shared[position].buffer, {"offset": offset}) for position, offset in offsets.items()]
    threads = launch_loops(kernel)[1]
    body = (*placed, *_without_allocs(threads.body, {alloc.buffer for alloc in shared}))
    return with_thread_loop(kernel, replace(threads, body=body))


def pad_rows(kernel: Body, target: Target) -> Body:
    """Adds a cache line to the rows of a CPU's tile, where those of one column would evict each other."""
    tiles = (alloc.buffer for alloc in allocations(kernel, "local") if is_fixed(alloc.buffer.size))
    padded = {
        tile: tile.reshaped((*tile.shape[:-1], tile.shape[-1] + _CACHE_LINE_BYTES // tile.dtype.itemsize))
        for tile in tiles
        if len(tile.shape) > 1 and tile.shape[-1] * tile.dtype.itemsize % _CROWDED_ROW_BYTES == 0
    }
    return replace_buffers(kernel, padded, lambda access: access.indices)


def move_large_tiles_to_scratch(program: Program, target: Target) -> Program:
    """Gives each CPU thread a row of scratch memory for every tile that its stack might not hold."""
    host: list[Stmt] = []
    for stmt in program.body:
        if isinstance(stmt, KernelCall):
            kernel = _with_scratch(stmt.kernel, target)
            scratch = [buffer.reshaped(buffer.shape) for buffer in kernel.outputs[len(stmt.kernel.outputs) :]]
            host += map(Alloc, scratch)
            stmt = replace(stmt, kernel=kernel, arguments=(*stmt.arguments, *scratch))
        host.append(stmt)
    return replace(program, body=tuple(host))


def _with_scratch(kernel: Program, target: Target) -> Program:
    parallel = tuple(stmt for stmt in statements(kernel.body) if isinstance(stmt, For) and stmt.kind == PARALLEL)
    private = {alloc.buffer for alloc in allocations(parallel, "local")}
    scratch = {
        tile: Buffer(
            tile.name, (target.cores if tile in private else 1, round_up(tile.size, _CACHE_LINE_BYTES)), tile.dtype
        )
        for tile in (alloc.buffer for alloc in allocations(kernel.body, "local"))
        if is_fixed(tile.size) and tile.nbytes > _MAX_STACK_BYTES
    }

    def reindex(access: Access) -> list[Expr]:
        return [op("thread_slot") if access.buffer in private else ZERO, ravel(access.indices, access.buffer.shape)]

    body = replace_buffers(_without_allocs(kernel.body, set(scratch)), scratch, reindex)
    return replace(kernel, outputs=(*kernel.outputs, *scratch.values()), body=body) if scratch else kernel


def _without_allocs(body: Body, buffers: set[Buffer]) -> Body:
    def change(stmt: Stmt) -> Body | None:
        return () if isinstance(stmt, Alloc) and stmt.buffer in buffers else None

    return transform(body, change)
