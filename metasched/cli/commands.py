"""The commands and their options."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from metasched.building import lowered
from metasched.cli.display import err, live_progress, out, print_result, print_rows
from metasched.cli.doctor import examine
from metasched.cli.spec import read_workload
from metasched.database import DEFAULT_PATH
from metasched.errors import TargetError
from metasched.schedule.schedule import Schedule
from metasched.space import sketches
from metasched.target import resolve_target
from metasched.text import unparse
from metasched.tuning import ORIGINS, Request, search, stored_winner
from metasched.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Words = Annotated[
    list[str],
    typer.Argument(metavar="WORKLOAD", help="OP key=value..., a classic name such as GMM:3, or my_op.py:name"),
]
TargetName = Annotated[str, typer.Option("--target", help="auto, cpu, cuda, or an architecture such as sm_90.")]
DatabasePath = Annotated[str, typer.Option("--db", help="The tuning database.")]
Rules = Annotated[str, typer.Option(help="The design space: default or classic.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object for each workload.")]


class Form(StrEnum):
    DEFINITION, TRACE, PROGRAM, LOWERED, SOURCE = "definition", "trace", "program", "lowered", "source"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"metasched {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Finds the fastest correct kernel for a tensor operation."""


@app.command()
def tune(
    words: Words,
    target: TargetName = "auto",
    seconds: Annotated[float | None, typer.Option(help="This run's wall time; 20 if --trials is not given.")] = None,
    trials: Annotated[int | None, typer.Option(help="Measurements in all, with those in the database.")] = None,
    db: DatabasePath = DEFAULT_PATH,
    seed: Annotated[int, typer.Option(help="Seeds the search.")] = 0,
    origins: Annotated[str, typer.Option(help="Who may compete, separated by commas.")] = ",".join(ORIGINS),
    strategy: Annotated[str, typer.Option(help="evolution or random.")] = "evolution",
    rules: Rules = "default",
    as_json: Json = False,
) -> None:
    """Search for the fastest correct kernel, and store it."""
    description = read_workload(words)
    workload, names = description.workload, [name.strip() for name in origins.split(",")]
    request = Request(target, seconds, trials, db, seed, None, names, strategy, rules)
    budget, hardware = request.budget(), resolve_target(target, present=True)
    err.print(f"Tuning {workload} on {hardware}")
    with live_progress(workload, budget) as report:
        result = search(workload, request._replace(target=hardware), report)
    if not as_json:
        print_result(description, request, result)
        return
    kernel, progress, race = result
    summary = {
        "workload": workload.name,
        "target": hardware.name,
        "device": hardware.device,
        "latency_us": kernel.latency_us,
        "tflops": workload.flops / kernel.latency_us / 1e6,
        "baseline": race.baseline if race else None,
        "baseline_us": race.baseline_us if race else None,
        "origin": kernel.origin,
        "trials": progress.trials,
        "failed": progress.failures.total(),
        "seconds": round(progress.seconds, 3),
        "stopped": progress.stopped_because,
    }
    print(json.dumps(summary))


@app.command("list")
def list_workloads(words: Words, as_json: Json = False) -> None:
    """Show how a workload was read. Tunes nothing."""
    description = read_workload(words)
    workload, facts = description.workload, {"op": description.op, **description.parameters, "count": 1}
    if as_json:
        print(json.dumps(facts))
        return
    rows = [(key, str(value)) for key, value in facts.items() if value != ""]
    for role, tensors in ("input", workload.inputs), ("output", workload.outputs):
        rows += [(role, f"{tensor.name}: {tensor.dtype}{list(tensor.shape)}") for tensor in tensors]
    print_rows([*rows, ("operations", f"{workload.flops:,}")])


@app.command("sketches")
def list_sketches(words: Words, target: TargetName = "auto", rules: Rules = "default") -> None:
    """Print the design space: each sketch as Python."""
    workload, hardware = read_workload(words).workload, resolve_target(target)
    space = sketches(workload, hardware, rules)
    for number, sketch in enumerate(space, 1):
        out.print(f"# Sketch {number} of {len(space)} on {hardware.name}: {sketch.name}", style="bold")
        print(sketch)


@app.command()
def show(
    words: Words,
    form: Annotated[Form, typer.Option("--as", help="What to print.")] = Form.SOURCE,
    target: TargetName = "auto",
    db: DatabasePath = DEFAULT_PATH,
) -> None:
    """Print a workload's definition, or its best stored kernel."""
    workload = read_workload(words).workload
    if form is Form.DEFINITION:
        print(unparse(workload), end="")
        return
    winner = stored_winner(workload, hardware := resolve_target(target), db)
    if form in (Form.PROGRAM, Form.LOWERED):
        winner.trace.apply(schedule := Schedule(workload))
        print(schedule.program() if form is Form.PROGRAM else lowered(schedule, hardware), end="")
    else:
        print(winner.trace if form is Form.TRACE else winner.source.text, end="")


@app.command()
def doctor() -> None:
    """Check what this machine can build and run."""
    findings = examine()
    print_rows([(each.subject, f"{'ok ' if each.works else 'no '} {each.detail}") for each in findings])
    if not any(each.works for each in findings if each.subject.endswith("kernels")):
        raise TargetError("no target works on this machine; mend what is marked `no` above")
