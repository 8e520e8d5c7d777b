"""Lets a kernel start while the one before it in its stream is finishing, up to its first use of global memory."""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.stmt import Body, Call
from metasched.ir.trees import all_accesses
from metasched.lower.launch import launch_loops, with_thread_loop

_FIRST_CAPABILITY = 90  # with programmatic dependent launches


def can_overlap(target: Target) -> bool:
    return target.is_gpu and target.capability >= _FIRST_CAPABILITY


def overlap_launches(kernel: Body, target: Target) -> Body:
    if not can_overlap(target):
        return kernel
    threads = launch_loops(kernel)[1]
    in_memory = (
        n for n, stmt in enumerate(threads.body) if any(x.buffer.scope == "global" for x in all_accesses((stmt,)))
    )
    first = next(in_memory, 0)
    body = *threads.body[:first], Call("await_earlier_kernels"), *threads.body[first:]
    return with_thread_loop(kernel, replace(threads, body=body))
