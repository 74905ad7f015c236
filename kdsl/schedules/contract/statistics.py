"""Results that need a reducer over their own product, as a norm or a softmax after a projection does.

A tile's sums are gone before such a reducer has ended, so the product would have to be worked out again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kdsl.schedules import reducers
from kdsl.schedules.contract.products import Product
from kdsl.schedules.contract.roles import Roles, main_product, roles_of
from kdsl.schedules.contract.space import fits_a_tile
from kdsl.schedules.contract.tallies import Tally, narrowed_to, topmost
from kdsl.schedules.rewriter import Equations, Rewriter
from kdsl.semantics import build
from kdsl.semantics.expr import F32, FALSE, Cast, Expr, Reduce, reducers_in, walk
from kdsl.semantics.kernel import Equation, expressions_of


@dataclass(frozen=True)
class Statistics:
    user: Equation  # which has both
    totals: tuple[Reduce, ...]  # the products
    reducers: tuple[Reduce, ...]  # over those, in any equation


def find_statistics(equations: Equations) -> Statistics | None:
    for equation in equations:
        tops = topmost(*equation.expressions)
        totals = tuple(each for each in tops if main_product(each) and set(tops).isdisjoint(walk(*each.children)))
        over = tuple(each for each in reducers_in(*expressions_of(equations)) if _runs_over(each, totals))
        axes = frozenset().union(*(each.axes for each in totals))
        is_plain = all(each.axes <= axes and not isinstance(each, Product) for each in over)  # and no second product
        if is_plain and not set(over).isdisjoint(tops):
            return Statistics(equation, totals, over)
    return None


def _runs_over(reducer: Reduce, totals: tuple[Reduce, ...]) -> bool:
    return any(not each.axes.isdisjoint(reducer.indices) for each in walk(*reducer.children) if each in totals)


def within_tiles(equations: Equations, found: Statistics, rewriter: Rewriter) -> tuple[Equations, Roles] | None:
    """For tiles that are as wide as the one index that the reducers run along."""
    first = found.reducers[0]
    roles = narrowed_to(roles_of(found.user, found.totals[0]), first)
    users = (each for each in equations if not set(found.reducers).isdisjoint(walk(*each.expressions)))
    has_other_rows = any(set(each.indices) - set(roles.columns) != {*roles.batch, *roles.rows} for each in users)
    if has_other_rows or fits_a_tile(build.length(roles.columns[0])) is FALSE:
        return None
    if any(each.indices != roles.columns for each in found.reducers):
        return None
    equations = rewriter.apply(equations, lambda node: reducers.to_two_passes(node, _is_looped), set(found.reducers))
    over = {each for each in reducers_in(*expressions_of(equations)) if _runs_over(each, found.totals)}
    return rewriter.apply(equations, _in_one_tile, only=set(over)), roles


def _is_looped(_reducer: Reduce) -> bool:
    return False


def _in_one_tile(node: Expr) -> Tally:
    assert isinstance(node, Reduce)
    return Tally(node.kind, node.indices, node.predicate, node.body)


def worth_keeping(equations: Equations, found: Statistics) -> Iterator[tuple[Expr, Equation]]:
    """The largest values that every use of their products goes through, such as a product plus its bias."""
    roots, totals = expressions_of(equations), set(found.totals)
    for node in reversed(list(walk(found.user.value))):
        inside = set(topmost(node))
        is_plain = bool(inside) and inside <= totals and all(node.axes == each.axes for each in inside)
        is_storable = node in totals or isinstance(node, Cast) or node.types == F32
        if is_plain and is_storable and inside.isdisjoint(walk(*roots, skipping=[node])):
            yield node, found.user
            totals -= inside
