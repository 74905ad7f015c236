"""One name for indices that run along the same dimension, so that their loads, reducers and loops are shared."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, scores_in
from kdsl.semantics.expr import Expr, Index, Reduce, Scalar, loads_in, reducers_in, substitute, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.canonical.arithmetic import share_equal_values
from kdsl.transforms.canonical.binders import Binder, captures, tag_namesakes
from kdsl.transforms.rewriter import Equations, Rewriter

_ANY_INDEX = Scalar("any index")


def unify_indices(equations: Equations, rewriter: Rewriter) -> Equations:
    """`x[n] - max(k: x[k])` as `x[n] - max(n: x[n])`. A part of a row keeps its range, and takes the row's name."""
    equations = share_equal_values(equations, rewriter)
    for _ in range(sum(isinstance(node, Index) for node in walk(*expressions_of(equations)))):
        binders: list[Binder] = [*equations, *reversed(reducers_in(*expressions_of(equations)))]
        for old, other in _alike(equations, binders):
            new = replace(old, name=other.name, tag=other.tag)
            if new is not old and all(_can_rename(old, each, binders) for each in (other, new)):
                equations = tag_namesakes(rewriter.replace(equations, {old: new}), rewriter)
                equations = share_equal_values(equations, rewriter)
                break
        else:
            break
    return equations


def _alike(equations: Equations, binders: list[Binder]) -> Iterator[tuple[Index, Index]]:
    """Pairs of an index and one whose name it may take, those of the outermost names first."""
    indices = dict.fromkeys(index for binder in binders for index in binder.indices)
    of_equations = {index for equation in equations for index in equation.indices}

    def is_part(part: Index, row: Index) -> bool:
        return row in of_equations and row.is_rectangular and not part.is_rectangular and part not in of_equations

    pairs = [(a, b) for a, b in itertools.combinations(indices, 2) if a.children == b.children or is_part(b, a)]
    if not pairs:
        return
    accesses = loads_in(*expressions_of(equations), *(each.destination for each in equations))
    places: dict[Index, set[object]] = {index: set() for pair in pairs for index in pair}
    for load in accesses:
        for at, subscript in enumerate(load.subscripts):
            for index in subscript.axes.intersection(places):
                places[index].add((load.tensor, at, substitute(subscript, {index: _ANY_INDEX})))
    of_dots = _summed_by_dots([each for each in binders if isinstance(each, Reduce)])
    for outer, inner in pairs:
        is_row_and_depth = outer in of_equations and inner in of_dots  # they have tiles of different sizes
        if not is_row_and_depth and not places[outer].isdisjoint(places[inner]):
            yield inner, outer
            if outer.children == inner.children:
                yield outer, inner


def _summed_by_dots(reducers: list[Reduce]) -> set[Expr]:
    dots = list(filter(is_matmul, reducers))
    for outer in reducers:
        scores = scores_in(outer)
        dots += [outer, *scores] if any(len(each.axes) > 1 for each in scores) else []
    return {index for each in dots for index in each.indices}


def _can_rename(old: Index, new: Index, binders: list[Binder]) -> bool:
    """Whether no value has both, and so depends on their difference."""
    for binder in (each for each in binders if old in each.indices):
        if new in binder.indices or (isinstance(binder, Reduce) and new in binder.reach) or captures(binder, old, new):
            return False
    return True
