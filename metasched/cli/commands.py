"""The commands and their options."""

import gc
import json
import sys
from collections import Counter
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import typer

from metasched.api.building import lowered
from metasched.api.request import Request
from metasched.api.stored import store_uses
from metasched.api.summary import summary
from metasched.api.text import unparse
from metasched.api.tuning import Result, search_all, stored
from metasched.api.vendor_candidates import cutlass_sources, prebuild
from metasched.cache import CACHE_VARIABLE, cache_folder
from metasched.cli.bench import bench
from metasched.cli.db import app as db_commands
from metasched.cli.display import (
    err,
    live_progress,
    out,
    print_message,
    print_result,
    print_results,
    print_rows,
    print_table,
)
from metasched.cli.doctor import examine
from metasched.cli.export import export
from metasched.cli.inputs import read_with_inputs
from metasched.cli.options import (
    ALL_ORIGINS,
    AnyWords,
    Json,
    Origins,
    Rules,
    TargetName,
    Words,
    WorkloadsDatabase,
    names,
)
from metasched.cli.spec import database_of, read_workload, read_workloads
from metasched.compute.workload import Workload
from metasched.database import Stored
from metasched.errors import DatabaseError, ScheduleError, TargetError, TuningError
from metasched.files import checked_output
from metasched.hardware.target import resolve_target
from metasched.reporting import report
from metasched.runtime.dynamic import DynamicKernel
from metasched.runtime.kernel import Kernel
from metasched.schedule.schedule import Schedule
from metasched.space import sketches
from metasched.space.vendor import refusal
from metasched.vendor import CUTLASS
from metasched.vendor.cutlass_builds import cached
from metasched.version import VERSION
from metasched.workloads import Description

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.add_typer(db_commands, name="db")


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
    seconds: Annotated[
        float | None, typer.Option(help="This run's wall time; without it or --trials, up to 20 a workload.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(help="Measurements for each workload, with those in the database.")
    ] = None,
    db: WorkloadsDatabase = None,
    seed: Annotated[int, typer.Option(help="Seeds the search.")] = 0,
    origins: Origins = ALL_ORIGINS,
    strategy: Annotated[str, typer.Option(help="evolution or random.")] = "evolution",
    rules: Rules = "default",
    ray: Annotated[str | None, typer.Option(help="local, or the address of a Ray cluster to join.")] = None,
    device: Annotated[str | None, typer.Option(help="Part of a model's name, if there are several.")] = None,
    scheduler: Annotated[str, typer.Option(help="How workloads share the time: gain or round_robin.")] = "gain",
    as_json: Json = False,
) -> None:
    """Search for the fastest correct kernel of each workload, and store it."""
    descriptions, allowed, db = read_workloads(words), names(origins), database_of(words, db)
    workloads = [each.workload for each in descriptions]
    distinct = list({each.key: each for workload in workloads for each in workload.instances}.values())
    request = Request(
        target, seconds, trials, db, seed, ray, allowed, strategy, rules, device=device, scheduler=scheduler
    )
    with live_progress(distinct, request.budget(len(distinct))) as show_progress:
        results = search_all(workloads, [each.uses for each in descriptions], request, show_progress)
    for description, result in zip(descriptions, results):
        if isinstance(result, Result) and as_json:
            print(json.dumps(_summary(result)))
        elif isinstance(result, Result) and len(results) == 1:
            print_result(description, request, result)
    if len(results) > 1 and not as_json:
        print_results([result for result in results if isinstance(result, Result)])
    errors = [result for result in results if isinstance(result, BaseException)]
    if any(isinstance(result, Result) and not result.progress.is_stored for result in results):
        errors.append(DatabaseError(f"what was found last is not in {db}; mend that, and run the same command"))
    _store_counts(descriptions, results, db)
    if errors:
        raise errors[0] if len(errors) == 1 else TuningError("\n".join(dict.fromkeys(map(str, errors))))


def _store_counts(descriptions: list[Description], results: list[Result | BaseException], db: str) -> None:
    """So that the database can stand for the list."""
    counts, kernels = Counter[str](), dict[str, Kernel]()
    for description, result in zip(descriptions, results):
        if isinstance(result, Result):
            for kernel in result.kernel.kernels if isinstance(result.kernel, DynamicKernel) else [result.kernel]:
                counts[kernel.workload.key] += description.uses
                kernels[kernel.workload.key] = kernel
    store_uses(db, kernels.values(), counts)


def _samples(kernel: DynamicKernel) -> list[dict[str, object]]:
    pairs = zip(kernel.workload.samples, kernel.kernels)
    return [{"sizes": sample, "latency_us": each.latency_us, "origin": each.origin} for sample, each in pairs]


def _summary(result: Result) -> dict[str, object]:
    kernel, progress, race, _ = result
    return {
        "workload": kernel.workload.name,
        "target": kernel.target.name,
        "device": kernel.target.device,
        "latency_us": kernel.latency_us,
        "tflops": kernel.workload.flops / kernel.latency_us / 1e6,
        "baseline": race.baseline if race else None,
        "baseline_us": race.baseline_us if race else None,
        "origin": kernel.origin,
        "best_us": kernel.best_us,
        "not_ready": kernel.not_ready,
        **({"samples": _samples(kernel)} if isinstance(kernel, DynamicKernel) else {}),
        **progress.account,
        "stopped": progress.stopped_because,
    }


@app.command("list")
def list_workloads(words: Words, as_json: Json = False) -> None:
    """Show how the workloads were read. Tunes nothing."""
    descriptions = read_workloads(words)
    gc.freeze()  # a long list holds no garbage, and the process ends with it
    if as_json:
        sys.stdout.writelines(json.dumps(_facts(each)) + "\n" for each in descriptions)
    elif len(descriptions) > 1:
        columns = slice(None if any(each.label for each in descriptions) else 2)
        rows = [[each.uses, each.name, each.label][columns] for each in descriptions]
        print_table(["count", "workload", "name"][columns], rows)
    else:
        workload = descriptions[0].workload
        facts = [(key, str(value)) for key, value in _facts(descriptions[0]).items() if value != ""]
        for role, tensors in ("input", workload.inputs), ("output", workload.outputs):
            facts += [(role, f"{tensor.name}: {tensor.dtype}{list(tensor.shape)}") for tensor in tensors]
        print_rows([*facts, ("operations", f"{workload.flops:,}")])


def _facts(description: Description) -> dict[str, object]:
    label = {"name": description.label} if description.label else {}
    return {"op": description.op, **description.parameters, "count": description.uses, **label}


@app.command("sketches")
def list_sketches(words: Words, target: TargetName = "auto", rules: Rules = "default") -> None:
    """Print the design space: the kernels of each sketch, and the sketch as Python."""
    workload, hardware = read_workload(words).workload, resolve_target(target)
    space = sketches(workload, hardware, rules)
    for number, sketch in enumerate(space, 1):
        out.print(f"# Sketch {number} of {len(space)} on {hardware.name}: {sketch.name}", style="bold")
        try:
            lines = summary(sketch.sample(0), hardware)
        except ScheduleError as error:
            lines = [str(error)]
        print(*(f"# {line}" for line in lines), sketch, sep="\n")


@app.command()
def show(
    words: Words,
    form: Annotated[Form, typer.Option("--as", help="What to print.")] = Form.SOURCE,
    target: TargetName = "auto",
    db: WorkloadsDatabase = None,
    origins: Origins = ALL_ORIGINS,
) -> None:
    """Print each workload's definition, or its best stored kernel: with dynamic sizes, that of each sample."""
    workloads = [each.workload for each in read_workloads(words)]
    if form is Form.DEFINITION:
        print(*map(unparse, workloads), sep="\n", end="")
        return
    hardware, db = resolve_target(target), database_of(words, db)
    shown = [x for each in workloads for x in (each.at_samples if each.sizes else [each])]
    for workload, found in [(x, stored(x, hardware, db, names(origins))) for x in shown]:
        if len(shown) > 1:
            print("//" if form is Form.SOURCE else "#", json.dumps(workload.name, ensure_ascii=False))
        _show_kernel(workload, found, form)


def _show_kernel(workload: Workload, found: Stored, form: Form) -> None:
    hardware, (winner, *_) = found
    with suppress(ScheduleError):  # a stored kernel's source serves even if its trace no longer applies
        winner.trace.apply(explained := Schedule(workload))
        print(*summary(explained, hardware), sep="\n", file=sys.stderr)
    if form in (Form.PROGRAM, Form.LOWERED):
        winner.trace.apply(schedule := Schedule(workload))
        print(schedule.program() if form is Form.PROGRAM else lowered(schedule, hardware), end="")
    else:
        print(winner.trace if form is Form.TRACE else winner.source.listing, end="")


@app.command("report")
def write_report(
    words: AnyWords = None,
    output: Annotated[str, typer.Option("--output", "-o", help="The page to write.")] = "report.html",
    db: WorkloadsDatabase = None,
) -> None:
    """Write one HTML page about the searches in the database."""
    descriptions, inputs = read_with_inputs(words or [])
    path = checked_output(output, db := database_of(words, db), inputs)
    out.print(f"Wrote {report([each.workload for each in descriptions], path, db)}")


app.command()(export)
app.command()(bench)


@app.command("prebuild")
def prebuild_kernels(words: Words, target: TargetName = "cuda") -> None:
    """Build the CUTLASS kernels that these workloads would race, into the cache. With an architecture, needs no GPU."""
    workloads = [instance for each in read_workloads(words) for instance in each.workload.instances]
    try:
        hardware = resolve_target(target)
    except TargetError as error:
        raise TargetError(f"{error}; to build for another machine, give its architecture: --target sm_90") from None
    if not hardware.is_gpu:
        raise TargetError("CUTLASS runs on GPUs; give an architecture, such as --target sm_90")
    sources = cutlass_sources(workloads, hardware)
    if not sources:
        print_message("warning", refusal(workloads[0], hardware, [CUTLASS]))
    missing = [text for text in sources if not cached(text, hardware.arch)]
    for done, _ in enumerate(prebuild(missing, hardware), 1):
        err.print(f"built {done} of {len(missing)}")
    if not all(cached(text, hardware.arch) for text in missing):
        raise TargetError(f"the cache {cache_folder()} cannot be written; set {CACHE_VARIABLE} to another folder")
    out.print(f"{len(sources)} CUTLASS kernels for {hardware.arch} are in {cache_folder()}; {len(missing)} are new")


@app.command()
def doctor() -> None:
    """Check what this machine can build and run."""
    findings = examine()
    print_rows([(each.subject, f"{'ok ' if each.works else 'no '} {each.detail}") for each in findings])
    if not any(each.works for each in findings if each.subject.endswith("kernels")):
        raise TargetError("no target works on this machine; mend what is marked `no` above")
