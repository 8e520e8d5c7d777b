"""Shows on standard error that a search is under way."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from metasched.api.request import Request
from metasched.api.tuning import Report
from metasched.hardware.target import Target
from metasched.search.progress import Progress
from metasched.units import amount

_LOG_SECONDS = 5.0


@contextmanager
def shown_progress(workloads: int, request: Request) -> Iterator[Report]:
    """One line that changes, on a terminal; in a log, one every few seconds.

    A thread writes them, since a search reports nothing while it starts and while it times its finalists.
    """
    console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True)
    started, searches, is_over = time.monotonic(), list[Progress](), threading.Event()

    def report(_: Target, progress: Sequence[Progress]) -> None:
        searches[:] = progress

    def state() -> Text:
        ready, trials = sum(each.best_us is not None for each in searches), sum(each.trials for each in searches)
        counts = f"{ready} of {amount(workloads, 'kernel')}, {amount(trials, 'trial')}"
        return Text(f"metasched: {time.monotonic() - started:.0f} s, {counts}")

    def log() -> None:
        while not is_over.wait(_LOG_SECONDS):
            console.print(state())

    limit = f", for up to {request.seconds:.3g} s" if request.seconds else ""
    console.print(f"metasched: tuning {amount(workloads, 'workload')} on {request.target}{limit}")
    if console.is_interactive:
        with Live(console=console, get_renderable=state, transient=True, redirect_stdout=False):
            yield report
        return
    (thread := threading.Thread(target=log, daemon=True)).start()
    try:
        yield report
    finally:
        is_over.set()
        thread.join()
