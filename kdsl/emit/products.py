"""Which of a kernel's types torch.autocast lowers: those of the factors of a matrix product."""

from kdsl.semantics import Kernel
from kdsl.semantics.expr import Expr, Op, Reduce, loads_in, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.names import python_name


def multiplied_types(kernel: Kernel) -> tuple[str, ...]:
    products = filter(_is_matrix_product, walk(*expressions_of(kernel.equations)))
    elements = {load.tensor.element for load in loads_in(*products)}
    return tuple(python_name(each.name) for each in kernel.type_variables if each in elements and "f32" in each.choices)


def _is_matrix_product(node: Expr) -> bool:
    match node:
        case Reduce("sum" | "fast_sum", indices, _, Op("*", (left, right))):
            return bool(left.axes - right.axes - set(indices) and right.axes - left.axes - set(indices))
    return False
