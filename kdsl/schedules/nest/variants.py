"""The variants of the map and reduce schedules: ways to arrange one set of equations into fusions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.subscripts import every_element
from kdsl.schedules.nest import splits
from kdsl.schedules.nest.alignment import is_contiguous
from kdsl.schedules.nest.blocking import blocked
from kdsl.schedules.nest.columns import column_passes
from kdsl.schedules.nest.components import by_components
from kdsl.schedules.nest.extents import grid_rows
from kdsl.schedules.nest.factoring import with_shared_sums
from kdsl.schedules.nest.fusion import fuse_equations, holding, unsplit_reducers
from kdsl.schedules.nest.hazards import conflicts, is_race_free
from kdsl.schedules.nest.regrouping import with_shared_runs
from kdsl.schedules.nest.taps import taps_of
from kdsl.schedules.nest.tokens import over_tokens, segments_in
from kdsl.schedules.plan import Fusion, Scratch, is_part
from kdsl.semantics import build
from kdsl.semantics.expr import (
    FALSE,
    TRUE,
    Expr,
    Load,
    Tensor,
    reducers_in,
    reduces,
)
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.flattening import Run, accesses_of, flattened, runs_in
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
    equations = with_shared_sums(with_shared_runs(by_components(equations, rewriter), rewriter), rewriter)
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
    if any(fusion.held for fusion in held) and (columns is None or (len(held) == 1 and held[0].grid)):
        yield Arrangement("row", "each row is read once and held in registers", held)
        apart = _holding_rows(equations, rewriter, fuse=False)
        are_alike = len({len(each.indices) for each in equations}) == 1
        if len(apart) > len(held) and are_alike and all(fusion.reducers for fusion in apart):
            yield Arrangement("row_apart", "each kind of row has a launch of its own, and is held in registers", apart)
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
    fusions = map(_with_whole_rows, fuse_equations(whole_rows, rewriter, fuse))
    return tuple(holding(fusion, lambda _: True, rewriter) for fusion in fusions)


def _with_whole_rows(fusion: Fusion) -> Fusion:
    """Each tile of a row would repeat an inner reducer along all of it, such as the scores of a mix of a few layers."""
    outermost = unsplit_reducers(fusion.equations)
    reduced = {index for each in fusion.reducers if each not in outermost for index in each.indices}
    grid = tuple(index for index in fusion.grid if index not in reduced)
    return replace(fusion, grid=grid) if grid else fusion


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
    partials = splits.Partials(rewriter)
    passes, rest = column_passes(equations, partials, rewriter)
    if not passes:
        return None
    final = _looping(splits.final_fusions(rest, rewriter), rewriter)
    summary = "each program works through its share of the rows, keeping column sums that are then merged"
    columns = Arrangement("columns", summary, (*passes, *final), partials.scratch, splits_batch=True)
    return columns if is_race_free(columns.fusions, rewriter.prover) else None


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
