"""Checks what no single primitive can, since a later one may move the loops."""

from metasched.errors import Rejection, ScheduleError
from metasched.ir.expr import Expr, variables
from metasched.ir.extent import is_fixed
from metasched.ir.loads import constant_run
from metasched.ir.stmt import BLOCKS, PARALLEL, SERIAL, VECTORIZED
from metasched.stages.effects import check_joined_scatter, check_order, check_scan
from metasched.stages.epilogues import PlacedEpilogue
from metasched.stages.relays import check_relay
from metasched.stages.sharing import check_sharing
from metasched.stages.state import SPREAD, Illegal, Nest
from metasched.stages.steps import Step, steps_of
from metasched.stages.tiles import digits_of, first_serial_reduce, loops_inside, read_tile, run_of, volume
from metasched.stages.tree import KernelTree, Level


def check_structure(kernel: KernelTree) -> list[Step]:
    """Gives the steps of a kernel that is in order, if it is a chain. A search has no time for those of others."""
    for member in kernel.members:
        _check_nest(member)
        if member.root.update and member.inherited:
            check_joined_scatter(kernel, member.root)
    if not kernel.is_chain:
        return []
    try:
        steps = steps_of(kernel)
        if kernel.guests:
            check_sharing(kernel, steps)
    except Illegal as error:
        raise ScheduleError(str(error)) from None
    for step in steps:
        if step.is_provisional and step.nest.buffer in kernel.results:
            raise ScheduleError(f"{step.nest.stage.name} needs whole rows, so it must be attached outside their loops")
        if step.epilogue and step.epilogue.reduce_axes:
            _check_rows(step, step.epilogue)
    return steps


def _check_nest(kernel: KernelTree) -> None:
    root, name = kernel.root, kernel.root.stage.name
    kinds = [root.kind(loop) for loop in root.loops]
    spread = [kind for kind in kinds if kind in SPREAD]
    if root.buffer.scope != "global" and (not kernel.epilogues or root.buffer in kernel.results):
        raise ScheduleError(f"{name} is {root.buffer.scope}, so it needs compute_at or reverse_compute_at")
    if kinds[: len(spread)] != spread:
        raise ScheduleError(f"the bound and parallel loops of {name} must be its outermost")
    if root.running:
        (check_relay if root.options.relay else check_scan)(kernel)
    if root.update and (kernel.tiles or kernel.epilogues or kernel.guests):
        raise ScheduleError(f"scatter: {name} needs a kernel of its own, with nothing attached")
    if root.scale:
        _check_runs(root, root.scale)
    if cropped := variables(*root.definition.crops):
        is_reduced = any(axis in cropped for epilogue in kernel.placed for axis in epilogue.reduce_axes)
        if is_reduced or not (root.tensorized and kernel.epilogues) or kernel.guests or kernel.inherited:
            raise ScheduleError(f"slide: {name} must be a kernel's one product, with epilogues that keep pixels apart")
    check_order(root)
    if root.definition.is_dynamic:
        _check_dynamic_loops(kernel)
    if VECTORIZED in kinds[:-1]:
        raise ScheduleError(f"only the innermost loop of {name} can be vectorized")
    if root.tensorized and root.loops[-3:] != root.tensorized.loops:
        raise ScheduleError(f"the tensorized loops of {name} must stay its innermost")
    for buffer in root.definition.reads:
        if buffer.scope != "global" and buffer not in kernel.tiles:
            raise ScheduleError(f"{buffer.name} is {buffer.scope}, so it needs compute_at in the kernel of {name}")
    innermost = len(kinds) - (3 if root.atom else kinds[-1] == VECTORIZED)
    placed = [(nest, nest.attach) for nest in (*kernel.tiles.values(), *kernel.epilogues)]
    placed += [(guest.root, guest.root.shared_loop) for guest in kernel.guests if guest.epilogues or root.atom]
    for nest, loop in placed:
        assert loop is not None
        position = root.loops.index(loop)
        if position < len(spread) - 1 or position >= innermost:
            raise ScheduleError(
                f"{nest.stage.name} must be attached inside all bound loops, and outside vector and tensor loops"
            )
        if nest.is_epilogue and position >= first_serial_reduce(root):
            raise ScheduleError(f"{nest.stage.name} must be attached outside the reduce loops of {name}")
        if nest.buffer.scope == "shared" and not set(spread) & set(BLOCKS):
            raise ScheduleError(f"{nest.stage.name} is shared, so a loop of {name} must be bound to blocks")


def _check_runs(root: Nest, scale: Expr) -> None:
    if not (root.tensorized and root.tensorized.atom.is_coarse and set(variables(scale)) <= set(root.definition.axes)):
        raise ScheduleError(f"scale_runs: {root.stage.name} must be tensorized for float8, with no axis split")
    run, k = run_of(root), root.tensorized.axes[-1]
    if any(digit.axis is not k or digit.stride >= volume(run) for digit in run) or constant_run(scale, k) % volume(run):
        raise Rejection("a run of products with several scales")


def _check_dynamic_loops(member: KernelTree) -> None:
    """Threads, registers and tiles are counted when a kernel is compiled."""
    root = member.root
    counted = [loop for loop in root.loops if root.kind(loop) not in (SERIAL, PARALLEL, *BLOCKS)]
    counted += root.tensorized.loops if root.tensorized else ()
    if member.epilogues or (root.definition.reducer and len(root.definition.buffers) > 1):
        held = loops_inside(root, member.finish) if member.epilogues else root.loops[first_serial_reduce(root) :]
        counted += (loop for loop in held if not loop.reduces)
    sizes = [size for cache in member.tiles.values() for size in read_tile(root, cache).shape]
    if not is_fixed(*sizes, *(loop.extent for loop in counted)):
        raise Rejection("a dynamic size within a tile or among threads", root.stage.name)


def exchanges(kernel: KernelTree, epilogue: PlacedEpilogue) -> list[Level]:
    """The loops whose warps or warpgroups each have a part of the rows that an epilogue reduces."""
    bound = (x for x in kernel.levels if x.is_spread and x.kind not in (*BLOCKS, PARALLEL) and not epilogue.piece)
    return [level for level in bound if level.moves(epilogue.reduce_axes)]


def _check_rows(step: Step, epilogue: PlacedEpilogue) -> None:
    """A tile must have all of each row, or of each piece. Otherwise it gets the rest from other warps, or later."""
    kernel, root, name = step.member, step.member.root, step.nest.stage.name
    if root.buffer.scope == "fragment":
        inside = {digit.axis for digit in digits_of(loops_inside(root, kernel.finish))}
        *_, columns = (axis for axis in root.definition.spatial_axes if axis in inside)
        if epilogue.reduce_axes != (columns,) or (root.tensorized and columns is not root.tensorized.axes[1]):
            raise ScheduleError(f"on tensor cores, {name} can only reduce along n")
    if epilogue.piece:
        inner = [x for x in digits_of(loops_inside(root, kernel.finish)) if x.axis in epilogue.reduce_axes]
        if volume(inner) != epilogue.piece or any(digit.stride >= epilogue.piece for digit in inner):
            raise ScheduleError(f"a tile of {root.stage.name} must be as wide as a piece of {name}")
        return
    is_running, shared = False, exchanges(kernel, epilogue)
    for level in kernel.levels[: len(step.loops)]:
        is_running |= level.loop is step.running_loop
        along = {digit.axis in epilogue.reduce_axes for digit in digits_of([level.own] if level.own else [])}
        may_reduce = is_running or (level in shared and root.buffer.scope == "fragment")
        if along - {may_reduce}:
            raise ScheduleError(
                f"{name} needs whole rows of {root.stage.name}, so it must be attached outside their loops"
            )
