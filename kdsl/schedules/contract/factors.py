"""What a factor is made of."""

from kdsl.analysis.operands import without_tf32
from kdsl.schedules.contract.dual_gemm import DualLoad
from kdsl.schedules.contract.lookup_tables import LookupTable
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, Element
from kdsl.semantics.expr import TRUE, Cast, Const, Expr, Load, Op, Select
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover

_EXACT_IN_HALF = 256  # bf16 holds every integer up to this
_F32 = Element.fixed("f32")


def unwidened(node: Expr) -> Expr:
    node = without_tf32(node)
    return node.args[0] if isinstance(node, Op) and node.op == "float" else node


def stored(node: Expr) -> Load | None:
    """The load, if the factor is a tensor's elements with at most a cast."""
    node = unwidened(node)
    node = unwidened(node.value) if isinstance(node, Cast) else node
    return node if isinstance(node, Load) else None


def stored_choices(node: Expr, condition: Expr = TRUE) -> list[tuple[Expr, Load]]:
    """The loads that the factor is under some options, each with the condition for that."""
    if isinstance(choice := unwidened(node), Select) and choice.condition.is_static:
        sides = ((choice.then, choice.condition), (choice.otherwise, build.negate(choice.condition)))
        return [each for side, when in sides for each in stored_choices(side, build.op("and", condition, when))]
    return [] if (load := stored(node)) is None else [(condition, load)]


def is_as_loaded(node: Expr) -> bool:
    """Whether it needs no arithmetic on its way to the dot."""
    node = unwidened(node)
    if isinstance(node, Select) and (node.condition.is_static or isinstance(node, DualLoad)):
        return is_as_loaded(node.then) and is_as_loaded(node.otherwise)
    return isinstance(node, Load)


def element_in_dot(node: Expr) -> Element:
    """The type that it was loaded as or cast to, or else f32."""
    match node := unwidened(node):
        case Cast(element):
            return element
        case Load(tensor) | LookupTable(_, (Load(tensor), *_)):
            return tensor.element
        case Select(_, then, otherwise) if is_zero(otherwise) or element_in_dot(then) == element_in_dot(otherwise):
            return element_in_dot(then)
        case Select(_, then, otherwise) if is_zero(then):
            return element_in_dot(otherwise)
    return _F32


def is_zero(node: Expr) -> bool:
    return isinstance(node, Const) and node.value == 0


def fits_half(node: Expr, prover: Prover) -> bool:
    """Whether it is an integer that every floating type of 16 bits or more holds exactly."""
    if not node.is_integer:
        return False
    if isinstance(node, Load | Cast):
        return all(DTYPES[choice].size == 1 for choice in element_in_dot(node).choices)
    return all(prover.nonnegative(polynomial(node) * sign + _EXACT_IN_HALF) for sign in (1, -1))
