"""Which of a dot's operands may be quicker from scratch, and the type that holds each."""

from kdsl.analysis.operands import element_in_dot, is_as_loaded, is_zero, unwidened
from kdsl.schedules.contract.exactness import is_exact
from kdsl.schedules.plans.layouts import Dot
from kdsl.semantics.dtypes import TYPE_CLASSES, Element
from kdsl.semantics.expr import F32, Cast, Expr, Load, Op, Select, loads_in


def is_taken_apart(node: Expr) -> bool:
    """Whether a dot does that by itself: into factors, a mask, or the loads that options choose between."""
    match node:
        case Select(_, then, otherwise):
            return is_zero(then) or is_zero(otherwise) or is_as_loaded(node)
        case Cast(element, Load(tensor)):
            return element == tensor.element
    return isinstance(node, Op) and node.op in ("*", "/", "neg", "tf32", "float")


def is_slow_operand(node: Expr, dot: Dot) -> bool:
    """Whether a value with no reducer spans a tile, and is computed or lies in the wrong order."""
    if node.axes.isdisjoint(dot.inner) or node.axes <= dot.batch.union(dot.inner):
        return False
    if isinstance(node, Load):
        return node.tensor.role != "scratch" and not dot.suits(node)
    # A GEMM keeps small integers and lookup tables narrow, where scratch would hold them as f32.
    has_floats = any(each.types == F32 and each.axes == node.axes for each in loads_in(node))
    return has_floats or isinstance(narrowest(node), Cast)


def in_f16(value: Expr) -> Cast | None:
    """A softmax's value that is stored in fp8. It is multiplied in f16, so each tile of rows would widen it."""
    load = unwidened(value)
    is_fp8 = isinstance(load, Load) and set(load.tensor.element.choices) <= set(TYPE_CLASSES["fp8"])
    return Cast(Element.fixed("f16"), load) if is_fp8 else None


def narrowest(node: Expr) -> Expr:
    """The node, cast to a narrow type if that holds it exactly. Rounding to e5m2 would lose an infinity."""
    if isinstance(node, Load):
        return Cast(node.tensor.element, node)
    if isinstance(node, Cast) or node.types != F32:
        return node
    own = element_in_dot(node)
    if own.value_types == F32 and own.choices != ("f32",) and "e5m2" not in own.choices:
        return Cast(own, node)
    elements = (each.tensor.element for each in loads_in(node))
    halves = (each for each in elements if set(each.choices) <= set(TYPE_CLASSES["half"]))
    return next((Cast(each, node) for each in halves if is_exact(node, each)), node)
