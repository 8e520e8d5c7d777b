"""What the loops of a scan or a scatter must be like."""

from metasched.compute.definition import Axis
from metasched.compute.laws import order_fault
from metasched.errors import Rejection, ScheduleError
from metasched.hardware.target import WARP
from metasched.ir.expr import Access, Buffer, Expr, accesses, ravel, variables
from metasched.ir.simplify import simplify
from metasched.ir.stmt import SERIAL, THREAD, THREADS, UNROLLED
from metasched.stages.state import REPLACE, Loop, Nest
from metasched.stages.tiles import digits_of, loops_inside, volume
from metasched.stages.tree import KernelTree


def scanning_threads(root: Nest) -> Loop | None:
    """The loop whose threads take neighbouring terms of a scan, if there is one."""
    axis = root.running.axis if root.running else None
    return next((x for x in root.loops if root.kind(x) == THREAD and any(d.axis is axis for d in digits_of([x]))), None)


def scan_posts(root: Nest) -> tuple[int, int]:
    """The shape of what warps tell each other: the rows of a block, and the warps of each."""
    threads = scanning_threads(root)
    rows = (loop for loop in root.loops if root.kind(loop) in THREADS and loop is not threads)
    return volume(rows), threads.extent // WARP if threads else 0


def check_scan(kernel: KernelTree) -> None:
    root, steps, threads = kernel.root, kernel.finish, scanning_threads(kernel.root)
    assert root.running
    (axis, _, piece), inner = root.running, digits_of(loops_inside(root, steps))
    is_alone = not kernel.guests and not kernel.inherited and axis in root.definition.axes
    if not steps or not is_alone or root.kind(steps) not in (SERIAL, UNROLLED):
        raise ScheduleError(f"run_scan: {root.stage.name} needs its own kernel, and its stores at a serial loop")
    own = sorted((digit for digit in inner if digit.axis is axis), key=lambda digit: digit.stride)
    covered = 1
    for digit in (*own, *reversed(digits_of(filter(None, (steps, threads))))):
        if digit.axis is not axis or digit.stride != covered:
            raise ScheduleError(f"run_scan: tiles, threads and steps must go along {axis.name}, in this order")
        covered *= digit.extent
    if covered != (piece or volume(digit for digit in digits_of(root.loops) if digit.axis is axis)):
        raise ScheduleError(f"run_scan: the steps must cover {'a piece' if piece else 'all'} of {axis.name}")
    if threads:
        block = volume(loop for loop in root.loops if root.kind(loop) in THREADS)
        if threads.extent.bit_count() > 1 or block % WARP or (threads.extent > WARP and len(own) < len(inner)):
            raise Rejection("threads of a scan that are not whole warps, or several warps that share several rows")


def check_order(root: Nest) -> None:
    """The reducer of a scan need not be commutative, and then one thread must take its terms in order."""
    reducer, loops = root.definition.reducer, [loop for loop in root.loops if loop.reduces]
    if reducer and not reducer.name and not reducer.is_sums and order_fault(reducer):
        strides = [digit.stride for digit in digits_of(loops)]
        if strides != sorted(strides, reverse=True) or any(root.kind(x) not in (SERIAL, UNROLLED) for x in loops):
            raise ScheduleError(f"the order of the terms of {root.stage.name} matters, so its loops must keep that")


def parts_of_update(root: Nest) -> tuple[Expr, Access, Expr]:
    """A scatter's condition, the element as it was before, and its term."""
    condition, old, term = root.definition.body.children
    assert isinstance(old, Access)
    return condition, old, term


def is_start_of(buffer: Buffer, nest: Nest) -> bool:
    return bool(nest.update) and parts_of_update(nest)[1].buffer is buffer


def check_joined_scatter(kernel: KernelTree, scatter: Nest) -> None:
    """Its stores go anywhere, so nothing else in the kernel may write or read its memory."""
    own, stages = {scatter.buffer, parts_of_update(scatter)[1].buffer}, [x for x in kernel.stages if x is not scatter]
    is_touched = any(own & {*nest.definition.reads, *nest.definition.buffers} for nest in stages)
    if scatter.update != REPLACE or is_touched or kernel.root.buffer.scope == "fragment":
        raise ScheduleError(f"scatter: {scatter.stage.name} needs a kernel of its own")


def is_contended(root: Nest) -> bool:
    """Whether two threads of a scatter may combine terms into one element."""
    _, old, _ = parts_of_update(root)

    def tells_apart(axis: Axis) -> bool:
        dims = [dim for dim, index in enumerate(old.indices) if variables(index) == [axis] and not accesses(index)]
        position = ravel([old.indices[dim] for dim in dims], [old.buffer.shape[dim] for dim in dims])
        return simplify(position, root.definition.ranges) is axis

    apart = (loop for loop in root.loops if root.kind(loop) not in (SERIAL, UNROLLED))
    return root.update != REPLACE and not all(tells_apart(digit.axis) for digit in digits_of(apart))
