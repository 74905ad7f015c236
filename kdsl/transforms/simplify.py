"""Local rewrites of values and ranges, for speed or for accuracy."""

import math

from kdsl.analysis.subscripts import load_along, whole_dimension
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, ZERO, Cast, Const, Expr, Index, Op, Reduce, Select, conjuncts, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.ops import COMPARISONS, DIVISIONS, ROUNDINGS
from kdsl.transforms.rewriter import Equations, Rewriter

_NEUTRAL = {"*": Const(1.0), "/": Const(1.0), "+": Const(0.0), "-": Const(0.0)}
_EXACT = {"/": "div_rn", "sqrt": "sqrt_rn"}
_FINE_TYPES = {"f32", "f16", "bf16"}
_MOST_TERMS = 16
_LOG2_E = Const(math.log2(math.e))


def skip_neutral_operand(node: Expr) -> Expr:
    """`x * (w ?? 1)` as `x * w ?? x`."""
    match node:
        case Op(op, (value, Select(condition, then, otherwise))) if condition.is_static and op in _NEUTRAL:
            if otherwise is _NEUTRAL[op]:
                return Select(condition, Op(op, (value, then)), value)
    return node


def add_logarithm_last(node: Expr) -> Expr:
    """`logsumexp - x` as `(shift - x) + log(total)`, since a large shift would round the logarithm away."""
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


def divide_exactly_before_rounding(equations: Equations, rewriter: Rewriter) -> Equations:
    """Rounds `/` and `sqrt` correctly where a floor or a coarse cast would turn one ulp of error into a whole step."""
    rounded = {equation.value for equation in equations if _is_coarse(equation.target.element)}
    for node in reversed(list(walk(*expressions_of(equations)))):
        op = node.op if isinstance(node, Op) else None
        rounds = op in ROUNDINGS or op in COMPARISONS or (isinstance(node, Cast) and _is_coarse(node.element))
        if rounds or (node in rounded and (isinstance(node, Select) or op in ("+", "-", "maximum", "minimum"))):
            rounded.update(node.children)
    inexact = {node for node in rounded if isinstance(node, Op) and node.op in _EXACT}
    return rewriter.apply_to(inexact, equations, lambda node: Op(_EXACT[node.op], node.args))


def _is_coarse(element: Element) -> bool:
    return not _FINE_TYPES.issuperset(element.choices)


def guard_zero_divisors(equations: Equations, rewriter: Rewriter) -> Equations:
    """Makes the range of `sum(g < N // k: ...) if k > 0 else 0` empty where `k` is 0.

    The host sizes tiles and scratch from every range, whichever branch the options take.
    """
    nodes = list(walk(*expressions_of(equations)))
    conditions = [each.predicate for each in equations] + [n.condition for n in nodes if isinstance(n, Select)]
    tested = set(walk(*(part for each in conditions for part in conjuncts(each) if part.is_static)))
    guarded: dict[Index, Index] = {}
    for index in (node for node in nodes if isinstance(node, Index) and node.is_rectangular):
        divisors = (n.args[1] for n in walk(index) if isinstance(n, Op) and n.op in DIVISIONS)
        doubtful = [each for each in divisors if each in tested and not rewriter.prover.less(ZERO, each)]
        if doubtful and not any(isinstance(part, Select) for part in walk(index)):  # or the spec has seen to it
            defined = build.all_of(build.op("!=", each, ZERO) for each in doubtful)
            lo, hi = (build.select(defined, bound, ZERO) for bound in (index.lo, index.hi))
            guarded[index] = Index(index.name, lo, hi, index.tag)
    return rewriter.replace(equations, guarded)


def to_whole_rows(node: Expr, rewriter: Rewriter) -> Expr:
    """`sum(n < lens[m]: x[m, n])` as `sum(n < N if n < lens[m]: x[m, n])`, whose range can be held in a tile."""
    if not isinstance(node, Reduce) or len(node.indices) > 1 or node.indices[0].is_rectangular:
        return node
    (index,) = node.indices
    load = load_along(node.body, index)
    if load is None or not index.lo.axes <= load.axes:
        return node  # a segment or a window is a small part of a dimension that others share
    whole = whole_dimension(index, load)
    return node if whole in node.reach else rewriter.widen_range(node, index, whole)
