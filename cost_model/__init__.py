"""Predicts how fast a plan will run: a formula for a first guess, and XGBoost for what the formula misses."""

from metasched.cost_model.model import XGBoostModel

__all__ = ["XGBoostModel"]
