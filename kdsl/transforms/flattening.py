"""Runs one index through dimensions that lie together in memory, so that short or odd rows make one long one."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Expr, Index, Load, Reduce, loads_in, reducers_in, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.reducers import count_of
from kdsl.transforms.rewriter import Equations, Rewriter

Run = tuple[Index, ...]  # outermost first


class Flat(Index):
    """As a whole subscript it runs past the end of its dimension, into those before it, whose subscripts are 0."""


def runs_in(equations: Equations) -> list[Run]:
    """The indices that are neighbours in all the largest accesses, and the last of one, and that go together."""
    accesses, written = accesses_of(equations), {each.target for each in equations}
    largest = [each for each in accesses if each.tensor in written or not any(each.axes < o.axes for o in accesses)]
    lead = max(reversed(largest), key=lambda each: len(each.axes))
    runs: list[Run] = []
    for pair in itertools.pairwise(indices_in_order(lead)):
        if _go_together(pair, equations) and not _gathers(pair, largest):
            runs.append((*runs.pop(), pair[1]) if runs and runs[-1][-1] is pair[0] else pair)
    last = (run for run in runs if any(run[-1] in each.axes for access in largest for each in access.subscripts[-1:]))
    sharers = set() if reducers_in(*expressions_of(equations)) else set(lead.axes)
    return list(filter(None, (next(_cheap_ends(run, accesses, sharers), ()) for run in last)))


def _go_together(pair: Run, equations: Equations) -> bool:
    """Whether each equation and reducer has both or neither, in the same way, and no range depends on them."""
    nodes = list(walk(*expressions_of(equations)))
    spans: list[Collection[Index]] = [each.indices for each in equations]
    spans += [span for each in nodes if isinstance(each, Reduce) for span in (each.indices, each.axes)]
    bounded = (each for each in nodes if isinstance(each, Index) and each not in pair)
    if any(not each.reach.isdisjoint(pair) for each in bounded):
        return False
    return all((pair[0] in each) == (pair[1] in each) for each in spans)


def _gathers(run: Run, accesses: Sequence[Load]) -> list[Load]:
    """Those that would have to take a flat index apart."""
    return [each for each in accesses if not each.axes.isdisjoint(run) and place_of(run, each) is None]


def _cheap_ends(run: Run, accesses: Sequence[Load], sharers: set[Index]) -> Iterator[Run]:
    """A gather is cheap if a tile's rows share it."""
    for end in (run[start:] for start in range(len(run) - 1)):
        used = frozenset().union(*(each.axes for each in _gathers(end, accesses)))
        if not used or sharers - used - set(end):
            yield end


def accesses_of(equations: Equations) -> list[Load]:
    return [*loads_in(*expressions_of(equations)), *(each.destination for each in equations)]


def indices_along(access: Load, dimension: int) -> Run:
    """Those that cover the dimension whole and in order: one index, or a group and its member as in `g * Z + i`."""
    subscript, size = access.subscripts[dimension], access.tensor.shape[dimension]
    if isinstance(subscript, Flat):
        return (subscript,)
    if len(subscript.axes) > 2 or not all(type(each) is Index and each.lo is ZERO for each in subscript.axes):
        return ()
    for order in itertools.permutations(subscript.axes):
        place = build.total(index * length_of(order[at + 1 :]) for at, index in enumerate(order))
        if polynomial(place) == polynomial(subscript) and polynomial(length_of(order)) == polynomial(size):
            return order
    return ()


def indices_in_order(access: Load) -> list[Index]:
    return [index for at in range(len(access.subscripts)) for index in indices_along(access, at)]


def length_of(run: Run) -> Expr:
    return build.product(each.hi for each in run)


def place_of(run: Run, access: Load) -> list[int] | None:
    """The dimensions that the run's indices cover whole, in order, if the access has them nowhere else."""
    subscripts = access.subscripts
    own = [at for at, each in enumerate(subscripts) if not each.axes.isdisjoint(run)]
    covers = [indices_along(access, at) for at in own]
    if not all(covers) or tuple(itertools.chain(*covers)) != run:
        return None
    return own if all(at in own or subscripts[at] is ZERO for at in range(own[0], own[-1])) else None


def flattened(equations: Equations, run: Run, rewriter: Rewriter) -> Equations:
    """It is right only for tensors in which the run's dimensions are contiguous."""
    flat = Flat("_".join(each.name for each in run), ZERO, length_of(run))
    digits: dict[Index, Expr] = {}
    for at, index in enumerate(run):
        quotient = flat // length_of(run[at + 1 :])
        digits[index] = quotient % index.hi if at else quotient

    def joined(indices: Run) -> Run:
        return (*(each for each in indices if each not in run), flat) if run[0] in indices else indices

    def direct(node: Expr) -> Expr:
        if isinstance(node, Reduce):
            return replace(node, indices=joined(node.indices))
        if not isinstance(node, Load) or (place := place_of(run, node)) is None:
            return node
        own = dict.fromkeys(place, ZERO) | {place[-1]: flat}
        return replace(node, subscripts=tuple(own.get(at, each) for at, each in enumerate(node.subscripts)))

    def rebound(equation: Equation) -> Equation:
        moved = replace(equation, subscripts=direct(equation.destination).children, indices=joined(equation.indices))
        return rewriter.rebind(moved, digits)

    # A variance is known by its divisor, which has to be its reducer's count as that is now written.
    counts: dict[Expr, Expr] = {}
    for reducer in reducers_in(*expressions_of(equations)):
        old, new = (
            count_of(each, rewriter.prover) for each in (reducer, replace(reducer, indices=joined(reducer.indices)))
        )
        if old.is_static and old is not new:
            counts[old] = build.as_float(new)
            counts[build.op("maximum", old, ONE)] = build.as_float(build.op("maximum", new, ONE))
    return tuple(map(rebound, rewriter.rewrite(equations, lambda old, new: counts.get(old) or direct(new))))
