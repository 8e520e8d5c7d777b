"""Random workloads with dynamic sizes, and a check of one kernel at many sizes."""

import random
from contextlib import suppress

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.ir.extent import shape_at
from metasched.runners.check import Checker
from metasched.runtime.arguments import Signature
from metasched.runtime.dynamic import _AtSizes
from tests import random_chains, random_workloads
from tests.support import fault_of
from tests.twin import ORDERS, Twin

_MOST_WORK = 6e7
_SAMPLES, _SIZES = (1, 3, 16, 40, 64, 128, 200, 520), (1, 1, 2, 7, 16, 33, 64, 129, 300, 601)


def generalised(rng, make):
    """Some extents of a fixed workload become sizes, wherever they stand. None if that reads out of bounds."""
    fixed = make(rng)
    found = sorted({extent for tensor in fixed.inputs for extent in tensor.shape if extent > 1})
    chosen = rng.sample(found, min(len(found), rng.choice((1, 1, 2, 3))))
    sizes = {n: ms.Size(f"s{n}", [rng.choice((n, n, n, 1, 16))]) for n in chosen}
    with suppress(ms.DefinitionError):
        workload = fixed.resized([[sizes.get(n, n) for n in each] for each in fixed.extents], f"{fixed} with {chosen}")
        return workload if workload.sizes else None
    return None


def _some_dynamic(rng, usual):
    dynamic = rng.sample(sorted(usual), rng.randint(1, min(len(usual), 3)))
    return {key: ms.Size(key, [value]) if key in dynamic else value for key, value in usual.items()}


def image(rng):
    sizes = _some_dynamic(rng, {"n": rng.randint(1, 3), "h": rng.randint(5, 16), "w": rng.randint(5, 16)})
    keys = {"c": rng.choice((3, 8, 64)), "kernel": (rng.randint(2, 3), 3), "stride": rng.randint(1, 2), **sizes}
    keys |= {
        "padding": rng.randint(0, 1),
        "layout": rng.choice(("nhwc", "nchw")),
        "dtype": rng.choice(("float16", "float32")),
    }
    op = rng.choice(("conv2d", "conv2d", "max_pool2d", "avg_pool2d"))
    return ms.workload(op, **keys, **({"k": rng.choice((5, 32))} if op == "conv2d" else {}))


def attention(rng):
    lengths = {"q_len": rng.choice((1, 64, 200)), **({"kv_len": rng.choice((200, 640))} if rng.random() < 0.6 else {})}
    keys = _some_dynamic(rng, {"batch": rng.randint(1, 2), **lengths}) | {"causal": rng.random() < 0.6}
    keys |= {
        "heads": 2,
        "kv_heads": rng.choice((1, 2)),
        "head_dim": rng.choice((16, 64)),
        "logsumexp": rng.random() < 0.2,
    }
    keys |= {"window": rng.choice((0, 0, 100)) * keys["causal"], "dtype": rng.choice(("float16",) * 4 + ("float32",))}
    return ms.workload("attention", **keys)


def norm(rng):
    sizes = _some_dynamic(rng, {"m": rng.choice(_SAMPLES), "n": rng.choice((*_SAMPLES, 4096))})
    return ms.workload(
        rng.choice(("softmax", "layer_norm", "rms_norm")), **sizes, dtype=rng.choice(("float16", "float32"))
    )


FIXED = ("gemm", "conv_gradient", "tensor_product", "warpgroup_product", "definition", "normalisation")
KINDS = {name: lambda rng, name=name: generalised(rng, getattr(random_workloads, name)) for name in FIXED}
KINDS |= {
    "chain": lambda rng: generalised(rng, random_chains.random_chain),
    "image": image,
    "attention": attention,
    "norm": norm,
}


def drawn_sizes(rng, instance, count, most_flops=5e7):
    """The instance at its sample and at other sizes, each with the values of its symbols."""
    yield {symbol: symbol.sample for symbol in instance.symbols}, instance.fixed
    for _ in range(10 * count):
        values = {x: max(-(-rng.choice(_SIZES) // x.unit), x.least) for x in instance.symbols}
        fixed = None
        with suppress(ms.DefinitionError):
            fixed = instance.with_symbols(values, instance.name)
        if count and fixed and fixed.flops < most_flops and max(x.buffer.size for x in fixed.stages) < 4e5:
            count -= 1
            yield values, fixed


def assert_right_at_many_sizes(schedule, target, seed=0, count=3):
    instance, rng = schedule.workload, random.Random(seed)
    source = generate(schedule.program(), target)
    assert type(source).from_json(source.to_json()) == source
    code = Twin(source, instance) if target.is_gpu and not target.device else compile_source(source)
    for values, fixed in drawn_sizes(rng, instance, count):
        if shape_at([source.work], values)[0] > _MOST_WORK and isinstance(code, Twin):
            continue
        inputs = Checker.with_random_inputs(fixed).inputs
        if isinstance(code, Twin):
            outputs = code(inputs, rng.choice(ORDERS))
        else:
            kernel = ms.Kernel(instance, target, code, schedule.trace, 1, "generated")
            outputs = _AtSizes(kernel, Signature.of(fixed), values)._call(inputs, None)
        fault = fault_of(fixed, inputs, outputs if isinstance(outputs, list | tuple) else [outputs])
        assert fault is None, f"{instance} at {values} on {target}: {fault}\n{schedule.trace}"
