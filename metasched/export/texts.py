"""The files of an export: the C that stands beside this file, and tables that describe one kernel to it."""

import json
from collections.abc import Iterable
from importlib.resources import files
from itertools import accumulate
from string import Template

from metasched.codegen import cutlass_builds
from metasched.codegen.compilers import c_flags
from metasched.codegen.source import Binary, Launch
from metasched.codegen.tensor_maps import encoding_of
from metasched.compute.workload import Workload
from metasched.ir.dtype import DType
from metasched.ir.names import Names
from metasched.schedule.atoms import VECTOR_BYTES
from metasched.schedule.resources import round_up
from metasched.target import Target, machine_of

MARK = b"// Exported by metasched."
_WORKSPACE_ALIGNMENT = 256
# C has no standard type for the narrow floats, and a pointer to any type of the caller's converts to void*.
_TYPES = {DType.FLOAT32: "float", DType.BOOL: "bool"}
_CPU_FEATURES = {32: "avx2", 64: "avx512f"}  # by the bytes of a vector


class Texts:
    def __init__(self, workload: Workload, target: Target, binary: Binary, name: str) -> None:
        self._workload, self._target, self._name = workload, target, name
        self._binary, self._source = binary, binary.source
        self._tensors, names = (*workload.inputs, *workload.outputs), Names(lambda _: False)
        self._parameters = [f"{'in' if x in workload.inputs else 'out'}_{names.declare(x)}" for x in self._tensors]
        sizes = (round_up(size, _WORKSPACE_ALIGNMENT) for size in self._source.scratch_bytes)
        *self._offsets, self._workspace_bytes = accumulate(sizes, initial=0)
        self._calls = [launch for launch in self._source.launches if launch.library]

    def files(self) -> dict[str, bytes]:
        name, source = self._name, self._source
        texts = {f"{name}.h": self._header(), f"{name}.c": self._entry()}
        images = {f"{name}_cutlass_{number}.so": image for number, image in enumerate(self._binary.libraries)}
        texts |= {f"{name}_cutlass_{number}.cu": call.text for number, call in enumerate(self._calls)}
        if not source.is_cuda:  # so that several exports can be linked into one program
            renamed = "".join(f"#define {x.function} {name}_{x.function}\n" for x in source.launches)
            texts[f"{name}_kernels.c"] = renamed + source.text
        elif source.text:
            texts[f"{name}_kernels.cu"], images[f"{name}_kernels.cubin"] = source.text, self._binary.image
        return {file: MARK + b"\n" + text.encode() for file, text in texts.items()} | images

    def commands(self) -> dict[str, list[str]]:
        """The C compiler's options for each file that it makes, in order."""
        name, library, hidden = self._name, f"lib{self._name}.so", ["-fPIC", "-fvisibility=hidden"]
        link = ["-std=gnu11", "-O2", *hidden, "-shared", f"-Wl,-soname,{library}", "-o", library, f"{name}.c"]
        if self._source.is_cuda:
            return {library: [*link, "-ldl", "-pthread"]}
        flags, kernels = c_flags(), f"{name}_kernels.o"
        threads = [flag for flag in flags if flag == "-fopenmp"]
        return {kernels: [*flags, *hidden, "-c", f"{name}_kernels.c"], library: [*link, kernels, *threads, "-lm"]}

    @property
    def _values(self) -> dict[str, object]:
        def declared(number: int) -> str:
            dtype = self._tensors[number].dtype
            element = _TYPES.get(dtype, "void" if dtype.is_float else f"{dtype}_t")
            return f"{'const ' * (number < len(self._workload.inputs))}{element}* {self._parameters[number]}"

        return {
            "name": self._name,
            "NAME": self._name.upper(),
            "parameters": ", ".join(map(declared, range(len(self._tensors)))),
            "names": ", ".join(self._parameters),
            "arrays": ", ".join(f"(char*){name}" for name in self._parameters),
            "workspace_bytes": self._workspace_bytes,
        }

    def _header(self) -> str:
        arrays = (f"//   {name}: {x.dtype}{list(x.shape)}" for name, x in zip(self._parameters, self._tensors))
        where = (
            f"They are in the memory of an {self._target.arch} GPU, and aligned to {VECTOR_BYTES} bytes.\n"
            "// `stream` is a cudaStream_t or a CUstream of that GPU, or NULL. A call only queues the work."
            if self._source.is_cuda
            else "A call returns when the work is done, and ignores `stream`."
        )
        # As JSON, names are one line of ASCII, and cannot end a comment.
        about = {"workload": json.dumps(self._workload.name), "device": json.dumps(str(self._target))}
        return _filled("interface.h.in", self._values | about | {"shapes": "\n".join(arrays), "where": where})

    def _entry(self) -> str:
        is_cuda, inputs = self._source.is_cuda, len(self._workload.inputs)
        arrays = (
            _braced([json.dumps(name), x.nbytes, VECTOR_BYTES if is_cuda else x.dtype.itemsize, number >= inputs])
            for number, (name, x) in enumerate(zip(self._parameters, self._tensors))
        )
        values = {
            "commands": "\n".join(f"//   {command}" for command in self._recipe()),
            "checks": _resource("checks.h"),
            "machine": _resource("cuda.h" if is_cuda else "cpu.h"),
            "launches": "\n".join(self._cuda_launches() if is_cuda else self._cpu_launches()),
            "first": self._parameters[0],
            "count": len(self._tensors),
            "buffers": len(self._tensors) + len(self._offsets),
            "table": ",\n      ".join(arrays),
            "scratch": "".join(f", (char*)workspace + {offset}" for offset in self._offsets),
        }
        return _filled("entry.c.in", self._values | values)

    def _recipe(self) -> Iterable[str]:
        name, arch = self._name, self._source.arch
        if self._source.is_cuda and self._source.text:
            yield f"nvcc -std=c++17 -cubin -arch={machine_of(arch)} {name}_kernels.cu -o {name}_kernels.cubin"
        for number in range(len(self._calls)):
            options, stem = cutlass_builds.nvcc_options(arch, "$CUTLASS"), f"{name}_cutlass_{number}"
            yield f"nvcc {' '.join(options)} {stem}.cu -o {stem}.so"
        yield from (" ".join(["cc", *options]) for options in self.commands().values())

    def _cpu_launches(self) -> Iterable[str]:
        for launch in self._source.launches:
            yield f"void {self._name}_{launch.function}({', '.join(['void*'] * len(launch.buffers))});"
        yield "\nstatic int ms_run(char* const* buffers, void* stream) {"
        yield "  (void)stream;"
        if feature := _CPU_FEATURES.get(self._target.vector_bytes):
            yield f'  MS_NEED_CPU("{feature}");'
        for launch in self._source.launches:
            yield f"  {self._name}_{launch.function}({', '.join(f'buffers[{x}]' for x in launch.buffers)});"
        yield "  return METASCHED_OK;\n}"

    def _cuda_launches(self) -> Iterable[str]:
        images = [f"{self._name}_kernels.cubin"] * bool(self._source.text)
        images += [f"{self._name}_cutlass_{number}.so" for number in range(len(self._calls))]
        yield from (f'MS_EMBED({file.partition(".")[0]}_image, "{file}");' for file in images)
        calls = iter(range(len(self._calls)))
        yield "\nstatic ms_launch ms_launches[] = {"
        for launch in self._source.launches:
            image = f"{self._name}_cutlass_{next(calls)}_image" if launch.library else f"{self._name}_kernels_image"
            yield f"    {{.image = {image}, .image_end = {image}_end,\n     {_fields(launch)}}},"
        yield "};\n\nstatic int ms_run(char* const* buffers, void* stream) {"
        yield f"  return ms_launch_all(ms_launches, {len(self._source.launches)}, buffers, stream);\n}}"
        yield f"\nstatic int ms_capability(void) {{ return {self._target.capability}; }}"


def _fields(launch: Launch) -> str:
    fields = [f".buffer_count = {len(launch.buffers)}, .buffers = (const int[]){_braced(launch.buffers)}"]
    if launch.library:
        return ",\n     ".join([*fields, f".sizes = (const long long[]){_braced(launch.sizes)}"])
    shape = ("blocks", "threads", "shared_bytes", "overlaps")
    fields += [", ".join([f'.function = "{launch.function}"', *(f".{x} = {getattr(launch, x):d}" for x in shape)])]
    if maps := [_braced([spec.buffer, *encoding_of(spec)]) for spec in launch.tensor_maps]:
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
