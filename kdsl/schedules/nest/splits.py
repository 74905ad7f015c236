"""Reducers that several programs share: launches for their partial results, and the merges of those."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import replace

from kdsl.schedules.nest.fusion import fuse_equations, strided_by, unsplit_reducers
from kdsl.schedules.nest.rounds import distributed
from kdsl.schedules.nest.taps import sums_windows
from kdsl.schedules.plan import Fusion, Scratch, Strided, is_part, knob_for, part_of
from kdsl.semantics.expr import Expr, Index, Reduce, axes_in_order, loads_in, rewrite, walk
from kdsl.semantics.kernel import Equation
from kdsl.transforms.flattening import indices_in_order
from kdsl.transforms.online import to_one_pass
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser
from kdsl.transforms.split_reduction import split_reducer

_MOST_SPLIT_ROUNDS = 6
_Work = tuple[frozenset[str], set[frozenset[str]]]  # the indices of some reducers, and the axes of each


class Partials:
    """The scratch of one variant's splits: the results of parts, and the totals that have a launch of their own."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.parts, self.totals = Materialiser(rewriter), Materialiser(rewriter)
        self._served: dict[str, list[_Work]] = {}  # by an index's name, what each of its knobs splits

    def parts_of(self, reducer: Reduce, beside: Collection[Reduce]) -> dict[Index, Index]:
        """Those of one round share their parts if they share their indices. Other work needs another number of them."""
        names = _names(reducer.indices)
        work = names, {_names(each.axes) for each in beside if _names(each.indices) == names}
        found = {}
        for index in split_indices(reducer):
            served = self._served.setdefault(index.name, [])
            if work not in served:
                served.append(work)
            suffix = served.index(work) + 1 if served.index(work) else ""
            found[index] = replace(part_of(index), hi=knob_for("split", f"{index.name}{suffix}"))
        return found

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return tuple(map(Scratch, self.parts.tensors + self.totals.tensors))


def _names(indices: Iterable[Index]) -> frozenset[str]:
    return frozenset(each.name for each in indices)


def in_rounds(equations: Equations, stored: Partials, rewriter: Rewriter, grouped: bool = False) -> list[Fusion]:
    """Each round of reducers that need only earlier rounds is a launch, and the equations are then a map."""
    equations = rewriter.apply(equations, lambda node: to_one_pass(distributed(node, rewriter.prover), rewriter.prover))
    partials, totals = stored.parts, stored.totals
    fusions: list[Fusion] = []
    has_others = not all(map(_is_convolution, unsplit_reducers(equations)))
    for _ in range(_MOST_SPLIT_ROUNDS):
        waiting = [each for each in unsplit_reducers(equations) if can_split(each)]
        waiting = [each for each in waiting if not (has_others and _is_convolution(each))]
        ready = {each for each in waiting if not any(inner in waiting for inner in walk(*each.children))}
        if not ready:
            break
        earlier_partials, earlier_totals = len(partials.stores), len(totals.stores)
        maps = [each for each in equations if not unsplit_reducers((each,)) and each.target.role == "output"]
        has_rounds = bool(fusions) or len(ready) < len(waiting)
        equations = with_merges(ready, equations, stored, rewriter, grouped, has_rounds)
        for fusion in fuse_equations(tuple(partials.stores.values())[earlier_partials:], rewriter):
            along = tuple(each for each in maps if each in equations and _reads_alike(each, fusion))
            equations = tuple(each for each in equations if each not in along)
            fusions.append(_with_maps(replace(fusion, purpose="partials"), along, rewriter))
        fresh = tuple(totals.stores.values())[earlier_totals:]
        fusions += [replace(fusion, purpose="merge") for fusion in fuse_equations(fresh, rewriter, fuse=False)]
    return fusions + final_fusions(equations, rewriter)


def _is_convolution(reducer: Reduce) -> bool:
    """It has results enough for all the programs, where its weights' gradient has not."""
    return sums_windows(reducer) and len(reducer.axes) > len(reducer.indices)


def _whole(index: Index) -> Index:
    return Index(index.name, index.lo, index.hi, index.tag)


def _reads_alike(equation: Equation, partials: Fusion) -> bool:
    """Whether a map has the points of a pass, and reads a tensor that the pass does, as a gradient and its sums do."""
    own, passed = set(map(_whole, equation.indices)), {_whole(each) for each in partials.indices if not is_part(each)}
    read = {each.tensor for each in loads_in(equation.value) if each.axes.issuperset(equation.indices)}
    is_one_loop = len({each.indices for each in partials.reducers if not any(map(is_part, each.indices))}) == 1
    return own == passed and is_one_loop and any(each.tensor in read for each in partials.loads)


def _with_maps(partials: Fusion, maps: Equations, rewriter: Rewriter) -> Fusion:
    split = {_whole(each): each for each in partials.indices if isinstance(each, Strided)}
    loops = next((each.indices for each in partials.reducers if not any(map(is_part, each.indices))), ())

    def moved(equation: Equation) -> Equation:
        own = {each: split[_whole(each)] for each in equation.indices if _whole(each) in split}
        equation = rewriter.rebind(equation, own)
        nested = (each for each in loops if each in equation.indices)  # in another order they would not be shared
        indices = [next(nested) if each in loops else each for each in equation.indices]
        return replace(equation, indices=(*axes_in_order(*(each.part for each in own.values())), *indices))

    return replace(partials, equations=(*partials.equations, *map(moved, maps)))


def can_split(reducer: Reduce) -> bool:
    """Its partial results need a rectangular buffer of one type."""
    typed = all(len(each.types) == 1 for each in (reducer, reducer.body))
    is_rectangular = all(index.is_rectangular for index in reducer.reach)
    return reducer.HAS_MERGE and typed and is_rectangular and reducer.reach.isdisjoint(reducer.indices)


def split_indices(reducer: Reduce) -> tuple[Index, ...]:
    independent = [index for index in reducer.indices if index.reach.isdisjoint(set(reducer.indices) - {index})]
    outermost = tuple({index.name: index for index in independent}.values())
    return outermost[:3]  # a batch and its heads or channels may be few


def may_group(equations: Equations) -> bool:
    reducers = list(filter(can_split, unsplit_reducers(equations)))
    return any(_left_to_merge(each, reducers) for each in reducers)


def _left_to_merge(reducer: Reduce, others: Collection[Reduce]) -> tuple[Index, ...]:
    """The indices along which it had better keep partial results apart.

    Those are the ones that other reducers of the same points lack, so that all share a pass. Or else it is the last in
    memory, if that counts the members of a group, so that a pass loads whole rows.
    """
    if len(reducer.indices) < 2 or not all(index.is_rectangular for index in reducer.indices):
        return ()
    alike = (each for each in others if each.axes.union(each.indices) == reducer.axes.union(reducer.indices))
    common = set(reducer.indices).intersection(*(each.indices for each in alike))
    if common and len(common) < len(reducer.indices):
        return tuple(index for index in reducer.indices if index not in common)
    for load in (each for each in loads_in(reducer.body) if each.reach.issuperset(reducer.indices)):
        match indices_in_order(load):
            case [*_, group, member] if group in reducer.axes and member in reducer.indices:
                return (member,)
    return ()


def with_merges(
    reducers: set[Reduce],
    equations: Equations,
    stored: Partials,
    rewriter: Rewriter,
    grouped: bool = False,
    has_rounds: bool = False,
    stores_totals: bool = True,
) -> Equations:
    """The equations with a merge in place of each of these reducers, or with a load of its total."""
    has_variance = any(each.kind == "deviations" for each in reducers)

    def in_a_part(reducer: Reduce) -> Reduce:
        later = _left_to_merge(reducer, reducers) if grouped else ()
        return replace(reducer, indices=tuple(index for index in reducer.indices if index not in later))

    def merge(reducer: Reduce) -> Expr:
        span, own = equations[0].span, in_a_part(reducer)
        later = tuple(index for index in reducer.indices if index not in own.indices)
        parts = stored.parts_of(own, list(map(in_a_part, reducers)))
        changes = strided_by(parts)

        def partial(state: Reduce) -> tuple[Expr, tuple[Index, ...]]:
            return rewriter.moved(state, rewriter.rebind(state, changes)), axes_in_order(state)

        merged: Expr = split_reducer(own, tuple(parts.values()), partial, stored.parts, span)
        if later:
            merged = rewrite(merged, lambda _, new: _also_over(later, new))
        # Beside the tiles that use it, Triton would give each thread all of a merge that has several steps or indices.
        is_large = later or has_variance or (has_rounds and len(reducer.indices) > 1)
        if not stores_totals or not (is_large or _is_spread_down_columns(reducer, equations)):
            return merged
        name = rewriter.let_name(reducer) or "total"
        return stored.totals.store(merged, name, axes_in_order(reducer), span).destination

    return rewriter.apply_to(reducers, equations, merge)


def _also_over(indices: tuple[Index, ...], node: Expr) -> Expr:
    return replace(node, indices=(*node.indices, *indices)) if isinstance(node, Reduce) else node


def _is_spread_down_columns(reducer: Reduce, equations: Equations) -> bool:
    """Whether tiles would each need many of its results, as in a batch norm, and so would repeat much of a merge."""
    users = (each for each in equations if reducer in walk(*each.expressions))
    return any(reducer.reach < set(each.indices) for each in users) and _runs_down_columns(reducer)


def _runs_down_columns(reducer: Reduce) -> bool:
    """Whether one of its indices comes before one of its axes in memory."""
    loads = (each for each in loads_in(reducer.body) if each.reach.issuperset(reducer.indices))
    pairs = (pair for load in loads for pair in itertools.combinations(load.subscripts, 2))
    return any(outer.axes.intersection(reducer.indices) and inner.axes & reducer.axes for outer, inner in pairs)


def final_fusions(equations: Equations, rewriter: Rewriter) -> list[Fusion]:
    """The launches after the partial results. One that does little but merge them gets no knobs of its own."""
    fusions = fuse_equations(equations, rewriter, fuse=False)

    def only_merges(fusion: Fusion) -> bool:
        split = {index.name.removesuffix("_parts") for index in fusion.indices if is_part(index)}
        others = [index for index in fusion.indices if not is_part(index)]
        return bool(split) and all(index in fusion.grid and index.name not in split for index in others)

    return [replace(fusion, purpose="merge") if only_merges(fusion) else fusion for fusion in fusions]
