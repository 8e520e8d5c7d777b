"""The files of an export: the C that stands beside this file, and tables that describe one kernel to it."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from string import Template

from metasched.codegen.c import routine_name, with_routines
from metasched.codegen.compilers import c_flags
from metasched.codegen.printer import header
from metasched.codegen.source import Launch, Source
from metasched.codegen.tensor_maps import encoding_of
from metasched.compute.size import as_extent
from metasched.compute.workload import Workload
from metasched.export.sizing import sizing_lines
from metasched.export.variants import Variant
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target, machine_of
from metasched.ir.dtype import DType
from metasched.ir.expr import Symbol
from metasched.ir.extent import Extent, is_fixed, shape_at
from metasched.ir.names import Names
from metasched.vendor import cutlass_builds

MARK = b"// Exported by metasched."  # the first line of every text
STAMP = "// Workload "  # how the second starts
_WORKSPACE_ALIGNMENT = 256
# C has no standard type for the narrow floats, and a pointer to any type of the caller's converts to void*.
_TYPES = {DType.FLOAT32: "float", DType.BOOL: "bool"}
_CPU_FEATURES = {32: "avx2", 64: "avx512f"}  # by the bytes of a vector


class Texts:
    """A workload with dynamic sizes has several variants, whose files are numbered."""

    def __init__(self, workload: Workload, target: Target, variants: Sequence[Variant], name: str) -> None:
        self.workload, self._target, self.variants, self.name = workload, target, variants, name
        self.arch, self.is_cuda = variants[0].source.arch, variants[0].source.is_cuda
        self.origin = " and ".join(dict.fromkeys(each.source.origin for each in variants))
        self.stamp, self.library = f"{STAMP}{workload.key} for {self.arch}", f"lib{name}.so"
        self._tensors, names = (*workload.inputs, *workload.outputs), Names(lambda _: False)
        self._parameters = [f"{'in' if x in workload.inputs else 'out'}_{names.declare(x)}" for x in self._tensors]
        for output, number in workload.updates:  # one parameter stands for both
            both = f"inout_{self._parameters[number].removeprefix('in_')}"
            self._parameters[number] = self._parameters[len(workload.inputs) + output] = both
        self._repeats = {len(workload.inputs) + output for output, _ in workload.updates}
        self._sizes = [f"size_{names.declare(size)}" for size in workload.sizes]
        self._parts = {f"{name}_{n}" if self._sizes else name: each.source for n, each in enumerate(variants)}

    @property
    def file_names(self) -> list[str]:
        return [f"{self.name}.h", f"{self.name}.c", *self._kernel_sources(), *self.image_names, self.library]

    @property
    def image_names(self) -> list[str]:
        """Of each variant's compiled GPU code: the calls of CUTLASS, and then the generated kernels."""
        names = []
        for stem, source in self._parts.items() if self.is_cuda else ():
            names += [f"{call}.so" for call in _calls(stem, source)] + (
                [f"{stem}_kernels.cubin"] if source.text else []
            )
        return names

    @property
    def header_facts(self) -> list[str]:
        """Patterns for what the header says of the workload's name, the architecture and the arrays."""
        named = re.escape(f"// The kernel of {json.dumps(self.workload.name)}")
        return [f"^{named}$", rf"^// as tuned on .*\b{re.escape(self.arch)}\b", re.escape(self._shapes)]

    def sources(self) -> dict[str, bytes]:
        texts = {f"{self.name}.h": self._header(), f"{self.name}.c": self._entry()} | self._kernel_sources()
        return {file: MARK + f"\n{self.stamp}\n{text}".encode() for file, text in texts.items()}

    def _kernel_sources(self) -> dict[str, str]:
        texts: dict[str, str] = {}
        for stem, source in self._parts.items():
            texts |= {f"{call}.cu": launch.text for call, launch in _calls(stem, source).items()}
            if not self.is_cuda:  # so that several exports can be linked into one program
                functions = [each for launch in source.launches for each in (launch.function, routine_name(launch))]
                renamed = "".join(f"#define {function} {stem}_{function}\n" for function in functions)
                texts[f"{stem}_kernels.c"] = renamed + with_routines(source)
            elif source.text:
                texts[f"{stem}_kernels.cu"] = source.text
        return texts

    def commands(self) -> dict[str, list[str]]:
        """The C compiler's options for each file that it makes, in order."""
        name, library, hidden = self.name, self.library, ["-fPIC", "-fvisibility=hidden"]
        link = ["-std=gnu11", "-O2", *hidden, "-shared", f"-Wl,-soname,{library}", "-o", library, f"{name}.c"]
        if self.is_cuda:
            return {library: [*link, "-ldl", "-pthread"]}
        flags = c_flags()
        objects = {f"{stem}_kernels.o": [*flags, *hidden, "-c", f"{stem}_kernels.c"] for stem in self._parts}
        threads = [flag for flag in flags if flag == "-fopenmp"]
        return objects | {library: [*link, *objects, *threads, "-lm", "-pthread"]}

    @property
    def _values(self) -> dict[str, object]:
        def declared(number: int) -> str:
            dtype = self._tensors[number].dtype
            element = _TYPES.get(dtype, "void" if dtype.is_float else f"{dtype}_t")
            return f"{'const ' * self._parameters[number].startswith('in_')}{element}* {self._parameters[number]}"

        return {
            "name": self.name,
            "parameters": ", ".join(declared(n) for n in range(len(self._tensors)) if n not in self._repeats),
            "names": ", ".join(dict.fromkeys(self._parameters)),
            "size_parameters": "".join(f", int64_t {size}" for size in self._sizes),
            "size_names": "".join(f", {size}" for size in self._sizes),
            "arrays": ", ".join(f"(char*){name}" for name in self._parameters),
        }

    @property
    def _shapes(self) -> str:
        values: dict[Symbol, int] = {symbol: symbol.sample for symbol in self.workload.symbols}
        values |= {x: Extent.of(replace(x, name=name)) for x, name in zip(self.workload.symbols, self._sizes)}
        shapes = (f"{x.dtype}{list(shape_at(map(as_extent, x.shape), values))}" for x in self._tensors)
        return "\n".join(f"//   {name}: {shape}" for name, shape in dict(zip(self._parameters, shapes)).items())

    @property
    def _workspace_function(self) -> str:
        return f"size_t {self.name}_workspace_bytes({', '.join(f'int64_t {size}' for size in self._sizes)})"

    def _header(self) -> str:
        where = (
            f"They are in the memory of an {self._target.arch} GPU, and aligned to {VECTOR_BYTES} bytes.\n"
            "// `stream` is a cudaStream_t or a CUstream of that GPU, or NULL. A call only queues the work."
            if self.is_cuda
            else "A call returns when the work is done, and ignores `stream`."
        )
        total = sum(round_up(size, _WORKSPACE_ALIGNMENT) for size in self.variants[0].source.numbers_at().scratch_bytes)
        workspace = f"#define {self.name.upper()}_WORKSPACE_BYTES ((size_t){total})"
        about = {
            # As JSON, names are one line of ASCII, and cannot end a comment.
            "workload": json.dumps(self.workload.name),
            "device": json.dumps(str(self._target)),
            "workspace": f"{self._workspace_function};" if self._sizes else workspace,
        }
        return _filled("interface.h.in", self._values | about | {"shapes": self._shapes, "where": where})

    def _entry(self) -> str:
        def array(number: int) -> str:
            alignment = VECTOR_BYTES if self.is_cuda else self._tensors[number].dtype.itemsize
            name, is_written = json.dumps(self._parameters[number]), number >= len(self.workload.inputs)
            is_checked = number not in dict(self.workload.updates).values()  # it is, as an output
            return _braced([name, f"call.array_bytes[{number}]" if is_checked else 0, alignment, is_written])

        worked_out = f"ms_work_out(&call{self._values['size_names']}) ? 0 : call.workspace_bytes"
        workspace_function = f"\n{self._workspace_function} {{\n  ms_call call = {{0}};\n  return {worked_out};\n}}\n"
        values = {
            "commands": "\n".join(f"//   {command}" for command in self._recipe()),
            "launcher": ("#define MS_GPU\n" if self.is_cuda else "") + header("launcher.h").rstrip(),
            "checks": _resource("checks.h"),
            "machine": _resource("cuda.h" if self.is_cuda else "cpu.h"),
            "launches": "\n".join(self._cuda_launches() if self.is_cuda else self._cpu_launches()),
            "sizing": "\n".join(f"  {line}" for line in sizing_lines(self.workload, self.variants, self._sizes)),
            "workspace_function": workspace_function if self._sizes else "",
            "most_values": max(len(source.formulas) for source in self._parts.values()),
            "most_scratch": max(len(source.scratch_bytes) for source in self._parts.values()),
            "first": self._parameters[0],
            "count": len(self._tensors),
            "table": ",\n      ".join(map(array, range(len(self._tensors)))),
        }
        return _filled("entry.c.in", self._values | values)

    def _recipe(self) -> Iterable[str]:
        for stem, source in self._parts.items():
            if self.is_cuda and source.text:
                yield f"nvcc -std=c++17 -cubin -arch={machine_of(self.arch)} {stem}_kernels.cu -o {stem}_kernels.cubin"
            for call in _calls(stem, source):
                yield f"nvcc {' '.join(cutlass_builds.nvcc_options(self.arch, '$CUTLASS'))} {call}.cu -o {call}.so"
        yield from (" ".join(["cc", *options]) for options in self.commands().values())

    def _cpu_launches(self) -> Iterable[str]:
        rows = []
        for stem, source in self._parts.items():
            for launch in source.launches:
                yield f"const char* {stem}_{routine_name(launch)}(char* const*, const long long*, void*);"
                rows.append(
                    _row(source, launch, f".function = {stem}_{routine_name(launch)}, .sizes = &ms_thread_limit")
                )
        yield from ["\nstatic ms_launch ms_launches[] = {", *rows, "};\n", "static int ms_prepare(void) {"]
        if feature := _CPU_FEATURES.get(self._target.vector_bytes):
            yield f'  MS_NEED_CPU("{feature}");'
        yield "  return METASCHED_OK;\n}"

    def _cuda_launches(self) -> Iterable[str]:
        yield from (f'MS_EMBED({file.partition(".")[0]}_image, "{file}");' for file in self.image_names)
        yield "\nstatic const ms_code ms_codes[] = {"
        rows = []
        for stem, source in self._parts.items():
            calls = iter(_calls(stem, source))
            for launch in source.launches:
                image = f"{next(calls) if launch.library else f'{stem}_kernels'}_image"
                function = "NULL" if launch.library else json.dumps(launch.function)
                yield f"    {_braced([image, f'{image}_end', function])},"
                rows.append(_row(source, launch, _gpu_fields(source, launch)))
        yield from ["};", "\nstatic ms_launch ms_launches[] = {", *rows, "};\n"]
        yield f"static int ms_prepare(void) {{ return ms_load_once(ms_launches, ms_codes, {len(rows)}); }}"
        yield f"static int ms_capability(void) {{ return {self._target.capability}; }}"


def _calls(stem: str, source: Source) -> dict[str, Launch]:
    """Those of a library, by the stems of their files."""
    return {f"{stem}_cutlass_{n}": launch for n, launch in enumerate(x for x in source.launches if x.library)}


def _row(source: Source, launch: Launch, fields: str) -> str:
    """The bases of a call are the values of the source's formulas, and then its buffers."""
    bases = [
        *(len(source.formulas) + buffer for buffer in launch.buffers),
        *map(source.formulas.index, launch.arguments),
    ]
    operands = f"(const ms_operand[]){_braced((base, 0) for base in bases)}"
    return f"    {{.operand_count = {len(bases)}, .operands = {operands},\n     {fields}}},"


def _gpu_fields(source: Source, launch: Launch) -> str:
    def coded(number: int) -> int:
        return number if is_fixed(number) else -1 - source.formulas.index(number)

    if launch.library:
        dynamic_count = 0 if is_fixed(*launch.sizes) else len(launch.sizes)
        return f".sizes = (const long long[]){_braced(map(coded, launch.sizes))}, .dynamic_count = {dynamic_count}"
    fields = [
        ", ".join(f".{x} = {coded(getattr(launch, x)):d}" for x in ("blocks", "threads", "shared_bytes", "overlaps"))
    ]
    if maps := [_braced([launch.buffers.index(spec.buffer), *encoding_of(spec, coded)]) for spec in launch.tensor_maps]:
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
