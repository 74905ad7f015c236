"""Finds the three sums of attention's backward, in equations as they were written.

    dq[i, d] = sum(j: T(ds) * k[j, d])
    dk[j, d] = sum(i: T(ds) * q[i, d])
    dv[j, e] = sum(i: T(p) * do[i, e])

The first two go over the same scores, along rows and down columns. So one tile of `ds` can serve both. The queries,
keys and values may be computed, as with RoPE or QK-norm.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kdsl.analysis.contraction import summand_of
from kdsl.analysis.operands import element_in_attention, is_zero
from kdsl.semantics import build
from kdsl.semantics.expr import (
    TRUE,
    ZERO,
    Cast,
    Expr,
    Index,
    Op,
    Reduce,
    Select,
    conjuncts,
    loads_in,
    reducers_in,
    reduces,
    rewrite,
    substitute,
)
from kdsl.semantics.formula import Formula, equal
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial

_Changes = dict[Expr, Expr]


@dataclass(frozen=True)
class WeightedSum:
    """An equation that stores, perhaps scaled, a sum of rounded weights times an operand of their type."""

    equation: Equation
    total: Reduce
    weights: Cast
    operand: Expr
    feature: Index  # the equation's one index that the weights lack
    conditions: frozenset[Expr]  # under which a point counts

    @property
    def points(self) -> tuple[Index, ...]:
        """The indices of a score."""
        return tuple(each for each in (*self.equation.indices, *self.total.indices) if each is not self.feature)


@dataclass(frozen=True)
class AttentionGradients:
    dq: WeightedSum
    dk: WeightedSum
    dv: WeightedSum
    changes: _Changes  # from the indices of dq's scores to those of dk's
    assumes: Formula  # that the groups of heads make up all the heads

    def for_dk(self, node: Expr) -> Expr:
        """A value in dq's indices, as dk has it."""
        return rewrite(node, self.changes.get)

    def for_dq(self, node: Expr) -> Expr:
        return rewrite(node, {new: old for old, new in self.changes.items()}.get)

    @property
    def query(self) -> Expr:
        """In dq's indices."""
        return substitute(self.for_dq(self.dk.operand), {self.dk.feature: self.dq.feature})


def find_attention_gradients(equations: Sequence[Equation]) -> AttentionGradients | None:
    added_to = {each.target for each in equations if each.accumulates}
    sums = [found for each in equations if each.target not in added_to for found in _weighted_sums(each)]
    for dq, dk, dv in itertools.permutations(sums, 3):
        shares_loop = dk.total.indices == dv.total.indices and dk.conditions == dv.conditions
        is_distinct = len({each.equation for each in (dq, dk, dv)}) == 3 and dk.operand is not dv.operand
        if shares_loop and is_distinct and (found := _if_transposed(dq, dk, dv)) is not None:
            return found
    return None


def _weighted_sums(equation: Equation) -> Iterator[WeightedSum]:
    """If the operand has a reducer too, either factor may be the weights."""
    value = equation.value
    is_guarded = isinstance(value, Select) and is_zero(value.otherwise)
    guard, total = value.children[:2] if is_guarded else (TRUE, value)
    while isinstance(total, Op | Cast) and len(inner := list(filter(reduces, total.children))) == 1:
        (total,) = inner
    if equation.target.role != "output" or not isinstance(total, Reduce) or total.kind != "sum":
        return
    summand, predicates = summand_of(total), (equation.predicate, guard, total.predicate)
    if len(summand.factors) != 2 or summand.scales or summand.is_negated:
        return
    conditions = frozenset(each for predicate in predicates for each in conjuncts(predicate)) - {TRUE}
    for weights, operand in itertools.permutations(summand.factors):
        if isinstance(weights, Cast) and reduces(weights) and element_in_attention(operand) == weights.element:
            features = [each for each in equation.indices if each not in weights.reach]
            if len(features) == 1 and all(each.reach <= weights.reach and not reduces(each) for each in conditions):
                yield WeightedSum(equation, total, weights, operand, features[0], conditions)


def _if_transposed(dq: WeightedSum, dk: WeightedSum, dv: WeightedSum) -> AttentionGradients | None:
    """If dq and dk have the same weights at the same points, and their operands' dot is the score."""
    loads = zip(loads_in(dq.weights), loads_in(dk.weights), strict=False)
    pairs = (pair for own, other in loads for pair in zip(own.subscripts, other.subscripts, strict=False))
    matched = _one_to_one(dq.points, dk.points, dict(_index_values(pairs)))
    if matched is None or dq.feature.children != dk.feature.children:
        return None
    found = AttentionGradients(dq, dk, dv, *matched)
    is_same = found.for_dk(dq.weights) is dk.weights and frozenset(map(found.for_dk, dq.conditions)) == dk.conditions
    key = substitute(found.for_dk(dq.operand), {dq.feature: dk.feature})
    return found if is_same and _is_a_score(key, dk, dv) else None


def _index_values(pairs: Iterable[tuple[Expr, Expr]]) -> Iterator[tuple[Index, Expr]]:
    """What the second of each pair has in the places where the first has an index."""
    for own, other in pairs:
        if isinstance(own, Index):
            yield own, other
        elif isinstance(own, Op) and isinstance(other, Op) and own.op == other.op:
            yield from _index_values(zip(own.args, other.args, strict=True))


def _one_to_one(
    indices: Sequence[Index], others: Sequence[Index], values: dict[Index, Expr]
) -> tuple[_Changes, Formula] | None:
    """Each index must be one of the others, or a group and a member of it. Also gives when all its points are."""
    changes, taken, assumes = _Changes(), list[Index](), list[Formula]()
    for index in indices:
        value = changes[index] = values.get(index, index)
        if isinstance(value, Index) and value.children == index.children:
            taken.append(value)
            continue
        parts = _group_and_member(value)
        if parts is None or not all(each.is_rectangular and each.lo is ZERO for each in (index, *parts)):
            return None
        group, member = parts
        changes |= {index // member.hi: group, index % member.hi: member}
        taken += parts
        assumes.append(equal(index.hi, group.hi * member.hi))
    return (changes, build.all_of(assumes)) if len(taken) == len(others) and set(taken) == set(others) else None


def _group_and_member(value: Expr) -> tuple[Index, Index] | None:
    pairs = itertools.permutations(value.axes, 2)
    return next(((g, r) for g, r in pairs if polynomial(value) == polynomial(g * r.hi + r)), None)


def _is_a_score(key: Expr, dk: WeightedSum, dv: WeightedSum) -> bool:
    """Whether either's weights have the dot of this key with the queries of dk."""
    dots = (each for each in reducers_in(dk.weights, dv.weights) if len(each.indices) == 1)
    return any(
        {substitute(each, {dot.indices[0]: dk.feature}) for each in summand_of(dot).factors} == {key, dk.operand}
        for dot in dots
        if dot.indices[0].children == dk.feature.children
    )
