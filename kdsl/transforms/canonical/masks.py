"""Masks as predicates, where leaving a term out means the same as giving it no effect."""

import math
from dataclasses import replace

from kdsl.analysis.contraction import scores_in
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Op, Reduce, Select, loads_in, reduces
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.canonical.binders import by_domain
from kdsl.transforms.rewriter import Equations, Rewriter

# The term that changes nothing. Other reducers count their points, give their place, or weigh a value that may be NaN.
_NEUTRAL = {"sum": 0, "fast_sum": 0, "prod": 1, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}


def masks_as_predicates(equations: Equations, rewriter: Rewriter) -> Equations:
    """`sum(k: e if c else 0)` as `sum(k if c: e)`, where all the reducers with that domain have the mask."""
    masked = set[Reduce]()
    for group in by_domain(equations):
        predicates = {_unmasked(each).predicate for each in group}
        masked.update(group if len(predicates) == 1 and group[0].predicate not in predicates else ())
    return rewriter.apply_to(masked, equations, _unmasked)


def _unmasked(node: Reduce) -> Reduce:
    if node.kind not in _NEUTRAL or (found := _mask_of(node.body, node)) is None:
        return node
    condition, body = found
    # A stream cannot leave out keys by a condition on its features, nor any reducer by one on its own results.
    dots = scores_in(node)
    if reduces(condition) or (dots and not any(condition.axes <= each.reach for each in dots)):
        return node
    if condition.axes.isdisjoint(node.indices) or body.types != node.types:
        return node
    return _unmasked(replace(node, predicate=node.predicate & condition, body=body))


def _mask_of(term: Expr, reducer: Reduce) -> tuple[Expr, Expr] | None:
    """The condition without which a term has no effect, and the term where that holds."""

    def is_neutral(value: Expr) -> bool:
        return isinstance(value, Const) and value.value == _NEUTRAL[reducer.kind]

    match term:
        case Select(condition, then, otherwise) if is_neutral(otherwise):
            return condition, then
        case Select(condition, then, otherwise) if is_neutral(then):
            return ~condition, otherwise
        case Op("float", (whole,)) if reducer.kind in SUMS and (found := _mask_of(whole, reducer)):
            return found[0], build.as_float(found[1])
        case Op("*", factors) if reducer.kind in SUMS and term.is_integer:  # 0 times a float may be NaN
            for flag, other in (factors, factors[::-1]):
                test = _as_condition(flag)
                if test is not None and all(each.axes.isdisjoint(reducer.indices) for each in loads_in(test)):
                    return test, other
    return None


def _as_condition(flag: Expr) -> Expr | None:
    match flag:
        case Op("int", (condition,)):
            return condition
        case Select(condition, then, otherwise) if {then, otherwise} == {ONE, ZERO}:
            return condition if then is ONE else ~condition
    return None
