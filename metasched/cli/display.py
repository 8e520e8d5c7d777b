"""What the command shows to people. Users' text is always shown as it is, never read as markup."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.text import Text

from metasched.api.request import Request
from metasched.api.tuning import Report, Result
from metasched.cli.usage import usage
from metasched.compute.workload import Workload
from metasched.hardware.target import Target
from metasched.runtime.dynamic import DynamicKernel
from metasched.search.budget import Budget
from metasched.search.progress import Progress
from metasched.units import amount, duration
from metasched.vendor import CUBLAS
from metasched.workloads import Description

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_message(kind: str, message: str) -> None:
    err.print(Text.assemble((f"{kind}: ", "bold red" if kind == "error" else "yellow"), message))


def print_rows(rows: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        out.print(Text.assemble((f"{label:<{width}}  ", "bold"), value))


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(map(str, row)) for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    head, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    out.print(head, style="bold")
    out.file.writelines(f"{line}\n" for line in lines)  # Rich lays out each line, which a long list cannot afford


def speed(workload: Workload, microseconds: float) -> str:
    time = duration(microseconds)
    return f"{time}, {workload.flops / microseconds / 1e6:.3g} TFLOP/s" if workload.flops else time


@contextmanager
def live_progress(workloads: Sequence[Workload], budget: Budget) -> Iterator[Report]:
    """A bar on a terminal; elsewhere, a line for each new best."""
    columns = (SpinnerColumn(), BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Bars(*columns, console=err, transient=True, refresh_per_second=4, disable=not err.is_terminal) as bars:
        bar, shown, is_alone = bars.add_task("starting", total=1), list[float | None](), len(workloads) == 1

        def report(target: Target, progress: Sequence[Progress]) -> None:
            if not shown:
                err.print(f"Tuning {workloads[0] if is_alone else f'{len(workloads)} workloads'} on {target}")
            trials = sum(each.earlier_trials + each.trials for each in progress)
            failed = sum(each.failures.total() for each in progress)
            counts, bests = amount(trials, "trial") + f", {failed} failed" * bool(failed), [x.best_us for x in progress]
            for workload, best, before in zip_longest(workloads, bests, shown):
                if best and best != before and not err.is_terminal:
                    which = "" if is_alone else f" for {workload}"
                    err.print(f"{progress[0].seconds:6.1f} s  {counts}, best{which} {speed(workload, best)}")
            shown[:] = bests
            state = (
                f"best {speed(workloads[0], bests[0])}" if is_alone and bests[0] else f"{sum(map(bool, bests))} kernels"
            )
            used = progress[0].seconds, trials / len(workloads)
            share = max(
                (part / limit for part, limit in zip(used, (budget.seconds, budget.trials)) if limit), default=0
            )
            bars.update(bar, description=f"{counts}, {state}", completed=min(share, 0.999))

        yield report


def print_results(results: Sequence[Result]) -> None:
    def row(result: Result) -> tuple[object, ...]:
        kernel, progress, race, _ = result
        peer = f"{race.baseline_us / kernel.latency_us:.2f}× {race.baseline}" if race and race.baseline_us else ""
        counts = progress.trials, progress.failures.total()
        times = ", ".join(f"{origin} {duration(time)}" for origin, time in kernel.best_us.items())
        return (
            kernel.workload,
            speed(kernel.workload, kernel.latency_us),
            peer,
            times,
            *counts,
            progress.stopped_because,
        )

    heads = "workload", "winner", "speed", "by origin", "trials", "failed", "stopped"
    print_table(heads, [row(result) for result in results])
    for library, count in sum((result.progress.unbuilt for result in results), Counter[str]()).items():
        out.print(f"{library}: {_not_ready(count)}")


def _not_ready(count: int) -> str:
    return f"{count} candidates were not ready; `metasched prebuild` builds them ahead"


def print_result(description: Description, request: Request, result: Result) -> None:
    kernel, progress, race, _ = result
    rows = [("winner", f"{speed(kernel.workload, kernel.latency_us)} ({kernel.origin})")]
    has_baseline = race and race.baseline_us
    others = {origin: time for origin, time in kernel.best_us.items() if origin != kernel.origin}
    rows += [
        (origin, speed(kernel.workload, time))
        for origin, time in others.items()
        if not (origin == CUBLAS and has_baseline)
    ]
    if race and race.baseline and race.baseline_us:
        ratio = race.baseline_us / kernel.latency_us
        rows.append(
            (race.baseline, f"{speed(kernel.workload, race.baseline_us)}; the winner runs at {ratio:.2f}× its speed")
        )
    for sample, each in zip(kernel.workload.samples, kernel.kernels if isinstance(kernel, DynamicKernel) else ()):
        label = " ".join(f"{name}={size}" for name, size in sample.items())
        rows.append((f"at {label}", f"{speed(each.workload, each.latency_us)} ({each.origin})"))
    rows += [(library, _not_ready(count)) for library, count in progress.unbuilt.items()]
    earlier = f" (and {progress.earlier_trials} earlier)" if progress.earlier_trials else ""
    trials = amount(progress.trials, "trial") + earlier
    rows.append(("search", f"{trials} in {progress.seconds:.1f} s; {progress.stopped_because}"))
    if progress.failures:
        rows.append(("failed", ", ".join(f"{kind}: {count}" for kind, count in progress.failures.most_common())))
    print_rows(rows)
    if not progress.is_stored:
        return
    out.print("\nTo call it:\n")
    for line in usage(description, request, kernel.workload):
        out.print(f"    {line}")
