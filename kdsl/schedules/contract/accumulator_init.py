"""Accumulator init: for two matmuls `a + c * b`, `c * b` is computed first, and `a` accumulates on top of it.

A third may accumulate on top of those, and so on. One accumulator allows a larger tile than several do.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeGuard

from kdsl.analysis.operands import is_zero, when_i8
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.contract.matmul import Matmul, matmuls_in
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Expr, Op, Reduce, Select, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

_OWN_TAG = 999  # clear of those that the checker gives out


def with_accumulator_init(
    equations: Equations, loop_of: Mapping[Reduce, object], rewriter: Rewriter
) -> tuple[Equations, dict[Reduce, Expr], list[object]]:
    """Equations in which one matmul stands for each such sum, their initial values, and the loops' order."""
    inits, order = dict[Reduce, Expr](), list(dict.fromkeys(loop_of.values()))

    def suits(last: Matmul, first: Expr) -> bool:
        """A loop goes to the end only if none accumulates on top of it yet."""
        own, other = loop_of[last], loop_of[matmuls_in(first)[0]]
        is_free = all(loop_of[matmuls_in(each)[0]] != own for each in inits.values())
        return last not in inits and own != other and (order.index(other) < order.index(own) or is_free)

    def is_fresh(first: Expr) -> bool:
        return matmuls_in(first)[0] not in inits

    while found := [each for each in _candidates(equations) if suits(*each[1:3])]:
        node, last, first, rest = min(found, key=lambda each: is_fresh(each[2]))  # a chain goes on before one starts
        if order.index(loop_of[last]) < order.index(loop_of[matmuls_in(first)[0]]):
            order.append(order.pop(order.index(loop_of[last])))
        inits[last] = first
        equations = rewriter.replace(equations, {node: rest})
    return equations, inits, order


def with_own_loops(equations: Equations, rewriter: Rewriter) -> Equations:
    """Matmuls over one index that share no operand each get a copy of it, if they can then share an accumulator."""
    totals = topmost(*expressions_of(equations))
    factors = [factor for each in totals if type(each) is Matmul for factor in each.factors]
    if len(set(factors)) != 2 * len(totals):
        return equations
    copies = dict[Reduce, Reduce]()
    for at, total in enumerate(totals):
        if twins := sum(each.indices == total.indices for each in totals[:at]):
            renamed = {e: replace(e, name=f"{e.name}_{twins + 1}", tag=_OWN_TAG) for e in total.indices}
            copies[total] = rewriter.rebind(total, renamed)
    apart = rewriter.replace(equations, copies)
    loop_of = {each: each for each in topmost(*expressions_of(apart))}
    return apart if len(with_accumulator_init(apart, loop_of, rewriter)[1]) == len(totals) - 1 else equations


def _candidates(equations: Equations) -> Iterator[tuple[Expr, Matmul, Expr, Expr]]:
    """Each sum of two matmuls that nothing else uses: its node, its last matmul, the other term, and what is left."""
    roots = expressions_of(equations)
    totals = set(topmost(*roots))
    for node in reversed(list(walk(*roots))):
        for last, first, rest in _as_init(node):
            both = {last, *matmuls_in(first)}
            elsewhere = walk(*roots, *(each for each in _terms(rest) if each is not last), skipping=[node])
            if both <= totals and len(both) == 2 and _terms(rest).count(last) == 1 and both.isdisjoint(elsewhere):
                yield node, last, first, rest


def _as_init(node: Expr) -> Iterator[tuple[Matmul, Expr, Expr]]:
    if isinstance(node, Select) and node.condition.is_static:
        for last, first, rest in _as_init(node.then):
            if rest is node.otherwise:
                yield last, build.select(node.condition, first, ZERO), rest
    elif isinstance(node, Op) and node.op in ("+", "-"):
        terms = _terms(node)
        # A matmul with a scale can only be the first of those that share an accumulator.
        for first in sorted(filter(_scaled_matmul, terms[::-1]), key=_can_accumulate):
            rest = build.total(each for each in terms if each is not first)
            yield from ((each, first, rest) for each in terms if _can_accumulate(each) and terms.count(first) == 1)


def _terms(node: Expr) -> list[Expr]:
    if isinstance(node, Op) and node.op in ("+", "-") and not node.is_integer and matmuls_in(node):
        first, second = map(_terms, node.args)
        return first + (second if node.op == "+" else [build.op("neg", each) for each in second])
    return [node]


def _can_accumulate(node: Expr) -> TypeGuard[Matmul]:
    """It must add up in f32. A distance, or a matmul with a condition, may be summed a second time."""
    return type(node) is Matmul and node.predicate is TRUE and all(when_i8(each) is FALSE for each in node.factors)


def _scaled_matmul(node: Expr) -> Matmul | None:
    """The matmul that the node is proportional to, so that its split-K partials may be scaled one by one."""
    match node:
        case Matmul():
            return node
        case Op("neg", (a,)):
            return _scaled_matmul(a)
        case Op("*", (a, b)) if not (matmuls_in(a) and matmuls_in(b)):
            return _scaled_matmul(a) or _scaled_matmul(b)
        case Select(condition, then, otherwise) if is_zero(otherwise) and not matmuls_in(condition):
            return _scaled_matmul(then)
    return None
