"""Printing, parsing, comparing and verifying, for definitions and for programs at any step of lowering."""

from dataclasses import replace

from metasched.compute.tensor import check_definition
from metasched.compute.text import Graph, is_workload, parse_workload, print_workload
from metasched.compute.workload import Workload, check_workload
from metasched.errors import ArgumentError, TargetError
from metasched.hardware.target import Target, resolve_target
from metasched.ir.equal import difference
from metasched.ir.expr_parser import fail
from metasched.ir.parser import functions_in, parse_programs
from metasched.ir.stmt import Module, Program, int_attr
from metasched.ir.verify import refuse, verify_program
from metasched.lower.verify import verify_for

Tree = Workload | Program | Module


def parse(text: str) -> Tree:
    """The definition, program or module that `text` describes. Raises `ParseError`, with the line and column."""
    functions = functions_in(text)
    if not any(map(is_workload, functions)):
        return parse_programs(functions)
    return parse_workload(functions[0]) if len(functions) == 1 else fail(functions[1], "a workload stands alone")


def unparse(tree: Tree) -> str:
    """The text that `parse` reads. For a program or a module, it is also its `str`."""
    return print_workload(tree) if isinstance(tree, Workload) else str(_checked(tree))


def structural_equal(left: Tree, right: Tree) -> bool:
    """Whether the two differ in nothing but names."""
    return first_difference(left, right) is None


def first_difference(left: Tree, right: Tree) -> str | None:
    """The path to the first place where the two differ, and how; None if they are structurally equal."""
    trees = (
        Graph(x.inputs, x.stages, x.outputs, "+".join(x.math), x.updates) if isinstance(x, Workload) else x
        for x in map(_checked, (left, right))
    )
    root = type(left).__name__.lower()
    if type(left) is not type(right):
        return f"{root}: {type(left).__name__} is not {type(right).__name__}"
    return difference(next(trees), next(trees), root)


def verify(tree: Tree, target: str | Target | None = None) -> None:
    """Raises `ProgramError` if a program is malformed, or could not be right on `target` or the one that it names."""
    if isinstance(tree := _checked(tree), Workload):
        for stage in tree.stages:
            check_definition(stage, stage.buffer.name)
        return
    for program in tree if isinstance(tree, Module) else [tree]:
        verify_program(program)
        if target is not None or "target" in program.attrs:
            verify_for(program, target_of(program, target))


def target_of(program: Program, asked: str | Target | None) -> Target:
    """Lowering fixes the architecture and the number of cores, so a program that has begun it keeps them."""
    named = program.attrs.get("target", "auto")
    try:
        target = resolve_target(str(named) if asked is None else asked)
    except TargetError as error:
        if asked is not None:
            raise
        refuse(program, str(error))
    if "after" in program.attrs and (named != target.name or "cores" not in program.attrs):
        refuse(program, f"a lowered program runs only on the target and the cores that it names, not on {target.name}")
    return replace(target, cores=int_attr(program.attrs, "cores", target.cores))


def _checked(tree: Tree) -> Tree:
    if isinstance(tree, Workload):
        check_workload(tree)
    if not isinstance(tree, Tree):
        hint = "; use its program()" if hasattr(tree, "program") else ""
        raise ArgumentError(f"expected a Workload, a Program or a Module, not a {type(tree).__name__}{hint}")
    return tree
