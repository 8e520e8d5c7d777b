"""An operator of your own: each row's cross-entropy loss and its best guess, with a reducer of your own."""

import math

import numpy as np
from common import options, report

import metasched as ms


def merge(a, b):
    """Two (greatest value, sum of exp(value - greatest)) pairs as one, so that a row is read only once."""
    peak = ms.maximum(a[0], b[0])
    rescaled = [ms.where(top == peak, total, total * ms.exp(top - peak)) for top, total in (a, b)]
    return peak, rescaled[0] + rescaled[1]


log_sum_exp = ms.reducer(merge, identity=(-math.inf, 0))
ROWS, CLASSES = 256, 1000
logits, labels = ms.placeholder((ROWS, CLASSES), name="logits"), ms.placeholder(ROWS, "int32", "labels")
r = ms.reduce_axis(CLASSES)
peak, total = ms.compute(ROWS, lambda i: log_sum_exp((logits[i, r], 1.0), axis=r), "stats")
loss = ms.compute(ROWS, lambda i: peak[i] + ms.log(total[i]) - logits[i, labels[i] % CLASSES], "loss")
guess = ms.compute(ROWS, lambda i: ms.argmax(logits[i, r], axis=r), "guess")

kernel = ms.tune(ms.Workload([logits, labels], [loss, guess]), options.target, options.seconds)
rng = np.random.default_rng(0)
x, y = rng.standard_normal((ROWS, CLASSES), np.float32), rng.integers(0, CLASSES, ROWS, np.int32)
losses, guesses = kernel(x, y)
assert (guesses == x.argmax(1)).all()
report(kernel, losses, np.log(np.exp(x).sum(1)) - x[range(ROWS), y])
