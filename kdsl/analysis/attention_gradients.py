"""Finds the three sums of attention's backward, in equations as they were written.

    dq[i, d] = sum(j: T(ds) * k[j, d])
    dk[j, d] = sum(i: T(ds) * q[i, d])
    dv[j, e] = sum(i: T(p) * do[i, e])

The first two go over the same scores, along rows and down columns. So one tile of `ds` can serve both.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kdsl.analysis.contraction import summand_of
from kdsl.analysis.operands import element_in_dot, is_zero, stored_operand
from kdsl.semantics import build
from kdsl.semantics.expr import (
    TRUE,
    ZERO,
    Cast,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    conjuncts,
    reducers_in,
    reduces,
    rewrite,
)
from kdsl.semantics.formula import Formula, equal
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial

_Changes = dict[Expr, Expr]


@dataclass(frozen=True)
class WeightedSum:
    """An equation that stores, perhaps scaled, a sum of rounded weights times a loaded operand."""

    equation: Equation
    total: Reduce
    weights: Cast
    operand: Load
    conditions: frozenset[Expr]  # under which a point counts

    @property
    def indices(self) -> tuple[Index, ...]:
        return (*self.equation.indices, *self.total.indices)


@dataclass(frozen=True)
class AttentionGradients:
    dq: WeightedSum
    dk: WeightedSum
    dv: WeightedSum
    assumes: Formula  # that the groups of heads make up all the heads


def find_attention_gradients(equations: Sequence[Equation]) -> AttentionGradients | None:
    targets = [each.target for each in equations]
    sums = list(filter(None, (_weighted_sum(each) for each in equations if targets.count(each.target) == 1)))
    for dq, dk, dv in itertools.permutations(sums, 3):
        shares_loop = dk.total.indices == dv.total.indices and dk.conditions == dv.conditions
        is_distinct = len({each.operand.tensor for each in (dq, dk, dv)}) == 3
        if shares_loop and is_distinct and (assumes := _when_transposed(dq, dk, dv)) is not None:
            return AttentionGradients(dq, dk, dv, assumes)
    return None


def _weighted_sum(equation: Equation) -> WeightedSum | None:
    value = equation.value
    is_guarded = isinstance(value, Select) and is_zero(value.otherwise)
    guard, total = value.children[:2] if is_guarded else (TRUE, value)
    while isinstance(total, Op | Cast) and len(inner := list(filter(reduces, total.children))) == 1:
        (total,) = inner
    if equation.accumulates or equation.target.role != "output" or not isinstance(total, Reduce) or total.kind != "sum":
        return None
    summand, predicates = summand_of(total), (equation.predicate, guard, total.predicate)
    conditions = frozenset(each for predicate in predicates for each in conjuncts(predicate)) - {TRUE}
    match summand.operands(reduces):
        case [operand], [Cast() as weights] if not summand.scales and not summand.is_negated:
            load = stored_operand(operand)
            if load is None or load.tensor.role != "input":
                return None
            has_one_type = load.tensor.element == element_in_dot(operand) == weights.element
            is_a_mask = all(each.reach <= weights.reach and not reduces(each) for each in conditions)
            return WeightedSum(equation, total, weights, load, conditions) if has_one_type and is_a_mask else None
    return None


def _when_transposed(dq: WeightedSum, dk: WeightedSum, dv: WeightedSum) -> Formula | None:
    """When dq and dk have the same weights at the same points, and each is stored where the other loads its operand."""
    places = [(dq.equation.destination, dk.operand), (dq.operand, dk.equation.destination)]
    if any(own.tensor.shape != other.tensor.shape for own, other in places):
        return None
    pairs = [pair for own, other in places for pair in zip(own.subscripts, other.subscripts, strict=True)]
    if (found := _one_to_one(dq.indices, dk.indices, dict(_index_values(pairs)))) is None:
        return None
    changes, assumes = found

    def moved(node: Expr) -> Expr:
        return rewrite(node, changes.get)

    is_same = all(moved(own) is other for own, other in (*pairs, (dq.weights, dk.weights)))
    is_same &= frozenset(map(moved, dq.conditions)) == dk.conditions
    return assumes if is_same and _is_a_score(moved(dq.operand), dk, dv) else None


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
    features = [each for each in dk.equation.indices if each not in dk.weights.reach]
    if len(features) != 1:
        return False
    for dot in reducers_in(dk.weights, dv.weights):
        if [each.children for each in dot.indices] == [features[0].children]:
            renamed: _Changes = {dot.indices[0]: features[0]}
            if {stored_operand(rewrite(each, renamed.get)) for each in summand_of(dot).factors} == {key, dk.operand}:
                return True
    return False
