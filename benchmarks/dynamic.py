"""Tunes workloads at a few samples of a dynamic size, and races them against PyTorch at other sizes.

python benchmarks/dynamic.py --only linear,causal --seconds 40    # needs a GPU

The seconds are for all the samples of a case together.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

import metasched as ms
from metasched.cli.spec import read_workload
from metasched.peers.attention import attention_calls
from metasched.peers.racing import input_sets, race, relative_error, set_up_pytorch


class Case(NamedTuple):
    words: str  # with {} for the size
    samples: tuple[int, ...]
    others: tuple[int, ...]
    peer: Callable  # of the workload's keys


def cublas(_):
    return "cuBLAS", torch.nn.functional.linear


def cudnn(keys):
    return "cuDNN", attention_calls(keys)["cuDNN"]


ROWS = 1, 5, 24, 50, 100, 200, 333, 700, 1500, 2222, 3000, 5000
LENGTHS = 200, 777, 1500, 2500, 3333, 6000
CASES = {
    "linear": Case("gemm m={} n=4096 k=4096 layout=nt", (16, 128, 1024, 4096), ROWS, cublas),
    "causal": Case(
        "attention batch=4 heads=32 kv_heads=8 q_len={} head_dim=128 causal=true", (512, 4096), LENGTHS, cudnn
    ),
    "full": Case("attention batch=8 heads=12 q_len={} head_dim=64", (512, 4096), LENGTHS, cudnn),
    "decode": Case(
        "attention batch=16 heads=32 kv_heads=8 q_len=1 kv_len={} head_dim=128", (512, 4096), LENGTHS, cudnn
    ),
}


def described(case, size):
    return read_workload([*case.words.format(size).split(), "dtype=bfloat16"])


def compared(kernel, description, peer_of):
    """Prints the figures at one size, and gives the peer's time over ours."""
    sets, (who, peer) = input_sets(description.workload), peer_of(description.parameters)
    difference = relative_error(kernel(*sets[0]), peer(*sets[0]).double())
    times = race({"ours": (kernel, sets), who: (peer, sets)})
    ratio = times[who] / times["ours"]
    print(f"{times['ours']:8.1f} µs; {who} {times[who]:8.1f} µs ({ratio:.3f}×); they differ by {difference:.1e}")
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(CASES), help="names, separated by commas")
    parser.add_argument("--seconds", type=float, default=40, help="0 loads what the database has")
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    set_up_pytorch()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.only.split(","):
        case, ratios, where = CASES[name], [], {"db": options.db, "origins": ["generated"]}
        workload = described(case, "dynamic:" + ",".join(map(str, case.samples))).workload
        kernel = ms.tune(workload, seconds=options.seconds, **where) if options.seconds else ms.load(workload, **where)
        for size in case.others:
            print(f"{name} {size:5}:", end="")
            ratios.append(compared(kernel, described(case, size), case.peer))
        print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}", flush=True)
        torch.cuda.empty_cache()  # the next search's workers need the memory


if __name__ == "__main__":
    main()
