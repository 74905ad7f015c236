"""Groups equations into launches, and picks the indices that programs divide among themselves."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from kdsl.schedules.nest.hazards import conflicts, reads_scratch
from kdsl.schedules.nest.selection import shared_reach, suited
from kdsl.schedules.plan import Fusion, Strided, is_part, part_of, strided
from kdsl.semantics.expr import Expr, Index, Reduce, loads_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms import online
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.selection import Nth, to_nth


def outermost_reducers(*roots: Expr) -> list[Reduce]:
    """The reducers that do not depend on a reducer around them, inner ones first."""
    found: dict[Reduce, None] = {}

    @functools.cache
    def visit(node: Expr, bound: frozenset[Index]) -> None:
        inside = bound.union(node.indices) if isinstance(node, Reduce) else bound
        for child in () if isinstance(node, Index) or node.is_static else node.children:
            visit(child, inside & child.reach)
        if isinstance(node, Reduce) and not bound:
            found[node] = None

    for root in roots:
        visit(root, frozenset())
    return list(found)


def unsplit_reducers(equations: Equations) -> list[Reduce]:
    """The outermost reducers, but for those that merge partial results."""
    return [each for each in outermost_reducers(*expressions_of(equations)) if not all(map(is_part, each.indices))]


def natural_grid(equation: Equation) -> set[Index]:
    """The indices that can be divided among programs without repeating a reduction."""
    free = {index for index in equation.indices if index.is_rectangular}
    found = unsplit_reducers((equation,))
    if not found:
        return free
    used = free & frozenset().union(*map(shared_reach, found))
    used -= {index for a, b in itertools.permutations(found, 2) if _covers_groups(a, b) for index in b.reach - a.reach}
    reduced = {index for each in found for index in each.indices}
    # Rows and columns are both reduced: one of the two has to be repeated.
    rows = used - reduced or free & max(map(shared_reach, found), key=len)
    return rows.union(filter(is_part, free))


def _covers_groups(row: Reduce, group: Reduce) -> bool:
    """Whether one reads a whole row of a tensor that the other reads in groups, so a program had best take them all."""
    if not row.reach or not row.reach < group.reach or row.indices == group.indices:
        return False
    first, second = ({load.tensor for load in loads_in(each.body) if load.reach > each.reach} for each in (row, group))
    return not first.isdisjoint(second)


def fuse_equations(
    equations: Equations, rewriter: Rewriter, fuse: bool = True, splits_segments: bool = True
) -> list[Fusion]:
    """With `fuse`, equations that share any index of their grids share a launch; without, they must share all."""
    groups: list[tuple[list[Equation], set[Index]]] = []
    for equation in sorted(equations, key=lambda each: (reads_scratch(each, equations), each.target.role == "inout")):
        own = natural_grid(equation)
        ready = max((at + 1 for at, (members, _) in enumerate(groups) if reads_scratch(equation, members)), default=0)
        for members, grid in groups[ready:]:
            # A part picks the tiles of a loop, so it cannot leave the grid.
            fusible = fuse and own & grid and not any(map(is_part, own ^ grid))
            if any(map(is_part, own)):  # the splits fill the GPU only with the rows of one grid or the other
                fusible = fusible and (own < grid or grid < own)
            if own == grid or fusible:
                members.append(equation)
                grid &= own
                break
        else:
            groups.append(([equation], own))
    fusions = []
    for members, grid in groups:
        found = conflicts(tuple(members), tuple(members), rewriter.prover)
        divisible = set.intersection(*(set(each.indices) for each in members), *(set(shared) for _, shared in found))
        fusion = Fusion("", tuple(members), tuple(index for index in members[0].indices if index in grid & divisible))
        ragged = next((index for index in members[0].indices if not index.is_rectangular), None)
        if splits_segments and ragged and ragged in divisible:
            fusion = split_over_programs(fusion, {ragged: part_of(ragged)}, rewriter)
        fusions.append(fusion)
    return fusions


def strided_by(parts_of: Mapping[Index, Index]) -> dict[Index, Strided]:
    return {index: replace(strided(index), part=part) for index, part in parts_of.items()}


def split_over_programs(fusion: Fusion, parts_of: Mapping[Index, Index], rewriter: Rewriter) -> Fusion:
    """Several programs take the tiles of each of these loops in turn."""
    parts = tuple(parts_of.values())
    equations = (rewriter.rebind(each, strided_by(parts_of)) for each in fusion.equations)
    split = tuple(replace(each, indices=parts + each.indices) for each in equations)
    return replace(fusion, equations=split, grid=fusion.grid + parts)


def holding(fusion: Fusion, wanted: Callable[[Index], bool], rewriter: Rewriter) -> Fusion:
    """Holds the wanted indices in registers where it can, and gives each reducer the form that then suits it."""
    held = frozenset(i for i in fusion.indices if i.is_rectangular and i not in fusion.grid and wanted(i))

    def suit(node: Expr) -> Expr:
        is_held = isinstance(node, Reduce) and held.issuperset(node.indices)
        if isinstance(node, Nth):
            return suited(node, is_held)
        return online.to_two_passes(node) if is_held else online.to_one_pass(node, rewriter.prover)

    return replace(fusion, equations=rewriter.apply(to_nth(fusion.equations, rewriter), suit), held=held)
