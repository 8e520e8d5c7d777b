"""The files of a kernel's export."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from metasched.codegen.source import Launch, Source
from metasched.compute.size import as_extent
from metasched.compute.workload import Workload
from metasched.export.library import Library, Row, braced, declared
from metasched.export.sizing import sizing_lines
from metasched.export.variants import Variant
from metasched.hardware.resources import round_up
from metasched.hardware.target import Target
from metasched.ir.expr import Symbol
from metasched.ir.extent import Extent, shape_at
from metasched.ir.names import Names

_WORKSPACE_ALIGNMENT = 256


class Texts(Library):
    """A workload with dynamic sizes has several variants, whose files are numbered."""

    kind = "kernel"
    suffixes = "", "_error", "_with_workspace", "_workspace_bytes"

    def __init__(self, workload: Workload, target: Target, variants: Sequence[Variant], name: str) -> None:
        parts = {f"{name}_{n}" if workload.sizes else name: each.source for n, each in enumerate(variants)}
        rows = [_row(source, launch) for source in parts.values() for launch in source.launches]
        super().__init__(name, workload.name, workload.key, target, parts, rows)
        self.workload, self.variants = workload, variants
        self._tensors, names = (*workload.inputs, *workload.outputs), Names(lambda _: False)
        self._parameters = [f"{'in' if x in workload.inputs else 'out'}_{names.declare(x)}" for x in self._tensors]
        for output, number in workload.updates:  # one parameter stands for both
            both = f"inout_{self._parameters[number].removeprefix('in_')}"
            self._parameters[number] = self._parameters[len(workload.inputs) + output] = both
        self._sizes = [f"size_{names.declare(size)}" for size in workload.sizes]

    @property
    def header_facts(self) -> list[str]:
        """What it says of the workload's name, the architecture and the arrays."""
        named = re.escape(f"// The kernel of {json.dumps(self.workload.name)}")
        return [f"^{named}$", rf"^// as tuned on .*\b{re.escape(self.arch)}\b", re.escape(self._shapes)]

    @property
    def _values(self) -> dict[str, object]:
        dtypes = {name: tensor.dtype for name, tensor in zip(self._parameters, self._tensors)}
        return {
            "parameters": ", ".join(declared(name, dtype) for name, dtype in dtypes.items()),
            "names": ", ".join(dtypes),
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
        total = sum(round_up(size, _WORKSPACE_ALIGNMENT) for size in self.variants[0].source.numbers_at().scratch_bytes)
        fixed = f"#define {self.name.upper()}_WORKSPACE_BYTES ((size_t){total})"
        workspace = f"{self._workspace_function};" if self._sizes else fixed
        return self._header_text(self._values | {"shapes": self._shapes, "workspace": workspace})

    def _entry(self) -> str:
        def array(number: int) -> str:
            alignment = self._alignment(self._tensors[number].dtype)
            name, is_written = json.dumps(self._parameters[number]), number >= len(self.workload.inputs)
            is_checked = number not in dict(self.workload.updates).values()  # it is, as an output
            return braced([name, f"call.array_bytes[{number}]" if is_checked else 0, alignment, is_written])

        worked_out = f"ms_work_out(&call{self._values['size_names']}) ? 0 : call.workspace_bytes"
        workspace_function = f"\n{self._workspace_function} {{\n  ms_call call = {{0}};\n  return {worked_out};\n}}\n"
        values = {
            "sizing": "\n".join(f"  {line}" for line in sizing_lines(self.workload, self.variants, self._sizes)),
            "workspace_function": workspace_function if self._sizes else "",
            "most_values": max(len(source.formulas) for source in self.parts.values()),
            "most_scratch": max(len(source.scratch_bytes) for source in self.parts.values()),
            "first": self._parameters[0],
            "count": len(self._tensors),
            "table": ",\n      ".join(map(array, range(len(self._tensors)))),
        }
        return self._entry_text(self._values | values)


def _row(source: Source, launch: Launch) -> Row:
    """The bases of a call are the values of the source's formulas, and then its buffers."""
    buffers = (len(source.formulas) + buffer for buffer in launch.buffers)
    return Row(source, launch, [(base, 0) for base in (*buffers, *map(source.formulas.index, launch.arguments))])
