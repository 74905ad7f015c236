"""Chooses between the online form of a reducer, which takes one pass, and its form in two passes."""

import math

from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Op, Reduce, rewrite
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import UNWEIGHTED, count_of, has_points, maximum_of, over, shift_of
from kdsl.transforms.canonical.limits import counted


def to_one_pass(node: Expr, prover: Prover) -> Expr:
    """`sum(exp(s - max(s)) * v)` or `sum((x - mean(x)) ** 2)`, without waiting for the inner reducer first."""
    if isinstance(node, Reduce) and node.kind == "sum" and (sample := _deviating(node, prover)) is not None:
        return over(node, "deviations", sample)
    return to_online_softmax(node, prover)


def to_online_softmax(node: Expr, prover: Prover) -> Expr:
    if not isinstance(node, Reduce) or node.kind != "sum":
        return node
    orders = [(node.body, UNWEIGHTED)]
    if isinstance(node.body, Op) and node.body.op == "*":
        orders += [node.body.args, node.body.args[::-1]]  # type: ignore[list-item]
    for factor, weight in orders:
        match factor:
            case Op("exp", (Op("-", (score, row_max)),)) if row_max is over(node, "max", score):
                # As written, an infinite maximum makes a term inf - inf.
                points = rewrite(has_points(node, prover), lambda _, new: counted(new, prover))
                undefined = build.select(points, Const(math.nan), ZERO)
                is_finite = build.op("abs", row_max) < Const(math.inf)
                return build.select(is_finite, over(node, "sum_of_exp", score, weight), undefined)
    return node


def _deviating(node: Reduce, prover: Prover) -> Expr | None:
    """The value whose squared differences from its own mean the reducer adds up, if it is such a sum."""
    count = count_of(node, prover)
    match node.body:
        case Op("*", (difference, again)) if again is difference:
            match difference:
                case Op("-", (sample, Op("/", (total, divisor)))) if total is over(node, "sum", sample):
                    counts = map(build.as_float, (count, build.op("maximum", count, ONE)))
                    return sample if divisor in counts and sample.reach.issuperset(node.indices) else None
    return None


def to_two_passes(node: Expr) -> Expr:
    """An online reducer as its maximum and then a plain reducer, for a body that is held in registers."""
    if not isinstance(node, Reduce) or node.value is None or not node.HAS_MERGE:
        return node
    if node.kind == "sum_of_exp":
        weight = build.op("exp", node.body - shift_of(node))
        return over(node, "sum", weight if node.value is UNWEIGHTED else weight * node.value)
    greatest = build.op("==", node.body, maximum_of(node))
    if not node.body.is_integer:
        greatest |= build.op("!=", node.body, node.body)
    return Reduce("min", node.indices, node.predicate & greatest, node.value)
