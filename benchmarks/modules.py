"""Twenty small modules on large float16 tensors: a product or a convolution in NCHW, and then a mix of other calls.

python benchmarks/modules.py --only conv_group_norm    # needs a GPU; the options and the method are those of models.py
"""

from functools import partial

import torch
from models import main
from torch import nn
from torch.nn import functional as F


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def module(shape, layers):
    model = nn.Sequential(*(each if isinstance(each, nn.Module) else Then(each) for each in layers()))
    return model, [torch.randn(shape)], torch.float16


def conv(channels, filters, **settings):
    return nn.Conv2d(channels, filters, 3, **settings)


ROWS, IMAGES, THIN, VOLUMES = (4096, 2048), (64, 64, 56, 56), (128, 8, 128, 128), (16, 16, 32, 32, 32)
LAYERS = {
    "linear_gelu_softmax": (ROWS, lambda: [nn.Linear(2048, 4096), nn.GELU(), nn.Softmax(1)]),
    "linear_group_norm": (ROWS, lambda: [nn.Linear(2048, 4096), nn.GroupNorm(16, 4096), nn.Hardtanh()]),
    "linear_mish_mean": (ROWS, lambda: [nn.Linear(2048, 2048), nn.Mish(), lambda x: x.mean(1)]),
    "linear_logsumexp": (ROWS, lambda: [nn.Linear(2048, 4096), lambda x: x.logsumexp(1), nn.LeakyReLU()]),
    "linear_batch_norm": (ROWS, lambda: [nn.Linear(2048, 2048), nn.BatchNorm1d(2048), nn.SiLU(), lambda x: x * 0.5]),
    "linear_glu_layer_norm": (ROWS, lambda: [nn.Linear(2048, 4096), nn.GLU(), nn.LayerNorm(2048)]),
    "linear_pool_sum": (ROWS, lambda: [nn.Linear(2048, 4096), nn.MaxPool1d(4), lambda x: x.sum(0) / 4096, torch.tanh]),
    "conv_alone": (IMAGES, lambda: [conv(64, 64, padding=1)]),
    "conv_group_norm": (IMAGES, lambda: [conv(64, 128, padding=1), nn.GroupNorm(32, 128), nn.SiLU()]),
    "conv_instance_norm": (THIN, lambda: [conv(8, 32), nn.InstanceNorm2d(32), lambda x: x / 2]),
    "conv_relu_max_pool": (IMAGES, lambda: [conv(64, 128), nn.ReLU(), nn.MaxPool2d(2)]),
    "conv_mish_mean": (THIN, lambda: [conv(8, 64), nn.Mish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]),
    "conv_min_tanh": (THIN, lambda: [conv(8, 64), lambda x: x.amin(1, keepdim=True), torch.tanh]),
    "conv_channel_softmax": (THIN, lambda: [conv(8, 16), nn.Softmax(1), nn.AvgPool2d(3, 2, 1)]),
    "conv_batch_norm_scale": (IMAGES, lambda: [conv(64, 128, stride=2), nn.BatchNorm2d(128), nn.Hardswish()]),
    "depthwise_gelu": (IMAGES, lambda: [conv(64, 64, padding=1, groups=64), nn.GELU()]),
    "grouped_shuffle": (IMAGES, lambda: [conv(64, 128, padding=1, groups=4), nn.ELU(), nn.PixelShuffle(2)]),
    "transposed_clamp": (IMAGES, lambda: [nn.ConvTranspose2d(64, 32, 4, 2, 1), lambda x: x.clamp(-1, 1), F.softplus]),
    "conv3d_group_norm_mean": (
        VOLUMES,
        lambda: [nn.Conv3d(16, 32, 3), nn.GroupNorm(4, 32), F.relu, lambda x: x.mean(1)],
    ),
    "conv3d_pool_softmax": (VOLUMES, lambda: [nn.Conv3d(16, 32, 3, padding=1), nn.MaxPool3d(2), nn.LogSoftmax(1)]),
}
MODULES = {name: partial(module, *each) for name, each in LAYERS.items()}

if __name__ == "__main__":
    main(MODULES, __doc__)
