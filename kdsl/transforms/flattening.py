"""Runs one index through dimensions that lie together in memory, so that short or odd rows make one long one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Expr, Index, Load, loads_in, reducers_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

Run = tuple[Index, ...]  # outermost first


class Flat(Index):
    """As a whole subscript it runs past the end of its dimension, into those before it, whose subscripts are 0."""


def runs_in(equations: Equations) -> list[Run]:
    """Of a map: the indices that are adjacent dimensions in all its largest accesses, and the last of one."""
    indices = set(equations[0].indices)
    if reducers_in(*expressions_of(equations)) or any(set(each.indices) != indices for each in equations):
        return []
    accesses = accesses_of(equations)
    written = {each.target for each in equations}
    largest = [each for each in accesses if each.axes >= indices or each.tensor in written]
    runs: list[Run] = []
    for outer, inner in itertools.pairwise(equations[0].subscripts):
        if all(place_of((outer, inner), each) is not None for each in largest):
            assert isinstance(outer, Index) and isinstance(inner, Index)
            runs.append((*runs.pop(), inner) if runs and runs[-1][-1] is outer else (outer, inner))
    last = (run for run in runs if any(each.subscripts[-1] is run[-1] for each in largest))
    return list(filter(None, (next(_cheap_ends(run, accesses, indices), ()) for run in last)))


def _cheap_ends(run: Run, accesses: Sequence[Load], indices: set[Index]) -> Iterator[Run]:
    """An access that has only a part of a run becomes a gather, which is cheap if a tile's rows share it."""
    for end in (run[start:] for start in range(len(run) - 1)):
        gathers = (each for each in accesses if not each.axes.isdisjoint(end) and place_of(end, each) is None)
        if not (used := frozenset().union(*(each.axes for each in gathers))) or indices - used - set(end):
            yield end


def accesses_of(equations: Equations) -> list[Load]:
    return [*loads_in(*expressions_of(equations)), *(each.destination for each in equations)]


def place_of(run: Sequence[Expr], access: Load) -> int | None:
    """The first of the dimensions that the run's indices cover whole, in order, if the access has them nowhere else."""
    subscripts, shape = access.subscripts, access.tensor.shape
    if run[0] not in subscripts or not all(isinstance(each, Index) and each.lo is ZERO for each in run):
        return None
    at = subscripts.index(run[0])
    is_whole = subscripts[at : at + len(run)] == tuple(run) and all(
        isinstance(index, Index) and index.hi is size for index, size in zip(run, shape[at:], strict=False)
    )
    others = (*subscripts[:at], *subscripts[at + len(run) :])
    return at if is_whole and all(each.axes.isdisjoint(run) for each in others) else None


def flattened(equations: Equations, run: Run, rewriter: Rewriter) -> Equations:
    """It is right only for tensors in which the run's dimensions are contiguous."""
    flat = Flat("_".join(each.name for each in run), ZERO, build.product(each.hi for each in run))
    digits: dict[Index, Expr] = {}
    for at, index in enumerate(run):
        quotient = flat // build.product(each.hi for each in run[at + 1 :])
        digits[index] = quotient % index.hi if at else quotient

    def direct(node: Expr) -> Expr:
        if not isinstance(node, Load) or (at := place_of(run, node)) is None:
            return node
        own = (*[ZERO] * (len(run) - 1), flat)
        return replace(node, subscripts=(*node.subscripts[:at], *own, *node.subscripts[at + len(run) :]))

    def rebound(equation: Equation) -> Equation:
        indices = (*(each for each in equation.indices if each not in run), flat)
        return rewriter.rebind(
            replace(equation, subscripts=direct(equation.destination).children, indices=indices), digits
        )

    return tuple(map(rebound, rewriter.apply(equations, direct)))
