"""Checks what every program must satisfy, on any target and after any pass."""

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from metasched.errors import ProgramError
from metasched.ir.divergence import divergent
from metasched.ir.dtype import BOOL, INDEX, DType
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, Var, first_lane, variables, walk
from metasched.ir.extent import is_fixed
from metasched.ir.intrinsics import INTRINSICS
from metasched.ir.parser import POSITIONS
from metasched.ir.printer import print_expr, print_head
from metasched.ir.sampling import Visit, evaluated_nodes, visits
from metasched.ir.signatures import MAX_LANES, type_fault, type_name
from metasched.ir.stmt import (
    BINDINGS,
    BLOCKS,
    PARALLEL,
    SERIAL,
    THREADS,
    VECTORIZED,
    WARPGROUP,
    Alloc,
    AllReduce,
    Attr,
    Attrs,
    Block,
    Body,
    Call,
    Check,
    For,
    If,
    Init,
    KernelCall,
    Let,
    Program,
    Stmt,
    Store,
    View,
    While,
    sizes_attr,
)
from metasched.ir.trees import kernels_of, own_exprs, written


def _at_least(least: int) -> tuple[str, Callable[[Attr], bool]]:
    return f"an integer from {least} to 2**31", lambda value: isinstance(value, int) and least <= value < 2**31


def _among(*choices: Attr) -> tuple[str, Callable[[Attr], bool]]:
    return " or ".join(map(repr, choices)), lambda value: value in choices and type(value) is type(choices[0])


def _each_at_least(least: int) -> Callable[[Attr], bool]:
    return lambda value: isinstance(value, tuple) and all(isinstance(each, int) and each >= least for each in value)


_SIZES = "a tuple of positive integers", _each_at_least(1)
# The attributes that lowering reads. Any other is carried along, and never reaches generated code.
_ATTRIBUTES = {
    **dict.fromkeys(("vector_width", "pipeline", "blocks_per_sm", "blocks", "threads", "cores"), _at_least(1)),
    **dict.fromkeys(("alignment", "n", "count", "keep", "total"), _at_least(1)),
    **dict.fromkeys(("unroll_limit", "offset", "shared_bytes", "pending"), _at_least(0)),
    **dict.fromkeys(("bfloat16", "transpose_a", "transpose_b", "specialize", "exclusive"), _among(True, False)),
    **dict.fromkeys(("cached", "reduces"), _among(True, False)),
    **dict.fromkeys(("transpose", "compensated", "fast_math", "signed_a", "signed_b"), _among(True, False)),
    **dict.fromkeys(("shape", "box"), _SIZES),
    **dict.fromkeys(("target", "after"), ("a string", lambda value: isinstance(value, str))),
    "e5m2": _among(1, 2, 3),
    "swizzle": _among(32, 64, 128),
    "bytes": _among(4, 8, 16),
    "engine": _among("tma", "threads", "stream", "staged"),
    "atom": _among("wgmma", "wgmma_int8", "wgmma_fp8", "mma", "mma_int8", "mma_tf32", "mma_3xtf32", "mma_float64"),
    "device": _among("cpu", "cuda"),
}
# These are read only on a loop, and those below only beside an engine or by an instruction.
_LOOP_ATTRIBUTES = {
    **dict.fromkeys(("cluster", "teams"), _at_least(1)),
    **dict.fromkeys(("lag", "ping_pong", "longest_first", "prologue"), _among(True, False)),
}
_COPY_ATTRIBUTES = {
    **dict.fromkeys(("width", "channels", "parts", "page"), _at_least(1)),
    **dict.fromkeys(("joined", "pixels", "stride", "taps"), _SIZES),
    "spare_rows": _among(True, False),
    "multicast": _among(*range(1, 9)),
    **dict.fromkeys(("start", "dilation"), ("a tuple of integers", _each_at_least(-(2**31)))),
}


def refuse(place: Stmt | Program, message: str) -> NoReturn:
    head = f"def {place.name}" if isinstance(place, Program) else print_head(place)
    raise ProgramError(f"{POSITIONS[place] + ': ' if place in POSITIONS else ''}{message}, in `{head:.120}`")


def verify_program(program: Program) -> None:
    """Raises `ProgramError`. It finds most accesses that are out of bounds, but cannot prove that there are none."""
    for each in program, *kernels_of(program):
        _Verifier(each).run()
        # Once an all_reduce has become shuffles, nothing shows that its result is the same in every thread.
        for stmt, threads in divergent(each.body, follows_locals="after" not in program.attrs).items():
            refuse(stmt, f"all threads must get here, but that depends on {min(var.name for var in threads)}")
        _check_accesses(each.body)


def _check_accesses(body: Body) -> None:
    for stmt, visit in visits(body):
        if isinstance(stmt, View):
            extents = dict(zip(stmt.dims, stmt.buffer.shape))
            _check_bounds(stmt, stmt.corner, [extents.get(dim, 1) for dim in range(len(stmt.corner.indices))], visit)
        for node, here in (pair for expr in own_exprs(stmt) for pair in evaluated_nodes(expr, visit)):
            if isinstance(node, Access):
                _check_bounds(stmt, node, [index.lanes for index in node.indices], here)
            elif isinstance(node, Op) and node.name == "lane":
                lane = evaluate(node.args[1], here.known)
                case = None if lane is None else here.example((lane < 0) | (lane >= node.args[0].lanes), node.args[1])
                if case is not None:
                    refuse(stmt, f"the vector has no such lane{case}")


def _check_bounds(stmt: Stmt, access: Access, lengths: Sequence[int], visit: Visit) -> None:
    for index, length, size in zip(access.indices, lengths, access.buffer.shape):
        first = evaluate(first_lane(index), visit.known)
        end = size if is_fixed(size) else math.inf
        if first is not None and (case := visit.example((first < 0) | (first + length > end), index)) is not None:
            refuse(stmt, f"{print_expr(access):.120} is outside the shape {list(access.buffer.shape)}{case}")


class _Verifier:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.visible: set[Var | Buffer] = set()
        self.owners: dict[Buffer, Buffer] = {}  # whose memory each view is
        self.private_to: dict[Buffer, set[str]] = {}  # the thread loops around each allocation

    def run(self) -> None:
        program, parameters = self.program, self.program.inputs + self.program.outputs
        self.attrs(program, program.attrs)
        for parameter in parameters:
            self.declare(program, parameter)
        self.body(program.body, ())

    def body(self, body: Body, around: tuple[Stmt, ...]) -> None:
        declared = []
        for position, stmt in enumerate(body):
            for node in (node for expr in own_exprs(stmt) for node in walk(expr)):
                if fault := type_fault(node):
                    refuse(stmt, fault)
                if isinstance(node, Var | Access):
                    self.is_declared(stmt, node if isinstance(node, Var) else node.buffer)
            self.attrs(stmt, getattr(stmt, "attrs", {}))
            self.placement(stmt, around, body[:position] if isinstance(stmt, Init) else ())
            self.stmt(stmt, around)
            if isinstance(stmt, Let | Alloc | View):
                declared.append(self.declare(stmt, stmt.var if isinstance(stmt, Let) else stmt.buffer))
        self.visible.difference_update(declared)

    def placement(self, stmt: Stmt, around: tuple[Stmt, ...], before: Body) -> None:
        kinds = [outer.kind for outer in around if isinstance(outer, For)]
        if isinstance(stmt, Check | KernelCall) and around:
            refuse(stmt, "the host's statements stand at the top of a function")
        if isinstance(stmt, Alloc):
            self.private_to[stmt.buffer] = {kind for kind in kinds if kind in THREADS}
            if stmt.buffer.scope in ("shared", "fragment") and not around:
                refuse(stmt, f"a {stmt.buffer.scope} buffer belongs to a block, so allocate it inside the kernel")
        if isinstance(stmt, Init) and not (around and isinstance(around[-1], Block)):
            refuse(stmt, "init stands directly inside a stage")
        if isinstance(stmt, Init) and not all(isinstance(other, Let | Alloc | View) for other in before):
            refuse(stmt, "only declarations may come before init")
        if VECTORIZED in kinds and not isinstance(stmt, Store | Let | If | Block | Init | View | Alloc):
            refuse(stmt, "a vectorized loop must be innermost, and hold no instructions")
        if isinstance(stmt, For) and stmt.kind in BINDINGS and stmt.kind in kinds:
            refuse(stmt, f"a loop around this one is already bound to {stmt.kind}")

    def stmt(self, stmt: Stmt, around: tuple[Stmt, ...]) -> None:
        inside = (*around, stmt)
        match stmt:
            case For():
                self.expect(stmt, [stmt.extent], INDEX)
                most = MAX_LANES if stmt.kind == VECTORIZED else 2**63
                is_given = not isinstance(stmt.extent, Const) and not variables(stmt.extent)  # by sizes or by loads
                is_free = stmt.kind == SERIAL or (stmt.kind in (*BLOCKS, PARALLEL) and is_given)
                if not is_free and not (isinstance(stmt.extent, Const) and 0 < stmt.count <= most):
                    refuse(stmt, f"only a serial loop can have an extent that is not a constant from 1 to {most:,}")
                self.declare(stmt, stmt.var)
                self.body(stmt.body, inside)
                self.visible.remove(stmt.var)
            case If() | While() | Block() | Init():
                self.expect(stmt, own_exprs(stmt), INDEX if isinstance(stmt, Init) else BOOL)
                self.body(stmt.body, inside)
                self.body(stmt.orelse if isinstance(stmt, If) else (), inside)
            case Let():
                self.expect(stmt, [stmt.value], stmt.var.dtype, stmt.var.lanes)
                if stmt.var.dtype is DType.POINTER:
                    refuse(stmt, "an address can only be given to an instruction")
            case Store():
                self.expect(stmt, [stmt.value], stmt.target.dtype, stmt.target.lanes)
            case View():
                self.owners[stmt.buffer] = self.owners.get(stmt.corner.buffer, stmt.corner.buffer)
            case AllReduce():
                self.all_reduce(stmt, around)
            case Call():
                self.call(stmt)
            case Check() if stmt.argument not in self.program.inputs + self.program.outputs:
                refuse(stmt, "only an argument can be checked")
            case KernelCall():
                self.launch(stmt)
        if isinstance(stmt, Store | AllReduce | Call):
            self.is_writable(stmt, list(written((stmt,))))

    def all_reduce(self, stmt: AllReduce, around: tuple[Stmt, ...]) -> None:
        threads = {loop.kind: loop.var for loop in around if isinstance(loop, For) and loop.kind in THREADS}
        groups = [loop.var for loop in around if isinstance(loop, For) and loop.kind == WARPGROUP]
        if stmt.over not in (*threads.values(), *(groups if stmt.targets[0].buffer.scope == "fragment" else ())):
            refuse(stmt, f"{stmt.over.name} must be the variable of a loop that is bound to threads")
        for target, result in zip(stmt.targets, stmt.reducer.results, strict=True):
            self.expect(stmt, [target], result.dtype)
            is_own = self.private_to.get(self.owners.get(target.buffer, target.buffer)) == threads.keys()
            if target.buffer.scope not in ("local", "fragment") or not is_own:
                refuse(stmt, "all_reduce combines elements of local buffers, allocated inside the thread loops")

    def call(self, call: Call) -> None:
        expected = INTRINSICS[call.name]
        if set(call.attrs) - set(expected.optional) != set(expected.attrs):
            refuse(call, f"{call.name} takes the attributes {list(expected.attrs)}")
        rank = len(shape) if isinstance(shape := call.attrs.get("shape"), tuple) and expected.takes_coordinates else 0
        dtypes = [*expected.args, *[INDEX] * (rank + len(sizes_attr(call.attrs, "pixels")))]
        if len(call.args) != len(dtypes):
            refuse(call, f"{call.name} takes {len(dtypes)} arguments, not {len(call.args)}")
        for arg, dtype in zip(call.args, dtypes):
            self.expect(call, [arg], dtype or call.args[0].children[0].dtype)

    def launch(self, call: KernelCall) -> None:
        kernel, parameters = call.kernel, call.kernel.inputs + call.kernel.outputs
        if len(call.arguments) != len(parameters):
            refuse(call, f"{kernel.name} takes {len(parameters)} buffers, not {len(call.arguments)}")
        for argument, parameter in zip(call.arguments, parameters):
            self.is_declared(call, argument)
            if (argument.dtype, argument.size) != (parameter.dtype, parameter.size) or argument in self.owners:
                refuse(call, f"{argument.name} must be a whole buffer of {parameter.size:,} {parameter.dtype}")
        outputs = call.arguments[len(kernel.inputs) :]
        self.is_writable(call, outputs)
        if any(call.arguments.count(output) > 1 for output in outputs):
            refuse(call, "a buffer that a kernel writes can be only one of its arguments")
        if any(isinstance(stmt, Check | KernelCall) for stmt in kernel.body):
            refuse(call, f"{kernel.name} is a host function, not a kernel")

    def declare(self, stmt: Stmt | Program, thing: Var | Buffer) -> Var | Buffer:
        if thing in self.visible:
            refuse(stmt, f"{thing.name} is declared twice")
        if isinstance(thing, Buffer) and thing.dtype in (INDEX, DType.POINTER):
            refuse(stmt, f"no buffer holds the dtype {thing.dtype}")
        self.visible.add(thing)
        return thing

    def is_declared(self, stmt: Stmt, thing: Var | Buffer) -> None:
        if thing not in self.visible:
            refuse(stmt, f"{thing.name} is not declared here")

    def is_writable(self, stmt: Stmt, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            if (owner := self.owners.get(buffer, buffer)) in self.program.inputs:
                refuse(stmt, f"the input {owner.name} is written; outputs are the parameters after the *")

    def expect(self, stmt: Stmt, exprs: Sequence[Expr], dtype: DType, lanes: int = 1) -> None:
        for expr in exprs:
            if (expr.dtype, expr.lanes) != (dtype, lanes):
                refuse(stmt, f"expected {type_name(Var('', dtype, lanes))}, found {type_name(expr)}")

    def attrs(self, place: Stmt | Program, attrs: Attrs) -> None:
        is_copy = isinstance(place, Call) or "engine" in attrs
        known = _ATTRIBUTES | (_LOOP_ATTRIBUTES if isinstance(place, For) else _COPY_ATTRIBUTES if is_copy else {})
        for key, value in attrs.items():
            if key in known and not known[key][1](value):
                refuse(place, f"{key} must be {known[key][0]}")
