"""Rewrites of attention's scores and values, which leave each element of a tile as little work as possible."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from kdsl.analysis.contraction import UNSCALED, flatten_summand, product_of, summand_of
from kdsl.analysis.intervals import is_within
from kdsl.analysis.operands import element_in_attention, stored_operand, unwidened
from kdsl.analysis.subscripts import linear_in
from kdsl.semantics import build, expr, reducers
from kdsl.semantics.dtypes import DTYPES, Element
from kdsl.semantics.expr import F32, ZERO, Cast, Const, Expr, Index, Op, Reduce, Select, loads_in, reduces
from kdsl.semantics.primitives import PRIMITIVES, SUMS
from kdsl.transforms.rewriter import Rewriter

_LOG2_E = math.log2(math.e)
_I8 = DTYPES["i8"]


def as_dot(node: Reduce, is_right: Callable[[Expr], bool], may_be_empty: bool) -> Expr:
    """A sum as `sum(left * right)`, times its sign and scales. It is left alone if an operand is missing."""
    summand = summand_of(node)
    if not all(operands := summand.operands(is_right)):
        return node
    dot = Reduce("sum", node.indices, node.predicate, Op("*", tuple(map(product_of, operands))))
    scaled = product_of([*summand.scales, summand.signed(dot)])
    return _zero_if_empty(dot, scaled) if may_be_empty and summand.scales else scaled


def with_codes_as_bytes(term: Expr) -> Expr:
    """A factor that is a small integer, such as a 4-bit code less its zero point, goes to the dot as i8 would."""

    def is_a_code(factor: Expr) -> bool:
        match factor:
            case Op("float", (Op(name) as code,)) if name != "int":  # a truth value is a mask
                return code.is_integer and bool(loads_in(code)) and is_within(code, _I8.min, _I8.max)
        return False

    codes = filter(is_a_code, flatten_summand(term, ()).scales)
    changes: dict[Expr, Expr] = {each: Op("float", (Cast(Element.fixed("i8"), unwidened(each)),)) for each in codes}
    return expr.rewrite(term, changes.get)


def with_scale_outside(node: Reduce) -> Expr:
    """Moves a value's factors that are the same for every key, such as a scale for each feature, to the result."""
    assert node.value is not None
    value = flatten_summand(node.value, node.indices)
    mixed = replace(node, value=product_of(value.factors))
    if not (value.scales or value.is_negated) or all(each.axes <= node.body.reach for each in value.factors):
        return node
    return _zero_if_empty(mixed, product_of([value.signed(mixed), *value.scales]))


def _zero_if_empty(total: Reduce, scaled: Expr) -> Expr:
    """An empty sum is 0 even if its scale, such as one over another empty sum, is infinite."""
    return build.select(build.op("==", total, ZERO), ZERO, scaled)


def masks_as_predicate(node: Reduce) -> Reduce:
    """`attend(j: s if c else -inf, ...)` as `attend(j if c: s, ...)`, and likewise a term that is 0 unless `c`."""
    if not node.HAS_MERGE:
        return node
    primitive, is_sum, conditions = PRIMITIVES[node.kind], node.kind in SUMS, list[Expr]()
    nothing = Const(PRIMITIVES["max"].identity if primitive.is_online else primitive.identity)  # a body with no effect
    scored = frozenset().union(*(each.reach for each in expr.reducers_in(node.body)))

    def is_mask(condition: Expr) -> bool:
        return not reduces(condition) and not condition.axes.isdisjoint(node.indices) and condition.axes <= scored

    def unmasked(part: Expr, depth: int = 4) -> Expr:
        match part:
            case Select(condition, then, otherwise) if nothing in (then, otherwise) and is_mask(condition):
                conditions.append(condition if otherwise is nothing else build.negate(condition))
                return unmasked(then if otherwise is nothing else otherwise, depth)
            case Cast(element, value) if depth and element.value_types == F32 and is_sum:
                return Cast(element, unmasked(value, depth - 1))
            case Op("*" | "+" as op, args) if depth and (op == "*") == is_sum:
                kept = [each for arg in args if (each := unmasked(arg, depth - 1)) is not Const(float(op == "*"))]
                return Op(op, tuple(kept)) if len(kept) == 2 else kept[0] if kept else part
        return part

    body = unmasked(node.body) if primitive.merge in ("+", "maximum") and node.types == F32 else node.body
    return replace(node, predicate=build.all_of((node.predicate, *conditions)), body=body) if conditions else node


def split_scale(score: Expr, varying: frozenset[Index], rewriter: Rewriter) -> tuple[Expr, Expr]:
    """(scale, rest), where the scale is the same for a whole tile, and so can join the exponential's own factor."""

    def is_uniform(node: Expr) -> bool:
        return node.reach.isdisjoint(varying) and not reduces(node)

    @functools.cache
    def visit(node: Expr) -> tuple[Expr, Expr]:
        match node:
            case _ if is_uniform(node):
                return node, UNSCALED
            case Op("*", (a, b)):
                (scale_a, rest_a), (scale_b, rest_b) = visit(a), visit(b)
                return product_of([scale_a, scale_b]), product_of([rest_a, rest_b])
            case Op("/", (a, b)) if is_uniform(b):
                return build.op("/", visit(a)[0], b), visit(a)[1]
            case Select(condition, then, otherwise) if condition.is_static:
                (scale_a, rest_a), (scale_b, rest_b) = visit(then), visit(otherwise)
                return build.select(condition, scale_a, scale_b), build.select(condition, rest_a, rest_b)
            case Op("+", (a, b)) if (scale := visit(a)[0]) is visit(b)[0] and reduces(a) and reduces(b):
                return scale, rewriter.moved(node, Op("+", (visit(a)[1], visit(b)[1])))
            case Op("+" | "-" | "tanh" | "fast_tanh", args):
                return UNSCALED, rewriter.moved(node, Op(node.op, tuple(product_of(visit(each)) for each in args)))
        return UNSCALED, node

    return visit(score)


class ValueFactors(NamedTuple):
    """`attend`'s value as a product. Only the first has features, and the others go on the weights."""

    operand: Expr
    scale: Expr | None = None
    kept: Expr | None = None  # a truth value, as in dropout
    read: Expr | None = None  # a part of that, without which a NaN in the operand has no effect either


def split_value(value: Expr, features: Iterable[Index]) -> ValueFactors:
    """A scale stays in an operand that has to be worked out anyway, unless it differs from row to row."""
    features = frozenset(features)
    if isinstance(value, Select) and Const(0.0) in value.children[1:] and not reduces(value):
        condition, then, otherwise = value.children
        read, taken = (condition, then) if otherwise is Const(0.0) else (build.negate(condition), otherwise)
        if features.isdisjoint(read.axes) and not read.axes <= taken.axes:
            inner = split_value(taken, features)
            return inner._replace(kept=read & (inner.kept or expr.TRUE), read=read & (inner.read or expr.TRUE))
    parts = flatten_summand(value, features)
    if not parts.factors or reduces(value):
        return ValueFactors(value)
    operand, conditions = product_of(parts.factors), list(filter(None, map(_as_condition, parts.scales)))
    kept = build.all_of(conditions) if conditions else None
    scales = [each for each in parts.scales if _as_condition(each) is None]
    is_bytes = element_in_attention(operand).choices == ("i8",)
    is_stored = is_bytes or (len(parts.factors) == 1 and stored_operand(operand) is not None)
    if scales and (is_stored or any(not each.axes <= operand.axes for each in scales)):
        return ValueFactors(operand, parts.signed(product_of(scales)), kept)
    return ValueFactors(parts.signed(product_of([operand, *scales])) if kept else value, None, kept)


def _as_condition(factor: Expr) -> Expr | None:
    """Where the factor is 1, if it is 0 elsewhere."""
    match factor:
        case Const(0 | 1 as number):
            return Const(bool(number))
        case Op("float" | "int", (value,)):
            return _as_condition(value)
        case Select(condition, a, b) if (then := _as_condition(a)) and (otherwise := _as_condition(b)):
            return build.select(condition, then, otherwise)
    return factor if factor.types == expr.BOOL else None


def with_fast_tanh(score: Expr, rewriter: Rewriter) -> Expr:
    return with_op_replaced(score, "tanh", lambda value: Op("fast_tanh", (value,)), rewriter)


def in_base_two(weights: Expr, varying: frozenset[Index], rewriter: Rewriter) -> Expr:
    """Weights with the instructions that an online softmax would take. Only `exp2` may flush a tiny result to 0."""

    def soft_cap(value: Expr) -> Expr:
        """Its error is absolute, which is all that counts in an exponent."""
        scale, rest = split_scale(value, varying, rewriter)
        return 1 - 2 / (build.op("exp2", product_of([scale * (2 * _LOG2_E), rest])) + 1)

    exponents = (node for node in expr.walk(weights) if isinstance(node, Op) and node.op == "exp")
    capped = {node.args[0] for node in expr.walk(*exponents) if isinstance(node, Op) and node.op == "tanh"}
    weights = with_op_replaced(weights, "tanh", lambda x: soft_cap(x) if x in capped else None, rewriter)
    return with_op_replaced(weights, "exp", lambda value: build.op("exp2", value * _LOG2_E), rewriter)


def with_op_replaced(score: Expr, op: str, rule: Callable[[Expr], Expr | None], rewriter: Rewriter) -> Expr:
    """`rule` gets the operand of each use of `op` that is outside the score's dots and loads."""

    def step(old: Expr, new: Expr) -> Expr:
        if isinstance(old, Reduce | Index | expr.Load):
            return old
        return rewriter.moved(old, (rule(new.args[0]) if isinstance(new, Op) and new.op == op else None) or new)

    return expr.rewrite(score, step)


def with_float_distances(score: Expr, column: Index, base: Expr, offset: Expr, rewriter: Rewriter) -> Expr:
    """`float(i - j)` as `float(i - base) - offset`, which spares each element its integer arithmetic and conversion."""

    def converted(node: Expr) -> Expr | None:
        if isinstance(node, Op) and node.op == "abs":
            inner = converted(node.args[0])
            return inner and Op("abs", (inner,))
        if node.types != expr.INT or not (linear := linear_in(node, column)):
            return None
        if (slope := linear[0]).atoms or abs(slope.offset) != 1:
            return None
        return Op("+" if slope.offset > 0 else "-", (Op("float", (expr.substitute(node, {column: base}),)), offset))

    return with_op_replaced(score, "float", converted, rewriter)


def by_reciprocal(node: Expr) -> Expr:
    """Divides once for each row of a softmax, not for each element. A row's total is 0, or at least about 1."""
    match node:
        case Op("/", (part, Reduce("sum_of_exp", value=reducers.UNWEIGHTED) as total)) if total.axes < part.axes:
            return Op("*", (part, Op("/", (UNSCALED, total))))
    return node
