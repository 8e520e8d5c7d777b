"""A model's pieces are collected, tuned on a cluster from the database alone, and then used with no tuning.

Each step could be another process on another machine: only model.db passes between them.
"""

import torch
from common import options
from torch import nn

import metasched as ms

device = "cuda" if torch.cuda.is_available() and options.target != "cpu" else "cpu"
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64)).to(device)
x = torch.randn(32, 64, device=device)


@torch.no_grad()
def run(**settings):
    torch.compiler.reset()
    return torch.compile(model, backend="metasched", options={"db": "model.db", **settings})(x)


run(trials=0)  # collects

workloads, counts = ms.load_workloads("model.db")  # or: metasched tune model.db --ray ADDRESS
ms.tune_all(workloads, counts, target=device, seconds=options.seconds, db="model.db", ray=options.ray)

found, expected = run(), model(x).detach()
print(f"relative error: {(found - expected).norm() / expected.norm():.1e}")
