"""Training steps through the backend, called plainly, beside eager PyTorch and Inductor.

python benchmarks/training.py --only llama,resnet50 --seconds 120    # needs a GPU, torchvision and transformers

A step computes the loss and all gradients, in bfloat16. Each mode of Inductor is timed plainly and from a CUDA graph.
Errors are those of each parameter's gradient against the same weights in float32, and the script fails if one of ours
is over twice eager's. Dropout is off, so that all compute the same. `--steps` then trains each model with AdamW,
eagerly and through the backend, and fails if the losses part.
"""

import argparse
import copy
import re
import statistics
import sys
import sysconfig
import time
from collections import Counter
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from models import PEERS, WARM_UP, from_torchvision, kernels_of, plain_race, replayed
from torch import nn

from metasched.peers.racing import relative_error, set_up_pytorch

BATCHES, MOST_GAP = 8, 0.02  # between the mean losses of so many batches, relative to the first
NOISE = 0.5  # a gradient of which eager gets less right is only rounding, as that of the keys' bias is


class Classifier(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.model(images), labels)


class LanguageModel(Classifier):
    def forward(self, tokens):
        logits = self.model(tokens, use_cache=False).logits
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())


def classifier(name, layout=torch.contiguous_format):
    model, images = from_torchvision(name)[0].to(memory_format=layout), torch.randn(64, 3, 224, 224)
    return Classifier(model), [images.to(memory_format=layout), torch.randint(1000, (64,))]


def llama():
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 16}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=32000))
    return LanguageModel(model), [torch.randint(32000, (4, 2048))]


def gpt2():
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    return LanguageModel(model), [torch.randint(50257, (8, 1024))]


MODELS = {
    "llama": llama,
    "gpt2": gpt2,
    "vit": partial(classifier, "vit_b_16"),
    "resnet50": partial(classifier, "resnet50", torch.channels_last),
}


def step(call, parameters, *inputs):
    return torch.autograd.grad(call(*inputs), parameters)


def peak_megabytes(call, inputs):
    """Beyond what is held between steps."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*inputs)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def errors_of(gradients, exact):
    return torch.tensor([relative_error(x, y.double()) for x, y in zip(gradients, exact, strict=True)])


def trained(call, model, update, batches, steps):
    """The mean loss of each few steps. The model gets its weights back."""
    before, losses = copy.deepcopy(model.state_dict()), []
    for batch in islice(cycle(batches), steps - steps % BATCHES):
        model.zero_grad()
        (loss := call(*batch)).backward()
        update()
        losses.append(loss.detach().float())
    model.load_state_dict(before)
    return torch.stack(losses).view(-1, BATCHES).mean(1).cpu()


def prose(count):
    """Numbers for the words of Python's own library, which every machine has. The commonest get the lowest."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for file in files for word in re.findall(rb"\w+|\S", file.read_bytes())]
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    return torch.tensor([ranks[word] for word in islice(cycle(words), count)])


def batches_like(model, inputs, steps):
    """A language model gets text. Random tokens it could only learn by heart, from a step that chance decides."""
    if not isinstance(model, LanguageModel):
        return [[x.roll(n, 0) if x.is_floating_point() else (x + n) % x.max() for x in inputs] for n in range(BATCHES)]
    (tokens,) = inputs
    rows = (prose(steps * tokens.numel()) % model.model.config.vocab_size).view(-1, tokens.shape[1])
    return [[batch.clone()] for batch in rows[torch.randperm(len(rows))].to(tokens.device).split(len(tokens))]


def follows_eager(compiled, model, inputs, steps, settings):
    """Prints the losses, and the time of an optimizer's step beside that of PyTorch's fused one."""
    batches = batches_like(model, inputs, steps)
    adamw = partial(torch.optim.AdamW, lr=1e-4, capturable=True)
    fused, plain = adamw(model.parameters(), fused=True).step, adamw(model.parameters(), foreach=True).step
    updates = {"fused": fused, "ours": torch.compile(plain, backend="metasched", options=settings)}
    eager, ours = (trained(x, model, y, batches, steps) for x, y in zip((model, compiled), updates.values()))
    gap, times = (ours - eager).abs().max() / eager[0], plain_race(updates, [])
    print(
        f"  loss from {eager[0]:.3f} to {ours[-1]:.3f}, and eager's to {eager[-1]:.3f}; at most {gap:.1%} apart."
        f" AdamW takes {times['ours']:.0f} µs, and PyTorch's fused one {times['fused']:.0f}"
    )
    return gap <= MOST_GAP


def compared(name, options):
    """Prints a model's figures. Gives the best peer's time over ours, and whether our errors are small enough."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device("cuda"):
        model, inputs = MODELS[name]()
    model, inputs = model.bfloat16().train(), [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    wide = copy.deepcopy(model).float()
    exact = step(wide, list(wide.parameters()), *(x.float() if x.is_floating_point() else x for x in inputs))
    del wide
    ours = {"db": options.folder / f"training_{name}.db", "report": print, "seconds": options.seconds}
    calls = {"eager": model} | {peer: torch.compile(model, mode=PEERS[peer]) for peer in options.peers}
    calls |= {"metasched": (compiled := torch.compile(model, backend="metasched", options=ours))}
    calls = {who: partial(step, call, list(model.parameters())) for who, call in calls.items()}
    errors, starts, peaks = {}, {}, {}
    for who, call in calls.items():
        start = time.monotonic()
        call(*inputs)[0].cpu()
        starts[who], errors[who] = time.monotonic() - start, errors_of(call(*inputs), exact)
        peaks[who] = peak_megabytes(call, inputs)
    for _ in range(WARM_UP):
        calls["metasched"](*inputs)
    graphs = {f"{peer} from a CUDA graph": replayed(calls[peer], inputs) for peer in options.peers}
    times = plain_race(calls | graphs, inputs)
    own, is_telling = times.pop("metasched"), errors["eager"] < NOISE
    worst = {who: (each / errors["eager"])[is_telling].max() for who, each in errors.items()}
    print(f"{name}:", *(f"{who} {times[who]:.0f} µs;" for who in graphs))
    for who, call in calls.items():
        counts, busy = kernels_of(call, inputs)
        generated = sum(us for kernel, us in busy.items() if kernel.startswith("kernel_"))
        print(
            f"  {who:12} {times.get(who, own):7.0f} µs  peak {peaks[who]:6.0f} MB  errors up to {worst[who]:.2f} of"
            f" eager's  first result in {starts[who]:5.1f} s  {counts.total()} kernels in {busy.total():.0f} µs,"
            f" {generated / busy.total():.1%} generated"
        )
        for kernel, us in busy.most_common(options.profile):
            print(f"    {counts[kernel]:5} in {us:8.1f} µs  {kernel[:120]}")
    follows = not options.steps or follows_eager(compiled, model, inputs, options.steps, ours | {"seconds": 5})
    return min(times.values()) / own, follows and worst["metasched"] <= 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(MODELS))
    parser.add_argument("--seconds", type=float, default=120, help="of tuning for each model")
    parser.add_argument("--steps", type=int, default=0, help="of training, after the timing")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="beside eager")
    parser.add_argument("--folder", type=Path, default=Path(), help="for each model's own database")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N kernels that take longest")
    options = parser.parse_args()
    set_up_pytorch()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    results = {name: compared(name, options) for name in options.only.split(",")}
    ratios = [ratio for ratio, _ in results.values()]
    print(f"the peer's time over ours: least {min(ratios):.3f}, geometric mean {statistics.geometric_mean(ratios):.3f}")
    if wrong := [name for name, (_, is_right) in results.items() if not is_right]:
        sys.exit(f"gradients or losses are further off than rounding explains: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
