"""Says in a few lines which kernels a schedule has."""

from metasched.compute.definition import Definition
from metasched.compute.workload import Workload
from metasched.hardware.atoms import ATOMS
from metasched.hardware.target import Target
from metasched.ir.expr import accesses, flattened, uncast
from metasched.schedule.schedule import Schedule
from metasched.space.structure import Contraction
from metasched.stages.tree import KernelTree
from metasched.units import amount


def summary(schedule: Schedule, target: Target) -> list[str]:
    kernels = schedule.kernels()
    lines = [amount(len(kernels), "kernel")]
    for number, kernel in enumerate(kernels, 1):
        computed = ", ".join(dict.fromkeys(nest.stage.name for nest in kernel.stages))
        stored = ", ".join(buffer.name for buffer in kernel.results)
        lines.append(f"  {number}. computes {computed} and stores {stored}; {_unit(kernel, schedule.workload, target)}")
    return lines


def _unit(kernel: KernelTree, workload: Workload, target: Target) -> str:
    root = kernel.root
    if root.offload:
        return f"a call of {root.offload.block.attrs['library']}"
    if root.atom:
        return f"on tensor cores, with {root.atom.name}"
    # Once its axes have been merged, a product may no longer look like one.
    as_defined = next((each for each in workload.stages if each.buffer.name == root.stage.name), root.definition)
    return f"not on tensor cores, since {_obstacle(as_defined, workload, target)}"


def _obstacle(stage: Definition, workload: Workload, target: Target) -> str:
    atoms = [atom for atom in ATOMS.values() if target.is_gpu and target.capability in atom.capabilities]
    factors = [uncast(factor) for factor in flattened(stage.body, "mul")]
    if not atoms:
        return f"{target.name} has none that are used"
    if not (stage.reducer and stage.reducer.is_sums and len(factors) == 2 and all(map(accesses, factors))):
        return "it is no sum of products of two factors"
    if stage.factors and not Contraction.of(stage):
        return "it is no matrix product: each factor must have an axis of the result that the other lacks"
    dtypes = {factor.dtype for factor in factors}
    if not (fitting := [atom for atom in atoms if dtypes <= set(atom.dtypes)]):
        return f"none multiplies {' by '.join(factor.dtype.value for factor in factors)}"
    objections = [atom.objection(workload) for atom in fitting]
    return str(objections[0]) if all(objections) else "this schedule uses the ordinary cores"
