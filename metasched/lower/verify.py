"""Checks what a program must satisfy to be right on one target."""

import math

from metasched.compute.laws import order_fault
from metasched.errors import BuildError, Mismatch
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.target import Target
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import Access, Expr, Op, accesses, first_lane, op, walk
from metasched.ir.intrinsics import INTRINSICS
from metasched.ir.sampling import Visit, evaluated_nodes, visits
from metasched.ir.stmt import (
    BINDINGS,
    PARALLEL,
    Alloc,
    AllReduce,
    Block,
    Call,
    Check,
    For,
    KernelCall,
    Program,
    Stmt,
    int_attr,
    sizes_attr,
)
from metasched.ir.trees import allocations, kernels_of, own_exprs, perfect_nest, statements
from metasched.ir.verify import refuse
from metasched.lower import remaining_passes
from metasched.lower.host import launch_shape, required_check, split_host
from metasched.lower.shorthand import expand_shorthand
from metasched.lower.tma import TmaTransfer
from metasched.vendor.calls import library_call

_SET_BY_PASSES = ("cooperative", "threads", "asynchronous", "swizzle", "offset", "multicast")
_GPU_OPERATIONS = (
    *("address", "warp_uniform", "shuffle", "shuffle_xor", "matrix_descriptor"),
    *("image_patch", "bit_field", "scaled_field", "exp2", "scaled_gap"),
)


def needs_gpu(program: Program) -> bool:
    return any(_gpu_feature(stmt) for each in (program, *kernels_of(program)) for stmt in statements(each.body))


def verify_for(program: Program, target: Target) -> None:
    """Raises `ProgramError`. The program must have passed `verify_program`."""
    remaining = remaining_passes(program, target.is_gpu)
    for stmt in (stmt for each in (program, *kernels_of(program)) for stmt in statements(each.body)):
        if feature := _cpu_feature(stmt) if target.is_gpu else _gpu_feature(stmt):
            refuse(stmt, f"{feature} cannot run on {target.name}")
        if isinstance(stmt, Block) and "library" in stmt.attrs:
            _verify_library(stmt, target)
        if isinstance(stmt, AllReduce) and (fault := order_fault(stmt.reducer)):
            refuse(stmt, f"threads combine their values in any order, so {fault}")
        if expand_shorthand in remaining and isinstance(stmt, Block | Alloc):
            for key in filter(stmt.attrs.__contains__, _SET_BY_PASSES):
                refuse(stmt, f"the attribute {key} is for lowering to set")
    _verify_checks(program, target, is_host=split_host not in remaining)
    for each in (program, *kernels_of(program)) if target.is_gpu else ():
        _verify_accesses(each, has_own_vectors=expand_shorthand not in remaining)
    for call in program.body if target.is_gpu and not remaining else ():
        if isinstance(call, KernelCall):
            _verify_launch(call, target)


def _gpu_feature(stmt: Stmt) -> str | None:
    if isinstance(stmt, For) and stmt.kind in BINDINGS:
        return f"a loop bound to {stmt.kind}"
    if isinstance(stmt, Alloc) and stmt.buffer.scope in ("shared", "fragment"):
        return f"a {stmt.buffer.scope} buffer"
    if isinstance(stmt, Block) and "library" in stmt.attrs:
        return "a call of a library"
    if isinstance(stmt, Call | AllReduce):
        return getattr(stmt, "name", "all_reduce")
    return _first_operation(stmt, _GPU_OPERATIONS)


def _cpu_feature(stmt: Stmt) -> str | None:
    is_parallel = isinstance(stmt, For) and stmt.kind == PARALLEL
    return "a parallel loop" if is_parallel else _first_operation(stmt, ("thread_slot",))


def _first_operation(stmt: Stmt, names: tuple[str, ...]) -> str | None:
    return next((x.name for expr in own_exprs(stmt) for x in walk(expr) if isinstance(x, Op) and x.name in names), None)


def _verify_library(block: Block, target: Target) -> None:
    try:
        if target.capability not in library_call(block).capabilities:
            refuse(block, f"this kernel cannot run on {target.name}")
    except Mismatch as error:
        refuse(block, f"the library cannot compute these loops: {error}")


def _verify_checks(program: Program, target: Target, is_host: bool) -> None:
    checks = {stmt.argument: stmt for stmt in program.body if isinstance(stmt, Check)}
    for argument in program.inputs + program.outputs:
        needs, check = required_check(program, argument, target.is_gpu), checks.get(argument)
        if check is None and not is_host:
            continue
        if check is None or check.attrs != needs:
            wanted = ", ".join(f"{key}={value!r}" for key, value in needs.items())
            refuse(check or program, f"the kernels need check({argument.name}, {wanted})")
    for stmt in program.body if is_host else ():
        if not isinstance(stmt, Check | KernelCall) and not (isinstance(stmt, Alloc) and stmt.buffer.scope == "global"):
            refuse(stmt, "the host of a lowered program only checks, allocates global memory and launches")


def _verify_accesses(program: Program, has_own_vectors: bool) -> None:
    """Vectors must be aligned, and TMA knows no mask but the bounds of its tensor."""
    masks: dict[Stmt, Expr] = {}
    for stmt, visit in visits(program.body):
        if isinstance(stmt, Block) and stmt.attrs.get("engine") == "tma":
            masks.update([_tma_strays(stmt)])
        if stmt in masks and _somewhere(masks[stmt], visit) is not None:
            refuse(
                stmt, "a copy by TMA must be of an aligned box, masked by the bounds of its tensor, and by nothing else"
            )
        if stmt not in masks and _first_operation(stmt, ("image_patch",)):
            refuse(stmt, "image_patch can only be the whole value of a copy by TMA")
        if isinstance(stmt, Call) and "shape" in stmt.attrs:
            shape = sizes_attr(stmt.attrs, "shape")
            tensor = accesses(stmt.args[len(INTRINSICS[stmt.name].args) - 1])[0].buffer
            if math.prod(shape) != tensor.size or len(shape) != len(sizes_attr(stmt.attrs, "box")):
                refuse(stmt, f"the shape must be that of {tensor.name}, and the box have as many dimensions")
        for node, here in (x for expr in own_exprs(stmt) if has_own_vectors for x in evaluated_nodes(expr, visit)):
            if isinstance(node, Access) and node.lanes > 1:
                case = _somewhere(op("ne", first_lane(node.indices[-1]) % node.lanes, 0), here)
                if (
                    case is not None
                    or VECTOR_BYTES % (node.lanes * node.dtype.itemsize)
                    or node.buffer.scope == "local"
                ):
                    refuse(stmt, f"a vector must be aligned, of up to {VECTOR_BYTES} bytes, and not local{case or ''}")


def _tma_strays(copy: Block) -> tuple[Stmt, Expr]:
    """The statement inside the loops of a TMA copy, and the condition under which TMA would not do the same."""
    try:
        agrees = TmaTransfer.of(copy).agrees
    except (Mismatch, BuildError) as error:
        refuse(copy, str(error))
    return perfect_nest(copy.body)[1][0], op("not", agrees)


def _somewhere(condition: Expr, visit: Visit) -> str | None:
    holds = evaluate(condition, visit.known)
    return None if holds is None else visit.example(holds, condition)


def _verify_launch(call: KernelCall, target: Target) -> None:
    end = 0
    for alloc in sorted(allocations(call.kernel.body, "shared"), key=lambda each: int_attr(each.attrs, "offset")):
        if "offset" not in alloc.attrs or (offset := int_attr(alloc.attrs, "offset")) < end or offset % VECTOR_BYTES:
            refuse(alloc, f"a shared buffer needs an offset that is a multiple of {VECTOR_BYTES}, past the last one")
        end = offset + alloc.buffer.nbytes
    if call.attrs != (shape := launch_shape(call.kernel, target)):
        refuse(call, f"the kernel needs {', '.join(f'{key}={value}' for key, value in shape.items())}")
