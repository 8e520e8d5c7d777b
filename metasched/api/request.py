"""The arguments of a search, and their checks."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from metasched.api.vendor_candidates import vendor_candidates
from metasched.compute.workload import Workload
from metasched.cost_model import XGBoostModel
from metasched.cost_model.winners import shipped_winners
from metasched.database import DEFAULT_PATH
from metasched.errors import ArgumentError, TuningError, unknown
from metasched.files import FilePath
from metasched.hardware.target import Target
from metasched.runners import Equipment, LocalFarm, LocalRunner, RayFarm
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace
from metasched.search.budget import Budget
from metasched.search.interfaces import CostModel, Farm, Mutator, Pick, Runner, Strategy
from metasched.search.sampler import Sampler
from metasched.search.schedulers import SCHEDULERS
from metasched.search.searcher import SearchSpace
from metasched.search.strategies import Evolution, RandomSearch, Winners
from metasched.space import sketches
from metasched.space.generator import Rules, library_sketches
from metasched.space.handwritten import Space, sketches_of
from metasched.space.mutators import MUTATORS
from metasched.space.vendor import refusal
from metasched.vendor import CUBLAS, CUTLASS, GENERATED, ORIGINS

DEFAULT_SECONDS = 20.0
STRATEGIES = ("evolution", "random")
DatabasePath = FilePath | None


def checked_origins(given: object) -> list[str]:
    origins = list(given) if isinstance(given, list | tuple | set) else [given]
    for origin in origins or [None]:
        if origin not in ORIGINS:
            raise ArgumentError(unknown("origin", origin, ORIGINS))
    return list(map(str, origins))


def first_pick(workload: Workload, target: Target, seed: int) -> Trace | None:
    sampler = Sampler(sketches(workload, target), target, seed)
    favourite = Evolution(sampler, XGBoostModel(target, seed), MUTATORS, _winners_on(target)).favourite()
    return favourite.trace if favourite else None


def _winners_on(target: Target) -> Winners | None:
    return shipped_winners if target.is_gpu else None


class Request(NamedTuple):
    """The arguments of `tune`, other than the workload."""

    target: str | Target = "auto"
    seconds: float | None = None
    trials: int | None = None
    db: DatabasePath = DEFAULT_PATH
    seed: int = 0
    ray: str | None = None
    origins: Sequence[str] = ORIGINS
    strategy: str = "evolution"
    rules: Rules = "default"
    space: Space | None = None
    mutators: Sequence[Mutator] = MUTATORS
    cost_model: CostModel | None = None
    runner: Callable[[Workload, Target], Runner] = LocalRunner
    device: str | None = None
    scheduler: str = "gain"

    def budget(self, workloads: int = 1) -> Budget:
        """Also checks the other arguments."""
        seconds, trials = self.seconds, self.trials
        if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
        if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 0):
            raise ArgumentError(f"trials must be an integer of at least 0, not {trials!r}")
        if not isinstance(self.seed, numbers.Integral):
            raise ArgumentError(f"seed must be an integer, not {self.seed!r}")
        if self.strategy not in STRATEGIES:
            raise ArgumentError(unknown("strategy", self.strategy, STRATEGIES))
        checked_origins(self.origins)
        for key, value in ("ray", self.ray), ("device", self.device):
            if value is not None and not (isinstance(value, str) and value):
                raise ArgumentError(f"{key} must be a name or None, not {value!r}")
        if self.scheduler not in list(SCHEDULERS):
            raise ArgumentError(unknown("scheduler", self.scheduler, SCHEDULERS))
        if workloads > 1 and self.cost_model is not None:
            raise ArgumentError("a cost model of your own serves one workload; tune them one by one")
        self._check_parts()
        if seconds is None and trials is None:
            return Budget(DEFAULT_SECONDS * workloads, None, may_settle=True)
        return Budget(seconds, trials)

    def _check_parts(self) -> None:
        if self.space is not None and self.rules != "default":
            raise ArgumentError("give rules or a space, not both; a space may list the sketches of ms.sketches")
        if not (isinstance(self.mutators, list | tuple) and self.mutators and all(map(callable, self.mutators))):
            raise ArgumentError(f"mutators must be a list of one or more functions, not {self.mutators!r:.80}")
        model = self.cost_model
        if model is not None and (isinstance(model, type) or not isinstance(model, CostModel)):
            raise ArgumentError(f"cost_model must be an object with the methods update and predict, not {model!r:.80}")
        if not callable(self.runner):
            raise ArgumentError("runner must be a class or a function that makes one from the workload and the target")

    def make_strategy(self, sampler: Sampler) -> Strategy:
        if self.strategy == "random":
            return RandomSearch(sampler)
        model = XGBoostModel(sampler.target, int(self.seed)) if self.cost_model is None else self.cost_model
        return Evolution(sampler, model, self.mutators, _winners_on(sampler.target))

    def make_space(self, workload: Workload, target: Target) -> list[Sketch]:
        """Libraries join the default space. Another is searched alone, unless nothing else may compete."""
        origins = checked_origins(self.origins)
        if self.space is None:
            own = sketches(workload, target, self.rules)
            is_default = "default" in (self.rules if isinstance(self.rules, list | tuple) else [self.rules])
        else:
            own, is_default = sketches_of(self.space, workload, target), False
        own = [sketch for sketch in own if sketch.trace.origin in origins]
        libraries = [x for x in (CUBLAS, CUTLASS) if x in origins and target.is_gpu and (is_default or not own)]
        space = own + [sketch for library in libraries for sketch in library_sketches(workload, target, library)]
        if not space and GENERATED in origins:
            raise ArgumentError(f"the rules or the space call a library that is not among the origins {origins}")
        if not space:
            raise TuningError(f"{refusal(workload, target, origins)}; add the origin {GENERATED}")
        return space

    def search_space(
        self, workload: Workload, target: Target, made: Callable[[], list[Sketch]] | None = None
    ) -> SearchSpace:
        """`made` gives the sketches, if they may have been made already."""
        space = made() if made else self.make_space(workload, target)
        generated = [sketch for sketch in space if sketch.trace.origin == GENERATED]
        calls = (schedule.trace for schedule in vendor_candidates((x for x in space if x not in generated), target))
        sampler = Sampler(generated, target, int(self.seed))
        return SearchSpace(sampler, self.make_strategy(sampler), calls)

    def make_pick(self) -> Pick | None:
        """None if the search has parts of the user's own, which a builder's process may be unable to import."""
        parts = self.strategy, self.rules, self.space, tuple(self.mutators), self.cost_model
        if parts != ("evolution", "default", None, MUTATORS, None) or GENERATED not in checked_origins(self.origins):
            return None
        return Pick(partial(first_pick, seed=int(self.seed)))

    def make_farm(self) -> Farm:
        equipment = Equipment(self.runner)
        if self.ray is None:
            return LocalFarm(self.target, self.device, equipment)
        return RayFarm(self.ray, self.target, self.device, equipment)
