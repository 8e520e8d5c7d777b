"""Finds the loops that a GPU kernel is launched over."""

from dataclasses import replace

from metasched.errors import BuildError
from metasched.ir.stmt import BLOCK, THREAD, WARPGROUP, Body, For


def launch_loops(kernel: Body) -> tuple[For, For]:
    """The block loop, and the thread or warpgroup loop that is all of its body."""
    match kernel:
        case (For(body=(For() as inner,)) as outer,) if outer.kind == BLOCK and inner.kind in (THREAD, WARPGROUP):
            return outer, inner
    raise BuildError(f"a GPU kernel must be a loop bound to {BLOCK} around one bound to {THREAD} or {WARPGROUP}")


def with_thread_loop(kernel: Body, threads: For) -> Body:
    return (replace(launch_loops(kernel)[0], body=(threads,)),)
