"""The arguments of a search, and their checks."""

import math
import numbers
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metasched.compute.workload import Workload
from metasched.cost_model import XGBoostModel
from metasched.database import DEFAULT_PATH, GENERATED
from metasched.errors import ArgumentError, unknown
from metasched.runners import Equipment, LocalFarm, LocalRunner, RayFarm
from metasched.schedule.sketch import Sketch
from metasched.search.interfaces import CostModel, Farm, Mutator, Runner, Strategy
from metasched.search.sampler import Sampler
from metasched.search.schedulers import SCHEDULERS
from metasched.search.strategies import Evolution, RandomSearch
from metasched.search.tuner import Budget
from metasched.space import sketches
from metasched.space.generator import Rules
from metasched.space.handwritten import Space, sketches_of
from metasched.space.mutators import MUTATORS
from metasched.target import Target

DEFAULT_SECONDS = 20.0
ORIGINS = (GENERATED, "cutlass", "cublas")
STRATEGIES = ("evolution", "random")
DatabasePath = str | os.PathLike[str] | None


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
        origins = list(self.origins) if isinstance(self.origins, list | tuple | set) else [self.origins]
        for origin in origins:
            if origin not in ORIGINS:
                raise ArgumentError(unknown("origin", origin, ORIGINS))
        if GENERATED not in origins:
            raise ArgumentError(f"this version has no library candidates, so origins must include {GENERATED!r}")
        for key, value in ("ray", self.ray), ("device", self.device):
            if value is not None and not (isinstance(value, str) and value):
                raise ArgumentError(f"{key} must be a name or None, not {value!r}")
        if self.scheduler not in list(SCHEDULERS):
            raise ArgumentError(unknown("scheduler", self.scheduler, SCHEDULERS))
        if workloads > 1 and self.cost_model is not None:
            raise ArgumentError("a cost model of your own serves one workload; tune them one by one")
        self._check_parts()
        return Budget(DEFAULT_SECONDS * workloads if seconds is None and trials is None else seconds, trials)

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
        return Evolution(sampler, model, self.mutators)

    def make_space(self, workload: Workload, target: Target) -> list[Sketch]:
        return (
            sketches(workload, target, self.rules) if self.space is None else sketches_of(self.space, workload, target)
        )

    def make_farm(self) -> Farm:
        equipment = Equipment(self.runner)
        if self.ray is None:
            return LocalFarm(self.target, self.device, equipment)
        return RayFarm(self.ray, self.target, self.device, equipment)
