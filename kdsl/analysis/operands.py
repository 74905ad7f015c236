"""The operands of a dot: which are plain loads, and the type in which each reaches the tensor cores."""

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import TRUE, Cast, Const, Expr, Load, Op, Select
from kdsl.semantics.formula import Formula, equal, type_name


class DualLoad(Select):
    """A dual GEMM's choice between two loads of one type, which is made between their addresses."""


def without_tf32(node: Expr) -> Expr:
    return node.args[0] if isinstance(node, Op) and node.op == "tf32" else node


def unwidened(node: Expr) -> Expr:
    node = without_tf32(node)
    return node.args[0] if isinstance(node, Op) and node.op == "float" else node


def stored(node: Expr) -> Load | None:
    """The load, if the operand is a tensor's elements with at most a cast."""
    node = unwidened(node)
    node = unwidened(node.value) if isinstance(node, Cast) else node
    return node if isinstance(node, Load) else None


def stored_choices(node: Expr, condition: Expr = TRUE) -> list[tuple[Expr, Load]]:
    """The loads that the operand is under some options, each with the condition for that."""
    if isinstance(choice := unwidened(node), Select) and choice.condition.is_static:
        sides = ((choice.then, choice.condition), (choice.otherwise, build.negate(choice.condition)))
        return [each for side, when in sides for each in stored_choices(side, condition & when)]
    return [] if (load := stored(node)) is None else [(condition, load)]


def is_as_loaded(node: Expr) -> bool:
    """Whether the operand needs no arithmetic on its way to the dot."""
    node = unwidened(node)
    if isinstance(node, Select) and (node.condition.is_static or isinstance(node, DualLoad)):
        return is_as_loaded(node.then) and is_as_loaded(node.otherwise)
    return isinstance(node, Load)


def element_in_dot(node: Expr) -> Element:
    """The type that the operand was loaded as or cast to, or else f32."""
    match node := unwidened(node):
        case Cast(element):
            return element
        case Load(tensor) | LookupTable(_, (Load(tensor), *_)):
            return tensor.element
        case Select(_, then, otherwise) if is_zero(otherwise) or element_in_dot(then) == element_in_dot(otherwise):
            return element_in_dot(then)
        case Select(_, then, otherwise) if is_zero(then):
            return element_in_dot(otherwise)
    return Element.fixed("f32")


def when_i8(node: Expr) -> Formula:
    """The calls in which the operand reaches the dot as i8."""
    element = element_in_dot(node)
    return equal(type_name(element), "i8") & ("i8" in element.choices)


def is_zero(node: Expr) -> bool:
    return isinstance(node, Const) and node.value == 0


def stored_operand(node: Expr) -> Load | None:
    """As `stored`, but only from a tensor that every call has."""
    load = stored(node)
    return load if load and is_always_given(load) else None


def is_always_given(load: Load) -> bool:
    return not load.tensor.optional and load.tensor.condition is TRUE


def stored_alternatives(node: Expr) -> tuple[Expr, Load, Load] | None:
    """The condition and the loads, if the operand is one of two tensors' elements, which have the same type."""
    match node:
        case Op("float", (value,)):
            return stored_alternatives(value)
        case Select(condition, a, b) if not condition.is_static:
            is_cast = any(isinstance(each, Cast) or without_tf32(each) is not each for each in (a, b))
            first, second = stored_operand(a), stored_operand(b)
            if first and second and first.tensor.element == second.tensor.element and not is_cast:
                return condition, first, second
    return None


def rounded_operand(node: Expr) -> Cast | None:
    """The cast that gives the operand a narrow type, which may be i8 where a float is wanted."""
    cast = unwidened(node)
    return cast if isinstance(cast, Cast) and (cast is without_tf32(node) or cast.element.choices == ("i8",)) else None


def element_in_attention(node: Expr) -> Element:
    """As `element_in_dot`, for attention, which computes in f32 any operand that is neither stored nor cast."""
    is_narrow = rounded_operand(node) or stored_operand(node) or stored_alternatives(node)
    return element_in_dot(node) if is_narrow else Element.fixed("f32")
