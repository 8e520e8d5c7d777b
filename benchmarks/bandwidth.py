"""Kernels that memory bounds, each beside a copy in the same run.

python benchmarks/bandwidth.py --only paged --seconds 20    # needs a GPU

A kernel's bytes are those that it must read and write. For paged attention, that is the keys and values in use.
The copy is the faster of `torch.clone` and `torch.neg`, which moves as much.
"""

import argparse
import math

import torch

import metasched as ms
from metasched.peers.racing import input_sets, race

COPIED_BYTES = 2**29


def paged(page_size, batch=32, longest=8192):
    """Lengths are uniform up to the longest, and the pages of all sequences are shuffled."""
    keys = {"batch": batch, "heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16"}
    lengths, max_pages = torch.randint(1, longest + 1, (batch,), dtype=torch.int32), longest // page_size
    is_used = torch.arange(max_pages) * page_size < lengths[:, None]
    table = torch.zeros(is_used.shape, dtype=torch.int32)
    table[is_used] = torch.randperm(pages := int(is_used.sum()), dtype=torch.int32)
    workload = ms.workload("paged_attention", **keys, page_size=page_size, max_pages=max_pages, pages=pages)
    q, k, v, *_ = input_sets(workload)[0]
    return (
        workload,
        [q, k, v, table.cuda(), lengths.cuda()],
        2 * int(lengths.sum()) * math.prod(k.shape[2:]) * k.itemsize,
    )


def scan(shape, dim):
    x = ms.placeholder(shape, name="x")
    sums = ms.compute(shape, lambda *at: ms.scan(lambda r: x[*at[:dim], r, *at[dim + 1 :]], at[dim]))
    workload = ms.Workload([x], [sums])
    return workload, input_sets(workload)[0], 2 * x.nbytes


CASES = {
    "paged": lambda: paged(16),
    "large_pages": lambda: paged(256),
    "scan_rows": lambda: scan((8192, 8192), 1),
    "scan_columns": lambda: scan((8192, 8192), 0),
    "scan_vector": lambda: scan((2**26,), 0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(CASES), help="names, separated by commas")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--db", default="bench.db")
    options, source = parser.parse_args(), torch.rand(COPIED_BYTES // 4, device="cuda")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.only.split(","):
        torch.manual_seed(0)
        workload, inputs, nbytes = CASES[name]()
        kernel = ms.tune(workload, seconds=options.seconds, db=options.db, inputs=inputs)
        times = race({"ours": (kernel, [inputs]), "clone": (torch.clone, [[source]]), "neg": (torch.neg, [[source]])})
        own, copy = nbytes / times["ours"] / 1e6, 2 * COPIED_BYTES / min(times["clone"], times["neg"]) / 1e6
        print(f"{name}: {times['ours']:.1f} µs, {own:.2f} TB/s; a copy {copy:.2f} TB/s ({own / copy:.3f}×)", flush=True)


if __name__ == "__main__":
    main()
