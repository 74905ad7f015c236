"""Checks the operands of operators and built-ins, and words the errors."""

import functools

from kdsl.diagnostics import Span, SpecError, error
from kdsl.semantics import build
from kdsl.semantics.cancellation import without_cancellation
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import BOOL, CHOICE, FALSE, ZERO, Const, Expr, Op, Select
from kdsl.semantics.ops import DIVISIONS, OPS, Rule
from kdsl.semantics.prover import Prover


def number(value: Expr, span: Span) -> Expr:
    if value.types == CHOICE:
        raise not_a_number(span)
    return value


def not_a_number(span: Span) -> SpecError:
    return error(f"'{span.text}' is a function or type, not a number", span, "call it, or compare it with ==")


def integer(value: Expr, span: Span, what: str) -> Expr:
    value = build.as_number(number(value, span))
    if not value.is_integer:
        hint = "round it with a cast, such as i32(...)"
        if "/" in span.text.replace("//", ""):
            hint = "'/' gives a float, unless it divides sizes and options exactly: divide with //"
        elif "**" in span.text:
            hint = "a power whose exponent may be negative is a float: write 1 << n, or require n >= 0"
        kind = "is a float" if len(value.types) == 1 else "may be a float"
        raise error(f"{what} must be an integer, but this {kind}", span, hint)
    return value


def truth(value: Expr, span: Span) -> Expr:
    """The value as a condition. As in Python, an integer counts as true unless it is 0."""
    if value.types == BOOL:
        return value
    if ValueType.F32 in number(value, span).types:
        raise error("a condition must be true or false, but this is a float", span, f"compare it: {span.text} != 0")
    return _nonzero(value)


@functools.lru_cache(maxsize=1024)  # branches share values
def _nonzero(value: Expr) -> Expr:
    """Turns an `and` or `or` of integers back into one of conditions, from which bounds can be read."""
    match value:
        case Op("int", (flag,)):
            return flag
        case Select(condition, then, otherwise) if condition is _nonzero(otherwise):
            return build.op("and", condition, _nonzero(then))
        case Select(condition, then, otherwise) if condition is _nonzero(then):
            return build.op("or", condition, _nonzero(otherwise))
    return build.op("!=", value, ZERO)


def operate(operator: str, operands: list[tuple[Expr, Span]], prover: Prover) -> Expr:
    values = [number(value, span) for value, span in operands]
    if operator in ("and", "or") and any(value.types != BOOL for value in values):
        decides, _ = (truth(value, span) for value, span in operands)
        return build.select(decides, *(values[::-1] if operator == "and" else values))  # an operand, as in Python
    if operator == "^" and not values[0].is_integer and values[0].types != BOOL:
        raise error("'^' is the exclusive or of integers", operands[0][1], "write a power with **")
    if OPS[operator].rule in (Rule.INTEGER, Rule.RANDOM):
        for value, span in operands:
            integer(value, span, f"an operand of '{operator}'")
    if operator in DIVISIONS and values[1] is ZERO:
        raise error("division by zero", operands[1][1], "divide by something else")
    if operator in ("<<", ">>") and isinstance(values[1], Const) and not 0 <= int(values[1].value) < 64:
        raise error("a shift must be by 0 to 63 bits", operands[1][1], "to scale a float, multiply by 2.0 ** n")
    if operator == "~" and values[0].types == BOOL:
        return build.negate(values[0])
    if len(values) == 1 and operator in ("+", "-"):
        return build.as_number(values[0]) if operator == "+" else build.op("neg", values[0])
    if operator == "**" and not isinstance(exponent := build.as_number(values[1]), Const):
        is_natural = exponent.is_integer and prover.nonnegative(exponent)
        values[0] = values[0] if is_natural else build.as_float(values[0])  # 2 ** -h is a fraction
    if operator == "detach" and (ValueType.F32 not in values[0].types or values[0].is_static):
        return values[0]  # it has no gradient, and may have to be a subscript or a formula
    if operator == "isnan":
        return build.op("!=", values[0], values[0]) if ValueType.F32 in values[0].types else FALSE
    return without_cancellation(build.op(operator, *values))
