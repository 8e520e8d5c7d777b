"""`metasched export`: stored kernels as C and as shared libraries."""

from functools import partial
from typing import Annotated

import typer

from metasched.api.tuning import assembled, stored
from metasched.cli.display import out, print_message
from metasched.cli.options import ALL_ORIGINS, Origins, TargetName, Words, WorkloadsDatabase, names
from metasched.cli.spec import CUSTOM, database_of, names_database, read_workloads
from metasched.compute.regrouping import regrouped
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, DatabaseError
from metasched.export import Export, write_exports
from metasched.export.clashes import first_clash, free_name
from metasched.hardware.target import Target, resolve_target
from metasched.runtime.dynamic import DynamicKernel
from metasched.runtime.kernel import Kernel
from metasched.vendor import CUBLAS
from metasched.workloads import Description


def export(
    words: Words,
    output: Annotated[str, typer.Option("--output", "-o", help="The folder to write to.")] = "exported",
    name: Annotated[
        str | None, typer.Option(help="Of the C function and the files; by default the operator's.")
    ] = None,
    target: TargetName = "auto",
    db: WorkloadsDatabase = None,
    origins: Origins = ALL_ORIGINS,
) -> None:
    """Write the best stored kernel as source, a C header and a shared library. With an architecture, needs no GPU."""
    descriptions, hardware, db = read_workloads(words), resolve_target(target), database_of(words, db)
    kernel_of = partial(_stored, target=hardware, db=db, origins=names(origins))
    if all(map(names_database, words)):
        groups = regrouped([each.workload for each in _exportable(descriptions, hardware, db, names(origins))])
        _check_name(name, len(groups))
        kernels = [DynamicKernel(x, [*map(kernel_of, own)]) if x.sizes else kernel_of(x) for x, own in groups.items()]
        exports_of = _named_apart
    else:
        _check_name(name, len(descriptions))
        kernels = [assembled(each.workload, kernel_of) for each in descriptions]
        exports_of = partial(_numbered, descriptions=descriptions)
    exports = exports_of(kernels) if name is None else [kernels[0]._export(name)]
    for (texts, *_), paths in zip(exports, write_exports(exports, output)):
        out.print(f"{texts.subject} ({texts.origin}) as {texts.name}:")
        for path in paths:
            out.print(f"  {path}")


def _check_name(name: str | None, workloads: int) -> None:
    if name is not None and workloads > 1:
        raise ArgumentError("--name is for one workload; a file can name each of its rows, in the column name")


def _exportable(descriptions: list[Description], target: Target, db: str, origins: list[str]) -> list[Description]:
    """A database may also hold workloads of other devices, and some for which only cuBLAS or nothing was found."""
    found, reasons = [], []
    for description in descriptions:
        try:
            stored(description.workload, target, db, [x for x in origins if x != CUBLAS] or origins)
            found.append(description)
        except DatabaseError as error:
            reasons.append(str(error))
    if not found:
        raise DatabaseError(reasons[0])
    for reason in reasons:
        print_message("warning", f"not exported: {reason}")
    return found


def _stored(workload: Workload, target: Target, db: str, origins: list[str]) -> Kernel:
    tuned_for, winners = stored(workload, target, db, origins)
    trace, latency_us, source, origin = next((each for each in winners if each.origin != CUBLAS), winners[0])
    if origin != winners[0].origin:
        ratio = winners[0].latency_us / latency_us
        print_message("warning", f"cuBLAS won {workload}; the {origin} kernel, at {ratio:.2f}× its speed, is exported")
    return Kernel(workload, tuned_for, source, trace, latency_us, origin)


def _named_apart(kernels: list[Kernel]) -> list[Export]:
    """A database grows, so each name comes of its own workload. Its key tells apart those that begin alike."""
    return [each._export(f"{free_name(each.workload.name)[:56]}_{each.workload.key[:6]}") for each in kernels]


def _numbered(kernels: list[Kernel], descriptions: list[Description]) -> list[Export]:
    """If the names of two would clash, all get their rows' numbers."""

    def exports(functions: list[str]) -> list[Export]:
        return [kernel._export(function) for kernel, function in zip(kernels, functions)]

    plain = [free_name(x.label or (str(x.parameters["name"]) if x.op == CUSTOM else x.op)) for x in descriptions]
    if first_clash([each.texts for each in exports(plain)]):
        return exports([f"{name}_{number}" for number, name in enumerate(plain, 1)])
    return exports(plain)
