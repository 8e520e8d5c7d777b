"""A worker process that holds one object and runs its methods, each call under a deadline."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from metasched.errors import Error
from metasched.hardware.usable import usable_cpus

_LOG_CHARACTERS = 600
_FATAL_LINE = re.compile(r"^.*(Check failed|terminate called|Fatal Python error|\*\*\* SIG)", re.MULTILINE)


Environment = Callable[[Mapping[str, str], Path], dict[str, str]]  # from the parent's, and the worker's own folder


def in_own_folder(inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Its temporary files go in a folder that is removed with it, since a killed process removes none."""
    return {**inherited, "TMPDIR": str(folder)}


def on_one_thread(inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Importing NumPy would start a thread for each core, and each spins for a while."""
    return in_own_folder(inherited, folder) | {"OPENBLAS_NUM_THREADS": "1"}


class WorkerFailure(Exception):
    """The call raised, or the worker died. The worker is gone in either case."""


class WorkerTimeout(WorkerFailure):
    pass


class MachineFailure(WorkerFailure):
    """The operating system refused something: a file, memory or a process."""


class Worker:
    """Starts at once, and makes `factory(*args)` in the background. It dies when its parent does."""

    def __init__(
        self,
        factory: Callable[..., object],
        *args: object,
        environment: Environment = in_own_folder,
        inside: str | None = None,  # where its own folder is made
        niceness: int = 0,
    ) -> None:
        try:
            self._folder = tempfile.mkdtemp(prefix="metasched-", dir=inside)
            self._start(factory, args, environment, niceness)
        except OSError as error:
            shutil.rmtree(getattr(self, "_folder", ""), ignore_errors=True)
            raise MachineFailure(f"a worker could not start: {error}") from None

    def _start(
        self, factory: Callable[..., object], args: tuple[object, ...], environment: Environment, niceness: int
    ) -> None:
        self._connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        paths = os.pathsep.join([str(Path(sys.modules["metasched"].__path__[0]).parent), *filter(None, sys.path)])
        # Before any import, since libraries count the cores as they load.
        start = f"import os; os.nice({niceness}); "
        if hasattr(os, "sched_setaffinity"):  # it would inherit the one core to which OpenMP may have pinned us
            start += f"os.sched_setaffinity(0, {usable_cpus()}); "
        start += f"from {__name__} import serve; serve({theirs.fileno()}, {lifeline})"
        with open(Path(self._folder, "log"), "wb") as log:
            # Not multiprocessing, which would import the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, self._folder],
                pass_fds=(theirs.fileno(), lifeline),
                env={**environment(os.environ, Path(self._folder)), "PYTHONPATH": paths},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # So that Ctrl-C reaches only the parent, and a kill reaches the compilers too.
                start_new_session=True,
            )
        theirs.close()
        os.close(lifeline)
        self.is_ready, self._closing = False, threading.Lock()
        with contextlib.suppress(OSError):  # a dead worker shows in the answer
            self._connection.send((factory, args))

    def has_started(self) -> bool:
        """Does not wait. It raises, as `wait_until_ready` does, if the start has failed."""
        if self._connection.poll():
            self.wait_until_ready(0)
        return self.is_ready

    def wait_until_ready(self, timeout: float) -> None:
        if not self.is_ready:
            self._receive(timeout)
            self.is_ready = True

    def call(self, method: str, *args: object, timeout: float) -> Any:
        with contextlib.suppress(OSError):  # a dead worker shows in the answer
            self._connection.send((method, args))
        return self._receive(timeout)

    def kill(self) -> None:
        """May be called from any thread. A call in progress then fails."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with self._closing:
            if self._connection.closed:
                return
            self.is_ready = False
            self.kill()
            self._process.wait()
            self._connection.close()
            os.close(self._lifeline)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self, timeout: float) -> Any:
        try:
            if not self._connection.poll(timeout):
                raise WorkerTimeout(f"killed after {timeout:.3g} s")
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            failure = WorkerFailure(self._cause_of_death())
        except WorkerTimeout as timed_out:
            failure = timed_out
        else:
            if succeeded:
                return value
            failure = value
        self.close()
        raise failure

    def _cause_of_death(self) -> str:
        self.kill()
        code = self._process.wait()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        log = ""
        with contextlib.suppress(OSError):
            text = Path(self._folder, "log").read_text(errors="replace")
            # Native code says what went wrong first, and then prints its stack.
            start = found.start() if (found := _FATAL_LINE.search(text)) else max(0, len(text) - _LOG_CHARACTERS)
            log = text[start : start + _LOG_CHARACTERS].strip()
        return f"the worker died ({cause}){': ' + log if log else ''}"


def serve(descriptor: int, lifeline: int) -> None:
    def follow_parent() -> None:
        os.read(lifeline, 1)  # returns only when the parent's end closes
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=follow_parent)
    watcher.start()
    connection = Connection(descriptor)
    try:
        factory, args = connection.recv()
        held = factory(*args)
        connection.send((True, None))
        while True:
            method, args = connection.recv()
            connection.send((True, getattr(held, method)(*args)))
    except Exception as error:
        message = str(error) if isinstance(error, Error) else traceback.format_exception_only(error)[-1].strip()
        cause = error.__context__ if isinstance(error, Error) else error
        with contextlib.suppress(OSError):
            connection.send(
                (False, (MachineFailure if isinstance(cause, OSError | MemoryError) else WorkerFailure)(message))
            )
    watcher.join()
