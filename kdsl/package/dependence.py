"""Which inputs each output is differentiable in. The runtime needs it where a `grad` line does not follow an output."""

from kdsl.gradients.rules import FLAT
from kdsl.semantics import Kernel
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Op, Tensor, loads_in, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.names import python_name


def output_sources(kernel: Kernel) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Nothing if every line passes on the gradient of every output."""
    if kernel.derived is None and all(
        len(line.upstream) == len(kernel.outputs) and set(line.upstream) <= set(line.arguments)
        for line in kernel.gradients
    ):
        return ()
    return tuple((python_name(output.name), _sources(kernel, output)) for output in kernel.outputs)


def _sources(kernel: Kernel, output: Tensor) -> tuple[str, ...]:
    if ValueType.F32 not in output.element.value_types:
        return ()

    def read_by(tensor: Tensor) -> list[Tensor]:
        values = [each.value for each in kernel.differentiable if each.target == tensor]
        flat = (n for n in walk(*values) if ValueType.F32 not in n.types or (isinstance(n, Op) and n.op in FLAT))
        return [each.tensor for each in loads_in(*values, skipping=flat)]

    return tuple(sorted(python_name(each.name) for each in descend([output], read_by) if each in kernel.inputs))
