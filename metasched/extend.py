"""What a rule, mutator, cost model or runner of your own is written against. docs/extending.md has examples."""

from metasched.codegen.source import Binary
from metasched.cost_model import XGBoostModel
from metasched.cost_model.features import features
from metasched.hardware.target import Target, resolve_target
from metasched.plan.planner import Plan
from metasched.runners import LocalRunner
from metasched.search.interfaces import CostModel, Failure, FailureKind, Mutator, Race, Runner
from metasched.space.fusion import absorb_producers, cache_result
from metasched.space.mutators import MUTATORS
from metasched.space.structure import Rule

__all__ = [
    "MUTATORS",
    "Binary",
    "CostModel",
    "Failure",
    "FailureKind",
    "LocalRunner",
    "Mutator",
    "Plan",
    "Race",
    "Rule",
    "Runner",
    "Target",
    "XGBoostModel",
    "absorb_producers",
    "cache_result",
    "features",
    "resolve_target",
]
