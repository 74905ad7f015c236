"""Conversions to an element type: by a cast or a store, and of the bits alone."""

from kdsl.diagnostics import Span, error
from kdsl.semantics import build, choices, expr, reducers
from kdsl.semantics.dtypes import DTYPES, Element, ValueType
from kdsl.semantics.expr import BOOL, F32, I64, INT, TRUE, Bitcast, Cast, Const, Expr, Op, Reduce, Select, element_of
from kdsl.semantics.primitives import PICKS


def bound_for(element: Element, value: Expr) -> Expr:
    """The value to store or cast. An integer that is wanted as a float is left to the conversion, if that is enough."""
    if element.value_types == F32:
        converted = build.as_float(value)
        is_plain = isinstance(converted, Op) and converted.op == "float"
        return value if is_plain or isinstance(value, Const) else converted
    return value if ValueType.F32 in element.value_types else _with_own_limits(element, value)


def _with_own_limits(element: Element, value: Expr, depth: int = 4) -> Expr:
    """Makes an empty `max` or `min` give the limit of the narrower type, in which its own would wrap."""
    if isinstance(value, Select) and depth:
        return build.select(value.condition, *(_with_own_limits(element, x, depth - 1) for x in value.children[1:]))
    if not isinstance(value, Reduce) or value.kind not in PICKS or not value.is_integer:
        return value
    if set(element.choices) <= {"i8", "u8", "i64", *["i32"] * (value.types == INT)}:
        return value
    limit = choices.limit(element, "max" if value.kind == "min" else "min")
    is_found = reducers.picked_by(value) >= 0 if isinstance(value, expr.Selection) else _has_points(value)
    return build.select(is_found, value, limit)


def _has_points(reducer: Reduce) -> Expr:
    indices = reducer.indices
    if reducer.predicate is TRUE and all(index.reach.isdisjoint(set(indices) - {index}) for index in indices):
        return build.all_of(index.lo < index.hi for index in indices)
    return reducers.reduction("any", indices, reducer.predicate, TRUE)


def bitcast(value: Expr, target: Element, span: Span) -> Expr:
    source = _type_of(value, span)
    if "bool" in (*source.choices, *target.choices):
        raise error("a truth value has no bits to read", span, "convert it with a cast, such as u8(...)")
    if source != target and len({DTYPES[name].size for name in (*source.choices, *target.choices)}) > 1:
        message = f"bitcast needs types of one width, but this reads {_widths(source)} as {_widths(target)}"
        raise error(message, span, "cast the value first to a type of that width, as in bitcast(f16(e), u16)")
    is_typed = element_of(value) == source
    value = value if is_typed else Cast(source, value)
    if isinstance(inner := value.value if isinstance(value, Cast) else value, Bitcast) and inner.element == source:
        source, value = inner.source, inner.value  # a NaN's bits would not survive in between
    if source == target:
        return value
    result = Bitcast(target, source, value)
    # The cast changes nothing, and lets a product see its factor's type. It would saturate an infinity of e5m2.
    is_narrow = all(DTYPES[name].size < 4 and name != "e5m2" for name in target.choices)
    return Cast(target, result) if is_narrow else result


def _type_of(value: Expr, span: Span) -> Element:
    """The type that the value was loaded as or cast to, or else that of its arithmetic."""
    sides = (value.then, value.otherwise) if isinstance(value, Select) else (value,)
    if (element := element_of(sides[0])) and element == element_of(sides[-1]):
        return element
    if value.types in (F32, BOOL):
        return Element.fixed("f32" if value.types == F32 else "bool")
    if len(value.types) > 1:
        raise error("the type of this value depends on the call", span, "cast it first, as in bitcast(i32(e), f32)")
    # Arithmetic on u32, or with a mask such as 0xFFFF0000, is done in 64 bits but is meant as 32.
    wide: set[Expr] = set()
    for node in (node for node in expr.walk(value) if node.types == I64):
        if isinstance(node, Const):
            is_wide = int(node.value) >> 32 != 0
        elif (element := element_of(node)) is not None:
            is_wide = "i64" in element.choices
        else:
            is_wide = isinstance(node, expr.Variable) or not wide.isdisjoint(node.children)
        wide.update([node] * is_wide)
    return Element.fixed("i64" if value in wide else "i32")


def _widths(element: Element) -> str:
    bits = " or ".join(dict.fromkeys(str(8 * DTYPES[name].size) for name in element.choices))
    return f"{element.name} ({bits} bits)"
