"""Horizontal fusion: independent kernels as one *bundle*, in which each has a range of the blocks.

It links their finished texts, so what runs is the code that was checked, and any stored kernel can take part.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from metasched.codegen.source import IS_EARLY, Launch, Source, TensorMap
from metasched.ir.names import identifier

_HEADING = re.compile(
    r'extern "C" __global__ void __launch_bounds__\(\d+(?P<qualifiers>.*\)) (?P<name>\w+)\(\n'
    r"(?P<parameters>.*(?:,\n.*)*)\) \{"
)
_MAP, _LONGEST_NAME = "__grid_constant__ ms::TensorMap", 160
_PRELUDE = """\
#ifndef MS_TWIN
// A barrier does not wait for threads that have ended.
#define MS_IS_AMONG(threads) (threadIdx.x < threads)
#endif
"""


class Member(NamedTuple):
    source: Source
    launch: Launch

    @property
    def heading(self) -> re.Match[str]:
        return _headings(self.source.text)[self.launch.function]

    @property
    def is_linkable(self) -> bool:
        """Whether it is a generated kernel of fixed sizes for a GPU."""
        return self.launch.function in _headings(self.source.text) and not self.source.symbols


@lru_cache(maxsize=256)
def _headings(text: str) -> dict[str, re.Match[str]]:
    return {match["name"]: match for match in _HEADING.finditer(text)}


def bundled(members: Sequence[Member]) -> Source:
    """Their headings have the same qualifiers. Its buffers are those of each launch in turn."""
    spaces = {text: f"part{n}" for n, text in enumerate(dict.fromkeys(each.source.text for each in members))}
    threads, blocks = max(each.launch.threads for each in members), 0
    pointers, maps, branches, early = list[str](), dict[str, TensorMap](), list[str](), list[int]()
    for each in members:
        space, launch, first = spaces[each.source.text], each.launch, len(pointers)
        names = [f"array{first + n}" for n in range(len(launch.buffers))]
        kinds = (declared.strip().rpartition(" ")[0] for declared in each.heading["parameters"].split(",\n"))
        pointers += (f"{kind} {name}" for kind, name in zip(kinds, names))
        for spec in launch.tensor_maps:
            names.append(f"map{len(maps)}")
            own = replace(spec, buffer=first + launch.buffers.index(spec.buffer))
            maps[f"const __grid_constant__ {space}::ms_map {names[-1]}"] = own
        names += [IS_EARLY] if launch.early else []
        early += (first + launch.buffers.index(buffer) for buffer in launch.early)
        call = f"{space}::{launch.function}(blockIdx.x - {blocks}, {', '.join(names)});"
        guard, blocks = (
            f"if (MS_IS_AMONG({launch.threads})) " if launch.threads < threads else "",
            blocks + launch.blocks,
        )
        branches.append(f"if (blockIdx.x < {blocks}) {{\n    {guard}{call}\n  }}")
    labels = dict.fromkeys(each.launch.function.split("_", 2)[-1] for each in members)
    name = identifier(f"kernel of {len(members)} {' and '.join(labels)}", _LONGEST_NAME)
    lines = [
        _PRELUDE,
        *(f"namespace {space} {{\n{_as_functions(text)}}}  // namespace {space}\n" for text, space in spaces.items()),
        "using namespace part0;\n",
        f'extern "C" __global__ void __launch_bounds__({threads}{members[0].heading["qualifiers"]} {name}(',
        "    " + ",\n    ".join([*pointers, *maps, *([f"const long long {IS_EARLY}"] if early else [])]) + ") {",
        f"  {' else '.join(branches)}\n}}\n",
    ]
    launch = Launch(
        name,
        tuple(range(len(pointers))),
        tuple(maps.values()),
        blocks,
        threads,
        max(each.launch.shared_bytes for each in members),
        cluster=members[0].launch.cluster,
        overlaps=all(each.launch.overlaps for each in members),
        early=tuple(early),
    )
    return Source(members[0].source.arch, "\n".join(lines), (launch,), ())


def _as_functions(text: str) -> str:
    """Each kernel takes the number of its block, and its tensor maps where they lie."""

    def heading(match: re.Match[str]) -> str:
        parameters = match["parameters"].replace(_MAP, "ms::TensorMap&")
        return f"MS_INLINE void {match['name']}(\n    const int ms_block,\n{parameters}) {{"

    functions = _HEADING.sub(heading, text).replace(" = blockIdx.x;", " = ms_block;")
    return f"{functions}using ms_map = ms::TensorMap;\n" if _MAP in text else functions
