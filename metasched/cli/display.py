"""What the command shows to people. Users' text is always shown as it is, never read as markup."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.text import Text

from metasched.cli.spec import CUSTOM
from metasched.compute.workload import Workload
from metasched.database import DEFAULT_PATH
from metasched.search.tuner import Budget, Progress
from metasched.tuning import Request, Result
from metasched.workloads import Description

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_message(kind: str, message: str) -> None:
    err.print(Text.assemble((f"{kind}: ", "bold red" if kind == "error" else "yellow"), message))


def print_rows(rows: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        out.print(Text.assemble((f"{label:<{width}}  ", "bold"), value))


def speed(workload: Workload, microseconds: float) -> str:
    time = f"{microseconds:.4g} µs" if microseconds < 1000 else f"{microseconds / 1000:,.2f} ms"
    return f"{time}, {workload.flops / microseconds / 1e6:.3g} TFLOP/s" if workload.flops else time


@contextmanager
def live_progress(workload: Workload, budget: Budget) -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal; elsewhere, a line for each new best."""
    columns = (SpinnerColumn(), BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Bars(*columns, console=err, transient=True, refresh_per_second=4, disable=not err.is_terminal) as bars:
        task, shown = bars.add_task("starting", total=1), None

        def report(progress: Progress) -> None:
            nonlocal shown
            trials = progress.earlier_trials + progress.trials
            failed = f", {progress.failures.total()} failed" if progress.failures else ""
            text = f"{trials} trials{failed}" + (
                f", best {speed(workload, progress.best_us)}" if progress.best_us else ""
            )
            shares = [used / limit for used, limit in zip((progress.seconds, trials), budget) if limit]
            bars.update(task, description=text, completed=min(max(shares, default=0), 0.999))
            if not err.is_terminal and progress.best_us != shown:
                err.print(f"{progress.seconds:6.1f} s  {text}")
            shown = progress.best_us

        yield report


def print_result(description: Description, request: Request, result: Result) -> None:
    kernel, progress, race = result
    rows = [("winner", f"{speed(kernel.workload, kernel.latency_us)} ({kernel.origin})")]
    if race and race.baseline and race.baseline_us:
        ratio = race.baseline_us / kernel.latency_us
        rows.append(
            (race.baseline, f"{speed(kernel.workload, race.baseline_us)}; the winner runs at {ratio:.2f}× its speed")
        )
    earlier = f" (and {progress.earlier_trials} earlier)" if progress.earlier_trials else ""
    rows.append(
        ("search", f"{progress.trials} trials{earlier} in {progress.seconds:.1f} s; {progress.stopped_because}")
    )
    if progress.failures:
        rows.append(("failed", ", ".join(f"{kind}: {count}" for kind, count in progress.failures.most_common())))
    print_rows(rows)
    out.print("\nTo call it:\n")
    for line in _usage(description, request, kernel.workload):
        out.print(f"    {line}")


def _usage(description: Description, request: Request, workload: Workload) -> list[str]:
    def literal(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    if description.op == CUSTOM:
        definition = f"w = ...  # {description.parameters['name']} of {description.parameters['file']}"
    else:
        keys = (f"{key}={literal(description.parameters[key])}" for key in description.given)
        definition = f"w = ms.workload({', '.join([literal(description.op), *keys])})"
    options = [f"target={literal(request.target)}"] * (request.target != "auto")
    options += [f"db={literal(str(request.db))}"] * (str(request.db) != DEFAULT_PATH)
    inputs, outputs = (", ".join(t.name for t in side) for side in (workload.inputs, workload.outputs))
    types = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in workload.inputs)
    load = f"kernel = ms.load({', '.join(['w', *options])})"
    return ["import metasched as ms", definition, load, f"{outputs} = kernel({inputs})  # {types}"]
