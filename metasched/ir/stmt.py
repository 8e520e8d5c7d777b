"""Statements and programs. A declaration (`Alloc`, `View`, `Let`) holds to the end of the body that it stands in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from metasched.errors import ArgumentError, unknown
from metasched.ir.expr import TRUE, Access, Buffer, Expr, Var, as_int
from metasched.ir.reducer import Reducer

Attr = bool | int | float | str | tuple[int | str, ...]
Attrs = Mapping[str, Attr]

SERIAL, PARALLEL, VECTORIZED, UNROLLED = "serial", "parallel", "vectorized", "unrolled"
BLOCK, VTHREAD, THREAD, WARPGROUP = "blockIdx.x", "vthread.x", "threadIdx.x", "warpgroup"
THREAD_ROW = "threadIdx.y"
BLOCKS, THREADS = ("blockIdx.z", "blockIdx.y", BLOCK), ("threadIdx.z", THREAD_ROW, THREAD)  # the fastest is last
BINDINGS = (*BLOCKS, VTHREAD, *THREADS, WARPGROUP)


@dataclass(frozen=True, eq=False)
class For:
    var: Var
    extent: Expr
    body: Body
    kind: str = SERIAL
    attrs: Attrs = field(default_factory=dict)
    DECLARES = ("var",)

    @property
    def count(self) -> int:
        """The extent, which must be a constant."""
        return as_int(self.extent)


@dataclass(frozen=True, eq=False)
class While:
    condition: Expr
    body: Body


@dataclass(frozen=True, eq=False)
class If:
    condition: Expr
    body: Body
    orelse: Body = ()


@dataclass(frozen=True, eq=False)
class Block:
    """The work of one stage, done where `predicate` holds. Attributes say how to lower it, not what it computes."""

    name: str = field(compare=False)
    body: Body
    attrs: Attrs = field(default_factory=dict)
    predicate: Expr = TRUE


@dataclass(frozen=True, eq=False)
class Init:
    """Opens a block, and runs only in the first step of its reduction: when all of `counters` are zero."""

    counters: tuple[Expr, ...]
    body: Body


@dataclass(frozen=True, eq=False)
class Store:
    target: Access
    value: Expr


@dataclass(frozen=True, eq=False)
class Let:
    var: Var
    value: Expr
    DECLARES = ("var",)


@dataclass(frozen=True, eq=False)
class Alloc:
    buffer: Buffer
    attrs: Attrs = field(default_factory=dict)
    DECLARES = ("buffer",)


@dataclass(frozen=True, eq=False)
class View:
    """Names a region of a buffer, which starts at `corner` and extends along its dimensions `dims`."""

    buffer: Buffer
    corner: Access
    dims: tuple[int, ...]
    DECLARES = ("buffer",)


@dataclass(frozen=True, eq=False)
class AllReduce:
    """Combines `targets` across the threads that differ only in `over`. Each of them gets the results."""

    targets: tuple[Access, ...]
    over: Var
    reducer: Reducer


@dataclass(frozen=True, eq=False)
class Call:
    """A hardware instruction of `INTRINSICS`. `attrs` are its compile-time operands."""

    name: str
    args: tuple[Expr, ...] = ()
    attrs: Attrs = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Check:
    """What the host requires of an argument, besides its shape and dtype."""

    argument: Buffer
    attrs: Attrs


@dataclass(frozen=True, eq=False)
class KernelCall:
    """The host's launch of a kernel, with a buffer for each of its inputs and then each of its outputs."""

    kernel: Program
    arguments: tuple[Buffer, ...]
    attrs: Attrs = field(default_factory=dict)


Stmt = For | While | If | Block | Init | Store | Let | Alloc | View | AllReduce | Call | Check | KernelCall
Body = tuple[Stmt, ...]


class _Printable:
    def __str__(self) -> str:
        from metasched.ir.printer import print_programs

        assert isinstance(self, Program | Module)
        return print_programs(self.programs if isinstance(self, Module) else [self])


@dataclass(frozen=True, eq=False, repr=False)
class Program(_Printable):
    """A loop program. Each statement of its body declares something or is one kernel."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Body
    attrs: Attrs = field(default_factory=dict)
    name: str = field(default="main", compare=False)
    DECLARES = ("inputs", "outputs")

    def __repr__(self) -> str:
        return f"<Program {self.name}>"


@dataclass(frozen=True, eq=False)
class Module(_Printable):
    """Several programs, each of which can be called. `module[name]` is one of them."""

    programs: tuple[Program, ...]

    def __iter__(self) -> Iterator[Program]:
        return iter(self.programs)

    def __getitem__(self, name: str) -> Program:
        for program in self.programs:
            if program.name == name:
                return program
        raise ArgumentError(unknown("function", name, (program.name for program in self.programs)))


def int_attr(attrs: Attrs, key: str, default: int = 0) -> int:
    value = attrs.get(key, default)
    assert isinstance(value, int), (key, value)
    return value


def sizes_attr(attrs: Attrs, key: str) -> tuple[int, ...]:
    value = attrs.get(key, ())
    assert isinstance(value, tuple), (key, value)
    return tuple(size if isinstance(size, int) else int(size) for size in value)


def without(attrs: Attrs, *keys: str) -> Attrs:
    return {key: value for key, value in attrs.items() if key not in keys}
