"""Prints lowered programs as C or CUDA, and compiles them."""

from metasched.codegen.c import generate_c
from metasched.codegen.cuda import generate_cuda
from metasched.codegen.source import Source
from metasched.ir.stmt import Program
from metasched.lower import lower
from metasched.target import Target


def generate(program: Program, target: Target) -> Source:
    """The source of a scheduled program."""
    return (generate_cuda if target.is_gpu else generate_c)(lower(program, target), target)
