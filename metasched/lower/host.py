"""The host's part of a program: it checks the arguments, allocates scratch memory and launches the kernels."""

from collections.abc import Callable
from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.resources import round_up
from metasched.hardware.target import MAX_BLOCKS, MAX_THREADS, Target
from metasched.ir.expr import Buffer, accesses, variables
from metasched.ir.extent import extent_of
from metasched.ir.stmt import Alloc, Attrs, Block, Body, Check, KernelCall, Let, Program, Stmt, int_attr
from metasched.ir.trees import all_accesses, all_exprs, allocations, kernels_of, replace_buffers, written
from metasched.lower.launch import launch_loops
from metasched.vendor.loops import library_block


def required_check(program: Program, argument: Buffer, is_gpu: bool) -> Attrs:
    """What kernels take for granted of an argument."""
    needs: Attrs = {
        "device": "cuda" if is_gpu else "cpu",
        "alignment": VECTOR_BYTES if is_gpu else argument.dtype.itemsize,
    }
    return {**needs, "exclusive": True} if argument in program.outputs else needs


def split_host(program: Program, target: Target) -> Program:
    """Makes a function of each kernel, and leaves the host to launch them."""
    checked, arguments = {s.argument for s in program.body if isinstance(s, Check)}, program.inputs + program.outputs
    host: list[Stmt] = [Check(x, required_check(program, x, target.is_gpu)) for x in arguments if x not in checked]
    visible, constants, rest = list(arguments), list[Let](), program.body
    while rest:
        stmt, rest = rest[0], rest[1:]
        if isinstance(stmt, Let) and not accesses(stmt.value):
            constants.append(stmt)
        elif isinstance(stmt, Alloc):
            # Whatever its scope, it outlives a kernel, and only global memory does.
            visible.append(scratch := replace(stmt.buffer.reshaped(stmt.buffer.shape), scope="global"))
            host.append(Alloc(scratch))
            rest = _renamed(rest, {stmt.buffer: scratch})
        elif isinstance(stmt, Check | KernelCall):
            host.append(stmt)
        else:
            if isinstance(stmt, Let):  # the host reads no memory, so all that may use the value is one kernel
                if any(isinstance(later, Check | KernelCall) for later in rest):
                    raise BuildError(f"{stmt.var.name} is read from memory, which a function that launches cannot do")
                stmt, rest = Block("kernel", (stmt, *rest)), ()
            host.append(
                _outlined(
                    _with_constants(stmt, constants), visible, f"kernel_{sum(isinstance(x, KernelCall) for x in host)}"
                )
            )
    return map_kernels(replace(program, body=tuple(host)), _with_private_allocs)


def size_launches(program: Program, target: Target) -> Program:
    """Gives each GPU launch its shape."""

    def sized(stmt: Stmt) -> Stmt:
        return replace(stmt, attrs=launch_shape(stmt.kernel, target)) if isinstance(stmt, KernelCall) else stmt

    return replace(program, body=tuple(map(sized, program.body))) if target.is_gpu else program


def launch_shape(kernel: Program, target: Target) -> Attrs:
    if library_block(kernel):
        return {}
    blocks, threads = launch_loops(kernel.body)
    ends = (int_attr(alloc.attrs, "offset") + alloc.buffer.nbytes for alloc in allocations(kernel.body, "shared"))
    shape = {
        "blocks": extent_of(blocks.extent),
        "threads": threads.count,
        "shared_bytes": round_up(max(ends, default=0), VECTOR_BYTES),
    }
    for (key, value), limit in zip(shape.items(), (MAX_BLOCKS, MAX_THREADS, target.shared_bytes)):
        if value > limit:
            raise BuildError(f"{kernel.name} needs {key}={value:,}, and the limit of {target.name} is {limit:,}")
    return shape


def map_kernels(program: Program, change: Callable[[Program], Program]) -> Program:
    """Those that stand for the call of a library stay as they are."""
    changed = {kernel: kernel if library_block(kernel) else change(kernel) for kernel in kernels_of(program)}
    body = (replace(s, kernel=changed[s.kernel]) if isinstance(s, KernelCall) else s for s in program.body)
    return replace(program, body=tuple(body))


def _with_constants(stmt: Stmt, constants: list[Let]) -> Body:
    """A kernel, after those of the host's constants that it needs."""
    body, needed = [stmt], set(variables(*all_exprs((stmt,))))
    for constant in reversed(constants):
        if constant.var in needed:
            body.append(constant)
            needed.update(variables(constant.value))
    return tuple(reversed(body))


def _outlined(body: Body, visible: list[Buffer], name: str) -> KernelCall:
    used, changed = {access.buffer for access in all_accesses(body)}, written(body)
    inputs, outputs = [b for b in visible if b in used - changed], [b for b in visible if b in changed]
    own = {buffer: buffer.reshaped(buffer.shape) for buffer in inputs + outputs}
    kernel = Program(tuple(own[b] for b in inputs), tuple(own[b] for b in outputs), _renamed(body, own), name=name)
    return KernelCall(kernel, tuple(own))


def _with_private_allocs(kernel: Program) -> Program:
    """What a kernel allocates lives for one iteration of the loops around it, so it need not be global."""
    private = {alloc.buffer: replace(alloc.buffer, scope="local") for alloc in allocations(kernel.body, "global")}
    return replace(kernel, body=_renamed(kernel.body, private))


def _renamed(body: Body, buffers: dict[Buffer, Buffer]) -> Body:
    body = replace_buffers(body, buffers, lambda access: access.indices)
    return tuple(
        replace(s, arguments=tuple(buffers.get(b, b) for b in s.arguments)) if isinstance(s, KernelCall) else s
        for s in body
    )
