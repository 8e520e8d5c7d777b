import torch
from torch import nn
from torch.nn import functional as F


def compiled(function, dynamic=None, **options):
    reports = []
    options = {"db": None, "report": reports.append} | options
    return torch.compile(function, backend="metasched", options=options, dynamic=dynamic, fullgraph=True), reports


def assert_agree(found, expected, limit=2e-5):
    """In their values, and in all that eager code after them could notice."""
    found, expected = (x if isinstance(x, tuple | list) else [x] for x in (found, expected))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert all(a == b for a, b, size in zip(ours.stride(), theirs.stride(), ours.shape) if size > 1)
        assert (ours.double() - theirs.double()).norm() <= limit * theirs.double().norm()


def with_gradients(function, inputs, parameters):
    result = function(*inputs)
    weights = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape).to(result.dtype)
    wanted = [each for each in (*inputs, *parameters) if each.requires_grad]
    return result.detach(), *torch.autograd.grad(result, wanted, weights)


def with_saved(function, inputs, parameters=()):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return with_gradients(function, inputs, parameters), saved


def without_copies(names):
    """Those that arrange a product's factors or its result."""
    return [name for name in names if not name.startswith("copy ")]


def steps(reports):
    """The names of the kernels other than copies, without their sizes."""
    names = (kernel.workload.name for report in reports for kernel, count in report.taken for _ in range(count))
    return [
        " ".join(word for word in name.split() if "=" not in word and word != "then") for name in without_copies(names)
    ]


def used(module):
    """Gives batch norms statistics and weights that are not the identity's."""
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d | nn.LayerNorm)):
        for vector in (*norm.parameters(), *(x for x in norm.buffers() if x.is_floating_point())):
            vector.data.uniform_(0.5, 1.5)
    return module


class ConvNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))
        self.head = nn.Linear(width, 5)
        used(self)

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.relu(self.block(x) + x).mean((2, 3)))


class MLP(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), nn.LayerNorm(width)
        used(self)

    def forward(self, x):
        return self.norm(self.down(F.gelu(self.up(x))) + x)
