"""Prints lowered programs as C or CUDA, and compiles them."""

from dataclasses import replace

from metasched.codegen.c import generate_c
from metasched.codegen.cuda import generate_cuda
from metasched.codegen.growth import work_of
from metasched.codegen.source import Source
from metasched.hardware.target import Target
from metasched.ir.stmt import Program
from metasched.lower import lower


def generate(program: Program, target: Target, label: str = "") -> Source:
    """The source of a scheduled program. A GPU's kernels bear the words of `label`, for profilers to show."""
    lowered = lower(program, target)
    source = generate_cuda(lowered, target, label) if target.is_gpu else generate_c(lowered, target)
    return replace(source, work=work_of(program.body, target)) if source.symbols else source
