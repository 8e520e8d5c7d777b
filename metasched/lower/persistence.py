"""Turns a persistent block loop into a grid that fits the GPU, and a loop over each block's tiles.

So it does with a block loop whose extent comes from memory, since the host does not wait to learn that.
"""

from dataclasses import replace

from metasched.hardware.resources import dealt_place
from metasched.hardware.target import Target
from metasched.ir.expr import Expr, Var, accesses, as_expr
from metasched.ir.extent import at_most, smaller
from metasched.ir.loads import most_of
from metasched.ir.stmt import Body, Call, For, Let, int_attr
from metasched.ir.trees import transform, written
from metasched.lower.launch import launch_loops
from metasched.lower.pipelines import fills_shared


def expand_persistence(kernel: Body, target: Target) -> Body:
    tiles, threads = launch_loops(kernel)
    room, cluster = int_attr(tiles.attrs, "blocks_per_sm") * target.cores, int_attr(tiles.attrs, "cluster", 1)
    most, is_loaded = most_of(tiles.extent), bool(accesses(tiles.extent))
    grid = max(room // cluster, 1) * cluster if room else most
    if not is_loaded and (not room or at_most(most, grid)):
        return kernel
    count = tiles.extent if is_loaded else most
    block, turn = Var("block"), Var("turn")

    def place(in_turn: Expr) -> Expr:
        return dealt_place(block, in_turn, grid, cluster) if tiles.attrs.get("longest_first") else block

    turns = (as_expr(count + grid - 1) - place(as_expr(count // grid))) // grid
    # Fills have barriers of their own. What threads write to shared memory may still be read for the last tile.
    others = transform(threads.body, lambda stmt: () if fills_shared(stmt) else None)
    wait = [Call("barrier")] if any(buffer.scope == "shared" for buffer in written(others)) else []
    own_tiles = For(
        turn, turns, (Let(tiles.var, turn * grid + place(turn)), *threads.body, *wait), attrs={"rolled": True}
    )
    blocks = as_expr(smaller(most, grid))
    return (replace(tiles, var=block, extent=blocks, body=(replace(threads, body=(own_tiles,)),)),)
