"""Parts a kernel into launches: one for the equations whose products have the same roles, and others around it.

A value that a product needs whole, such as a row's statistic, is worked out once by an earlier launch.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from kdsl.analysis.contraction import is_matmul, summand_of
from kdsl.schedules.contract import epilogue_reduction
from kdsl.schedules.contract.epilogue_reduction import TileReduce, topmost
from kdsl.schedules.contract.matmul import Matmul, matmuls_in
from kdsl.schedules.contract.model import points
from kdsl.schedules.contract.roles import Roles, blocks_of, main_matmul, roles_of
from kdsl.schedules.nest.fusion import fuse_equations, holding
from kdsl.schedules.nest.hazards import is_race_free
from kdsl.schedules.plan import Fusion, Missed, Scratch, is_part
from kdsl.semantics import reducers
from kdsl.semantics.dtypes import INT_ELEMENT, Element
from kdsl.semantics.expr import (
    F32,
    I64,
    INT,
    TRUE,
    ZERO,
    Cast,
    Expr,
    Index,
    Load,
    Reduce,
    Tensor,
    axes_in_order,
    loads_in,
    walk,
)
from kdsl.semantics.guards import guards_in, static_part
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter, map_equation
from kdsl.transforms.segments import over_all_rows, scratch_places, segments_of

_SCRATCH_TYPES = {F32: Element.fixed("f32"), INT: INT_ELEMENT, I64: Element.fixed("i64")}


@dataclass(frozen=True)
class Job:
    fusion: Fusion
    roles: Roles | None = None  # None for a launch of the general schedule


def plan_jobs(
    equations: Equations,
    rewriter: Rewriter,
    kept: Iterable[tuple[Expr, Equation]] = (),
    whole_rows: Roles | None = None,
) -> tuple[list[Job], tuple[Scratch, ...]]:
    """`kept` values of equations go through scratch. `whole_rows` are the roles of those that have a `TileReduce`."""
    planner = _Planner(rewriter, guards_in(equations), whole_rows)
    for node, user in kept:
        planner.store(node, user)
    jobs = planner.jobs_for(equations)
    jobs = planner.earlier + sorted(jobs, key=lambda job: (_waits_for(job, jobs), _updates(job)))
    if any(_waits_for(job, jobs[at + 1 :]) for at, job in enumerate(jobs)):
        raise Missed(matmuls_in(*expressions_of(equations))[0], "its reducers cannot be put in an order of launches")
    if not is_race_free(tuple(job.fusion for job in jobs), rewriter.prover):
        raise Missed(matmuls_in(*expressions_of(equations))[0], "other tiles read what one tile updates in place")
    return jobs, tuple(map(Scratch, planner.scratch))


class _Planner:
    def __init__(self, rewriter: Rewriter, guards: dict[Expr, tuple[Expr, ...]], whole_rows: Roles | None) -> None:
        self._guards, self._whole_rows = guards, whole_rows
        self._rewriter = rewriter
        self.earlier: list[Job] = []
        self.stored: dict[Expr, Load] = {}
        self.scratch: list[Tensor] = []

    def jobs_for(self, equations: Equations) -> list[Job]:
        return self._grouped(pair for equation in equations for pair in self._lower(equation))

    def _grouped(self, pairs: Iterable[tuple[Roles | None, Equation]]) -> list[Job]:
        groups: dict[Roles | None, list[Equation]] = {}
        for roles, lowered in pairs:
            groups.setdefault(roles and _join(groups, roles, lowered), []).append(lowered)
        general = fuse_equations(tuple(groups.pop(None, ())), self._rewriter)
        return [
            *(Job(Fusion("", tuple(each), r.batch + r.rows + r.columns), r) for r, each in groups.items() if r),
            *(Job(holding(fusion, is_part, self._rewriter)) for fusion in general),
        ]

    def _lower(self, equation: Equation, roles: Roles | None = None) -> list[tuple[Roles | None, Equation]]:
        """Leaves equations with no products, or with no reducers but products of the same roles."""
        # A value that was stored after one inside it is known only once that one is read from scratch.
        while known := self.stored.keys() & set(walk(*equation.expressions)):
            equation = self._rewriter.apply((equation,), self.stored.__getitem__, only=self._outermost(known))[0]
        if not matmuls_in(*equation.expressions) and roles is None:
            return [(None, equation)]
        if matmuls_in(*equation.indices):
            raise Missed(matmuls_in(*equation.indices)[0], "a range depends on it")
        tops = topmost(*equation.expressions)
        if roles is None and any(isinstance(node, TileReduce) for node in walk(*equation.expressions)):
            roles = self._whole_rows
        if roles is None and not any(map(main_matmul, tops)):
            return self._tally(equation, next(each for each in tops if matmuls_in(each)))
        fixed = roles or roles_of(equation, max(filter(main_matmul, tops), key=_breadth))
        early = _needed_early(equation, fixed)
        return [(fixed, equation)] if early is None else self._lower(self._early(early, equation), roles)

    def _tally(self, equation: Equation, reducer: Reduce) -> list[tuple[Roles | None, Equation]]:
        """Takes a reducer over a product out of the equation."""
        total = _as_stored(reducer)
        axes = tuple(
            index for index in _in_order(reducer.body, equation) if index in reducer.reach.union(reducer.indices)
        )
        inside = [each for each in topmost(*reducer.children) if main_matmul(each)]
        parts = epilogue_reduction.needed(reducer)
        is_plain = all(each.is_rectangular for each in axes) and all(each.types in _SCRATCH_TYPES for each in parts)
        is_plain &= set(axes) == reducer.reach.union(reducer.indices) and reducer.reach.isdisjoint(reducer.indices)
        if not is_plain or not inside or not inside[0].axes.issuperset(axes):
            return self._lower(self._early(total, equation))
        roles = epilogue_reduction.narrowed_to(
            roles_of(replace(equation, indices=axes, subscripts=axes), inside[0]), reducer
        )
        if set(reducer.indices).isdisjoint(roles.rows + roles.columns):
            return self._lower(self._early(total, equation))
        names = [self._rewriter.fresh_name(f"tile_{each.kind}_{len(self.scratch)}") for each in parts]
        scratch = [(name, _SCRATCH_TYPES[each.types]) for name, each in zip(names, parts, strict=True)]
        first, merged = epilogue_reduction.in_tiles(reducer, roles, scratch, self._when(reducer), equation.span)
        self.scratch += [each.target for each in first]
        rest = self._rewriter.apply((equation,), lambda _: merged, only={reducer})[0]
        by_tile = [pair for each in first for pair in self._lower(each, roles)]
        place, after, jobs = len(self.earlier), self._lower(rest), self._grouped(by_tile)
        if any(_waits_for(job, jobs) for job in self.earlier[place:]):  # the rest needs the merged result early
            self.earlier[place:place] = map(_as_early, jobs)
            return after
        return by_tile + after

    def _when(self, node: Expr) -> Expr:
        return static_part(self._guards.get(node, ()))

    @staticmethod
    def _outermost(nodes: set[Expr]) -> set[Expr]:
        return nodes - {inner for node in nodes for inner in walk(*node.children)}

    def _early(self, node: Expr, user: Equation) -> Equation:
        """The equation, reading the node from scratch."""
        if node not in self.stored:
            _refuse_scores(node, user)
            self.store(node, user)
        return self._rewriter.apply((user,), lambda _: self.stored[node], only={node})[0]

    def store(self, node: Expr, user: Equation) -> None:
        element = node.element if isinstance(node, Cast) else _SCRATCH_TYPES.get(node.types)
        if element is None:
            raise Missed(node, "it needs a value whose type depends on the call to be worked out first")
        origin = self._rewriter.origins.get(node)
        name = self._rewriter.fresh_name(f"{(origin and origin.let_name) or 'early'}_{len(self.scratch)}")
        domain = tuple(index for index in _in_order(node, user) if index in node.reach)
        places = _places_or_miss(node, domain)
        self.scratch.append(Tensor(name, element, tuple(places.values()), "scratch", condition=self._when(node)))
        value = node.value if isinstance(node, Cast) else node
        equation = Equation(self.scratch[-1], tuple(places), value, domain, TRUE, False, (origin or user).span)
        jobs = self.jobs_for((equation if matmuls_in(node) else self._over_all_rows(equation),))
        self.earlier += map(_as_early, jobs)
        self.stored[node] = equation.destination

    def _over_all_rows(self, equation: Equation) -> Equation:
        """On a rectangular domain, a launch of the general schedule has a program for each tile of rows."""
        for segments in filter(None, map(segments_of, equation.indices)):
            if segments.batch in equation.value.axes:
                return over_all_rows(equation, segments, self._rewriter)
            whole: dict[Index, Expr] = {segments.rows: Index(segments.rows.name, ZERO, segments.total)}
            unbatched = replace(
                equation, indices=tuple(each for each in equation.indices if each is not segments.batch)
            )
            return map_equation(unbatched, partial(self._rewriter.substitute, changes=whole))
        return equation


def has_product_as_result(equations: Equations) -> bool:
    """Whether an equation uses a product outside any reducer, where a stream would not have it on the tensor cores."""
    return any(is_matmul(each) and not topmost(*each.children) for each in topmost(*expressions_of(equations)))


def sums_whole_products(equations: Equations) -> bool:
    """Whether each term of a sum has a product with rows and columns of its own, and no values to weigh."""
    for total in (each for each in topmost(*expressions_of(equations)) if each.kind == "sum"):
        for product in filter(is_matmul, topmost(total.body)):
            has_values = not total.axes <= product.axes
            if (
                summand_of(product).is_matmul(total.indices)
                and not product.axes.isdisjoint(total.indices)
                and not has_values
            ):
                return True
    return False


def _breadth(total: Reduce) -> tuple[int, int]:
    """Among equals, the product with the most batch indices has roles that suit the others too."""
    product = main_matmul(total)
    assert product is not None
    return len(total.reach), len(product.roles().batch & total.reach)


def _join(groups: dict[Roles | None, list[Equation]], roles: Roles, equation: Equation) -> Roles:
    """The group for an equation. An earlier one may change its roles to take it in."""
    for other in filter(None, () if roles in groups else list(groups)):
        if (shared := _shared_roles(other, roles, (*groups[other], equation))) is not None:
            groups[shared] = groups.pop(other) + groups.pop(shared, [])
            return shared
    return roles


def _shared_roles(first: Roles, second: Roles, equations: Equations) -> Roles | None:
    """Roles that suit equations which were given those, as a result and a reducer over it may be."""
    if set(second.rows) & set(first.columns):
        second = replace(second, rows=second.columns, columns=second.rows)
    if {*first.batch, *first.rows, *first.columns} != {*second.batch, *second.rows, *second.columns}:
        return None
    found = [node for node in walk(*expressions_of(equations)) if isinstance(node, TileReduce)]
    for roles in (first, second):
        is_alone = all((index,) in (roles.rows, roles.columns) for each in found for index in each.indices)
        keeps_whole_rows = all(each.tiles or each.indices == roles.columns for each in found)
        if found and is_alone and keeps_whole_rows and all(_needed_early(each, roles) is None for each in equations):
            return roles
    return None


def _needed_early(equation: Equation, roles: Roles) -> Expr | None:
    for total in topmost(*equation.expressions):
        products = [total] if isinstance(total, Matmul) else blocks_of(total)
        if not products or not all(map(roles.sides, products)) or _varies_within_tile(total, roles):
            return total
        for product in products:
            if matmuls_in(*product.children):
                return _as_stored(*product.children)
            if inner := topmost(*product.children):
                return inner[0]
        others = (each for each in topmost(*total.children) if each not in products)
        if (other := next(others, None)) is not None:
            return other
    return None


def _as_stored(*roots: Expr) -> Expr:
    """An outermost product, with what is done to it up to a cast, since that takes less scratch."""
    nodes = list(walk(*roots))
    total = [node for node in nodes if main_matmul(node)][-1]
    casts = (node for node in nodes if isinstance(node, Cast) and node.axes == total.axes and total in topmost(node))
    return next(casts, total)


def _refuse_scores(node: Expr, user: Equation) -> None:
    """A product for each pair of positions in a sequence would take scratch that grows as the square of its length."""
    weighs_values = any(
        isinstance(each, Reduce) and each.kind == "sum_of_exp" and each.value is not reducers.UNWEIGHTED
        for each in walk(*user.expressions)
    )
    for product in matmuls_in(node):
        if weighs_values or (product.roles().batch and not has_product_as_result((user,))):
            raise Missed(product, "another reducer needs it whole, for every batch, and so it would have to be stored")


def _varies_within_tile(total: Reduce, roles: Roles) -> bool:
    return any(not index.reach.isdisjoint(roles.rows + roles.columns) for index in total.indices)


def _places_or_miss(node: Expr, domain: tuple[Index, ...]) -> dict[Expr, Expr]:
    ragged = [index for index in domain if not index.is_rectangular]
    if len(ragged) > 1 or (places := scratch_places(domain, points)) is None:
        raise Missed(node, f"it needs a value for each '{ragged[0].name}' first, whose range the host does not know")
    return places


def _in_order(node: Expr, user: Equation) -> list[Index]:
    """As the equation has them, and then those that it sums over."""
    return list(dict.fromkeys((*user.indices, *axes_in_order(node))))


def _as_early(job: Job) -> Job:
    return replace(job, fusion=replace(job.fusion, purpose="early"))


def _waits_for(job: Job, others: list[Job]) -> bool:
    written = {equation.target for other in others for equation in other.fusion.equations}
    loads = loads_in(*job.fusion.expressions)
    return any(load.tensor.role == "scratch" and load.tensor in written for load in loads)


def _updates(job: Job) -> bool:
    return any(equation.target.role == "inout" for equation in job.fusion.equations)
