"""Races generated kernels for quantised weights against cuBLAS on the same weights, unquantised.

python benchmarks/quantized.py "m=1 weight_dtype=int4 group=128" "m=16 weight_dtype=int8" --seconds 15
"""

import argparse

import torch

import metasched as ms
from metasched.api.request import Request
from metasched.api.tuning import search
from metasched.cli.spec import read_workload
from metasched.peers.racing import Call, Sets, input_sets, race, relative_error, set_up_pytorch
from metasched.search.progress import Progress

USUAL = {"n": "14336", "k": "4096", "dtype": "bfloat16"}
CASES = [f"m={m} weight_dtype={weights}" for weights in ("int4 group=128", "int8") for m in (1, 16)]


def tune_and_check(case: str, request: Request) -> tuple[dict[str, tuple[Call, Sets]], float, Progress]:
    """The two contenders, the error of ours against the dequantised weights, and its search."""
    given = USUAL | dict(word.split("=") for word in case.split())
    description = read_workload(["quantized_gemm", *map("=".join, given.items())])
    workload, keys = description.workload, description.parameters
    kernel, progress, *_ = search(workload, request)
    device = "cuda" if kernel.target.is_gpu else "cpu"
    plain = input_sets(ms.workload("gemm", **{key: keys[key] for key in ("m", "n", "k", "dtype")}, layout="nt"), device)
    x, weights = plain[0]
    quantized = ms.quantize(weights, keys["weight_dtype"], group=keys["group"], zero_points=keys["zero_points"])
    packed = x, *quantized.pack()
    exact = x.double() @ torch.from_numpy(quantized.dequantize()).to(device).double().T
    sets = [[array.clone() for array in packed] for _ in input_sets(workload, device)]
    contenders = {"ours": (kernel, sets), "cuBLAS": (lambda a, b: a @ b.T, plain)}
    return contenders, relative_error(kernel(*packed), exact), progress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"keys of quantized_gemm, beside {USUAL}")
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    set_up_pytorch()
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    request = Request("cuda", options.seconds, db=options.db, origins=["generated"])
    for case in options.cases:
        contenders, error, progress = tune_and_check(case, request)
        times = race(contenders)
        print(
            f"{case}: {times['ours']:.1f} µs; cuBLAS {times['cuBLAS']:.1f} µs ({times['cuBLAS'] / times['ours']:.2f}×);"
            f" error {error:.1e}; {progress.trials} trials, {progress.failures.total()} failed",
            flush=True,
        )


if __name__ == "__main__":
    main()
