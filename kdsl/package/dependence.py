"""Which inputs each output is differentiable in. The runtime needs it where a `grad` line does not follow an output."""

from kdsl.semantics import Kernel
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Load, Op, Tensor, walk
from kdsl.semantics.names import python_name
from kdsl.semantics.ops import ROUNDINGS


def output_sources(kernel: Kernel) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Nothing if every line passes on the gradient of every output."""
    if all(
        len(line.upstream) == len(kernel.outputs) and set(line.upstream) <= set(line.arguments)
        for line in kernel.gradients
    ):
        return ()
    return tuple((python_name(output.name), _sources(kernel, output)) for output in kernel.outputs)


def _sources(kernel: Kernel, output: Tensor) -> tuple[str, ...]:
    if ValueType.F32 not in output.element.value_types:
        return ()
    values = [each.value for each in kernel.equations if each.target.name == output.name]
    flat = (n for n in walk(*values) if ValueType.F32 not in n.types or (isinstance(n, Op) and n.op in ROUNDINGS))
    return tuple(sorted({python_name(n.tensor.name) for n in walk(*values, skipping=flat) if isinstance(n, Load)}))
