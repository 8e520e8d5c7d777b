"""Runs a kernel of one block again at the start of each block of the kernel that reads its results.

Those stay in shared memory. It spares a launch and a trip through global memory, as for the norm before a GEMV.
"""

from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.target import WARP, Target
from metasched.ir.expr import ZERO, Buffer, Const, op
from metasched.ir.stmt import Alloc, Block, Body, Call, If, KernelCall, Program, Stmt
from metasched.ir.trees import is_barrier, replace_buffers, statements, substitute_body, touches, transform
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.vendor.loops import library_block


def join_prologues(program: Program, target: Target) -> Program:
    host = list(program.body)
    while call := next((x for x in host if isinstance(x, KernelCall) and _is_prologue(x.kernel)), None):
        reader = _reader_of(call, host)
        host[host.index(reader)] = _joined(call, reader)
        host = [x for x in host if x is not call and not (isinstance(x, Alloc) and x.buffer in _written(call))]
    return replace(program, body=tuple(host))


def _is_prologue(kernel: Program) -> bool:
    return not library_block(kernel) and bool(launch_loops(kernel.body)[0].attrs.get("prologue"))


def _written(call: KernelCall) -> tuple[Buffer, ...]:
    return call.arguments[len(call.kernel.inputs) :]


def _reader_of(call: KernelCall, host: list[Stmt]) -> KernelCall:
    calls, results = [x for x in host if isinstance(x, KernelCall)], set(_written(call))
    readers = [x for x in calls if x is not call and results.intersection(x.arguments)]
    scratch = {x.buffer for x in host if isinstance(x, Alloc)}
    if len(readers) != 1 or not results <= scratch or calls.index(readers[0]) < calls.index(call):
        raise BuildError("the results of a prologue must be scratch memory, which just one later kernel reads")
    until = calls[calls.index(call) + 1 : calls.index(readers[0]) + 1]
    if library_block(readers[0].kernel) or any(set(call.arguments).intersection(_written(x)) for x in until):
        raise BuildError("a prologue needs a generated kernel, and no writes to its arrays until that has ended")
    return readers[0]


def _joined(prologue: KernelCall, reader: KernelCall) -> KernelCall:
    given = dict.fromkeys(x for call in (reader, prologue) for x in call.arguments)
    own = {x: replace(x.reshaped(x.shape), scope="shared" if x in _written(prologue) else "global") for x in given}
    first, second = (_with_buffers(call, own) for call in (prologue, reader))
    results, threads = [own[x] for x in _written(prologue)], launch_loops(second)[1]
    if any(isinstance(x, Call) and x.name.startswith("tma") and touches(x, results) for x in statements(second)):
        raise BuildError("TMA cannot load the results of a prologue")
    body = *map(Alloc, results), _on_first_threads(first, second), Call("barrier"), *threads.body
    inputs, outputs = [x for x in given if own[x].scope == "global" and x not in _written(reader)], _written(reader)
    kernel = replace(
        reader.kernel,
        inputs=tuple(own[x] for x in inputs),
        outputs=tuple(own[x] for x in outputs),
        body=with_thread_loop(second, replace(threads, body=body)),
    )
    return replace(reader, kernel=kernel, arguments=(*inputs, *outputs))


def _with_buffers(call: KernelCall, own: dict[Buffer, Buffer]) -> Body:
    parameters = zip(call.kernel.inputs + call.kernel.outputs, call.arguments)
    return replace_buffers(call.kernel.body, {x: own[given] for x, given in parameters}, lambda access: access.indices)


def _on_first_threads(prologue: Body, reader: Body) -> Stmt:
    (block, threads), host = launch_loops(prologue), launch_loops(reader)[1]
    if block.extent != Const(1) or threads.count > host.count or threads.count % WARP:
        raise BuildError("a prologue must be one block of whole warps, and of no more threads than its reader has")
    body = substitute_body(threads.body, {block.var: ZERO, threads.var: host.var})
    if threads.count < host.count:
        among = Call("consumer_barrier", (), {"threads": threads.count})
        body = (If(op("lt", host.var, threads.count), transform(body, lambda x: (among,) if is_barrier(x) else None)),)
    return Block("prologue", body)
