"""What a schedule needs to know about a factor that goes to the tensor cores."""

from kdsl.schedules.plan import Formula
from kdsl.semantics.dtypes import DTYPES, Element
from kdsl.semantics.expr import TRUE, Cast, Expr, Load, Op, Select
from kdsl.semantics.names import python_name


def without_tf32(node: Expr) -> Expr:
    return node.args[0] if isinstance(node, Op) and node.op == "tf32" else node


def stored_operand(node: Expr) -> Load | None:
    """The load, if the factor is a tensor's elements with at most a cast, and so can be copied as they are."""
    node = without_tf32(node)
    node = node.value if isinstance(node, Cast) else node
    node = node.args[0] if isinstance(node, Op) and node.op == "float" else node
    return node if isinstance(node, Load) and not node.tensor.optional and node.tensor.condition is TRUE else None


def stored_alternatives(node: Expr) -> tuple[Expr, Load, Load] | None:
    """The condition and the loads, if the factor is one of two tensors' elements, which have the same type."""
    node = node.args[0] if isinstance(node, Op) and node.op == "float" else node
    if not isinstance(node, Select) or node.condition.is_static or any(map(_is_cast, node.children[1:])):
        return None
    first, second = map(stored_operand, node.children[1:])
    if first is None or second is None or first.tensor.element != second.tensor.element:
        return None
    return node.condition, first, second


def _is_cast(node: Expr) -> bool:
    return isinstance(node, Cast) or without_tf32(node) is not node


def element_of(node: Expr) -> Element:
    """The type in which a factor reaches the dot."""
    if isinstance(node := without_tf32(node), Cast):
        return node.element
    if (alternatives := stored_alternatives(node)) is not None:
        return alternatives[1].tensor.element
    return load.tensor.element if (load := stored_operand(node)) else Element.fixed("f32")


def type_name(element: Element) -> Formula:
    return repr(element.name) if element.is_fixed else python_name(element.name)


def type_bytes(element: Element) -> Formula:
    sizes = {DTYPES[choice].size for choice in element.choices}
    return str(*sizes) if len(sizes) == 1 else f"bytes_of({type_name(element)})"
