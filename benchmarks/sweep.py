"""Prints a list of shapes in which to look for losses: some drawn from other lists, or the layers of an 8B model.

python benchmarks/sweep.py lists/*.csv --seed 0 > sweep.jsonl
python benchmarks/sweep.py > layers.jsonl

A key that a list leaves open is drawn too.
"""

import argparse
import json
import random

from metasched.cli.spec import read_workloads

OPEN_KEYS = {"dtype": ["float16", "float16", "bfloat16", "float32"], "layout": ["nhwc", "nhwc", "nhwc", "nchw"]}
LAYERS = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (14336, 4096), "down": (4096, 14336)}
ROWS = 64, 128, 200, 300, 512, 700, 1024


def drawn(lists, count, rng):
    distinct = {each.name: each for each in read_workloads(lists)}
    for number, each in enumerate(rng.sample(list(distinct.values()), count)):
        keys = {key: getattr(value, "value", value) for key in each.given if (value := each.parameters[key]) != ""}
        for key in ["dtype", "layout"] if each.op == "conv2d" else ["dtype"]:
            keys.setdefault(key, rng.choice(OPEN_KEYS[key]))
        yield {"name": f"{each.op}_{number}", "group": each.op, "op": each.op, **keys}


def layers():
    for name, (n, k) in LAYERS.items():
        for m in ROWS:
            sizes = {"m": m, "n": n, "k": k, "dtype": "bfloat16", "layout": "nt"}
            yield {"name": f"{name}_{m}", "group": "8B", "op": "gemm", **sizes}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lists", nargs="*")
    parser.add_argument("--count", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for row in drawn(options.lists, options.count, random.Random(options.seed)) if options.lists else layers():
        print(json.dumps(row))


if __name__ == "__main__":
    main()
