"""The arguments and options that several commands take."""

from typing import Annotated

import typer

from metasched.vendor import ORIGINS

ALL_ORIGINS = ",".join(ORIGINS)

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="WORKLOAD", help="OP key=value..., a classic name such as GMM:3, shapes.csv, model.db or my_op.py:name"
    ),
]
AnyWords = Annotated[list[str] | None, typer.Argument(metavar="[WORKLOAD]...", help="By default, all.")]
TargetName = Annotated[str, typer.Option("--target", help="auto, cpu, cuda, or an architecture such as sm_90.")]
DatabasePath = Annotated[str, typer.Option("--db", help="The tuning database.")]
WorkloadsDatabase = Annotated[
    str | None, typer.Option("--db", help="The tuning database; by default one given as WORKLOAD, or metasched.db.")
]
Rules = Annotated[str, typer.Option(help="The design space: default, classic, cutlass or cublas.")]
Origins = Annotated[str, typer.Option(help="Any of generated, cutlass and cublas, separated by commas.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object for each workload.")]


def names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",")]
