"""The language's reducers in terms of six that can be accumulated a tile at a time, and merged.

Beside `sum`, `prod`, `max` and `min` there are two that track a running maximum of their body:

- `sum_of_exp` adds up `exp(body - shift) * value`, where `shift` is the maximum, or 0 if that is not finite;
- `first_at_max` is the least `value` among the points where the body is greatest.
"""

import math
from collections.abc import Callable

from kdsl.semantics import build
from kdsl.semantics.expr import F32, ONE, TRUE, ZERO, Const, Expr, Index, Op, Reduce, walk
from kdsl.semantics.prover import Prover

ONLINE = ("sum_of_exp", "first_at_max")
UNWEIGHTED = Const(1.0)
_DEEPEST_FACTOR = 3


def over(domain: Reduce, kind: str, body: Expr, value: Expr | None = None) -> Reduce:
    """Another reducer over the same points."""
    return Reduce(kind, domain.indices, domain.predicate, body, value)


def maximum_of(reducer: Reduce) -> Reduce:
    return over(reducer, "max", reducer.body)


def is_matrix_product(reducer: Reduce) -> bool:
    """A sum of two factors that each have an axis that the other lacks."""
    if reducer.kind not in ("sum", "fast_sum") or not isinstance(reducer.body, Op) or reducer.body.op != "*":
        return False
    left, right = (factor.axes for factor in reducer.body.args)
    return (
        bool(left - right - set(reducer.indices)) and bool(right - left - set(reducer.indices)) and bool(left & right)
    )


def to_primitives(node: Expr, prover: Prover) -> Expr:
    if not isinstance(node, Reduce):
        return node
    match node.kind:
        case "sum" | "fast_sum":
            return _take_out_statistics(over(node, "sum", node.body), prover)
        case "mean":
            total = _take_out_statistics(over(node, "sum", node.body), prover)
            return build.op("/", total, build.op("maximum", _count(node, prover), ONE))
        case "logsumexp":
            total = over(node, "sum_of_exp", node.body, UNWEIGHTED)
            return build.op("+", _shift(node), build.op("log", total))
        case "attend":
            total = over(node, "sum_of_exp", node.body, UNWEIGHTED)
            weighted = over(node, "sum_of_exp", node.body, node.value)
            return build.select(build.op("==", total, ZERO), ZERO, build.op("/", weighted, total))
        case "argmax":
            first = over(node, "first_at_max", node.body, node.indices[0])
            return build.select(build.op(">", _count(node, prover), ZERO), first, Const(-1))
    return node


def _take_out_statistics(node: Reduce, prover: Prover) -> Expr:
    """`sum(n: a * r)` as `sum(n: a) * r`, where `r` comes from a reducer that the sum then need not wait for."""
    varying, statistic = _factor(node.body, node.indices, _DEEPEST_FACTOR)
    if node.types != F32 or varying is None or statistic is None:
        return node
    scaled = build.op("*", over(node, "sum", varying), statistic)
    return build.select(build.op(">", _count(node, prover), ZERO), scaled, ZERO)


def _factor(node: Expr, indices: tuple[Index, ...], depth: int) -> tuple[Expr | None, Expr | None]:
    """A product as its statistics, which the indices do not change, and the rest. None is a factor of 1."""
    if node.reach.isdisjoint(indices) and any(isinstance(part, Reduce) for part in walk(node)):
        return None, node
    if not isinstance(node, Op) or node.op != "*" or depth == 0 or node.args[0] is node.args[1]:
        return node, None
    (left, a), (right, b) = (_factor(arg, indices, depth - 1) for arg in node.args)
    return _times(left, right), _times(a, b)


def _times(a: Expr | None, b: Expr | None) -> Expr | None:
    return a if b is None else b if a is None else build.op("*", a, b)


def to_one_pass(node: Expr, is_looped: Callable[[Reduce], bool], prover: Prover) -> Expr:
    """`sum(exp(s - max(s)) * v)` without waiting for the maximum first."""
    if not isinstance(node, Reduce) or node.kind != "sum" or not is_looped(node):
        return node
    orders = [(node.body, UNWEIGHTED)]
    if isinstance(node.body, Op) and node.body.op == "*":
        orders += [node.body.args, node.body.args[::-1]]  # type: ignore[list-item]
    for factor, weight in orders:
        match factor:
            case Op("exp", (Op("-", (score, peak)),)) if peak is over(node, "max", score):
                # As written, an infinite maximum makes a term inf - inf.
                undefined = build.select(build.op(">", _count(node, prover), ZERO), Const(math.nan), ZERO)
                return build.select(_is_finite(peak), over(node, "sum_of_exp", score, weight), undefined)
    return node


def to_two_passes(node: Expr, is_looped: Callable[[Reduce], bool]) -> Expr:
    """A body that is held in registers can simply be gone over twice."""
    if not isinstance(node, Reduce) or node.value is None or is_looped(node):
        return node
    if node.kind == "sum_of_exp":
        weight = build.op("exp", build.op("-", node.body, _shift(node)))
        return over(node, "sum", weight if node.value is UNWEIGHTED else build.op("*", weight, node.value))
    greatest = build.op("==", node.body, maximum_of(node))
    if not node.body.is_integer:
        greatest = build.op("or", greatest, build.op("!=", node.body, node.body))
    return Reduce("min", node.indices, build.op("and", node.predicate, greatest), node.value)


def _is_finite(value: Expr) -> Expr:
    return build.op("<", build.op("abs", value), Const(math.inf))


def _shift(reducer: Reduce) -> Expr:
    return Op("finite_or_zero", (maximum_of(reducer),))


def points_in(index: Index, prover: Prover) -> Expr:
    length = build.length(index)
    return length if prover.nonnegative(length) else build.op("maximum", length, ZERO)


def _count(reducer: Reduce, prover: Prover) -> Expr:
    lengths = [points_in(index, prover) for index in reducer.indices]
    if reducer.predicate is not TRUE or any(length.reach.intersection(reducer.indices) for length in lengths):
        return over(reducer, "sum", ONE)
    return lengths[0] if len(lengths) == 1 else build.product(map(build.as_float, lengths))
