"""Whole models in float16: the backend beside eager PyTorch and default torch.compile, all under CUDA graphs.

python benchmarks/models.py --seconds 200 --only resnet50    # needs a GPU, torchvision and transformers

What the database lacks is tuned first. An error is that against the same weights in float32, and the script
fails if ours is over twice eager's.
"""

import argparse
import copy
import sys
import time
from functools import partial

import numpy as np
import torch
from torch import nn

from metasched.bench.racing import race, relative_error, set_up_pytorch


def resnet50():
    """Channels-last, which is the faster layout for the peers too."""
    import torchvision

    model = torchvision.models.resnet50(norm_layer=partial(nn.BatchNorm2d, momentum=None))
    model.to("cuda", memory_format=torch.channels_last)
    images = torch.randn(32, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    model(images)  # so that the norms have statistics of real activations
    return model, images.half()


class Bert(nn.Module):
    """BertModel would make up a mask while it is traced or captured, which takes the peers off fused attention."""

    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig())

    def forward(self, tokens):
        states = self.model.encoder(self.model.embeddings(tokens)).last_hidden_state
        return states, self.model.pooler(states)


class LlamaBlock(nn.Module):
    def __init__(self):
        from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

        super().__init__()
        self.norm, self.mlp = LlamaRMSNorm(4096), LlamaMLP(LlamaConfig(hidden_size=4096, intermediate_size=14336))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


MODELS = {
    "resnet50": resnet50,
    "bert": lambda: (Bert(), torch.randint(30000, (8, 512))),
    "llama_1": lambda: (LlamaBlock(), torch.randn(1, 1, 4096).half()),
    "llama_2048": lambda: (LlamaBlock(), torch.randn(1, 2048, 4096).half()),
}


def flat(results):
    return torch.cat([each.flatten() for each in (results if isinstance(results, tuple) else [results])])


def in_float32(model, x):
    return copy.deepcopy(model).float(), x.float() if x.is_floating_point() else x


def print_profile(name, call, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call(x)
        torch.cuda.synchronize()
    print(f"  the kernels of {name}:")
    kernels = [event for event in profile.key_averages() if event.device_time_total]
    for event in sorted(kernels, key=lambda each: -each.device_time_total)[:12]:
        print(f"  {event.count:5} in {event.device_time_total:8.1f} µs  {event.key[:110]}")


@torch.no_grad()
def inference(name, ours, options):
    with torch.device("cuda"):
        model, x = MODELS[name]()
    wide, wide_x = in_float32(model.half().eval(), x)
    exact, start = flat(wide(wide_x)).double(), time.monotonic()
    calls = {"metasched": ours(model), "eager": model}
    calls["metasched"](x)
    print(f"{name}: the first call took {time.monotonic() - start:.0f} s")
    if not options.no_compile:
        calls["torch.compile"] = torch.compile(model)
    results = {each: flat(call(x)) for each, call in calls.items()}
    errors = {each: relative_error(result, exact) for each, result in results.items()}
    times = race({each: (call, [[x]]) for each, call in calls.items()})
    for each, microseconds in times.items():
        print(f"  {each:14} {microseconds:8.1f} µs  {microseconds / times['metasched']:.3f}×  error {errors[each]:.1e}")
    print(f"  metasched differs from eager by {relative_error(results['metasched'], results['eager'].double()):.1e}")
    for each in calls if options.profile else ():
        print_profile(each, calls[each], x)
    return errors


def gradients(ours):
    """Of a small network with a strided convolution, a norm and an MLP. Its functions are smooth."""
    layers = nn.Conv2d(16, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.GELU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(4096, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 64)).cuda().half()
    x, weights = torch.randn(32, 16, 16, 16).cuda().half().requires_grad_(), torch.randn(32, 64).cuda().half()

    def of(call, module, x):
        return torch.autograd.grad((call(x) * weights).sum(), [x, *module.parameters()])

    wide, wide_x = in_float32(model, x)
    exact, errors = of(wide, wide, wide_x), {}
    for name, call in ("metasched", ours(model)), ("eager", model):
        pairs = zip(of(call, model, x), exact)
        errors[name] = np.max([relative_error(found, wanted.double()) for found, wanted in pairs])  # keeps a NaN
        print(f"gradients by {name}: the worst of {len(exact)} has an error of {errors[name]:.1e}")
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join([*MODELS, "gradients"]))
    parser.add_argument("--seconds", type=float, default=200, help="of tuning, for each model")
    parser.add_argument("--db", default="models.db")
    parser.add_argument("--origins", default="generated")
    parser.add_argument("--retune", action="store_true", help="go on tuning what the database has")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    options = parser.parse_args()
    chosen = {"seconds": options.seconds, "db": options.db, "retune": options.retune, "report": print}
    ours = partial(torch.compile, backend="metasched", options=chosen | {"origins": options.origins.split(",")})
    set_up_pytorch()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.only.split(","):
        torch.manual_seed(0)
        torch.compiler.reset()
        errors = gradients(ours) if name == "gradients" else inference(name, ours, options)
        if not errors["metasched"] <= 2 * errors["eager"]:
            sys.exit(f"{name}: metasched is further from float32 than rounding explains")


if __name__ == "__main__":
    main()
