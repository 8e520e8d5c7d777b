"""Hugging Face's `generate` through the backend, with a growing cache and prompts of several lengths.

python benchmarks/generate.py    # needs a GPU and transformers

It counts the generated kernels of every forward pass in a profile, and compares the logits with eager's.
Weights are random, and so that both take the same way, the tokens are those that eager chose.
"""

import argparse
import functools
import time

import torch
import transformers

from metasched.peers.racing import relative_error

PROMPTS, NEW_TOKENS = (37, 200, 9, 1000), 12
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}


def logits_of(model, prompt, forced=None):
    def allowed(_, tokens):
        return [int(forced[0, len(tokens)])]

    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    settings |= {} if forced is None else {"prefix_allowed_tokens_fn": allowed}
    result = model.generate(prompt, return_dict_in_generate=True, output_logits=True, **settings)
    return result.sequences, torch.cat(result.logits)


def counted(forward, counts):
    """Appends, for each call, the launches of generated kernels and their share of the GPU's time."""

    @functools.wraps(forward)  # `generate` chooses the arguments by the signature
    def call(*args, **kwargs):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            result = forward(*args, **kwargs)
            torch.cuda.synchronize()
        events = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
        ours = [x.device_time for x in events if x.name.startswith("kernel_")]
        counts.append((len(ours), sum(ours) / sum(x.device_time for x in events)))
        return result

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--db", default="bench.db")
    options, reports = parser.parse_args(), []
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=options.layers)
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    prompts = [torch.randint(3, config.vocab_size, (1, length), device="cuda") for length in PROMPTS]
    expected = [logits_of(model, prompt) for prompt in prompts]
    ours = torch.compile(model.forward, backend="metasched", options={"db": options.db, "report": reports.append})
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for prompt, (tokens, exact) in zip(prompts, expected):
        model.forward, started, counts = ours, time.monotonic(), []
        logits_of(model, prompt, tokens)
        seconds, model.forward = time.monotonic() - started, counted(ours, counts)
        difference = relative_error(logits_of(model, prompt, tokens)[1], exact.double())
        launches, shares = zip(*counts)
        print(
            f"a prompt of {prompt.shape[1]}: {seconds:.1f} s at first, {len(reports)} graphs so far;"
            f" at least {min(launches)} generated kernels in each of {len(counts)} passes,"
            f" with {min(shares):.0%} to {max(shares):.0%} of the GPU's time; logits differ by {difference:.1e}",
            flush=True,
        )
    print(*(report.summary for report in reports), sep="\n")


if __name__ == "__main__":
    main()
