"""A worker process that holds one object and runs its methods, each call under a deadline."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from metasched.errors import Error

_LOG_CHARACTERS = 600


class WorkerFailure(Exception):
    """The call raised, or the worker died. The worker is gone in either case."""


class WorkerTimeout(WorkerFailure):
    pass


class Worker:
    """Starts at once, and makes `factory(*args)` in the background. It dies when its parent does."""

    def __init__(self, factory: Callable[..., object], *args: object) -> None:
        self._connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        # Its temporary files go in a folder of its own, since a killed process removes none.
        self._folder = tempfile.mkdtemp(prefix="metasched-")
        paths = os.pathsep.join([str(Path(sys.modules["metasched"].__path__[0]).parent), *filter(None, sys.path)])
        with open(Path(self._folder, "log"), "wb") as log:
            # Not multiprocessing, which would import the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {lifeline})"],
                pass_fds=(theirs.fileno(), lifeline),
                env={**os.environ, "PYTHONPATH": paths, "TMPDIR": self._folder},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # So that Ctrl-C reaches only the parent, and a kill reaches the compilers too.
                start_new_session=True,
            )
        theirs.close()
        os.close(lifeline)
        self._connection.send((factory, args))
        self._is_ready = False

    def wait_until_ready(self, timeout: float) -> None:
        if not self._is_ready:
            self._receive(timeout)
            self._is_ready = True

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
        if not self._connection.closed:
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
            failure = WorkerFailure(value)
        self.close()
        raise failure

    def _cause_of_death(self) -> str:
        self.kill()
        code = self._process.wait()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        log = Path(self._folder, "log").read_text(errors="replace")[-_LOG_CHARACTERS:].strip()
        return f"the worker died ({cause}){': ' + log if log else ''}"


def serve(descriptor: int, lifeline: int) -> None:
    def follow_parent() -> None:
        os.read(lifeline, 1)  # returns only when the parent's end closes
        shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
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
        explained = isinstance(error, Error)
        with contextlib.suppress(OSError):
            connection.send((False, str(error) if explained else traceback.format_exception_only(error)[-1].strip()))
    watcher.join()
