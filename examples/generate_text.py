"""Generates text with a pretrained model, with eager PyTorch and through the backend. It needs transformers."""

import argparse
import time

import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hub, or a folder")
parser.add_argument("--prompt", default="The quickest way to learn how a compiler works is")
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--report", metavar="FILE", help="write a page on where a token's time goes")
options = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(device)
# With a cache of a fixed size, every token runs the same graph.
cache = transformers.StaticCache(model.config, prompt.shape[1] + options.tokens + 1)


def next_token(tokens):
    return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)


@torch.no_grad()
def generate(step, count):
    """The tokens, and how many came in a second after the prompt's."""
    cache.reset()
    tokens = [next_token(prompt)]
    tokens[0].item()  # waits for the GPU
    start = time.perf_counter()
    for _ in range(count):
        tokens.append(step(tokens[-1]))
    return torch.cat(tokens, 1)[0].tolist(), count / (time.perf_counter() - start)


reports = []
settings = {"report": reports.append} if options.report else None
compiled = torch.compile(next_token, backend="metasched", options=settings)
for name, step in ("eager", next_token), ("metasched", compiled):
    generate(step, min(options.tokens, 3))  # the first call tunes
    tokens, speed = generate(step, options.tokens)
    print(f"{name}: {speed:,.1f} tokens a second\n{options.prompt}{tokenizer.decode(tokens)}\n")
if options.report:
    print("wrote", reports[0].write_html(options.report))
