"""The language's reducers: one row for each, with its type rule and its rewrite to the primitive reducers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kdsl.diagnostics import Span, error
from kdsl.semantics import build, operators
from kdsl.semantics.expr import BOOL, F32, ONE, TRUE, ZERO, Const, Expr, Index, Op, Reduce, Selection, reduces
from kdsl.semantics.ops import Rule
from kdsl.semantics.primitives import EXTREMES, SELECTIONS
from kdsl.semantics.prover import Prover

Scales = tuple[tuple[str, Expr], ...]  # each with its operator, `*` or `/`

UNWEIGHTED = Const(1.0)
_MINUS_ONE = Const(-1.0)
_DEEPEST_FACTOR = 4


def over(domain: Reduce, kind: str, body: Expr, value: Expr | None = None) -> Reduce:
    """Another reducer over the same points."""
    return Reduce(kind, domain.indices, domain.predicate, body, value)


def maximum_of(reducer: Reduce) -> Reduce:
    return over(reducer, "max", reducer.body)


def shift_of(reducer: Reduce) -> Expr:
    return Op("finite_or_zero", (maximum_of(reducer),))


def points_in(index: Index, prover: Prover) -> Expr:
    length = build.length(index)
    return length if prover.nonnegative(length) else build.op("maximum", length, ZERO)


def count_of(reducer: Reduce, prover: Prover) -> Expr:
    lengths = [points_in(index, prover) for index in reducer.indices]
    if reducer.predicate is not TRUE or any(length.reach.intersection(reducer.indices) for length in lengths):
        return over(reducer, "sum", ONE)
    return lengths[0] if len(lengths) == 1 else build.product(map(build.as_float, lengths))


def has_points(reducer: Reduce, prover: Prover) -> Expr:
    return build.op(">", count_of(reducer, prover), ZERO)


def _sum(node: Reduce, prover: Prover) -> Expr:
    """`sum(n: a * r)` as `sum(n: a) * r`, where `r` comes from a reducer that the sum then need not wait for."""
    term, scales = split_scales(node, reduces)
    return scaled(over(node, "sum", term), scales, node, prover)


def split_scales(total: Reduce, is_wanted: Callable[[Expr], bool]) -> tuple[Expr, Scales]:
    """A sum's term without the wanted factors that its indices do not change, and those factors."""

    def is_scale(node: Expr) -> bool:
        return node.reach.isdisjoint(total.indices) and is_wanted(node)

    def split(node: Expr, depth: int) -> tuple[Expr, Scales]:
        match node:
            case Op("neg", (value,)) if depth and is_scale(_MINUS_ONE):
                term, scales = split(value, depth - 1)
                return term, (*scales, ("*", _MINUS_ONE))
            case Op("*" | "/" as op, (left, right)) if depth and left is not right:
                if is_scale(right) or (op == "*" and is_scale(left)):
                    value, scale = (left, right) if is_scale(right) else (right, left)
                    term, scales = split(value, depth - 1)
                    return term, (*scales, (op, scale))
                (a, first), (b, second) = split(left, depth - 1), split(right, (depth - 1) * (op == "*"))
                return Op(op, (a, b)), first + second
        return node, ()

    varies = total.types == F32 and not total.body.reach.isdisjoint(total.indices)
    return split(total.body, _DEEPEST_FACTOR * varies)


def scaled(total: Expr, scales: Scales, domain: Reduce, prover: Prover) -> Expr:
    """An empty sum stays 0, even if a scale is infinite."""
    for op, scale in scales:
        total = -total if scale is _MINUS_ONE else build.op(op, total, scale)
    is_finite = all(isinstance(scale, Const) and 0 < abs(float(scale.value)) < math.inf for _, scale in scales)
    return total if is_finite else build.select(has_points(domain, prover), total, ZERO)


def _mean(node: Reduce, prover: Prover) -> Expr:
    return build.op("/", _sum(node, prover), build.op("maximum", count_of(node, prover), ONE))


def _logsumexp(node: Reduce, _: Prover) -> Expr:
    return build.op("+", shift_of(node), build.op("log", over(node, "sum_of_exp", node.body, UNWEIGHTED)))


def _attend(node: Reduce, _: Prover) -> Expr:
    total, weighted = (over(node, "sum_of_exp", node.body, value) for value in (UNWEIGHTED, node.value))
    return build.select(build.op("==", total, ZERO), ZERO, build.op("/", weighted, total))


def _argmax(node: Reduce, prover: Prover) -> Expr:
    return build.select(has_points(node, prover), over(node, "first_at_max", node.body, node.indices[0]), Const(-1))


def _argmin(node: Reduce) -> Expr:
    """Unlike negation, ~ reverses the order of every integer."""
    return over(node, "argmax", build.op("~" if node.body.is_integer else "neg", node.body))


def picked_by(node: Selection) -> Expr:
    """The index of the point at a rank, or of the first that equals a `cutoff`. It is -1 if there is none."""
    if node.kind != "cutoff":
        return replace(node, kind="argtop")
    return over(replace(node, predicate=node.predicate & build.op("==", node.body, node)), "argmax", ZERO)


class ReducerInfo(NamedTuple):
    """A reducer that the reference evaluates has a `rewrite`, unless it is primitive. Any other is a `macro`."""

    rule: Rule  # NUMERIC, FLOAT or LOGICAL, as for an op
    rewrite: Callable[[Reduce, Prover], Expr] | None = None
    macro: Callable[[Reduce], Expr] | None = None  # the checker writes it as other reducers
    arguments: tuple[str, ...] = ("term",)
    has_one_index: bool = False
    is_additive: bool = False  # it adds up its last argument, perhaps with weights, so it can hold a matmul


REDUCERS = {
    "sum": ReducerInfo(Rule.NUMERIC, _sum, is_additive=True),
    "fast_sum": ReducerInfo(Rule.NUMERIC, _sum, is_additive=True),
    "mean": ReducerInfo(Rule.FLOAT, _mean, is_additive=True),
    "prod": ReducerInfo(Rule.NUMERIC),
    "max": ReducerInfo(Rule.NUMERIC),
    "min": ReducerInfo(Rule.NUMERIC),
    "argmax": ReducerInfo(Rule.NUMERIC, _argmax, has_one_index=True),
    "argmin": ReducerInfo(Rule.NUMERIC, macro=_argmin, has_one_index=True),
    "top": ReducerInfo(Rule.NUMERIC, arguments=("term", "rank"), has_one_index=True),
    "argtop": ReducerInfo(Rule.NUMERIC, arguments=("term", "rank"), has_one_index=True),
    "cutoff": ReducerInfo(Rule.NUMERIC, arguments=("term", "weight", "mass"), has_one_index=True),
    "any": ReducerInfo(Rule.LOGICAL, macro=lambda node: build.op(">", replace(node, kind="max"), ZERO)),
    "all": ReducerInfo(Rule.LOGICAL, macro=lambda node: build.op(">", replace(node, kind="min"), ZERO)),
    "logsumexp": ReducerInfo(Rule.FLOAT, _logsumexp),
    "attend": ReducerInfo(Rule.FLOAT, _attend, arguments=("score", "value"), is_additive=True),
}
ADDITIVE = tuple(name for name, row in REDUCERS.items() if row.is_additive)


def reduction(name: str, indices: tuple[Index, ...], predicate: Expr, *args: Expr) -> Expr:
    """The checked form of a reducer as a spec writes it."""
    if name in EXTREMES and args[0].types == BOOL:
        name = "any" if name == "max" else "all"
    if name in SELECTIONS:
        term, *weight, rank = map(build.as_number, args)
        return Selection(name, indices, predicate, term, next(iter(weight), None), rank)
    row = REDUCERS[name]
    node = Reduce(name, indices, predicate, *map(build.as_float if row.rule is Rule.FLOAT else build.as_number, args))
    return row.macro(node) if row.macro else node


def checked_rank(name: str, index: Index, rank: Expr, span: Span) -> Expr:
    """A selection's last argument."""
    what = REDUCERS[name].arguments[-1]
    if index in rank.reach:
        hint = f"it is one number for all values of '{index.name}'; give the reducer's index another name"
        raise error(f"the {what} of '{name}' cannot depend on '{index.name}'", span, hint)
    return operators.integer(rank, span, "a rank") if what == "rank" else rank


def to_primitives(node: Expr, prover: Prover) -> Expr:
    if isinstance(node, Reduce) and (row := REDUCERS.get(node.kind)) and row.rewrite:
        return row.rewrite(node, prover)
    return node
