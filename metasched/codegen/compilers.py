"""Compiles generated source: C with the system's compiler, CUDA with NVRTC. What is in the cache is not compiled."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from metasched.cache import find_binary, keep_binary
from metasched.codegen.c import with_routines
from metasched.codegen.source import Binary, Source
from metasched.errors import BuildError, TargetError
from metasched.hardware.target import INSTALL_CUDA, machine_of
from metasched.hardware.usable import read
from metasched.vendor import cutlass_builds

_LOG_CHARACTERS = 2000
_PROCESSOR_FACT = re.compile(r"^(?:model|model name|cpu family|flags|Features|CPU implementer|CPU part)\s*:.*", re.M)


def compile_source(source: Source, keeps: bool = True) -> Binary:
    """With `keeps`, the result goes into the cache."""
    if not source.is_cuda:
        return Binary(source, compile_c(with_routines(source), keeps))
    libraries = tuple(cutlass_builds.build(text, source.arch) for text in source.cutlass_texts)
    return Binary(source, cubin_of(source.text, source.arch, keeps) if source.text else b"", libraries)


def keep_compiled(binary: Binary) -> None:
    """Puts into the cache what was compiled on this machine without `keeps`."""
    source = binary.source
    if not binary.image:
        return
    if source.is_cuda:
        keep_binary(_cuda_key(source.text, source.arch), binary.image)
    else:
        keep_binary(_c_key(with_routines(source), c_flags()), binary.image)


def c_compiler() -> list[str]:
    """The command in $CC, or else the first of cc, gcc and clang that is installed."""
    chosen = shlex.split(os.environ.get("CC", ""))
    if chosen and not shutil.which(chosen[0]):
        raise TargetError(f"the C compiler {chosen[0]!r}, which CC names, was not found; correct CC or unset it")
    found = chosen or [name for name in ("cc", "gcc", "clang") if shutil.which(name)][:1]
    if not found:
        raise TargetError("no C compiler was found; install gcc or clang, or set CC to one")
    return found


@cache
def has_openmp(*compiler: str) -> bool:
    """Whether the compiler makes parallel code. Raises `TargetError` if it makes none at all."""
    probe = "int omp_get_thread_num(void); int probe(void) { return omp_get_thread_num(); }"
    for flags in (["-fopenmp"], []):
        try:
            _run_c_compiler(list(compiler), probe if flags else "int probe;", _native_flags() + flags)
        except BuildError as error:
            failure = error
        else:
            return bool(flags)
    raise TargetError(f"the C compiler does not work; install gcc or clang, or set CC to one. {failure}")


def compile_c(text: str, keeps: bool = True) -> bytes:
    # The usual flags come first, since it takes a compilation to learn whether there is OpenMP.
    if image := find_binary(_c_key(text, [*_native_flags(), "-fopenmp"])) or find_binary(_c_key(text, c_flags())):
        return image
    image = _run_c_compiler(c_compiler(), text, c_flags())
    if keeps:
        keep_binary(_c_key(text, c_flags()), image)
    return image


def _c_key(text: str, flags: list[str]) -> object:
    """A compiler is known by the size and the date of its programs, which an upgrade changes."""
    command = c_compiler()
    programs = [os.stat(path) for path in map(shutil.which, command) if path]
    return text, flags, command, [(each.st_size, each.st_mtime_ns) for each in programs], _processor()


@cache
def _processor() -> list[str]:
    """What decides the meaning of `native`, and the C library. A home folder may be shared by unlike machines."""
    facts = sorted(set(_PROCESSOR_FACT.findall(read(Path("/proc/cpuinfo")))))
    return [platform.machine(), *platform.libc_ver(), *(facts or [platform.node()])]


def c_flags() -> list[str]:
    return _native_flags() + ["-fopenmp"] * has_openmp(*c_compiler())


def _native_flags() -> list[str]:
    # Tuned for Zen, GCC loads a vector again for every product that uses it, which starves the micro-kernel.
    native = ["-march=native", "-mtune=haswell"] if platform.machine() == "x86_64" else ["-mcpu=native"]
    # No fast-math: NaN, infinities and the order of sums stay as the program has them.
    return ["-std=gnu11", "-O3", *native, "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]


def _run_c_compiler(compiler: list[str], text: str, flags: list[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="metasched-") as folder:
        library = Path(folder, "kernel.so")
        command = [*compiler, *flags, "-pipe", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library), "-lm"]
        run_compiler(command, makes=library, text=text)
        return library.read_bytes()


def run_compiler(command: list[str], makes: Path, text: str = "", folder: str | None = None) -> None:
    done = subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode or not makes.exists():
        raise BuildError(f"{command[0]} exited with {done.returncode}: {done.stderr[:_LOG_CHARACTERS].strip()}")


@cache
def nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc as bindings

        bindings.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise TargetError(f"compiling CUDA needs NVRTC ({str(error).splitlines()[0]}): {INSTALL_CUDA}") from None
    return bindings


def cubin_of(text: str, arch: str, keeps: bool = True) -> bytes:
    if image := find_binary(key := _cuda_key(text, arch)):
        return image
    image, _ = compile_cuda(text, arch)
    if keeps:
        keep_binary(key, image)
    return image


def _cuda_key(text: str, arch: str) -> object:
    return text, _nvrtc_options(arch), nvrtc().nvrtcVersion()[1:]


def _nvrtc_options(arch: str) -> list[str]:
    # NVRTC's own cache starts the driver, which takes longer than a build.
    return [f"--gpu-architecture={machine_of(arch)}", "--std=c++17", "--minimal", "--ptxas-options=-v", "--no-cache"]


def compile_cuda(text: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's log with its report of registers and spills. It never uses the cache."""
    api, options = nvrtc(), _nvrtc_options(arch)
    _, program = api.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(api.nvrtcGetProgramLogSize(program)[1])
        api.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != api.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(f"NVRTC failed with {status.name}: {report[:_LOG_CHARACTERS].strip()}")
        cubin = bytearray(api.nvrtcGetCUBINSize(program)[1])
        api.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), report
    finally:
        api.nvrtcDestroyProgram(program)
