"""Finds the barriers and reductions across threads that only some threads of a block might reach."""

from collections import defaultdict

from metasched.ir.expr import Access, Buffer, Expr, Var, walk
from metasched.ir.stmt import THREADS, AllReduce, Block, Body, For, If, Init, Let, Stmt, Store, View, While
from metasched.ir.trees import is_barrier, own_exprs

_Threads = frozenset[Var]  # the variables of the thread loops that something depends on
_Contents = dict[Buffer, _Threads]  # of local buffers
_NONE = _Threads()


def divergent(body: Body, follows_locals: bool) -> dict[Stmt, _Threads]:
    """Each such statement, with the threads' numbers that decide whether it runs."""
    flow, before = _Flow(follows_locals), None
    while flow.carried != before:
        before = dict(flow.carried)
        flow.body(body, {}, _NONE)
    return flow.found


class _Flow:
    def __init__(self, follows_locals: bool) -> None:
        self.follows_locals = follows_locals
        self.names: dict[Var | Buffer, _Threads] = {}  # the value of each variable, and the place of each view
        self.owners: dict[Buffer, Buffer] = {}  # whose memory each view is
        self.carried: dict[Stmt, _Contents] = {}  # from one iteration of a loop to the next
        self.found: dict[Stmt, _Threads] = {}

    def body(self, body: Body, contents: _Contents, control: _Threads) -> _Contents:
        for stmt in body:
            if control and (isinstance(stmt, AllReduce) or is_barrier(stmt)):
                self.found[stmt] = control
            contents = self.stmt(stmt, contents, control)
        return contents

    def stmt(self, stmt: Stmt, contents: _Contents, control: _Threads) -> _Contents:
        if isinstance(stmt, For | While):
            contents = _joined(contents, self.carried.get(stmt, {}))
        own = self.threads_of(own_exprs(stmt), contents)
        match stmt:
            case For() | While():
                if isinstance(stmt, For) and stmt.kind in THREADS:
                    self.names[stmt.var] = _Threads([stmt.var])
                self.carried[stmt] = contents = _joined(contents, self.body(stmt.body, contents, control | own))
            case If() | Block() | Init():
                branches = stmt.body, stmt.orelse if isinstance(stmt, If) else ()
                contents = _joined(*(self.body(branch, contents, control | own) for branch in branches))
            case Let():
                self.names[stmt.var] = own
            case View():
                self.names[stmt.buffer] = self.place_of(stmt.corner, contents)
                self.owners[stmt.buffer] = self.owner(stmt.corner)
            case Store():
                contents = self.stored(stmt.target, control | self.threads_of((stmt.value,), contents), contents)
            case AllReduce():
                for target in stmt.targets:
                    contents = self.stored(target, own - {stmt.over}, contents)
        return contents

    def stored(self, target: Access, threads: _Threads, contents: _Contents) -> _Contents:
        if (buffer := self.owner(target)).scope != "local" or not self.follows_locals:
            return contents
        others = contents.get(buffer, _NONE) if buffer.size > 1 else _NONE  # elements are not told apart
        return {**contents, buffer: threads | others | self.place_of(target, contents)}

    def place_of(self, access: Access, contents: _Contents) -> _Threads:
        return self.names.get(access.buffer, _NONE) | self.threads_of(access.indices, contents)

    def threads_of(self, exprs: tuple[Expr, ...], contents: _Contents) -> _Threads:
        threads = _NONE
        for node in (node for expr in exprs for node in walk(expr)):
            if isinstance(node, Var):
                threads |= self.names.get(node, _NONE)
            elif isinstance(node, Access):
                threads |= self.names.get(node.buffer, _NONE) | contents.get(self.owner(node), _NONE)
        return threads

    def owner(self, access: Access) -> Buffer:
        return self.owners.get(access.buffer, access.buffer)


def _joined(*branches: _Contents) -> _Contents:
    contents = defaultdict[Buffer, _Threads](_Threads)
    for buffer, threads in (pair for branch in branches for pair in branch.items()):
        contents[buffer] |= threads
    return dict(contents)
