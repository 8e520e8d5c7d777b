"""Whole models through the backend, called plainly, beside eager PyTorch and Inductor, each replayed from a CUDA graph.

python benchmarks/models.py --only resnet50,llama_token    # needs a GPU, torchvision and transformers

Weights are random. An error is that against the same weights in float32, and the script fails if ours is over twice
eager's. Afterwards, `--start` shows how soon a second process starts, with the database or with Inductor's cache.
"""

import argparse
import copy
import statistics
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import nn

from metasched.peers.racing import relative_error

ROUNDS, CALLS, WARM_UP = 15, 10, 24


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


class WhisperEncoder(nn.Module):
    """Of Whisper-small's sizes."""

    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
        self.model = transformers.WhisperModel(transformers.WhisperConfig(**sizes, decoder_layers=0)).encoder

    def forward(self, spectra):
        return self.model(spectra).last_hidden_state


class Int4Linear(nn.Module):
    """Weights in groups of 128, as torchao and gpt-fast keep them. In float32 it multiplies by their decoded values."""

    def __init__(self, weight, group=128):
        super().__init__()
        groups = weight.float().unflatten(1, (-1, group))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = ((high - low) / 15).bfloat16()
        values = ((groups - low) / scales).round().clamp(0, 15)
        zeros, nibbles = (low + 8 * scales).bfloat16(), values.flatten(1).to(torch.uint8)
        self.group, self.decoded = group, ((values - 8) * scales + zeros).flatten(1)
        self.packed = nn.Buffer(torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8))
        self.scales_and_zeros = nn.Buffer(torch.cat([scales, zeros], 2).transpose(0, 1).contiguous())

    def forward(self, x):
        if x.dtype is torch.float32:
            return x @ self.decoded.T
        rows = torch._weight_int4pack_mm(x.flatten(0, -2), self.packed, self.group, self.scales_and_zeros)
        return rows.unflatten(0, x.shape[:-1])


def in_int4(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int4Linear(child.weight))
    return model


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


PEERS = {"inductor": "default", "max-autotune": "max-autotune-no-cudagraphs"}  # the modes of torch.compile
MODELS = {
    "resnet50": partial(from_torchvision, "resnet50", norm_layer=partial(nn.BatchNorm2d, momentum=None)),
    "convnext": partial(from_torchvision, "convnext_tiny"),
    "vit": partial(from_torchvision, "vit_b_16"),
    "bert": lambda: (Bert(), [torch.randint(30000, (8, 512))], torch.float16),
    "llama_prompt": lambda: (Llama(), [torch.randint(30000, (1, 2048))], torch.bfloat16),
    "llama_token": lambda: (Llama(cached=1024), [torch.randint(30000, (1, 1))], torch.bfloat16),
    "whisper": lambda: (WhisperEncoder(), [torch.randn(8, 80, 3000)], torch.float16),
    "mobilenet": partial(from_torchvision, "mobilenet_v2", norm_layer=partial(nn.BatchNorm2d, momentum=None)),
    "llama_int4": lambda: (in_int4(Llama(cached=1024)), [torch.randint(30000, (1, 1))], torch.bfloat16),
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


def replayed(call, inputs):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call(*inputs)
    return lambda *_: graph.replay() or result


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
    """The launches and the microseconds of each. Where two overlap, the time counts for the earlier."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call(*inputs)
        torch.cuda.synchronize()
    events = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    counts, times, end = Counter(x.name for x in events), Counter(), 0
    for event in sorted(events, key=lambda x: x.time_range.end):
        times[event.name] += event.time_range.end - max(event.time_range.start, end)
        end = event.time_range.end
    return counts, times


def made(make):
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device("cuda"):
        model, inputs, dtype = make()
    return model.to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in inputs], dtype


def compiled(name, model, backend, options):
    ours = {"db": options.folder / f"{name}.db", "report": print}
    ours |= {"seconds": options.seconds} if options.seconds else {}
    if backend in PEERS:
        return torch.compile(model, mode=PEERS[backend])
    return torch.compile(model, backend=backend, options=ours)


@torch.no_grad()
def time_start(name, make, options):
    model, inputs = in_dtype(*made(make))
    start = time.monotonic()
    compiled(name, model, options.start, options)(*inputs).cpu()
    print(f"{name} with {options.start}: first result in {time.monotonic() - start:.1f} s")


@torch.no_grad()
def compared(name, make, options):
    """Prints a model's figures. Gives the best peer's time over ours, and whether our error is small enough."""
    model, inputs, dtype = made(make)
    wide, wide_inputs = in_dtype(model, inputs, torch.float32)
    exact = wide(*wide_inputs).double()
    del wide
    model, inputs = in_dtype(model, inputs, dtype)
    calls = {"metasched": compiled(name, model, "metasched", options), "eager": model}
    calls |= {peer: compiled(name, model, peer, options) for peer in options.peers}
    calls, errors, starts = {each: repeatable(call, model) for each, call in calls.items()}, {}, {}
    for each, call in reversed(calls.items()):
        start = time.monotonic()
        call(*inputs).cpu()
        starts[each], errors[each] = time.monotonic() - start, relative_error(call(*inputs), exact)
    calls = {each: call if each == "metasched" else replayed(call, inputs) for each, call in calls.items()}
    for _ in range(WARM_UP):
        calls["metasched"](*inputs)
    times = plain_race(calls, inputs)
    print(f"{name}:")
    for each, call in calls.items():
        counts, busy = kernels_of(call, inputs)
        generated = sum(us for kernel, us in busy.items() if kernel.startswith("kernel_"))
        print(
            f"  {each:12} {times[each]:9.1f} µs  {times[each] / times['metasched']:.3f}×  error {errors[each]:.1e}"
            f"  first result in {starts[each]:4.1f} s  {counts.total()} kernels in {busy.total():.1f} µs,"
            f" {generated / busy.total():.1%} generated"
        )
        for kernel, us in busy.most_common(options.profile):
            print(f"    {counts[kernel]:5} in {us:8.1f} µs  {kernel[:100]}")
    own = times.pop("metasched")
    return min(times.values()) / own, errors["metasched"] <= 2 * errors["eager"]


def main(models, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(models))
    parser.add_argument("--seconds", type=float, help="of tuning for each model, in the place of the default")
    parser.add_argument("--folder", type=Path, default=Path(), help="for each model's own database")
    parser.add_argument("--start", choices=["metasched", "inductor"], help="only time the first call with this backend")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["inductor"], help="beside eager")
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
