"""Combines values across threads: by shuffles within a warp, and through shared memory between warps."""

import math

from metasched.hardware.resources import shuffle_group
from metasched.hardware.target import Target
from metasched.ir.expr import Buffer, Expr, Var, op, ravel
from metasched.ir.stmt import THREADS, Alloc, AllReduce, Body, Call, For, If, Let, Stmt, Store, While
from metasched.ir.trees import accumulate, loop_nest, perfect_nest, statements, transform


def expand_reductions(kernel: Body, target: Target) -> Body:
    threads = [loop for loop in perfect_nest(kernel)[0] if loop.kind in THREADS]
    loops = (stmt for stmt in statements(threads[-1].body if threads else ()) if isinstance(stmt, For | While))
    repeated = {stmt for loop in loops for stmt in statements(loop.body) if isinstance(stmt, AllReduce)}

    def change(stmt: Stmt) -> Body | None:
        is_own = isinstance(stmt, AllReduce) and stmt.targets[0].buffer.scope != "fragment"  # those go with their atom
        return _expanded(stmt, threads, stmt in repeated) if isinstance(stmt, AllReduce) and is_own else None

    return transform(kernel, change)


def _expanded(stmt: AllReduce, threads: list[For], is_repeated: bool) -> Body:
    position = [loop.var for loop in threads].index(stmt.over)
    extents = [loop.count for loop in threads]
    stride = math.prod(extents[position + 1 :])
    group = shuffle_group(extents[position], stride, math.prod(extents))
    groups = extents[position] // group
    if groups == 1:
        return _butterfly(stmt, group, stride)
    others = [loop for loop in threads if loop.var is not stmt.over]
    team = ravel([loop.var for loop in others], [loop.count for loop in others])
    shape = math.prod(loop.count for loop in others), groups
    posts = [Buffer(f"{target.buffer.name}_groups", shape, target.dtype, "shared") for target in stmt.targets]

    def posted(by: Expr | int) -> list[Expr]:
        return [post.at(team, by) for post in posts]

    publish = tuple(Store(post.at(team, stmt.over // group), target) for post, target in zip(posts, stmt.targets))
    if group % groups == 0:  # each thread takes one group's result, and they shuffle again
        collect = *map(Store, stmt.targets, posted(stmt.over % groups)), *_butterfly(stmt, groups, stride)
    else:
        other = Var("group")
        rest = loop_nest([(other, groups - 1)], accumulate(stmt.reducer, stmt.targets, posted(other + 1)))
        collect = *map(Store, stmt.targets, posted(0)), *rest
    barrier = Call("barrier")
    return (
        *_butterfly(stmt, group, stride),
        *map(Alloc, posts),
        *([barrier] if is_repeated else []),  # somebody may still be reading the last round's
        If(op("eq", stmt.over % group, 0), publish),
        barrier,
        *collect,
    )


def _butterfly(stmt: AllReduce, threads: int, stride: int) -> Body:
    """Afterwards each of `threads` lanes that are `stride` apart, both powers of two, has what all of them had."""
    body: list[Stmt] = []
    for bit in reversed(range(threads.bit_length() - 1)):
        theirs = [Let(Var("theirs", target.dtype), op("shuffle_xor", target, stride << bit)) for target in stmt.targets]
        body += [*theirs, *accumulate(stmt.reducer, stmt.targets, [each.var for each in theirs])]
    return tuple(body)
