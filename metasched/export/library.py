"""What all exports have in common: their kernels' files, the commands that build them, and a table of launches."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import NamedTuple

from metasched.codegen.c import routine_name, with_routines
from metasched.codegen.compilers import c_flags
from metasched.codegen.printer import header
from metasched.codegen.source import Launch, Source
from metasched.codegen.tensor_maps import encoding_of
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.target import Target, machine_of
from metasched.ir.dtype import DType
from metasched.ir.extent import is_fixed
from metasched.vendor import cutlass_builds

MARK = b"// Exported by metasched."  # the first line of every text
STAMP = "// Workload "  # how the second starts
# C has no standard type for the narrow floats, and a pointer to any type of the caller's converts to void*.
_TYPES = {DType.FLOAT32: "float", DType.BOOL: "bool"}
_CPU_FEATURES = {32: "avx2", 64: "avx512f"}  # by the bytes of a vector


class Row(NamedTuple):
    """A launch of the table. Each operand is the number of a base, and so many bytes after it."""

    source: Source
    launch: Launch
    operands: Sequence[tuple[int, int]]
    is_early: bool = False


class Library(ABC):
    """`parts` has its sources, by the stems of their files. `key` tells an earlier export of the same `subject`."""

    kind: str
    suffixes: tuple[str, ...]  # of its functions

    def __init__(
        self, name: str, subject: str, key: str, target: Target, parts: Mapping[str, Source], rows: Sequence[Row]
    ) -> None:
        self.name, self.subject, self.target, self.parts, self._rows = name, subject, target, parts, rows
        self.arch, self.is_cuda, self.library = target.arch, target.is_gpu, f"lib{name}.so"
        self.stamp, self._stems = f"{STAMP}{key} for {self.arch}", {source: stem for stem, source in parts.items()}
        self.origin = " and ".join(dict.fromkeys(source.origin for source in parts.values()))

    @abstractmethod
    def _header(self) -> str: ...

    @abstractmethod
    def _entry(self) -> str: ...

    @property
    def header_facts(self) -> list[str]:
        """Patterns by which the header of an earlier export is known, if it has no stamp."""
        return []

    @property
    def file_names(self) -> list[str]:
        return [f"{self.name}.h", f"{self.name}.c", *self._kernel_sources(), *self.image_names, self.library]

    @property
    def image_names(self) -> list[str]:
        """Of each part's compiled GPU code: the calls of CUTLASS, and then the generated kernels."""
        names = []
        for stem, source in self.parts.items() if self.is_cuda else ():
            names += [f"{call}.so" for call in _calls(stem, source)]
            names += [f"{stem}_kernels.cubin"] if source.text else []
        return names

    def sources(self) -> dict[str, bytes]:
        texts = {f"{self.name}.h": self._header(), f"{self.name}.c": self._entry()} | self._kernel_sources()
        return {file: MARK + f"\n{self.stamp}\n{text}".encode() for file, text in texts.items()}

    def _kernel_sources(self) -> dict[str, str]:
        texts: dict[str, str] = {}
        for stem, source in self.parts.items():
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
        objects = {f"{stem}_kernels.o": [*flags, *hidden, "-c", f"{stem}_kernels.c"] for stem in self.parts}
        threads = [flag for flag in flags if flag == "-fopenmp"]
        return objects | {library: [*link, *objects, *threads, "-lm", "-pthread"]}

    def _alignment(self, dtype: DType) -> int:
        return VECTOR_BYTES if self.is_cuda else dtype.itemsize

    def _header_text(self, values: Mapping[str, object]) -> str:
        where = (
            f"They are in the memory of an {self.arch} GPU, and aligned to {VECTOR_BYTES} bytes.\n"
            "// `stream` is a cudaStream_t or a CUstream of that GPU, or NULL. A call only queues the work."
            if self.is_cuda
            else "A call returns when the work is done, and ignores `stream`."
        )
        # As JSON, names are one line of ASCII, and cannot end a comment.
        about = {"name": self.name, "subject": json.dumps(self.subject), "device": json.dumps(str(self.target))}
        interface = filled(f"{self.kind}.h.in", {**about, "where": where, **values})
        return filled("header.h.in", about | {"kind": self.kind, "interface": interface})

    def _entry_text(self, values: Mapping[str, object]) -> str:
        parts = {
            "name": self.name,
            "commands": "\n".join(f"//   {command}" for command in self._recipe()),
            "launcher": ("#define MS_GPU\n" if self.is_cuda else "") + header("launcher.h").rstrip(),
            "checks": resource("checks.h"),
            "machine": resource("cuda.h" if self.is_cuda else "cpu.h"),
            "launches": "\n".join(self._cuda_launches() if self.is_cuda else self._cpu_launches()),
            "functions": filled(f"{self.kind}.c.in", {"name": self.name, **values}),
        }
        return filled("entry.c.in", parts)

    def _recipe(self) -> Iterable[str]:
        for stem, source in self.parts.items():
            if self.is_cuda and source.text:
                yield f"nvcc -std=c++17 -cubin -arch={machine_of(self.arch)} {stem}_kernels.cu -o {stem}_kernels.cubin"
            for call in _calls(stem, source):
                yield f"nvcc {' '.join(cutlass_builds.nvcc_options(self.arch, '$CUTLASS'))} {call}.cu -o {call}.so"
        yield from (" ".join(["cc", *options]) for options in self.commands().values())

    def _cpu_launches(self) -> Iterable[str]:
        routines = [f"{self._stems[row.source]}_{routine_name(row.launch)}" for row in self._rows]
        yield from (f"const char* {x}(char* const*, const long long*, void*);" for x in dict.fromkeys(routines))
        yield "\nstatic ms_launch ms_launches[] = {"
        yield from (_row(row, f".function = {x}, .sizes = &ms_thread_limit") for row, x in zip(self._rows, routines))
        yield from ["};\n", "static int ms_prepare(void) {"]
        if feature := _CPU_FEATURES.get(self.target.vector_bytes):
            yield f'  MS_NEED_CPU("{feature}");'
        yield "  return METASCHED_OK;\n}"

    def _cuda_launches(self) -> Iterable[str]:
        yield from (f'MS_EMBED({file.partition(".")[0]}_image, "{file}");' for file in self.image_names)
        yield "\nstatic const ms_code ms_codes[] = {"
        for source, launch, *_ in self._rows:
            stem = self._stems[source]
            call = next((name for name, each in _calls(stem, source).items() if each == launch), None)
            image, function = f"{call or f'{stem}_kernels'}_image", "NULL" if call else json.dumps(launch.function)
            yield f"    {braced([image, f'{image}_end', function])},"
        yield from ["};", "\nstatic ms_launch ms_launches[] = {"]
        yield from (_row(row, _gpu_fields(row.source, row.launch)) for row in self._rows)
        yield "};\n"
        yield f"static int ms_prepare(void) {{ return ms_load_once(ms_launches, ms_codes, {len(self._rows)}); }}"
        yield f"static int ms_capability(void) {{ return {self.target.capability}; }}"


def declared(name: str, dtype: DType) -> str:
    element = _TYPES.get(dtype, "void" if dtype.is_float else f"{dtype}_t")
    return f"{'const ' if name.startswith('in_') else ''}{element}* {name}"


def _calls(stem: str, source: Source) -> dict[str, Launch]:
    """Those of a library, by the stems of their files."""
    return {f"{stem}_cutlass_{n}": launch for n, launch in enumerate(x for x in source.launches if x.library)}


def _row(row: Row, fields: str) -> str:
    operands = f"(const ms_operand[]){braced(row.operands)}"
    counts = f".operand_count = {len(row.operands)}, .is_early = {row.is_early:d}"
    return f"    {{{counts}, .operands = {operands},\n     {fields}}},"


def _gpu_fields(source: Source, launch: Launch) -> str:
    def coded(number: int) -> int:
        return number if is_fixed(number) else -1 - source.formulas.index(number)

    if launch.library:
        dynamic_count = 0 if is_fixed(*launch.sizes) else len(launch.sizes)
        return f".sizes = (const long long[]){braced(map(coded, launch.sizes))}, .dynamic_count = {dynamic_count}"
    shape = f".blocks = {coded(launch.blocks):d}, .threads = {launch.threads}, .shared_bytes = {launch.requested_bytes}"
    fields = [f"{shape}, .overlaps = {launch.overlaps:d}"]
    if maps := [braced([launch.buffers.index(spec.buffer), *encoding_of(spec, coded)]) for spec in launch.tensor_maps]:
        listed = ",\n         ".join(maps)
        fields += [f".map_count = {len(maps)}, .maps = (const ms_tensor_map[]){{\n         {listed}}}"]
    return ",\n     ".join(fields)


def braced(values: Iterable[object]) -> str:
    parts = (braced(x) if isinstance(x, tuple) else str(int(x) if isinstance(x, bool) else x) for x in values)
    return f"{{{', '.join(parts) or 0}}}"


def resource(name: str) -> str:
    return files("metasched.export").joinpath(name).read_text().rstrip()


def filled(name: str, values: Mapping[str, object]) -> str:
    return Template(resource(name)).substitute(values) + "\n"
