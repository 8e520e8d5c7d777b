"""Whole models through the backend, beside eager PyTorch and default Inductor, each called as a user would.

python benchmarks/models.py --only resnet50,llama_token    # needs a GPU, torchvision and transformers

Weights are random. An error is that against the same weights in float32, and the script fails if ours is over twice
eager's. Afterwards, `--start` shows how soon a second process starts, with the database or with Inductor's cache.
"""

import argparse
import copy
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

from metasched.peers.racing import race, relative_error

# What PyTorch's elementwise, copying and reducing kernels are called, and those among them that scatter.
GLUE, SCATTER = re.compile(r"at::native|Memcpy|Memset|nchwToNhwc|nhwcToNchw"), re.compile(r"index_(copy|put)")
ROUNDS, CALLS = 15, 10


def from_torchvision(name, **settings):
    import torchvision

    model, images = torchvision.models.get_model(name, **settings), torch.randn(32, 3, 224, 224)
    for parameter in model.parameters():  # some start as zeros, or nearly, and would hide errors
        if parameter.abs().max() < 1e-4:
            nn.init.normal_(parameter, std=0.02)
    model(images)  # so that batch norms have statistics of real activations
    return model, [images], torch.float16


class Bert(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig())

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


class Llama(nn.Module):
    """Llama-3.2-1B's sizes. It gives the logits of the last token."""

    def __init__(self, cached=0, layers=16):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256, "num_hidden_layers": layers}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
        self.cached, self.cache = cached, None

    def start(self):
        """Fills a static cache up to its last place."""
        import transformers

        if self.cached:
            self.cache = transformers.StaticCache(self.model.config, self.cached)
            self.model(torch.arange(self.cached - 1, device=self.model.device)[None], past_key_values=self.cache)

    def rewind(self):
        """So that the next call computes the same token."""
        if self.cache:
            torch._foreach_sub_([layer.cumulative_length for layer in self.cache.layers], 1)

    def forward(self, tokens):
        return self.model(tokens, past_key_values=self.cache, use_cache=bool(self.cached), logits_to_keep=1).logits


MODELS = {
    "resnet50": partial(from_torchvision, "resnet50", norm_layer=partial(nn.BatchNorm2d, momentum=None)),
    "convnext": partial(from_torchvision, "convnext_tiny"),
    "vit": partial(from_torchvision, "vit_b_16"),
    "bert": lambda: (Bert(), [torch.randint(30000, (8, 512))], torch.float16),
    "llama_prompt": lambda: (Llama(), [torch.randint(30000, (1, 2048))], torch.bfloat16),
    "llama_token": lambda: (Llama(cached=1024), [torch.randint(30000, (1, 1))], torch.bfloat16),
}


def in_dtype(model, inputs, dtype):
    model = copy.deepcopy(model).to(dtype).eval()
    getattr(model, "start", lambda: None)()
    return model, [x.to(dtype) if x.is_floating_point() else x for x in inputs]


def repeatable(call, model):
    def rewound(*inputs):
        result = call(*inputs)
        model.rewind()
        return result

    return rewound if hasattr(model, "rewind") else call


def plain_race(calls, inputs):
    """Median microseconds of the wall clock for each call, in turns."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call(*inputs)
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call(*inputs)
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e6 / CALLS)
    return {name: statistics.median(each) for name, each in times.items()}


def kernels_of(call, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call(*inputs)
        torch.cuda.synchronize()
    return sorted((x for x in profile.key_averages() if x.device_time_total), key=lambda x: -x.device_time_total)


def made(make):
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device("cuda"):
        model, inputs, dtype = make()
    return model.to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in inputs], dtype


def compiled(name, model, backend, options):
    ours = {"db": options.folder / f"{name}.db", "report": print}
    ours |= {"seconds": options.seconds} if options.seconds else {}
    return torch.compile(model, backend=backend, options=ours if backend == "metasched" else None)


@torch.no_grad()
def time_start(name, make, options):
    model, inputs = in_dtype(*made(make))
    start = time.monotonic()
    compiled(name, model, options.start, options)(*inputs).cpu()
    print(f"{name} with {options.start}: first result in {time.monotonic() - start:.1f} s")


@torch.no_grad()
def compared(name, make, options):
    """Prints a model's figures. Gives Inductor's time over ours, and whether our error is small enough."""
    model, inputs, dtype = made(make)
    wide, wide_inputs = in_dtype(model, inputs, torch.float32)
    exact = wide(*wide_inputs).double()
    del wide
    model, inputs = in_dtype(model, inputs, dtype)
    calls = {"metasched": compiled(name, model, "metasched", options), "eager": model}
    calls |= {} if options.no_inductor else {"Inductor": compiled(name, model, "inductor", options)}
    calls, errors, starts = {each: repeatable(call, model) for each, call in calls.items()}, {}, {}
    for each, call in calls.items():
        start = time.monotonic()
        call(*inputs).cpu()
        starts[each], errors[each] = time.monotonic() - start, relative_error(call(*inputs), exact)
    times = race({x: (call, [inputs]) for x, call in calls.items()}) if options.graphs else plain_race(calls, inputs)
    print(f"{name}:")
    for each, call in calls.items():
        kernels = kernels_of(call, inputs)
        busy, glue, scatter = (
            sum(x.device_time_total for x in kernels if re.search(only, x.key)) for only in ("", GLUE, SCATTER)
        )
        print(
            f"  {each:10} {times[each]:9.1f} µs  {times[each] / times['metasched']:.3f}×  error {errors[each]:.1e}"
            f"  first result in {starts[each]:4.1f} s  kernels {busy:8.1f} µs, {glue / busy:.1%} in PyTorch's glue"
            f" ({scatter / busy:.1%} scatters)"
        )
        for event in kernels[: options.profile]:
            print(f"    {event.count:5} in {event.device_time_total:8.1f} µs  {event.key[:100]}")
    return times.get("Inductor", times["eager"]) / times["metasched"], errors["metasched"] <= 2 * errors["eager"]


def main(models, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(models))
    parser.add_argument("--seconds", type=float, help="of tuning for each model, in the place of the default")
    parser.add_argument("--folder", type=Path, default=Path(), help="for each model's own database")
    parser.add_argument("--start", choices=["metasched", "inductor"], help="only time the first call with this backend")
    parser.add_argument("--graphs", action="store_true", help="replay each call from a CUDA graph")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N kernels that take longest")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if options.start:
        for name in options.only.split(","):
            time_start(name, models[name], options)
        return
    results = {name: compared(name, models[name], options) for name in options.only.split(",")}
    ratios = [ratio for ratio, _ in results.values()]
    print(f"the peer's time over ours: least {min(ratios):.3f}, geometric mean {statistics.geometric_mean(ratios):.3f}")
    if wrong := [name for name, (_, is_right) in results.items() if not is_right]:
        sys.exit(f"further from float32 than rounding explains: {', '.join(wrong)}")


if __name__ == "__main__":
    main(MODELS, __doc__)
