"""Partitions a kernel into launches: a GEMM for the equations whose matmuls have the same roles, and others around it.

A value that a matmul needs whole, such as a row's statistic, is worked out once by an earlier launch.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul
from kdsl.schedules.contract.epilogue_reduction import TileReduce, narrowed_to, split_by_tiles, topmost
from kdsl.schedules.contract.matmul import Matmul, matmuls_in
from kdsl.schedules.contract.roles import Roles, blocks_of, main_matmul, roles_of
from kdsl.schedules.nest.fusion import fuse_equations, holding
from kdsl.schedules.nest.hazards import is_race_free
from kdsl.schedules.plan import Fusion, Missed, Scratch, is_part
from kdsl.semantics import reducers
from kdsl.semantics.expr import Cast, Expr, Index, Load, Reduce, axes_in_order, loads_in, reducers_in, walk
from kdsl.semantics.guards import Conditions, guards_in, static_part
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, has_layout, scratch_element
from kdsl.transforms.segments import over_all_rows, segments_of
from kdsl.transforms.split_reduction import state_of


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
    """The launches in order. `kept` values go through scratch, and equations with a `TileReduce` get `whole_rows`."""
    partitioner = _Partitioner(rewriter, guards_in(equations), whole_rows)
    for node, user in kept:
        partitioner.store(node, user)
    jobs = partitioner.jobs_for(equations)
    updating = [job for job in jobs if any(each.target.role == "inout" for each in job.fusion.equations)]
    jobs = partitioner.earlier + sorted(jobs, key=lambda job: (_waits_for(job, jobs), job in updating))
    if any(_waits_for(job, jobs[at + 1 :]) for at, job in enumerate(jobs)):
        raise Missed(matmuls_in(*expressions_of(equations))[0], "its reducers cannot be put in an order of launches")
    jobs = _without_repeats(jobs)
    if not is_race_free(tuple(job.fusion for job in jobs), rewriter.prover):
        raise Missed(matmuls_in(*expressions_of(equations))[0], "other tiles read what one tile updates in place")
    return jobs, tuple(map(Scratch, partitioner.scratch.tensors))


def _without_repeats(jobs: list[Job]) -> list[Job]:
    """A GEMM that an early launch runs already does its work there, if it waits for nothing from that one on."""
    kept: list[Job] = []
    for job in jobs:
        twins = (at for at, each in enumerate(kept) if _repeats(job, each) and not _waits_for(job, kept[at:]))
        if (at := next(twins, None)) is None:
            kept.append(job)
        else:
            equations = kept[at].fusion.equations + job.fusion.equations
            kept[at] = replace(kept[at], fusion=replace(kept[at].fusion, equations=equations))
    return kept


def _repeats(job: Job, earlier: Job) -> bool:
    own, others = (set(topmost(*each.fusion.expressions)) for each in (job, earlier))
    updates = any(each.target.role == "inout" for each in job.fusion.equations)
    return job.roles is not None and job.roles == earlier.roles and own == others and not updates


class _Partitioner:
    def __init__(self, rewriter: Rewriter, guards: dict[Expr, Conditions], whole_rows: Roles | None) -> None:
        self._rewriter, self._guards, self._whole_rows = rewriter, guards, whole_rows
        self.earlier: list[Job] = []
        self.stored: dict[Expr, Load] = {}
        self.scratch = Materialiser(rewriter)

    def jobs_for(self, equations: Equations) -> list[Job]:
        return self._grouped(pair for equation in equations for pair in self._lower(equation))

    def _grouped(self, pairs: Iterable[tuple[Roles | None, Equation]]) -> list[Job]:
        groups: dict[Roles | None, list[Equation]] = {}
        for roles, lowered in pairs:
            groups.setdefault(roles and _join(groups, roles, lowered), []).append(lowered)
        general = fuse_equations(tuple(groups.pop(None, ())), self._rewriter)
        return [
            *(Job(Fusion("", tuple(each), r.indices), r) for r, each in groups.items() if r),
            *(Job(holding(fusion, is_part, self._rewriter)) for fusion in general),
        ]

    def _lower(self, equation: Equation, roles: Roles | None = None) -> list[tuple[Roles | None, Equation]]:
        """Leaves equations with no matmuls, or with no reducers but matmuls of the same roles."""
        # A value that was stored after one inside it is known only once that one is read from scratch.
        while known := self.stored.keys() & set(walk(*equation.expressions)):
            outermost = known.difference(*(walk(*node.children) for node in known))
            (equation,) = self._rewriter.replace((equation,), {node: self.stored[node] for node in outermost})
        if not matmuls_in(*equation.expressions) and roles is None:
            return [(None, equation)]
        if matmuls_in(*equation.indices):
            raise Missed(matmuls_in(*equation.indices)[0], "a range depends on it")
        tops = topmost(*equation.expressions)
        if roles is None and any(isinstance(node, TileReduce) for node in walk(*equation.expressions)):
            roles = self._whole_rows
        if roles is None and not any(map(main_matmul, tops)):
            return self._reduce_in_epilogue(equation, next(each for each in tops if matmuls_in(each)))
        fixed = roles or roles_of(equation, max(filter(main_matmul, tops), key=_breadth))
        early = _needed_early(equation, fixed)
        return [(fixed, equation)] if early is None else self._lower(self._early(early, equation), roles)

    def _reduce_in_epilogue(self, equation: Equation, reducer: Reduce) -> list[tuple[Roles | None, Equation]]:
        """Takes a reducer over a matmul out of the equation. Where tiles cannot share it, the matmul is stored."""
        if (roles := _epilogue_roles(equation, reducer)) is None:
            return self._lower(self._early(_as_stored(reducer), equation))
        count, when = len(self.scratch.stores), static_part(self._guards.get(reducer, ()))
        merge = split_by_tiles(reducer, roles, self.scratch, equation.span, when)
        by_tile = [pair for each in [*self.scratch.stores.values()][count:] for pair in self._lower(each, roles)]
        (rest,) = self._rewriter.replace((equation,), {reducer: merge})
        place, after, jobs = len(self.earlier), self._lower(rest), self._grouped(by_tile)
        if any(_waits_for(job, jobs) for job in self.earlier[place:]):  # the rest needs the merged result early
            self.earlier[place:place] = map(_as_early, jobs)
            return after
        return by_tile + after

    def _early(self, node: Expr, user: Equation) -> Equation:
        """The equation, reading the node from scratch."""
        if node not in self.stored:
            _refuse_scores(node, user)
            self.store(node, user)
        return self._rewriter.replace((user,), {node: self.stored[node]})[0]

    def store(self, node: Expr, user: Equation) -> None:
        if scratch_element(node) is None:
            raise Missed(node, "it needs a value whose type depends on the call to be worked out first")
        domain = tuple(index for index in _in_order(node, user) if index in node.reach)
        ragged = [index.name for index in domain if not index.is_rectangular]
        if len(ragged) > 1 or not has_layout(domain):
            raise Missed(node, f"it needs a value for each '{ragged[0]}' first, whose range the host does not know")
        name = self._rewriter.let_name(node) or "early"
        equation = self.scratch.store(node, name, domain, user.span, static_part(self._guards.get(node, ())))
        destination, segments = equation.destination, next(filter(None, map(segments_of, equation.indices)), None)
        if segments and not matmuls_in(node):  # the general schedule then has a program for each tile of rows
            if segments.batch in equation.value.axes:
                equation = over_all_rows(equation, segments, self._rewriter)
            else:
                equation = self._rewriter.rebind(segments.unbatched(equation), {segments.rows: segments.all_rows})
        jobs = self.jobs_for((equation,))
        self.earlier += map(_as_early, jobs)
        self.stored[node] = destination


def _epilogue_roles(equation: Equation, reducer: Reduce) -> Roles | None:
    """The roles with which each tile of a matmul can leave its own result of the reducer, if there are such."""
    domain = reducer.reach.union(reducer.indices)
    axes = tuple(index for index in _in_order(reducer.body, equation) if index in domain)
    matmul = next(filter(main_matmul, topmost(*reducer.children)), None)
    is_plain = all(each.is_rectangular for each in axes) and all(map(scratch_element, state_of(reducer)))
    is_plain &= set(axes) == domain and reducer.reach.isdisjoint(reducer.indices)
    if not is_plain or matmul is None or not matmul.axes >= domain:
        return None
    roles = narrowed_to(roles_of(replace(equation, indices=axes, subscripts=axes), matmul), reducer)
    return None if set(reducer.indices).isdisjoint(roles.rows + roles.columns) else roles


def matmul_results(equations: Equations) -> list[Reduce]:
    """The matmuls that are outside any reducer, and have none inside."""
    return [each for each in topmost(*expressions_of(equations)) if is_matmul(each) and not topmost(*each.children)]


def _breadth(total: Reduce) -> tuple[int, int]:
    """The rank of a matmul for giving roles. Among equals, the one with most batch indices suits the others too."""
    matmul = main_matmul(total)
    assert matmul is not None
    return len(total.reach), len(total.reach.intersection(*matmul.free))


def _join(groups: dict[Roles | None, list[Equation]], roles: Roles, equation: Equation) -> Roles:
    """The group for an equation. An earlier one may change its roles to take it in."""
    for other in filter(None, () if roles in groups else list(groups)):
        if (shared := _shared_roles(other, roles, (*groups[other], equation))) is not None:
            groups[shared] = groups.pop(other) + groups.pop(shared, [])
            return shared
    return roles


def _shared_roles(first: Roles, second: Roles, equations: Equations) -> Roles | None:
    """Roles under which two groups can share a launch, as a matmul's result and a reducer over it may."""
    if set(second.rows) & set(first.columns):
        second = replace(second, rows=second.columns, columns=second.rows)
    if set(first.indices) != set(second.indices):
        return None
    found = [node for node in walk(*expressions_of(equations)) if isinstance(node, TileReduce)]
    for roles in (first, second):
        is_alone = all((index,) in (roles.rows, roles.columns) for each in found for index in each.indices)
        keeps_whole_rows = all(each.tiles or each.indices == roles.columns for each in found)
        if found and is_alone and keeps_whole_rows and all(_needed_early(each, roles) is None for each in equations):
            return roles
    return None


def _needed_early(equation: Equation, roles: Roles) -> Expr | None:
    """A value that a GEMM with these roles cannot compute, so that an earlier launch must."""
    for total in topmost(*equation.expressions):
        matmuls = [total] if isinstance(total, Matmul) else blocks_of(total)
        varies_within_tile = any(not index.reach.isdisjoint(roles.rows + roles.columns) for index in total.indices)
        if not matmuls or not all(map(roles.sides, matmuls)) or varies_within_tile:
            return total
        for matmul in matmuls:
            if matmuls_in(*matmul.children):
                return _as_stored(*matmul.children)
            if inner := topmost(*matmul.children):
                return inner[0]
        if others := [each for each in topmost(*total.children) if each not in matmuls]:
            return others[0]
    return None


def _as_stored(*roots: Expr) -> Expr:
    """An outermost matmul, with what is done to it up to a cast, since that takes less scratch."""
    nodes = list(walk(*roots))
    total = [node for node in nodes if main_matmul(node)][-1]
    casts = (node for node in nodes if isinstance(node, Cast) and node.axes == total.axes and total in topmost(node))
    return next(casts, total)


def _refuse_scores(node: Expr, user: Equation) -> None:
    """Refuses to store attention's scores, whose scratch would grow as the square of the sequence's length."""
    softmaxes = (each for each in reducers_in(*user.expressions) if each.kind == "sum_of_exp")
    weighs_values = any(each.value is not reducers.UNWEIGHTED for each in softmaxes)
    for matmul in matmuls_in(node):
        is_batched = frozenset.intersection(*matmul.free)
        if weighs_values or (is_batched and not matmul_results((user,))):
            raise Missed(matmul, "another reducer needs it whole, for every batch, and so it would have to be stored")


def _in_order(node: Expr, user: Equation) -> list[Index]:
    """The equation's indices, and then the node's others."""
    return list(dict.fromkeys((*user.indices, *axes_in_order(node))))


def _as_early(job: Job) -> Job:
    return replace(job, fusion=replace(job.fusion, purpose="early"))


def _waits_for(job: Job, others: list[Job]) -> bool:
    written = {equation.target for other in others for equation in other.fusion.equations}
    loads = loads_in(*job.fusion.expressions)
    return any(load.tensor.role == "scratch" and load.tensor in written for load in loads)
