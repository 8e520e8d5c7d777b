"""Finds the tiles that all blocks of a cluster load alike, so that they can share the work."""

from dataclasses import replace

from metasched.errors import BuildError
from metasched.hardware.atoms import SWIZZLE_ROWS
from metasched.hardware.target import MAX_CLUSTER, Target
from metasched.ir.dtype import INDEX
from metasched.ir.expr import Var, substitute, variables
from metasched.ir.loads import most_of
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify, simplify_body
from metasched.ir.stmt import WARPGROUP, Block, Body, Let, Stmt, int_attr
from metasched.ir.trees import all_exprs, statements, substitute_body, transform
from metasched.lower.launch import launch_loops
from metasched.lower.pipelines import fills_shared
from metasched.lower.tma import transfer


def mark_multicasts(kernel: Body, target: Target) -> Body:
    blocks, groups = launch_loops(kernel)
    if (size := int_attr(blocks.attrs, "cluster", 1)) == 1:
        return kernel
    count = most_of(blocks.extent)
    if size > MAX_CLUSTER or count % size or groups.kind != WARPGROUP:
        raise BuildError(f"a cluster has up to {MAX_CLUSTER} blocks, which use wgmma, and divides the {count:,} in all")
    cluster, rank = Var("cluster"), Var("rank")
    ranges = Ranges.of_extents({cluster: count // size, rank: size})
    differing, by_rank = {rank}, {blocks.var: cluster * size + rank}
    for let in (stmt for stmt in statements(kernel) if isinstance(stmt, Let)):
        if let.var.dtype is not INDEX or differing.intersection(
            variables(simplify(substitute(let.value, by_rank), ranges))
        ):
            differing.add(let.var)

    def change(stmt: Stmt) -> Body | None:
        if not (isinstance(stmt, Block) and fills_shared(stmt) and stmt.attrs.get("engine") == "tma"):
            return None
        used = variables(*all_exprs(simplify_body(substitute_body(stmt.body, by_rank), ranges)))
        is_shared = differing.isdisjoint(used) and transfer(stmt).rows % (size * SWIZZLE_ROWS) == 0
        return (replace(stmt, attrs={**stmt.attrs, "multicast": size}),) if is_shared else None

    return transform(kernel, change)
