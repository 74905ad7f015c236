"""What an expression can do with a function or type, besides call it: compare it, or take a type's limits."""

from kdsl.diagnostics import error, suggest
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, Element, ValueType
from kdsl.semantics.expr import CHOICE, Const, Expr, Option
from kdsl.semantics.names import Builtin, Def, FunctionChoice, Place
from kdsl.syntax import habits, tree


def by_choice(option: Expr, values: dict[str, Expr]) -> Expr:
    """The value that belongs to the name which the option holds."""
    *others, (_, result) = values.items()
    for name, value in reversed(others):
        result = build.select(build.op("==", option, Const(name)), value, result)
    return result


def limit(element: Element, end: str) -> Expr:
    """The type's finite `max` or `min`."""
    limits: dict[str, Expr] = {name: Const(getattr(DTYPES[name], end)) for name in element.choices}
    return by_choice(Option(element.name, ValueType.CHOICE), limits)


def attribute(node: tree.Attribute, place: Place) -> Expr:
    """`T.max`, or a knob such as `tile.m`."""
    element, member = place.meaning(node.owner), node.member.text
    if isinstance(element, Element) and member in ("max", "min"):
        return limit(element, member)
    name = f"{node.owner.text}.{member}"
    if isinstance(knob := place.scope.get(name), Expr):
        return knob
    hint = None if isinstance(element, Element) else habits.for_member(node.owner.text, member, is_called=False)
    raise error(f"unknown name '{name}'", node.span, hint or suggest(name, place.scope, "a type T has T.max and T.min"))


def comparison(node: tree.Operation, place: Place) -> Expr | None:
    """`act == gelu` or `T != f32`, if that is what the node is."""
    sides = [_choice(operand, place) for operand in node.operands]
    for side, other, other_node in zip(sides, sides[::-1], node.operands[::-1], strict=True):
        if side is None or not (choices := side[1]) or (other is not None and other[1]):
            continue
        # A def's parameter goes by the name of what was passed for it.
        name = str(other[0].value) if other is not None and isinstance(other[0], Const) else other_node.span.text
        if name in choices:
            return build.op(node.operator, side[0], Const(name))
        raise error(f"'{name}' is not one of the choices", other_node.span, f"the choices are {', '.join(choices)}")
    left, right = sides
    return None if left is None or right is None else build.op(node.operator, left[0], right[0])


def _choice(node: tree.Node, place: Place) -> tuple[Expr, tuple[str, ...]] | None:
    """The node's value as a choice and, if it is an option or type variable, the names that it can hold."""
    match place.function_or_type(node):
        case Element(name, choices) as element:
            return (Const(name), ()) if element.is_fixed else (Option(name, ValueType.CHOICE), choices)
        case FunctionChoice(option, functions):
            return option, tuple(name for name, _ in functions)
        case Def(definition):
            return Const(definition.name.text), ()
        case Builtin(name):
            return Const(name), ()
    found = place.meaning(node) if isinstance(node, tree.Name) else None
    return (found, ()) if isinstance(found, Expr) and found.types == CHOICE else None
