"""The builder and the runner that use this machine."""

from collections.abc import Sequence
from typing import Any

from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.codegen.source import Binary, Source
from metasched.compute.arrays import Array
from metasched.compute.workload import Workload
from metasched.errors import BuildError, LibraryUnavailable, TargetError
from metasched.hardware.target import Target
from metasched.runners.device_worker import DeviceWorker
from metasched.runners.hard_inputs import reference_work
from metasched.runners.slots import BACKGROUND_NICENESS, START_SECONDS, Pool, classified
from metasched.runners.worker import Worker, on_one_thread
from metasched.schedule.schedule import Schedule
from metasched.schedule.trace import Trace
from metasched.search.interfaces import Failure, FailureKind, Pick, Picked, Race, Recipe, Runner
from metasched.vendor import CUTLASS, GENERATED

_BUILD_SECONDS, SLOW_BUILD_SECONDS, _LEAST_RUN_SECONDS = 20.0, 900.0, 3.0
_LIBRARY_SECONDS = 30.0  # to load one, the first time that a worker calls it
_MOST_CALLS = 200  # a measurement may last as long as this many calls of the best kernel
_REFERENCE_SECONDS = 2e-6  # for each element, if all hard inputs need their many evaluations
_SLOWEST_FLOPS = {True: 2e11, False: 5e8}  # on a GPU and on a CPU: anything slower is taken to be stuck


class Toolchain:
    """What a build worker holds."""

    def build(self, workload: Workload, target: Target, recipe: Recipe) -> Binary | Picked | Failure | TargetError:
        if not isinstance(recipe, Pick):
            return self._compiled(workload, target, recipe)
        if (trace := recipe.choose(workload, target)) is None:
            return Failure(FailureKind.BUILD, "no candidate fits")
        built = self._compiled(workload, target, trace)
        return Picked(trace, built) if isinstance(built, Binary) else built

    def _compiled(self, workload: Workload, target: Target, recipe: Trace | Source) -> Binary | Failure | TargetError:
        try:
            if isinstance(recipe, Trace):
                recipe.apply(schedule := Schedule(workload))
                recipe = generate(schedule.program(), target, workload.name)
            return compile_source(recipe, keeps=False)  # only a winner will be wanted again
        except BuildError as error:
            return classified(FailureKind.BUILD, str(error))
        except LibraryUnavailable as error:
            return Failure(FailureKind.UNAVAILABLE, str(error))
        except TargetError as error:  # this machine has no compiler
            return error


class LocalBuilder:
    """Has a worker for each thread that builds at once."""

    def __init__(self, timeout: float = _BUILD_SECONDS) -> None:
        self._timeout, self._pool = (
            timeout,
            Pool(lambda _: Worker(Toolchain, environment=on_one_thread, niceness=BACKGROUND_NICENESS)),
        )

    def warm_up(self, workers: int = 1) -> None:
        """Starts them ahead of the first builds, since their imports take a second."""
        self._pool.warm_up(workers)

    def build(self, workload: Workload, target: Target, recipe: Recipe) -> Binary | Picked | Failure:
        kinds = FailureKind.BUILD, FailureKind.BUILD_TIMEOUT
        timeout = SLOW_BUILD_SECONDS if recipe.origin == CUTLASS else self._timeout
        built: Binary | Picked | Failure | TargetError = self._pool.call(
            "build", workload, target, recipe, timeout=timeout, kinds=kinds
        )
        if isinstance(built, TargetError):
            raise built
        return built

    def close(self) -> None:
        self._pool.close()


class LocalRunner(Runner):
    """Checks and times kernels in a worker that sees only the target's own GPU. All runners of a device share it."""

    def __init__(
        self, workload: Workload, target: Target, timeout: float | None = None, inputs: Sequence[Array] = ()
    ) -> None:
        work = workload.flops + 10 * workload.nbytes
        self._timeout = timeout or _LEAST_RUN_SECONDS + work / _SLOWEST_FLOPS[target.is_gpu]
        self._check_seconds = reference_work(workload.fixed) * _REFERENCE_SECONDS
        self._worker, self._measurer = DeviceWorker.join(workload, target, inputs)

    def prepare(self) -> Failure | None:
        return self._worker.prepare(self._measurer)

    def measure(self, binary: Binary, best_us: float | None) -> float | Failure:
        timeout = self._deadline(best_us) + (0 if binary.source.origin == GENERATED else _LIBRARY_SECONDS)
        result: float | Failure = self._call("measure", binary, best_us, timeout=timeout)
        return result

    def race(self, binaries: Sequence[Binary], best_us: float, seconds: float) -> Race | Failure:
        failure: Failure | None = self._call("prepare_race", timeout=START_SECONDS)
        return failure or self._call("race", binaries, seconds, timeout=seconds + self._deadline(best_us))

    def interrupt(self) -> None:
        self._worker.interrupt(self._measurer)

    def close(self) -> None:
        self._worker.leave(self._measurer)

    def _deadline(self, best_us: float | None) -> float:
        if best_us is None:
            return self._check_seconds + self._timeout
        return self._check_seconds + min(self._timeout, _LEAST_RUN_SECONDS + _MOST_CALLS * best_us / 1e6)

    def _call(self, method: str, *args: object, timeout: float) -> Any:
        return self._worker.call(self._measurer, method, *args, timeout=timeout)
