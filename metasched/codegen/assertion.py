"""The launch that fails unless a flag says that all indices were in range."""

from metasched.codegen.c import routine_name
from metasched.codegen.cuda import HEADERS
from metasched.codegen.printer import header
from metasched.codegen.source import HOST, Launch, Source
from metasched.hardware.target import Target
from metasched.lower.overlap import can_overlap

OUT_OF_RANGE = "index out of range"
_NAME = "kernel_0_assertion"


def assertion(target: Target) -> Source:
    """A CPU's routine refuses. A GPU's kernel fails a device-side assertion, so that nothing need wait for it."""
    launch = Launch(_NAME, (0,), overlaps=can_overlap(target))
    if not target.is_gpu:
        parameters = "void* const* arrays, const long long* threads, void* stream"
        body = f'return *(const char*)arrays[0] ? 0 : "{OUT_OF_RANGE}";'
        text = f"{header('threads.h')}const char* {routine_name(launch)}({parameters}) {{ {body} }}\n"
        return Source(HOST, text, (launch,), ())
    lines = [
        *map(header, HEADERS),
        'extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);',
        f'extern "C" __global__ void __launch_bounds__(1) {_NAME}(',
        "    MS_GLOBAL(const bool) holds) {",
        *(["  ms::await_earlier_kernels();"] if launch.overlaps else []),
        f'  if (!holds[0]) __assertfail("{OUT_OF_RANGE}", "metasched", 0, "{_NAME}", 1);',
        "}\n",
    ]
    return Source(target.arch, "\n".join(lines), (launch,), ())
