"""Attention that is written out, with scores of -inf: the mask becomes the predicate of every reducer over the keys."""

import math
from collections.abc import Callable
from dataclasses import replace

from kdsl.analysis.contraction import scores_in, summand_of
from kdsl.semantics import build
from kdsl.semantics.expr import F32, Cast, Const, Expr, Op, Reduce, Select, reduces, rewrite, substitute, walk
from kdsl.semantics.prover import Prover, is_contradictory
from kdsl.transforms.canonical.binders import by_domain
from kdsl.transforms.rewriter import Equations

_UNSEEN = Const(-math.inf)
_SHIFTS = ("max", "logsumexp")


def softmax_masks(equations: Equations, prover: Prover) -> Callable[[Expr, Expr], Expr]:
    """A rule for rewriting. Each row must see a key, since one that sees none is NaN as it is written."""
    masked: dict[Expr, Expr] = {}  # each reducer's score
    for group in by_domain(equations):
        for shift in (each for each in group if each.kind in _SHIFTS and scores_in(each)):
            found = _unmasked(shift.body)
            if found and _has_a_key(found[0], shift, prover) and all(_ignores_unseen(each, shift) for each in group):
                masked |= dict.fromkeys(group, shift.body)

    def rule(old: Expr, new: Expr) -> Expr:
        if old not in masked or not isinstance(new, Reduce) or (found := _unmasked(masked[old])) is None:
            return new
        mask, score = found
        body = rewrite(new.body, lambda before, after: score if before is masked[old] else after)
        return replace(new, predicate=new.predicate & mask, body=body)

    return rule


def _unmasked(score: Expr) -> tuple[Expr, Expr] | None:
    """The condition without which it is -inf, and the score where that holds."""
    match score:
        case Select(condition, then, otherwise) if _UNSEEN in (then, otherwise) and not reduces(condition):
            return (condition, then) if otherwise is _UNSEEN else (build.negate(condition), otherwise)
        case Op("+", (seen, bias)) if (found := _unmasked(bias)) and found[1] is Const(0.0):
            return found[0], seen
    return None


def _has_a_key(mask: Expr, shift: Reduce, prover: Prover) -> bool:
    """Whether each row is proved to see its own column."""
    column, *others = shift.indices
    rows = (each for each in mask.axes - {column} if each.children == column.children and not others)
    failures = ([~substitute(shift.predicate & mask, {column: row})] for row in rows)
    return column in mask.axes and any(is_contradictory(each, prover.assuming(each)) for each in failures)


def _ignores_unseen(reducer: Reduce, shift: Reduce) -> bool:
    def is_weight(factor: Expr) -> bool:
        match factor:
            case Op("exp", (Op("-", (score, offset)),)):
                return score is shift.body and shift in walk(offset)
            case Cast(_, value) if factor.types == F32:
                return is_weight(value)
            case Op("/", (value, total)) if total.axes.isdisjoint(shift.indices):
                return is_weight(value)
        return False

    if reducer.kind in _SHIFTS:
        return reducer.body is shift.body
    return reducer.kind == "sum" and any(map(is_weight, summand_of(reducer).factors))
