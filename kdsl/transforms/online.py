"""Chooses between the online form of a reducer, which takes one pass, and its form in two passes."""

import math

from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Const, Expr, Op, Reduce
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import UNWEIGHTED, has_points, maximum_of, over, shift_of


def to_one_pass(node: Expr, prover: Prover) -> Expr:
    """`sum(exp(s - max(s)) * v)` without waiting for the maximum first."""
    if not isinstance(node, Reduce) or node.kind != "sum":
        return node
    orders = [(node.body, UNWEIGHTED)]
    if isinstance(node.body, Op) and node.body.op == "*":
        orders += [node.body.args, node.body.args[::-1]]  # type: ignore[list-item]
    for factor, weight in orders:
        match factor:
            case Op("exp", (Op("-", (score, row_max)),)) if row_max is over(node, "max", score):
                # As written, an infinite maximum makes a term inf - inf.
                undefined = build.select(has_points(node, prover), Const(math.nan), ZERO)
                is_finite = build.op("abs", row_max) < Const(math.inf)
                return build.select(is_finite, over(node, "sum_of_exp", score, weight), undefined)
    return node


def to_two_passes(node: Expr) -> Expr:
    """An online reducer as its maximum and then a plain reducer, for a body that is held in registers."""
    if not isinstance(node, Reduce) or node.value is None:
        return node
    if node.kind == "sum_of_exp":
        weight = build.op("exp", node.body - shift_of(node))
        return over(node, "sum", weight if node.value is UNWEIGHTED else weight * node.value)
    greatest = build.op("==", node.body, maximum_of(node))
    if not node.body.is_integer:
        greatest |= build.op("!=", node.body, node.body)
    return Reduce("min", node.indices, node.predicate & greatest, node.value)
