"""The variants of the map and reduce schedules: ways to arrange one set of equations into fusions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.subscripts import every_element
from kdsl.schedules.nest.alignment import is_contiguous
from kdsl.schedules.nest.blocking import blocked
from kdsl.schedules.nest.fusion import fuse_equations, holding, natural_grid, split_over_programs, unsplit_reducers
from kdsl.schedules.nest.hazards import conflicts, is_race_free
from kdsl.schedules.nest.taps import taps_of
from kdsl.schedules.nest.tokens import over_tokens
from kdsl.schedules.plan import Fusion, Scratch, is_part, part_of, strided
from kdsl.semantics import build
from kdsl.semantics.expr import (
    TRUE,
    Expr,
    Index,
    Load,
    Reduce,
    Selection,
    Tensor,
    axes_in_order,
    loads_in,
    reducers_in,
    walk,
)
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.flattening import Run, accesses_of, flattened, runs_in
from kdsl.transforms.online import to_one_pass
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, scratch_like
from kdsl.transforms.simplify import to_whole_rows
from kdsl.transforms.split_reduction import split_reducer

_MOST_SPLIT_ROUNDS = 4
_MOST_SPLIT_INDICES = 2


@dataclass(frozen=True)
class Arrangement:
    name: str
    summary: str
    fusions: tuple[Fusion, ...]
    scratch: tuple[Scratch, ...] = ()
    rivals: frozenset[str] = frozenset()  # those offered with it; "looped" is not, if it would read what it overwrote
    splits_batch: bool = False  # its programs share out whole rows, and split only the sums down the columns
    applies: Formula = TRUE
    runs: tuple[Run, ...] = ()  # the indices that it has flattened
    flat_twin: "Arrangement | None" = None


def arrangements(equations: Equations, rewriter: Rewriter) -> list[Arrangement]:
    """In the order that an untuned call considers them. At least one holds nothing, and so suits any size."""
    offered = [each for each in _candidates(equations, rewriter) if is_race_free(each.fusions, rewriter.prover)]
    if any(each.name in ("tiled", "looped") for each in offered):
        offered = [replace(each, flat_twin=_flat(each, rewriter)) for each in offered]
        offered = [*filter(None, (each.flat_twin for each in offered)), *offered]
    else:
        last = next((each for each in offered if each.name == "split"), None) or _snapshot(equations, rewriter)
        offered = [*(each for each in offered if each is not last), last]
    return [replace(each, rivals=frozenset(other.name for other in offered)) for each in offered]


def fallback_arrangement(equations: Equations, rewriter: Rewriter) -> Arrangement:
    """An arrangement that suits any size."""
    looped = _looped(fuse_equations(equations, rewriter), rewriter)
    return looped if is_race_free(looped.fusions, rewriter.prover) else _snapshot(equations, rewriter)


def _candidates(equations: Equations, rewriter: Rewriter) -> Iterator[Arrangement]:
    plain = fuse_equations(equations, rewriter)
    if all(set(fusion.indices) <= set(fusion.grid) and not fusion.reducers for fusion in plain):
        yield Arrangement("tiled", "each program computes one tile", tuple(plain))
        return
    yield from _by_tokens(equations, rewriter)
    if (columns := _columns(equations, rewriter)) is not None:
        yield columns
    if (split := _split(equations, plain, rewriter)) is not None:
        yield split
    if len(plain) == 1 and (copies := blocked(plain[0], rewriter)) is not None:
        summary = "each thread works out several rows, whose windows share their loads"
        yield Arrangement("blocked", summary, _looping(fuse_equations(copies, rewriter), rewriter))
    held = _holding_rows(equations, rewriter)
    if any(fusion.held for fusion in held) and columns is None:
        yield Arrangement("row", "each row is read once and held in registers", held)
    yield _looped(plain, rewriter)


def _holding_rows(equations: Equations, rewriter: Rewriter, fuse: bool = True) -> tuple[Fusion, ...]:
    whole_rows = rewriter.apply(equations, lambda node: to_whole_rows(node, rewriter))
    return tuple(holding(fusion, lambda _: True, rewriter) for fusion in fuse_equations(whole_rows, rewriter, fuse))


def _flat(arrangement: Arrangement, rewriter: Rewriter) -> Arrangement | None:
    """The same, but its maps run through adjacent dimensions as one."""
    fusions, every_run, applies = [], list[Run](), arrangement.applies
    for fusion in arrangement.fusions:
        is_map = set(fusion.indices) == set(fusion.grid) and not fusion.is_merge
        equations, runs = fusion.equations, runs_in(fusion.equations) if is_map else []
        for run in runs:
            applies &= build.all_of(is_contiguous(each, run) for each in accesses_of(equations))
            equations = flattened(equations, run, rewriter)
        fusions.append(replace(fusion, equations=equations, grid=equations[0].indices) if runs else fusion)
        every_run += runs
    if not every_run:
        return None
    name = "flat" if arrangement.name == "tiled" else f"{arrangement.name}_flat"
    summary = f"{arrangement.summary}, with adjacent dimensions taken as one"
    return replace(arrangement, name=name, summary=summary, fusions=tuple(fusions), applies=applies, runs=(*every_run,))


def _by_tokens(equations: Equations, rewriter: Rewriter) -> Iterator[Arrangement]:
    """Each row of a ragged batch finds its own segment. What a segment's rows share is worked out first."""
    shared = Materialiser(rewriter)
    if (by_tokens := over_tokens(equations, shared, rewriter)) is None:
        return
    stores = tuple(shared.stores.values())
    plain = fuse_equations(stores, rewriter)
    ahead = _split(stores, plain, rewriter) or _looped(plain, rewriter)
    ahead = replace(ahead, scratch=(*ahead.scratch, *map(Scratch, shared.tensors)))
    summary = "programs share out the rows of all segments"
    held = _holding_rows(by_tokens, rewriter, fuse=False)
    if any(fusion.held.difference(taps_of(fusion)) for fusion in held):
        yield Arrangement("tokens_row", f"{summary}, and hold each in registers", ahead.fusions + held, ahead.scratch)
    looped = _looping(fuse_equations(by_tokens, rewriter, fuse=False), rewriter)
    yield Arrangement("tokens", summary, ahead.fusions + looped, ahead.scratch)


def _looped(fusions: list[Fusion], rewriter: Rewriter) -> Arrangement:
    return Arrangement("looped", "each program loops along its rows", _looping(fusions, rewriter))


def _looping(fusions: list[Fusion], rewriter: Rewriter) -> tuple[Fusion, ...]:
    return tuple(holding(fusion, is_part, rewriter) for fusion in fusions)


def _split(equations: Equations, plain: list[Fusion], rewriter: Rewriter) -> Arrangement | None:
    """Each round of reducers that need only earlier rounds is a launch, and the equations are then a map."""
    equations = rewriter.apply(equations, lambda node: to_one_pass(node, rewriter.prover))
    partials, totals = Materialiser(rewriter), Materialiser(rewriter)
    fusions: list[Fusion] = []
    for _ in range(_MOST_SPLIT_ROUNDS):
        waiting = [reducer for reducer in unsplit_reducers(equations) if _can_split(reducer)]
        ready = {each for each in waiting if not any(inner in waiting for inner in walk(*each.children))}
        if not ready:
            break
        earlier_partials, earlier_totals = len(partials.stores), len(totals.stores)
        equations = _with_merges(ready, equations, partials, rewriter, totals)
        fresh = tuple(partials.stores.values())[earlier_partials:]
        fusions += [replace(fusion, purpose="partials") for fusion in fuse_equations(fresh, rewriter)]
        fresh = tuple(totals.stores.values())[earlier_totals:]
        fusions += [replace(fusion, purpose="merge") for fusion in fuse_equations(fresh, rewriter, fuse=False)]
    final = _final_fusions(equations, rewriter)
    if not fusions and len(final) == len(plain):
        return None
    scratch = tuple(map(Scratch, partials.tensors + totals.tensors))
    summary = "several programs share each row" + (", and their partial results are merged" if scratch else "")
    return Arrangement("split", summary, _looping(fusions + final, rewriter), scratch)


def _can_split(reducer: Reduce) -> bool:
    """Its partial results need a rectangular buffer of one type."""
    typed = all(len(each.types) == 1 for each in (reducer, reducer.body))
    typed &= not isinstance(reducer, Selection)  # the select schedule has its own ways to split those
    return typed and all(index.is_rectangular for index in reducer.reach) and reducer.reach.isdisjoint(reducer.indices)


def _split_indices(reducer: Reduce) -> tuple[Index, ...]:
    independent = [index for index in reducer.indices if index.reach.isdisjoint(set(reducer.indices) - {index})]
    return tuple({index.name: index for index in independent}.values())[:_MOST_SPLIT_INDICES]


def _with_merges(
    reducers: set[Reduce],
    equations: Equations,
    scratch: Materialiser,
    rewriter: Rewriter,
    totals: Materialiser | None = None,
) -> Equations:
    """The equations with a merge in place of each of these reducers, or with a load of its result from `totals`."""

    def partial(reducer: Reduce) -> tuple[Expr, tuple[Index, ...]]:
        changes = {index: strided(index) for index in _split_indices(reducer)}
        return rewriter.moved(reducer, rewriter.rebind(reducer, changes)), axes_in_order(reducer)

    def merge(reducer: Reduce) -> Expr:
        span = equations[0].span
        merged = split_reducer(reducer, tuple(map(part_of, _split_indices(reducer))), partial, scratch, span)
        if totals is None or not _is_spread_down_columns(reducer, equations):
            return merged
        return totals.store(merged, rewriter.let_name(reducer) or "total", axes_in_order(reducer), span).destination

    return rewriter.apply_to(reducers, equations, merge)


def _is_spread_down_columns(reducer: Reduce, equations: Equations) -> bool:
    """Whether tiles would each need many of its results, as in a batch norm, and so would repeat much of a merge."""
    users = (each for each in equations if reducer in walk(*each.expressions))
    return any(reducer.reach < set(each.indices) for each in users) and _runs_down_columns(reducer)


def _runs_down_columns(reducer: Reduce) -> bool:
    """Whether one of its indices comes before one of its axes in memory."""
    loads = (each for each in loads_in(reducer.body) if each.reach.issuperset(reducer.indices))
    pairs = (pair for load in loads for pair in itertools.combinations(load.subscripts, 2))
    return any(outer.axes.intersection(reducer.indices) and inner.axes & reducer.axes for outer, inner in pairs)


def _final_fusions(equations: Equations, rewriter: Rewriter) -> list[Fusion]:
    """The launches after the partial results. One that does little but merge them gets no knobs of its own."""
    fusions = fuse_equations(equations, rewriter, fuse=False)

    def only_merges(fusion: Fusion) -> bool:
        split = {index.name.removesuffix("_parts") for index in fusion.indices if is_part(index)}
        others = [index for index in fusion.indices if not is_part(index)]
        return bool(split) and all(index in fusion.grid and index.name not in split for index in others)

    return [replace(fusion, purpose="merge") if only_merges(fusion) else fusion for fusion in fusions]


def _columns(equations: Equations, rewriter: Rewriter) -> Arrangement | None:
    """Reduces down the columns in the same pass that works along each row, as a norm's backward needs."""
    column = next((each for each in unsplit_reducers(equations) if _crosses_rows(each, equations)), None)
    if column is None:
        return None
    down_columns = {each for each in unsplit_reducers(equations) if each.indices == column.indices}
    equations = rewriter.apply_to(down_columns, equations, lambda node: to_one_pass(node, rewriter.prover))
    alike = [each for each in unsplit_reducers(equations) if each.indices == column.indices and _can_split(each)]
    if any(inner in alike for each in alike for inner in walk(*each.children)):
        return None
    by_rows = (each for each in equations if natural_grid(each).issuperset(column.indices))
    along = tuple(each for each in by_rows if set(alike).isdisjoint(walk(*each.expressions)))
    partials = Materialiser(rewriter)
    rest = _with_merges(set(alike), tuple(each for each in equations if each not in along), partials, rewriter)
    split = split_over_programs(Fusion("", along, ()), _split_indices(column), rewriter)
    members = split.equations + tuple(partials.stores.values())
    nested = reducers_in(*expressions_of(members))
    shared = set(members[0].indices).intersection(*(each.indices for each in members), *(each.reach for each in nested))
    shared -= {index for reducer in nested for index in reducer.indices}
    grid = tuple(index for index in members[0].indices if index in shared - set(split.grid) and index.is_rectangular)
    first = holding(Fusion("partials", members, grid + split.grid), lambda _: True, rewriter)
    final = _looping(_final_fusions(rest, rewriter), rewriter)
    summary = "each program works through its share of the rows, keeping column sums that are then merged"
    columns = Arrangement("columns", summary, (first, *final), tuple(map(Scratch, partials.tensors)), splits_batch=True)
    return columns if is_race_free(columns.fusions, rewriter.prover) else None


def _crosses_rows(reducer: Reduce, equations: Equations) -> bool:
    """Whether other work is done for each of the rows that this reducer runs over."""
    if not _can_split(reducer) or not all(index.is_rectangular for index in reducer.indices):
        return False
    nested = [inner for inner in reducers_in(reducer.body) if inner.reach.issuperset(reducer.indices)]
    along_rows = any(not reducer.reach.isdisjoint(inner.indices) for inner in nested)
    others = (each for each in equations if reducer not in walk(*each.expressions) and reducer.reach <= {*each.indices})
    beside = any(natural_grid(each).issuperset(reducer.indices) for each in others)
    loads = [load for load in loads_in(reducer.body) if load.reach.issuperset(reducer.indices)]
    down_columns = any(load.subscripts[-1].reach & reducer.reach for load in loads if len(load.subscripts) > 1)
    return along_rows or (beside and (down_columns or not reducer.reach))


def _snapshot(equations: Equations, rewriter: Rewriter) -> Arrangement:
    """The last resort for an in-place kernel whose slice is too long to hold: read from a copy."""
    copies, fusions = dict[Tensor, Tensor](), []
    for tensor in dict.fromkeys(read.tensor for read, _ in conflicts(equations, equations, rewriter.prover)):
        copies[tensor] = scratch_like(tensor, rewriter.fresh_name(f"{tensor.name}_before"), tensor.element)
        indices = every_element(tensor)
        copy = Equation(copies[tensor], indices, Load(tensor, indices), indices, TRUE, False, equations[0].span)
        fusions.append(Fusion("copy", (copy,), indices))

    def redirect(node: Expr) -> Expr:
        return Load(copies[node.tensor], node.subscripts) if isinstance(node, Load) and node.tensor in copies else node

    fusions += fuse_equations(rewriter.apply(equations, redirect), rewriter)
    summary = "reads from a copy of what it overwrites"
    return Arrangement("snapshot", summary, _looping(fusions, rewriter), tuple(map(Scratch, copies.values())))
