"""Predicts with trees in XGBoost's JSON format, such as the prior that is shipped."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from metasched.cost_model.booster import Floats

PRIOR = Path(__file__).with_name("prior.json")


class Forest:
    def __init__(self, text: str | bytes) -> None:
        trees = json.loads(text)["learner"]["gradient_booster"]["model"]["trees"]
        sizes = [len(tree["left_children"]) for tree in trees]
        left, right, self._features, values = (
            np.concatenate([tree[key] for tree in trees])
            for key in ("left_children", "right_children", "split_indices", "split_conditions")
        )
        self._roots = np.cumsum([0, *sizes[:-1]])
        self._values = values.astype(np.float32)  # a threshold, or in a leaf its result
        # A leaf leads to itself, so that all trees can be walked in step.
        children = np.stack([left, right]) + np.repeat(self._roots, sizes)
        self._children = np.where(left < 0, np.arange(len(left)), children).T.ravel()
        self._depth, level = 0, self._roots
        while len(level := children[:, level[left[level] >= 0]].ravel()):
            self._depth += 1

    def predict(self, rows: Floats) -> Floats:
        nodes, starts = np.tile(self._roots, (len(rows), 1)), np.arange(len(rows))[:, None] * rows.shape[1]
        for _ in range(self._depth):
            goes_right = rows.take(starts + self._features.take(nodes)) >= self._values.take(nodes)
            nodes = self._children.take(2 * nodes + goes_right)
        sums: Floats = self._values.take(nodes).sum(axis=1)
        return sums


@cache
def shipped() -> Forest:
    return Forest(PRIOR.read_bytes())
