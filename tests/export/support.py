"""Builds and runs C programs against an export."""

import os
import subprocess
from pathlib import Path

import numpy as np

import metasched as ms
from metasched.runners.check import random_inputs
from tests.support import fault_of

HERE = Path(__file__).parent


def kernel_of(schedule, target):
    binary = ms.build(schedule, target)._binary
    return ms.Kernel(schedule.workload, target, binary, schedule.trace, 1.0, binary.source.origin)


def run(*command, folder, **environment):
    """With nothing of this environment's Python within reach."""
    bare = {key: value for key, value in os.environ.items() if key in ("PATH", "LD_LIBRARY_PATH")} | environment
    done = subprocess.run(list(map(str, command)), cwd=folder, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_program_is_right(workload, folder, name, *compiler, **dynamic):
    """user.c reads the inputs from files, calls the kernel rightly and wrongly, and writes the result."""
    given, workload = [str(dynamic[size.name]) for size in workload.sizes], workload.at(**dynamic)
    inputs, (result,) = random_inputs(workload), workload.outputs
    for number, array in enumerate(inputs):
        array.tofile(folder / f"input{number}")
    sizes = ", ".join(str(tensor.nbytes) for tensor in (*workload.inputs, result))
    arguments = ", ".join([*(f"(a)[{number}]" for number in range(len(inputs) + 1)), *given])
    workspace = f"{name}_workspace_bytes({', '.join(given)})" if given else f"{name.upper()}_WORKSPACE_BYTES"
    macros = f"NAME {name}", f"SIZES {sizes}", f"EACH(a) {arguments}", f"WORKSPACE {workspace}"
    lines = f'#include "{name}.h"', *(f"#define {macro}" for macro in macros), (HERE / "user.c").read_text()
    (folder / "user.c").write_text("\n".join(lines))
    run(*compiler, "user.c", "-L.", f"-l{name}", "-o", "user", folder=folder)
    run("./user", folder=folder, LD_LIBRARY_PATH=f".:{os.environ.get('LD_LIBRARY_PATH', '')}")
    assert fault_of(workload, inputs, [np.fromfile(folder / "result", np.uint8)]) is None
