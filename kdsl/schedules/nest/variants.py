"""The variants of the map and reduce schedules: ways to arrange one set of equations into fusions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.subscripts import every_element
from kdsl.schedules.nest import splits
from kdsl.schedules.nest.alignment import is_contiguous
from kdsl.schedules.nest.blocking import blocked
from kdsl.schedules.nest.components import by_components
from kdsl.schedules.nest.extents import grid_rows
from kdsl.schedules.nest.fusion import fuse_equations, holding, natural_grid, split_over_programs, unsplit_reducers
from kdsl.schedules.nest.hazards import conflicts, is_race_free, reads_scratch
from kdsl.schedules.nest.regrouping import with_shared_runs
from kdsl.schedules.nest.taps import taps_of
from kdsl.schedules.nest.tokens import over_tokens, segments_in
from kdsl.schedules.plan import Fusion, Scratch, is_part
from kdsl.semantics import build
from kdsl.semantics.expr import (
    FALSE,
    TRUE,
    Expr,
    Index,
    Load,
    Reduce,
    Tensor,
    loads_in,
    reducers_in,
    reduces,
    walk,
)
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.flattening import Run, accesses_of, flattened, runs_in
from kdsl.transforms.online import to_one_pass
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, scratch_like
from kdsl.transforms.segments import offsets_of
from kdsl.transforms.selection import selections_in
from kdsl.transforms.simplify import to_whole_rows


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
    is_outdone: Formula = FALSE  # by one that does less work
    unsplit: tuple[Fusion, ...] = ()  # of `split`: what the work would be without it


def arrangements(equations: Equations, rewriter: Rewriter) -> list[Arrangement]:
    """In the order that an untuned call considers them. At least one holds nothing, and so suits any size."""
    equations = with_shared_runs(by_components(equations, rewriter), rewriter)
    offered = _race_free(_candidates(equations, rewriter), rewriter)
    if any(each.name in ("tiled", "looped") for each in offered):
        offered = _with_flat_forms(equations, offered, rewriter)
    else:
        last = next((each for each in offered if each.name == "split"), None) or _snapshot(equations, rewriter)
        offered = [*(each for each in offered if each is not last), last]
    if (maps := _without_sums(equations, rewriter)) is not None and all(each.name != maps.name for each in offered):
        offered = [maps, *(replace(each, is_outdone=maps.applies) for each in offered)]
    return [replace(each, rivals=frozenset(other.name for other in offered)) for each in offered]


def fallback_arrangement(equations: Equations, rewriter: Rewriter) -> Arrangement:
    """An arrangement that suits any size."""
    looped = _looped(fuse_equations(equations, rewriter), rewriter)
    return looped if is_race_free(looped.fusions, rewriter.prover) else _snapshot(equations, rewriter)


def _race_free(candidates: Iterable[Arrangement], rewriter: Rewriter) -> list[Arrangement]:
    return [each for each in candidates if is_race_free(each.fusions, rewriter.prover)]


def _candidates(equations: Equations, rewriter: Rewriter) -> Iterator[Arrangement]:
    plain = fuse_equations(equations, rewriter)
    if all(set(fusion.indices) <= set(fusion.grid) and not fusion.reducers for fusion in plain):
        yield Arrangement("tiled", "each program computes one tile", tuple(plain))
        return
    yield from _by_tokens(equations, rewriter)
    yield from _by_segments(equations, rewriter)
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


def _without_sums(equations: Equations, rewriter: Rewriter) -> Arrangement | None:
    """For a call that wants none of the smaller results, as a backward through frozen weights does not."""
    most = max(len(each.indices) for each in equations)
    sums = [each for each in equations if len(each.indices) < most and reduces(each.value)]
    if not sums or any(each.target.condition is TRUE or each.target.role != "output" for each in sums):
        return None
    found = _race_free(_candidates(tuple(each for each in equations if each not in sums), rewriter), rewriter)
    applies = ~build.any_of(each.target.condition for each in sums)
    return next((replace(each, applies=applies) for each in found if each.name in ("tiled", "row")), None)


def _holding_rows(equations: Equations, rewriter: Rewriter, fuse: bool = True) -> tuple[Fusion, ...]:
    whole_rows = rewriter.apply(equations, lambda node: to_whole_rows(node, rewriter))
    return tuple(holding(fusion, lambda _: True, rewriter) for fusion in fuse_equations(whole_rows, rewriter, fuse))


def _with_flat_forms(equations: Equations, offered: list[Arrangement], rewriter: Rewriter) -> list[Arrangement]:
    """With those that run through adjacent dimensions as one."""
    runs = runs_in(equations) if reducers_in(*expressions_of(equations)) and not selections_in(equations) else []
    flat, applies = _flattened(equations, runs, rewriter)
    forms = _race_free(_candidates(flat, rewriter), rewriter) if runs else offered
    twins = {each.name: _with_flat_grids(replace(each, applies=applies, runs=(*runs,)), rewriter) for each in forms}
    twins = {name: each for name, each in twins.items() if each.runs}
    found = [*twins.values(), *(replace(each, flat_twin=twins.get(each.name)) for each in offered)]
    # It comes last, so batch-invariant mode never takes it: its merges' tiles follow the size of the batch.
    for grouped in _race_free(_grouped(flat, rewriter), rewriter):
        twin = _with_flat_grids(replace(grouped, applies=applies, runs=(*runs,)), rewriter)
        found.append(twin if twin.runs else grouped)
    return found


def _with_flat_grids(arrangement: Arrangement, rewriter: Rewriter) -> Arrangement:
    fusions, every_run, applies = [], arrangement.runs, arrangement.applies
    for fusion in arrangement.fusions:
        is_wanted = not fusion.is_merge and (arrangement.name == "grouped" or set(fusion.indices) == set(fusion.grid))
        runs = [run for run in runs_in(fusion.equations) if set(run) <= set(grid_rows(fusion))] if is_wanted else []
        equations, is_legal = _flattened(fusion.equations, runs, rewriter)
        joined = [index for index in equations[0].indices if index not in fusion.indices]
        grid = (*(index for index in fusion.grid if not any(index in run for run in runs)), *joined)
        fusions.append(replace(fusion, equations=equations, grid=grid))
        every_run, applies = (*every_run, *runs), applies & is_legal
    name = "flat" if arrangement.name == "tiled" else f"{arrangement.name}_flat"
    summary = f"{arrangement.summary}, with adjacent dimensions taken as one"
    return replace(arrangement, name=name, summary=summary, fusions=tuple(fusions), applies=applies, runs=every_run)


def _flattened(equations: Equations, runs: list[Run], rewriter: Rewriter) -> tuple[Equations, Formula]:
    """With the condition on a call's strides under which that is right."""
    applies: Formula = TRUE
    for run in runs:
        applies &= build.all_of(is_contiguous(each, run) for each in accesses_of(equations))
        equations = flattened(equations, run, rewriter)
    return equations, applies


def _by_tokens(equations: Equations, rewriter: Rewriter) -> Iterator[Arrangement]:
    """Each row of a ragged batch finds its own segment. What a segment's rows share is worked out first."""
    shared = Materialiser(rewriter)
    if (by_tokens := over_tokens(equations, shared, rewriter)) is None:
        return
    partials = splits.Partials(rewriter)
    ahead = _looping(splits.in_rounds(tuple(shared.stores.values()), partials, rewriter), rewriter)

    def arranged(name: str, more: str, fusions: tuple[Fusion, ...]) -> Arrangement:
        scratch = (*partials.scratch, *map(Scratch, shared.tensors))
        return Arrangement(name, f"programs share out the rows of all segments{more}", ahead + fusions, scratch)

    if any(map(segments_in, equations)):
        held = _holding_rows(by_tokens, rewriter, fuse=False)
        if any(fusion.held.difference(taps_of(fusion)) for fusion in held):
            yield arranged("tokens_row", ", and hold each in registers", held)
        yield arranged("tokens", "", _looping(fuse_equations(by_tokens, rewriter, fuse=False), rewriter))
    if any(reduces(each.value) and not segments_in(each) for each in equations):
        split = _looping(splits.in_rounds(by_tokens, partials, rewriter), rewriter)
        yield arranged("tokens_split", ", and split the sums over them", split)


def _by_segments(equations: Equations, rewriter: Rewriter) -> Iterator[Arrangement]:
    """For segments that are too short for a program each, as the rows of a sparse matrix are."""
    plain = fuse_equations(equations, rewriter, splits_segments=False)
    fusions = [replace(each, purpose="segments") if _has_segments(each) else each for each in plain]
    if fusions != plain and not selections_in(equations):
        summary = "each program takes several segments, and loops along all of them at once"
        yield Arrangement("segments", summary, _looping(fusions, rewriter))


def _has_segments(fusion: Fusion) -> bool:
    """Whether all its ragged loops run along the segments of one index of its grid."""
    ragged = [index for index in fusion.indices if not index.is_rectangular]
    batches = {index.lo.reach for index in ragged}
    return all(map(offsets_of, ragged)) and len(batches) == 1 and batches.pop() <= set(fusion.grid)


def _looped(fusions: list[Fusion], rewriter: Rewriter) -> Arrangement:
    return Arrangement("looped", "each program loops along its rows", _looping(fusions, rewriter))


def _looping(fusions: list[Fusion], rewriter: Rewriter) -> tuple[Fusion, ...]:
    return tuple(holding(fusion, is_part, rewriter) for fusion in fusions)


def _split(equations: Equations, plain: list[Fusion], rewriter: Rewriter) -> Arrangement | None:
    partials = splits.Partials(rewriter)
    fusions, scratch = splits.in_rounds(equations, partials, rewriter), partials.scratch
    if not scratch and len(fusions) == len(plain):
        return None
    summary = "several programs share each row" + (", and their partial results are merged" if scratch else "")
    return Arrangement("split", summary, _looping(fusions, rewriter), scratch, unsplit=tuple(plain))


def _grouped(equations: Equations, rewriter: Rewriter) -> Iterator[Arrangement]:
    if splits.may_group(equations):
        partials = splits.Partials(rewriter)
        fusions = splits.in_rounds(equations, partials, rewriter, grouped=True)
        summary = "programs keep a partial result for each channel, and those of a group are then merged"
        yield Arrangement("grouped", summary, _looping(fusions, rewriter), partials.scratch)


def _columns(equations: Equations, rewriter: Rewriter) -> Arrangement | None:
    """Reduces down the columns in the same pass that works along each row, as a norm's backward needs."""
    crossing = (each for each in unsplit_reducers(equations) if _crosses_rows(each, equations))
    if (column := min(crossing, key=lambda each: len(each.indices), default=None)) is None:
        return None
    equations = rewriter.apply_to(unsplit_reducers(equations), equations, lambda node: _by_rows(node, column.indices))
    down_columns = {each for each in unsplit_reducers(equations) if each.indices == column.indices}
    equations = rewriter.apply_to(down_columns, equations, lambda node: to_one_pass(node, rewriter.prover))
    alike = [each for each in unsplit_reducers(equations) if each.indices == column.indices and splits.can_split(each)]
    if any(inner in alike for each in alike for inner in walk(*each.children)):
        return None
    by_rows = (each for each in equations if natural_grid(each).issuperset(column.indices))
    by_rows = (each for each in by_rows if not reads_scratch(each, equations))  # as the totals of a `+=` are
    along = tuple(each for each in by_rows if set(alike).isdisjoint(walk(*each.expressions)))
    partials, rest = splits.Partials(rewriter), tuple(each for each in equations if each not in along)
    rest = splits.with_merges(set(alike), rest, partials, rewriter, stores_totals=False)
    split = split_over_programs(Fusion("", along, ()), splits.split_indices(column), rewriter)
    members = split.equations + tuple(partials.parts.stores.values())
    nested = reducers_in(*expressions_of(members))
    shared = set(members[0].indices).intersection(*(each.indices for each in members), *(each.reach for each in nested))
    shared -= {index for reducer in nested for index in reducer.indices}
    grid = tuple(index for index in members[0].indices if index in shared - set(split.grid) and index.is_rectangular)
    first = holding(Fusion("partials", members, grid + split.grid), lambda each: each not in column.indices, rewriter)
    final = _looping(splits.final_fusions(rest, rewriter), rewriter)
    summary = "each program works through its share of the rows, keeping column sums that are then merged"
    columns = Arrangement("columns", summary, (first, *final), partials.scratch, splits_batch=True)
    return columns if is_race_free(columns.fusions, rewriter.prover) else None


def _by_rows(total: Reduce, rows: tuple[Index, ...]) -> Reduce:
    """A sum over rows and columns, such as a scalar's gradient, as the sum of each row's. It then shares the pass."""
    within = tuple(index for index in total.indices if index not in rows)
    if total.kind != "sum" or total.predicate is not TRUE or not set(rows) < set(total.indices):
        return total
    return Reduce("sum", rows, TRUE, replace(total, indices=within))


def _crosses_rows(reducer: Reduce, equations: Equations) -> bool:
    """Whether other work is done for each of the rows that this reducer runs over."""
    if not splits.can_split(reducer) or not all(index.is_rectangular for index in reducer.indices):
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
