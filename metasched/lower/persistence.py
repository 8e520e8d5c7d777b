"""Turns a persistent block loop into a grid that fits the GPU, and a loop over each block's tiles."""

from dataclasses import replace

from metasched.ir.expr import Const, Var
from metasched.ir.stmt import Body, For, Let, int_attr
from metasched.lower.launch import launch_loops
from metasched.target import Target


def expand_persistence(kernel: Body, target: Target) -> Body:
    tiles, threads = launch_loops(kernel)
    grid = int_attr(tiles.attrs, "blocks_per_sm") * target.cores
    if not 0 < grid < tiles.count:
        return kernel
    block, turn = Var("block"), Var("turn")
    turns = (Const(tiles.count + grid - 1) - block) // grid
    own_tiles = For(turn, turns, (Let(tiles.var, turn * grid + block), *threads.body), attrs={"rolled": True})
    return (replace(tiles, var=block, extent=Const(grid), body=(replace(threads, body=(own_tiles,)),)),)
