"""Subtracts from a `logsumexp`'s maximum before adding its logarithm, which a large maximum would round away."""

import math

from kdsl.semantics import build
from kdsl.semantics.expr import F32, Const, Expr, Op, Reduce

_MOST_TERMS = 16
_LOG2_E = Const(math.log2(math.e))


def add_logarithm_last(node: Expr) -> Expr:
    """`(shift + log(total)) - x` as `(shift - x) + log(total)`. A rule for rewriting from the leaves up."""
    match node:
        case Op("exp", (Op("-", (rest, log)),)) if _is_logarithm(log):  # a multiply-add hides the second subtraction
            return build.op("exp2", rest * _LOG2_E - build.op("log2", *log.children))
        case Op("+" | "-" as op, (left, right)) if node.types == F32 and not _is_logarithm(right):
            (a, a_log), (b, b_log) = _split_logarithms(left), _split_logarithms(right)
            if a_log or b_log:
                flipped = [(sign * (-1 if op == "-" else 1), log) for sign, log in b_log]
                node = Op(op, (a, b))
                for sign, log in a_log + flipped:
                    node = build.op("+" if sign > 0 else "-", node, log)
    return node


def _split_logarithms(node: Expr, depth: int = _MOST_TERMS) -> tuple[Expr, list[tuple[int, Expr]]]:
    """The value without the logarithms that were added to it last, and those with their signs."""
    match node:
        case Op("+" | "-" as op, (rest, log)) if depth and _is_logarithm(log):
            rest, logs = _split_logarithms(rest, depth - 1)
            return rest, [*logs, (1 if op == "+" else -1, log)]
        case Op("neg", (value,)) if depth:
            rest, logs = _split_logarithms(value, depth - 1)
            return Op("neg", (rest,)), [(-sign, log) for sign, log in logs]
    return node, []


def _is_logarithm(node: Expr) -> bool:
    total = node.args[0] if isinstance(node, Op) and node.op == "log" else None
    return isinstance(total, Reduce) and total.kind == "sum_of_exp"
