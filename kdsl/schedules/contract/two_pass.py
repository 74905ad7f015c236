"""Results that need a reducer over their own matmul, as a norm or a softmax after a projection does.

A tile's sums are gone before such a reducer has ended, so the matmul would have to be worked out again.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kdsl.schedules.contract.epilogue_reduction import TileReduce, narrowed_to, topmost
from kdsl.schedules.contract.matmul import Matmul
from kdsl.schedules.contract.roles import Roles, main_matmul, roles_of
from kdsl.schedules.contract.space import fits_a_tile
from kdsl.semantics import build
from kdsl.semantics.expr import F32, FALSE, Cast, Expr, Reduce, reducers_in, walk
from kdsl.semantics.guards import guards_in, static_part
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.online import to_two_passes
from kdsl.transforms.rewriter import Equations, Rewriter


@dataclass(frozen=True)
class RowReductions:
    user: Equation  # which uses both a matmul and a reducer over it
    totals: tuple[Reduce, ...]  # the matmuls
    reducers: tuple[Reduce, ...]  # over those, in any equation
    roles: Roles
    needed: Expr  # under other options, no result uses a reducer


def find_row_reductions(equations: Equations) -> RowReductions | None:
    """The reducers along a matmul's columns that its own results need, if it has any."""
    everywhere = reducers_in(*expressions_of(equations))
    for equation in equations:
        tops = topmost(*equation.expressions)
        totals = tuple(each for each in tops if main_matmul(each) and set(tops).isdisjoint(walk(*each.children)))
        over = tuple(each for each in everywhere if _runs_over(each, totals))
        others = set(everywhere) - {*over, *totals}
        if set(over).isdisjoint(tops) or not set(totals).isdisjoint(walk(*others)):
            continue
        roles = roles_of(equation, totals[0])
        matmuls = filter(None, map(main_matmul, totals))
        is_along_columns = len({each.indices for each in over}) == 1 and set(over[0].indices) <= set(roles.columns)
        has_second_matmul = any(isinstance(each, Matmul) or not each.axes <= set(roles.indices) for each in over)
        if all(map(roles.sides, matmuls)) and is_along_columns and not has_second_matmul:
            guards = guards_in(equations)
            needed = build.any_of(static_part(guards[each]) for each in over)
            return RowReductions(equation, totals, over, roles, needed)
    return None


def _runs_over(reducer: Reduce, totals: tuple[Reduce, ...]) -> bool:
    return any(not each.axes.isdisjoint(reducer.indices) for each in walk(*reducer.children) if each in totals)


def within_tiles(equations: Equations, found: RowReductions, rewriter: Rewriter) -> tuple[Equations, Roles] | None:
    """Equations and roles for tiles that are as wide as the one index that the reducers run along."""
    roles = narrowed_to(found.roles, found.reducers[0])
    users = (each for each in equations if not set(found.reducers).isdisjoint(walk(*each.expressions)))
    has_other_rows = any(set(each.indices) - set(roles.columns) != {*roles.batch, *roles.rows} for each in users)
    if has_other_rows or len(found.reducers[0].indices) > 1 or fits_a_tile(build.length(roles.columns[0])) is FALSE:
        return None
    equations = rewriter.apply_to(found.reducers, equations, to_two_passes)
    over = {each for each in reducers_in(*expressions_of(equations)) if _runs_over(each, found.totals)}
    return rewriter.apply_to(over, equations, lambda r: TileReduce(r.kind, r.indices, r.predicate, r.body)), roles


def worth_keeping(equations: Equations, found: RowReductions) -> Iterator[tuple[Expr, Equation]]:
    """The largest values that every use of their matmuls goes through, such as a matmul plus its bias."""
    roots, totals = expressions_of(equations), set(found.totals)
    for node in reversed(list(walk(found.user.value))):
        inside = set(topmost(node))
        is_plain = bool(inside) and inside <= totals and all(node.axes == each.axes for each in inside)
        is_storable = node in totals or isinstance(node, Cast) or node.types == F32
        if is_plain and is_storable and inside.isdisjoint(walk(*roots, skipping=[node])):
            yield node, found.user
            totals -= inside
