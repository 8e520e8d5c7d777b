"""`metasched bench`: tunes or loads each workload of a suite, and races it against the vendor."""

import importlib.util
import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from metasched.api.request import Request
from metasched.api.tuning import load, search
from metasched.cli.display import err, out, print_message, print_rows, print_table
from metasched.cli.inputs import read_with_inputs
from metasched.cli.options import ALL_ORIGINS, Json, Origins, TargetName, Words, WorkloadsDatabase, names
from metasched.cli.spec import database_of
from metasched.database import Database
from metasched.errors import ArgumentError, TargetError, TuningError, unknown
from metasched.files import checked_output, checked_path, writing
from metasched.hardware.target import Target, resolve_target
from metasched.peers.cpu import score_on_cpu
from metasched.peers.score import COMPILED, COPY, Score, floor_us
from metasched.runners.check import error_limit
from metasched.runtime.kernel import Kernel
from metasched.search.progress import INTERRUPTED
from metasched.workloads import Description

Row = dict[str, Any]


def bench(
    words: Words,
    target: TargetName = "auto",
    seconds: Annotated[float, typer.Option(help="Tuning time for each workload that the database lacks.")] = 30,
    db: WorkloadsDatabase = None,
    seed: Annotated[int, typer.Option(help="Seeds the search.")] = 0,
    origins: Origins = ALL_ORIGINS,
    only: Annotated[str | None, typer.Option(help="Names or groups of a file's rows, separated by commas.")] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Go on tuning those that the database has, too.")] = False,
    with_compile: Annotated[bool, typer.Option("--compile", help="Race torch.compile too, on a GPU.")] = False,
    output: Annotated[Path | None, typer.Option(help="Write the JSON objects to this file, a line each.")] = None,
    as_json: Json = False,
) -> None:
    """Tune or load each workload, and race it against PyTorch on a GPU, or NumPy on a CPU."""
    descriptions, inputs = read_with_inputs(words)
    db = database_of(words, db)
    suite, hardware = _chosen(descriptions, only), resolve_target(target, present=True)
    request, rows, problems = Request(hardware, seconds, None, db, seed, origins=names(origins)), list[Row](), []
    request.budget()
    if with_compile and not hardware.is_gpu:
        raise ArgumentError("--compile needs a GPU; on a CPU the peer is NumPy")
    if hardware.is_gpu and not importlib.util.find_spec("torch"):
        raise TargetError("racing on a GPU needs PyTorch; install metasched with its `torch` extra")
    path = checked_output(output, db, inputs) if output else None
    try:
        for number, description in enumerate(suite, 1):
            err.print(f"{number} of {len(suite)}: {description.title}")
            try:
                kernel, account = _kernel(description, request, hardware, retune)
                rows.append(_row(description, kernel, _score(description, kernel, with_compile)) | account)
            except TuningError as error:  # it spoils no other workload
                problems.append(str(error))
                continue
            if path:
                _write(path, rows[-1], is_first=len(rows) == 1)
            if as_json:
                print(json.dumps(rows[-1]), flush=True)
    finally:
        if rows and not as_json:
            _print(rows, hardware)
    problems += [f"{row['name']} is outside its error limit" for row in rows if not row["is_right"]]
    if problems:
        raise TuningError("\n".join(problems))


def _chosen(suite: list[Description], only: str | None) -> list[Description]:
    known = [name for each in suite for name in (each.label, each.group) if name]
    wanted = names(only) if only is not None else []
    for name in (name for name in wanted if name not in known):
        raise ArgumentError(unknown("name or group", name, dict.fromkeys(known)))
    chosen = [each for each in suite if not wanted or each.label in wanted or each.group in wanted]
    for each in (each for each in chosen if each.workload.sizes):
        raise ArgumentError(f"{each.title} has dynamic sizes; list the sizes at which to race it")
    return chosen


def _write(path: Path, row: Row, is_first: bool) -> None:
    """Earlier results stay until there is a new one. The file is written in place, so that it can be followed."""
    with writing(path), checked_output(path).open("w" if is_first else "a", encoding="utf-8") as file:
        file.write(f"{json.dumps(row)}\n")


def _kernel(description: Description, request: Request, target: Target, retune: bool) -> tuple[Kernel, Row]:
    """A search stores its best as it goes, so a file beside the database says that one did not finish."""
    workload = description.workload
    unfinished = checked_path(f"{request.db}.unfinished-{workload.key[:16]}")
    with Database(request.db) as database:
        is_stored = any(winner.origin in request.origins for winner in database.winners(workload, target))
    if is_stored and not retune and not unfinished.exists():
        return load(workload, target, request.db, origins=request.origins), {"trials": 0, "failed": 0, "seconds": 0}
    with suppress(OSError):
        unfinished.touch()
    kernel, progress, *_ = search(workload, request)
    if progress.stopped_because == INTERRUPTED:
        print_message("warning", "interrupted; the same command goes on from here")
        raise typer.Exit(130)
    unfinished.unlink(missing_ok=True)
    return kernel, progress.account


def _score(description: Description, kernel: Kernel, with_compile: bool) -> Score:
    if not kernel.target.is_gpu:
        return score_on_cpu(kernel)
    from metasched.peers.gpu import score_on_gpu

    return score_on_gpu(kernel, description.op, description.parameters, with_compile)


def _row(description: Description, kernel: Kernel, score: Score) -> Row:
    workload, floor = kernel.workload, floor_us(kernel.workload, kernel.target)
    vendor_us = score.peers_us[score.vendor] if score.vendor else None
    limit = error_limit(workload) if any(tensor.dtype.is_float for tensor in workload.outputs) else 0
    return {
        "name": description.title,
        "group": description.group,
        "workload": workload.name,
        "device": kernel.target.device,
        "origin": kernel.origin,
        "kernels": len(kernel._binary.source.launches),
        "latency_us": score.latency_us,
        "vendor": score.vendor,
        "vendor_us": vendor_us,
        "ratio": vendor_us and vendor_us / score.latency_us,
        "peers_us": score.peers_us,
        "floor_us": floor,
        "floor_share": floor and floor / score.latency_us,
        "error": score.error if score.error < float("inf") else None,
        "error_limit": limit,
        "is_right": score.error <= limit,
        "call_us": score.call_us,
    }


def _print(rows: Sequence[Row], target: Target) -> None:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    columns = {
        "workload": [row["name"] for row in rows],
        "µs": [shown(row["latency_us"], ".2f") for row in rows],
        "vendor, µs": [shown(row["vendor_us"], ".2f") for row in rows],
        "ratio": [shown(row["ratio"], ".2f") for row in rows],
        **{f"{peer}, µs": [shown(row["peers_us"].get(peer), ".2f") for row in rows] for peer in (COMPILED, COPY)},
        "of the floor": [shown(row["floor_share"], ".0%") for row in rows],
        "error": [shown(row["error"], ".1e") + " WRONG" * (not row["is_right"]) for row in rows],
        "origin": [row["origin"] for row in rows],
        "vendor": [row["vendor"] or "" for row in rows],
    }
    columns = {head: cells for head, cells in columns.items() if any(cells)}
    print_table(list(columns), list(zip(*columns.values())))
    raced = [row for row in rows if row["ratio"]]
    groups = {"all": raced} | {
        row["group"]: [x for x in raced if x["group"] == row["group"]] for row in raced if row["group"]
    }
    out.print(f"\nOn {target}. A ratio is the vendor's time over ours.")
    if len(raced) > 1:
        print_rows([(name, _summary([row["ratio"] for row in group])) for name, group in groups.items()])


def _summary(ratios: list[float]) -> str:
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return f"geometric mean {mean:.2f}×, median {median:.2f}×, least {min(ratios):.2f}×, of {len(ratios)}"
