"""`metasched db`: looks into databases, and moves what they hold."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from metasched.cli.display import err, out, print_table
from metasched.cli.options import AnyWords, DatabasePath, Json, WorkloadsDatabase
from metasched.cli.spec import database_of, read_workloads
from metasched.database import DEFAULT_PATH, Database, Summary
from metasched.database.exchange import absorb, exported, imported
from metasched.errors import ArgumentError, DatabaseError
from metasched.files import checked_output, write_whole
from metasched.units import duration

app = typer.Typer(no_args_is_help=True, help="List, merge, export and import tuning databases.")


@app.command("list")
def list_all(db: DatabasePath = DEFAULT_PATH, as_json: Json = False) -> None:
    """Show each workload and device, with its trials and its best time."""
    with Database(db, create=False) as database:
        _print(database.summaries(), as_json)


@app.command()
def best(
    words: AnyWords = None,
    db: WorkloadsDatabase = None,
    as_json: Json = False,
) -> None:
    """Show the winners of some workloads, on every device."""
    wanted = {x.key: x for each in read_workloads(words or []) for x in each.workload.instances}
    with Database(db := database_of(words, db), create=False) as database:
        winners = [each for each in database.summaries() if each.latency_us and (each.key in wanted or not wanted)]
    if missing := wanted.keys() - {each.key for each in winners}:
        raise DatabaseError(f"{db} has no kernel for {wanted[min(missing)]}; tune it first")
    _print(winners, as_json)


@app.command()
def merge(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Databases, which are only read.")],
    db: DatabasePath = DEFAULT_PATH,
) -> None:
    """Add other databases to this one. Of two winners, the faster stays."""
    with ExitStack() as stack:
        others = [stack.enter_context(Database(source, create=False)) for source in sources]
        database = stack.enter_context(Database(db))
        rows = (other.rows() for other in others if not _is_same(other.path, database.path))
        _print_added(absorb(database, chain.from_iterable(rows)), db)


@app.command()
def export(
    file: Annotated[str, typer.Argument(help="Where to write; by default, standard output.")] = "-",
    db: DatabasePath = DEFAULT_PATH,
) -> None:
    """Write everything as JSON Lines."""
    with Database(db, create=False) as database:
        if file == "-":
            with _explained("standard output"):
                sys.stdout.writelines(exported(database))
                sys.stdout.flush()
            return
        if (path := checked_output(file, db)).is_file() and path.stat().st_size:
            _check_is_export(path)
        write_whole(path, map(str.encode, exported(database)))
    err.print(f"Wrote {path}")


def _check_is_export(path: Path) -> None:
    """Unlike `metasched export`, this command writes to the file that it is given, which is easily mistaken."""
    with _explained(str(path)), path.open("rb") as old:
        try:
            next(imported(old, str(path)), None)
        except DatabaseError:
            raise ArgumentError(f"{path} is no export of a database, and would be lost; choose another path") from None


@app.command("import")
def import_lines(
    file: Annotated[str, typer.Argument(help="An export, or - for standard input.")], db: DatabasePath = DEFAULT_PATH
) -> None:
    """Add an export to the database: all of it or, if a line is bad, nothing."""
    with _explained(file), sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as lines:
        rows = imported(lines, "standard input" if file == "-" else file)
        first = next(rows, None)  # so that a file which is no export leaves no new database behind
        with Database(db) as database:
            _print_added(absorb(database, chain([first] if first else [], rows)), db)


def _is_same(one: Path | None, other: Path | None) -> bool:
    return bool(one and other and one.samefile(other))


@contextmanager
def _explained(file: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, RuntimeError) as error:
        raise DatabaseError(f"cannot use {file}: {getattr(error, 'strerror', None) or error}") from None


def _print(summaries: list[Summary], as_json: bool) -> None:
    if as_json:
        sys.stdout.writelines(json.dumps(each._asdict(), default=repr) + "\n" for each in summaries)
        return
    rows = [
        (x.workload, x.device, x.trials, x.failed, duration(x.latency_us) if x.latency_us else "none", x.origin or "")
        for x in summaries
    ]
    print_table(("workload", "device", "trials", "failed", "best", "origin"), rows)


def _print_added(counts: Counter[str], db: str) -> None:
    added = f"{counts['measurements']} measurements and {counts['winners']} winners"
    if counts["definitions"]:
        added += f", with {counts['definitions']} definitions,"
    out.print(f"Added {added} to {db}; {counts['known']} rows were known or no better")
