"""Races the CUTLASS candidate of suite workloads against cuBLAS, by the method in docs/performance.md.

python benchmarks/libraries.py sq4096 sq8192 llama_qkv_prefill llama_down_prefill
"""

import argparse

import torch
from racing import input_sets, race, relative_error, set_up_pytorch
from rows import ROWS, workload
from versus_pytorch import peers

import metasched as ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=ROWS)
    set_up_pytorch()
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for name in parser.parse_args().names:
        w, calls = workload(name), peers(ROWS[name])
        kernel, sets = ms.tune(w, "cuda", trials=100, db=None, origins=["cutlass"]), input_sets(w)
        exact = calls["eager"](*(array.double() for array in sets[0]))
        error = relative_error(kernel(*sets[0]), exact)
        times = race({peer: (call, sets) for peer, call in {"cutlass": kernel, **calls}.items()})
        ours, vendor = times.pop("cutlass"), min(times.values())
        chosen = str(kernel.trace).partition("'cutlass', ")[2].partition(")")[0]
        print(
            f"{name}: {ours:.1f} µs; vendor {vendor:.1f} µs ({vendor / ours:.2f}×); error {error:.1e}; {chosen}",
            flush=True,
        )


if __name__ == "__main__":
    main()
