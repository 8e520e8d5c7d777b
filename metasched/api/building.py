"""`lower` and `build`: from a schedule or a program, perhaps one that was parsed, to code that can be called."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from metasched.api.text import target_of
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, BuildError, ProgramError, unknown
from metasched.hardware.target import Target, resolve_target
from metasched.ir.parser import MAX_NESTING
from metasched.ir.stmt import Module, Program
from metasched.ir.verify import verify_program
from metasched.lower import lowering_steps, remaining_passes
from metasched.lower.verify import needs_gpu, verify_for
from metasched.runtime.arguments import Signature
from metasched.runtime.function import Function
from metasched.runtime.recipe import Recipe
from metasched.schedule.schedule import Schedule
from metasched.space import sketches
from metasched.space.fallback import fallback

Buildable = Workload | Schedule | Program | Module
_FRAMES_PER_LEVEL = 16


def lowered(what: Buildable, target: str | Target | None = None, *, until: str | None = None) -> Program:
    """The kernels of a program, and a host function that checks arguments and launches them.

    With `until`, lowering stops after the pass of that name.
    """
    with _deep_stack():
        return _lowered(*_prepared(what, target), until)


def build(what: Buildable, target: str | Target | None = None) -> Function:
    """Compiles a schedule or a program as it stands, or a workload with the plainest schedule. Nothing is tuned.

    The target is the one that the program names, or else that which its loops call for.
    """
    with _deep_stack():
        program, hardware = _prepared(what, target)
        binary = compile_source(generate(_lowered(program, hardware), hardware))
    if isinstance(what, Program | Module):
        return Function(Signature(program.inputs, program.outputs, updates_outputs=True), hardware, binary)
    workload = what if isinstance(what, Workload) else what.workload
    function = Function(Signature.of(workload), hardware, binary)
    function._recipe = Recipe(workload, partial(build, target=hardware))
    return function


@contextmanager
def _deep_stack() -> Iterator[None]:
    """Passes take several frames for each level of a tree, so the deepest text needs more than Python's default."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _FRAMES_PER_LEVEL * MAX_NESTING))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def _prepared(what: Buildable, asked: str | Target | None) -> tuple[Program, Target]:
    if isinstance(what, Module):
        names = ", ".join(program.name for program in what)
        raise ArgumentError(
            f"the module has the functions {names}; choose one, as in module[{what.programs[0].name!r}]"
        )
    if isinstance(what, Workload):
        asked = resolve_target(asked or "auto")
        what = _plainest(what, asked)
    if not isinstance(what, Schedule | Program):
        hint = "; read text with ms.parse" if isinstance(what, str) else ""
        raise ArgumentError(f"expected a Workload, a Schedule or a Program, not a {type(what).__name__}{hint}")
    program = what.program() if isinstance(what, Schedule) else what
    verify_program(program)
    if asked is None and "target" not in program.attrs:
        asked = "cuda" if needs_gpu(program) else "cpu"
    target = target_of(program, asked)
    if isinstance(what, Schedule):
        what.plan(target)
    verify_for(program, target)
    return program, target


def _plainest(workload: Workload, target: Target) -> Schedule:
    sketch = sketches(workload, target, [fallback])[0]
    # The last candidates are the widest vectors, the largest blocks and the most tasks.
    lasts = [len(each.argument(0, "candidates")) - 1 for each in sketch.trace.sampling]
    return sketch.replay([("SampleCategorical", last) for last in lasts])


def _lowered(program: Program, target: Target, until: str | None = None) -> Program:
    names = [run.__name__ for run in remaining_passes(program, target.is_gpu)]
    if until is not None and until not in names:
        raise ArgumentError(unknown("pass", until, names))
    steps = lowering_steps(program, target)
    for name in names[: names.index(until) + 1] if until else names:
        try:
            _, program = next(steps)
        except (AssertionError, LookupError, ValueError, RuntimeError, ZeroDivisionError) as error:
            raise BuildError(
                f"the pass {name} cannot lower this program: its attributes do not fit its loops"
            ) from error
    try:
        verify_program(program)
        verify_for(program, target)
    except ProgramError as error:
        raise BuildError(f"lowering gave a malformed program, since its attributes do not fit: {error}") from None
    return program
