"""What batch-invariant mode needs to know of a variant, as terms. See kdsl/runtime/choice.py."""

from dataclasses import replace

from kdsl.schedules.formulas import formula
from kdsl.schedules.plan import Variant
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Op, Size, walk
from kdsl.semantics.kernel import Kernel

FOLLOWS_SIZES = "invariance.follows_sizes"  # when some sum's order is no knob's to decide


def with_invariance(variant: Variant, kernel: Kernel) -> Variant:
    terms = {"invariance.batch": " + ".join(map(formula, _batch_sizes(kernel))) or "0"}
    if any(equation.accumulates for launch in variant.launches for equation in launch.stage.equations):
        terms["invariance.has_atomics"] = "True"
    return replace(variant, terms={**variant.terms, **terms})


def _batch_sizes(kernel: Kernel) -> list[Size]:
    """Those that are not the width of a row of numbers, or of a group in one."""
    rows = (
        tensor.shape[-1]
        for tensor in kernel.tensors
        if len(tensor.shape) > 1 and not tensor.optional and ValueType.F32 in tensor.element.value_types
    )
    shapes = walk(*(size for tensor in kernel.tensors for size in tensor.shape))
    groups = (node.args[1] for node in shapes if isinstance(node, Op) and node.op == "exact_div")
    widths = set(walk(*rows, *groups))
    return [size for size in map(Size, kernel.sizes) if size not in widths]
