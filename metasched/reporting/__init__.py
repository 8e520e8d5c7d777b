"""One HTML page, with no script and nothing to fetch, about what a database holds."""

from collections.abc import Sequence
from pathlib import Path

from metasched.api.request import DatabasePath
from metasched.compute.workload import Workload, check_workloads
from metasched.database import DEFAULT_PATH, Database
from metasched.files import FilePath, checked_output, write_whole
from metasched.reporting.page import page
from metasched.reporting.searches import searches_in


def report(workloads: Sequence[Workload] = (), path: FilePath = "report.html", db: DatabasePath = DEFAULT_PATH) -> Path:
    """Writes the page about these workloads or, with none, about all in `db`, on every device. It needs no GPU."""
    check_workloads(workloads)
    with Database(db, create=False) as database:
        written = checked_output(path, database.path)
        searches = searches_in(database, [instance for workload in workloads for instance in workload.instances])
    write_whole(written, [page(str(db), searches).encode(errors="replace")])
    return written
