"""The primitive that hands stages to a library."""

from collections.abc import Sequence

from metasched.errors import Mismatch
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify_body
from metasched.ir.stmt import Attr, Block
from metasched.schedule.recorder import Recorder, primitive
from metasched.stages.state import Illegal, Offload, Stage
from metasched.vendor.calls import OPTIONS, library_call
from metasched.vendor.loops import as_loops


class LibraryPrimitives(Recorder):
    @primitive
    def offload(self, /, stages: Sequence[Stage], library: str, **options: Attr) -> None:
        """Computes stages with one call of `"cutlass"` or `"cublas"`. `options` choose its kernel."""
        nests = [self._state.nest(stage) for stage in stages]
        nests = [nest for nest in self._state.nests.values() if nest in nests]
        if not nests or not all(map(self._state.is_untouched, nests)):
            raise Illegal("it needs stages whose loops are not yet scheduled")
        for nest in nests[:-1]:
            if nest.buffer in self.workload.outputs or any(x not in nests for x in self._state.consumers(nest)):
                raise Illegal(f"{nest.stage.name} is needed elsewhere, but a library gives only the last result")
        for key in options.keys() - OPTIONS:
            raise Illegal(f"there is no option {key}; choose from {', '.join(OPTIONS)}")
        attrs = {key: tuple(value) if isinstance(value, list) else value for key, value in sorted(options.items())}
        attrs.update(("math", math) for math in self.workload.math if math != "fast")
        try:
            body = simplify_body(as_loops([nest.definition for nest in nests]), Ranges())
            block = Block(nests[-1].stage.name, body, {"library": library, **attrs})
            offload = Offload(block, library_call(block).capabilities, nests[-1].stage)
        except Mismatch as error:
            raise Illegal(f"{library} cannot compute {nests[0].stage.name}: {error}") from None
        for nest in nests:
            nest.offload = offload
