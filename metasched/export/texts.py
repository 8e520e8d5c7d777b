"""The files of an export: the C that stands beside this file, and tables that describe one kernel to it."""

import json
import re
from collections.abc import Iterable
from importlib.resources import files
from itertools import accumulate
from string import Template

from metasched.codegen.c import routine_name, with_routines
from metasched.codegen.compilers import c_flags
from metasched.codegen.printer import header
from metasched.codegen.source import Launch, Source
from metasched.codegen.tensor_maps import encoding_of
from metasched.compute.workload import Workload
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target, machine_of
from metasched.ir.dtype import DType
from metasched.ir.names import Names
from metasched.vendor import cutlass_builds

MARK = b"// Exported by metasched."  # the first line of every text
STAMP = "// Workload "  # how the second starts
_WORKSPACE_ALIGNMENT = 256
# C has no standard type for the narrow floats, and a pointer to any type of the caller's converts to void*.
_TYPES = {DType.FLOAT32: "float", DType.BOOL: "bool"}
_CPU_FEATURES = {32: "avx2", 64: "avx512f"}  # by the bytes of a vector


class Texts:
    def __init__(self, workload: Workload, target: Target, source: Source, name: str) -> None:
        self.workload, self._target, self.source, self.name = workload, target, source, name
        self.stamp, self.library = f"{STAMP}{workload.key} for {source.arch}", f"lib{name}.so"
        self._tensors, names = (*workload.inputs, *workload.outputs), Names(lambda _: False)
        self._parameters = [f"{'in' if x in workload.inputs else 'out'}_{names.declare(x)}" for x in self._tensors]
        sizes = (round_up(size, _WORKSPACE_ALIGNMENT) for size in self.source.scratch_bytes)
        *self._offsets, self._workspace_bytes = accumulate(sizes, initial=0)
        self._calls = [launch for launch in self.source.launches if launch.library]

    @property
    def file_names(self) -> list[str]:
        return [f"{self.name}.h", f"{self.name}.c", *self._kernel_sources(), *self.image_names, self.library]

    @property
    def image_names(self) -> list[str]:
        """Of the compiled GPU code: the calls of CUTLASS, and then the generated kernels."""
        names = [f"{self.name}_cutlass_{number}.so" for number in range(len(self._calls))]
        return [*names, f"{self.name}_kernels.cubin"] if self.source.is_cuda and self.source.text else names

    @property
    def header_facts(self) -> list[str]:
        """Patterns for what the header says of the workload's name, the architecture and the arrays."""
        named = re.escape(f"// The kernel of {json.dumps(self.workload.name)}")
        return [f"^{named}$", rf"^// as tuned on .*\b{re.escape(self.source.arch)}\b", re.escape(self._shapes)]

    def sources(self) -> dict[str, bytes]:
        texts = {f"{self.name}.h": self._header(), f"{self.name}.c": self._entry()} | self._kernel_sources()
        return {file: MARK + f"\n{self.stamp}\n{text}".encode() for file, text in texts.items()}

    def _kernel_sources(self) -> dict[str, str]:
        name, source = self.name, self.source
        texts = {f"{name}_cutlass_{number}.cu": call.text for number, call in enumerate(self._calls)}
        if not source.is_cuda:  # so that several exports can be linked into one program
            functions = [each for launch in source.launches for each in (launch.function, routine_name(launch))]
            renamed = "".join(f"#define {function} {name}_{function}\n" for function in functions)
            texts[f"{name}_kernels.c"] = renamed + with_routines(source)
        elif source.text:
            texts[f"{name}_kernels.cu"] = source.text
        return texts

    def commands(self) -> dict[str, list[str]]:
        """The C compiler's options for each file that it makes, in order."""
        name, library, hidden = self.name, self.library, ["-fPIC", "-fvisibility=hidden"]
        link = ["-std=gnu11", "-O2", *hidden, "-shared", f"-Wl,-soname,{library}", "-o", library, f"{name}.c"]
        if self.source.is_cuda:
            return {library: [*link, "-ldl", "-pthread"]}
        flags, kernels = c_flags(), f"{name}_kernels.o"
        threads = [flag for flag in flags if flag == "-fopenmp"]
        return {
            kernels: [*flags, *hidden, "-c", f"{name}_kernels.c"],
            library: [*link, kernels, *threads, "-lm", "-pthread"],
        }

    @property
    def _values(self) -> dict[str, object]:
        def declared(number: int) -> str:
            dtype = self._tensors[number].dtype
            element = _TYPES.get(dtype, "void" if dtype.is_float else f"{dtype}_t")
            return f"{'const ' * (number < len(self.workload.inputs))}{element}* {self._parameters[number]}"

        return {
            "name": self.name,
            "NAME": self.name.upper(),
            "parameters": ", ".join(map(declared, range(len(self._tensors)))),
            "names": ", ".join(self._parameters),
            "arrays": ", ".join(f"(char*){name}" for name in self._parameters),
            "workspace_bytes": self._workspace_bytes,
        }

    @property
    def _shapes(self) -> str:
        return "\n".join(f"//   {name}: {x.dtype}{list(x.shape)}" for name, x in zip(self._parameters, self._tensors))

    def _header(self) -> str:
        where = (
            f"They are in the memory of an {self._target.arch} GPU, and aligned to {VECTOR_BYTES} bytes.\n"
            "// `stream` is a cudaStream_t or a CUstream of that GPU, or NULL. A call only queues the work."
            if self.source.is_cuda
            else "A call returns when the work is done, and ignores `stream`."
        )
        # As JSON, names are one line of ASCII, and cannot end a comment.
        about = {"workload": json.dumps(self.workload.name), "device": json.dumps(str(self._target))}
        return _filled("interface.h.in", self._values | about | {"shapes": self._shapes, "where": where})

    def _entry(self) -> str:
        is_cuda, inputs = self.source.is_cuda, len(self.workload.inputs)
        arrays = (
            _braced([json.dumps(name), x.nbytes, VECTOR_BYTES if is_cuda else x.dtype.itemsize, number >= inputs])
            for number, (name, x) in enumerate(zip(self._parameters, self._tensors))
        )
        values = {
            "commands": "\n".join(f"//   {command}" for command in self._recipe()),
            "launcher": ("#define MS_GPU\n" if is_cuda else "") + header("launcher.h").rstrip(),
            "checks": _resource("checks.h"),
            "machine": _resource("cuda.h" if is_cuda else "cpu.h"),
            "launches": "\n".join(self._cuda_launches() if is_cuda else self._cpu_launches()),
            "first": self._parameters[0],
            "count": len(self._tensors),
            "table": ",\n      ".join(arrays),
        }
        return _filled("entry.c.in", self._values | values)

    def _recipe(self) -> Iterable[str]:
        name, arch = self.name, self.source.arch
        if self.source.is_cuda and self.source.text:
            yield f"nvcc -std=c++17 -cubin -arch={machine_of(arch)} {name}_kernels.cu -o {name}_kernels.cubin"
        for number in range(len(self._calls)):
            options, stem = cutlass_builds.nvcc_options(arch, "$CUTLASS"), f"{name}_cutlass_{number}"
            yield f"nvcc {' '.join(options)} {stem}.cu -o {stem}.so"
        yield from (" ".join(["cc", *options]) for options in self.commands().values())

    def _cpu_launches(self) -> Iterable[str]:
        routines = [f"{self.name}_{routine_name(launch)}" for launch in self.source.launches]
        yield from (f"const char* {name}(char* const*, const long long*, void*);" for name in routines)
        yield from self._table([f".function = {name}, .sizes = &ms_thread_limit" for name in routines])
        yield "static int ms_prepare(void) {"
        if feature := _CPU_FEATURES.get(self._target.vector_bytes):
            yield f'  MS_NEED_CPU("{feature}");'
        yield "  return METASCHED_OK;\n}"

    def _cuda_launches(self) -> Iterable[str]:
        yield from (f'MS_EMBED({file.partition(".")[0]}_image, "{file}");' for file in self.image_names)
        calls = iter(range(len(self._calls)))
        yield "\nstatic const ms_code ms_codes[] = {"
        for launch in self.source.launches:
            image = f"{self.name}_cutlass_{next(calls)}_image" if launch.library else f"{self.name}_kernels_image"
            yield f"    {_braced([image, f'{image}_end', 'NULL' if launch.library else json.dumps(launch.function)])},"
        yield "};"
        yield from self._table(list(map(_gpu_fields, self.source.launches)))
        count = len(self.source.launches)
        yield f"static int ms_prepare(void) {{ return ms_load_once(ms_launches, ms_codes, {count}); }}"
        yield f"static int ms_capability(void) {{ return {self._target.capability}; }}"

    def _table(self, fields: list[str]) -> Iterable[str]:
        """The bases of a call are its arrays, and then the workspace."""
        count = len(self._tensors)
        places = [*((base, 0) for base in range(count)), *((count, offset) for offset in self._offsets)]
        yield "\nstatic ms_launch ms_launches[] = {"
        for launch, own in zip(self.source.launches, fields):
            operands = f"(const ms_operand[]){_braced(places[buffer] for buffer in launch.buffers)}"
            yield f"    {{.operand_count = {len(launch.buffers)}, .operands = {operands},\n     {own}}},"
        yield "};\n"


def _gpu_fields(launch: Launch) -> str:
    if launch.library:
        return f".sizes = (const long long[]){_braced(launch.sizes)}"
    fields = [", ".join(f".{x} = {getattr(launch, x):d}" for x in ("blocks", "threads", "shared_bytes", "overlaps"))]
    if maps := [_braced([launch.buffers.index(spec.buffer), *encoding_of(spec)]) for spec in launch.tensor_maps]:
        listed = ",\n         ".join(maps)
        fields += [f".map_count = {len(maps)}, .maps = (const ms_tensor_map[]){{\n         {listed}}}"]
    return ",\n     ".join(fields)


def _braced(values: Iterable[object]) -> str:
    parts = (_braced(x) if isinstance(x, tuple) else str(int(x) if isinstance(x, bool) else x) for x in values)
    return f"{{{', '.join(parts) or 0}}}"


def _resource(name: str) -> str:
    return files("metasched.export").joinpath(name).read_text().rstrip()


def _filled(name: str, values: dict[str, object]) -> str:
    return Template(_resource(name)).substitute(values) + "\n"
