"""A C compiler that plants faults on order, each once: in itself, or in the kernel that it compiles."""

import shlex
import shutil
from pathlib import Path

IN_COMPILER = {
    "compiler crashes": "kill -SEGV $$",
    "compiler never ends": "exec sleep 600",
    "compiler runs out of memory": "echo 'cc1: out of memory allocating 4096 bytes' >&2; exit 1",
    "disk is full": "echo 'ld: final link failed: No space left on device' >&2; exit 1",
    "build worker is killed": "kill -KILL $PPID; exit",
}
IN_KERNEL = {
    "kernel traps": "__builtin_trap();",
    "kernel never ends": "for (volatile int n = 1; n;) {}",
    # What Linux does to a process when memory runs out. It strikes once, so it is not the kernel's fault.
    "runner is killed": 'int mkdir(const char*, int), raise(int); if (!mkdir("$order.done", 0700)) raise(9);',
}
_SCRIPT = """#!/bin/sh
text=$(cat)
case "$text" in *kernel_0*)
  for order in {orders}/*.order; do
    if mv "$order" "$order.taken" 2>/dev/null; then . "$order.taken"; break; fi
  done
esac
printf '%s\\n' "$text" | {compiler} "$@"
"""


class Saboteur:
    def __init__(self, folder):
        self.compiler, self._orders = Path(folder, "cc"), Path(folder, "orders")
        self._orders.mkdir()
        self.compiler.write_text(_SCRIPT.format(orders=shlex.quote(str(self._orders)), compiler=shutil.which("cc")))
        self.compiler.chmod(0o755)

    def order(self, *faults):
        for fault in faults:
            path = self._orders / f"{len(list(self._orders.iterdir())):03}.order"
            if fault in IN_KERNEL:
                code = IN_KERNEL[fault].replace('"', r"\"")
                path.write_text(f"""text=$(printf '%s' "$text" | sed "/ kernel_0(.*{{$/a {code}")""")
            else:
                path.write_text(IN_COMPILER[fault])

    @property
    def waiting(self):
        return len(list(self._orders.glob("*.order")))
