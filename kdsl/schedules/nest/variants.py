"""The variants of the map and reduce schedules: ways to arrange one set of equations into fusions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.subscripts import every_element
from kdsl.schedules.nest.fusion import fuse_equations, holding, natural_grid, split_over_programs, unsplit_reducers
from kdsl.schedules.nest.hazards import conflicts, is_race_free
from kdsl.schedules.nest.split import can_split, split_indices, with_merges_of
from kdsl.schedules.plan import Fusion, Scratch, is_part
from kdsl.semantics.expr import TRUE, Expr, Load, Reduce, Tensor, loads_in, reducers_in, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.online import to_one_pass
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, scratch_like
from kdsl.transforms.simplify import to_whole_rows

_MOST_SPLIT_ROUNDS = 4


@dataclass(frozen=True)
class Arrangement:
    name: str
    summary: str
    fusions: tuple[Fusion, ...]
    scratch: tuple[Scratch, ...] = ()
    has_looped_rival: bool = True  # false if "looped" is not offered, since it would read what it has overwritten
    splits_batch: bool = False  # its programs share out whole rows, and split only the sums down the columns


def arrangements(equations: Equations, rewriter: Rewriter) -> list[Arrangement]:
    """In the order that an untuned call considers them. At least one holds nothing, and so suits any size."""
    offered = [each for each in _candidates(equations, rewriter) if is_race_free(each.fusions, rewriter.prover)]
    if any(each.name in ("tiled", "looped") for each in offered):
        return offered
    last = next((each for each in offered if each.name == "split"), None) or _snapshot(equations, rewriter)
    return [replace(each, has_looped_rival=False) for each in (*(e for e in offered if e is not last), last)]


def fallback_arrangement(equations: Equations, rewriter: Rewriter) -> Arrangement:
    """An arrangement that suits any size."""
    looped = _looped(fuse_equations(equations, rewriter), rewriter)
    return looped if is_race_free(looped.fusions, rewriter.prover) else _snapshot(equations, rewriter)


def _candidates(equations: Equations, rewriter: Rewriter) -> Iterator[Arrangement]:
    plain = fuse_equations(equations, rewriter)
    if all(set(fusion.indices) <= set(fusion.grid) and not fusion.reducers for fusion in plain):
        yield Arrangement("tiled", "each program computes one tile", tuple(plain))
        return
    columns = _columns(equations, rewriter)
    columns = columns if columns is not None and is_race_free(columns.fusions, rewriter.prover) else None
    if columns is not None:
        yield columns
    if (split := _split(equations, plain, rewriter)) is not None:
        yield split
    whole_rows = rewriter.apply(equations, lambda node: to_whole_rows(node, rewriter))
    fusions = plain if whole_rows == equations else fuse_equations(whole_rows, rewriter)
    held = tuple(holding(fusion, lambda _: True, rewriter) for fusion in fusions)
    if any(fusion.held for fusion in held) and columns is None:
        yield Arrangement("row", "each row is read once and held in registers", held)
    yield _looped(plain, rewriter)


def _looped(fusions: list[Fusion], rewriter: Rewriter) -> Arrangement:
    return Arrangement("looped", "each program loops along its rows", _looping(fusions, rewriter))


def _looping(fusions: list[Fusion], rewriter: Rewriter) -> tuple[Fusion, ...]:
    return tuple(holding(fusion, is_part, rewriter) for fusion in fusions)


def _split(equations: Equations, plain: list[Fusion], rewriter: Rewriter) -> Arrangement | None:
    """Each round of reducers that need only earlier rounds is a launch, and the equations are then a map."""
    equations = rewriter.apply(equations, lambda node: to_one_pass(node, rewriter.prover))
    partials = Materialiser(rewriter)
    fusions: list[Fusion] = []
    for _ in range(_MOST_SPLIT_ROUNDS):
        waiting = [reducer for reducer in unsplit_reducers(equations) if can_split(reducer)]
        ready = {each for each in waiting if not any(inner in waiting for inner in walk(*each.children))}
        if not ready:
            break
        earlier = len(partials.stores)
        equations = with_merges_of(ready, equations, partials, rewriter)
        fresh = tuple(partials.stores.values())[earlier:]
        fusions += [replace(fusion, purpose="partials") for fusion in fuse_equations(fresh, rewriter)]
    final = fuse_equations(equations, rewriter, fuse=False)
    if not fusions and len(final) == len(plain):
        return None
    scratch = tuple(map(Scratch, partials.tensors))
    summary = "several programs share each row" + (", and their partial results are merged" if scratch else "")
    return Arrangement("split", summary, _looping(fusions + _label_merges(final), rewriter), scratch)


def _label_merges(fusions: list[Fusion]) -> list[Fusion]:
    """A fusion that does little but merge parts gets no knobs of its own."""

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
    rows = split_indices(column)
    down_columns = {each for each in unsplit_reducers(equations) if each.indices == column.indices}
    equations = rewriter.apply_to(down_columns, equations, lambda node: to_one_pass(node, rewriter.prover))
    alike = [each for each in unsplit_reducers(equations) if each.indices == column.indices and can_split(each)]
    if any(inner in alike for each in alike for inner in walk(*each.children)):
        return None
    along = tuple(
        each for each in equations if _runs_along(each, column) and not set(walk(*each.expressions)) & set(alike)
    )
    partials = Materialiser(rewriter)
    rest = tuple(equation for equation in equations if equation not in along)
    rest = with_merges_of(set(alike), rest, partials, rewriter)
    split = split_over_programs(Fusion("", along, ()), rows, rewriter)
    members = split.equations + tuple(partials.stores.values())
    nested = reducers_in(*expressions_of(members))
    shared = set(members[0].indices).intersection(*(each.indices for each in members), *(each.reach for each in nested))
    shared -= {index for reducer in nested for index in reducer.indices}
    grid = tuple(
        index for index in members[0].indices if index in shared and index not in split.grid and index.is_rectangular
    )
    first = holding(Fusion("partials", members, grid + split.grid), lambda _: True, rewriter)
    final = _looping(_label_merges(fuse_equations(rest, rewriter, fuse=False)), rewriter)
    summary = "each program works through its share of the rows, keeping column sums that are then merged"
    return Arrangement("columns", summary, (first, *final), tuple(map(Scratch, partials.tensors)), splits_batch=True)


def _runs_along(equation: Equation, column: Reduce) -> bool:
    return natural_grid(equation).issuperset(column.indices)


def _crosses_rows(reducer: Reduce, equations: Equations) -> bool:
    """Whether other work is done for each of the rows that this reducer runs over."""
    if not can_split(reducer) or not all(index.is_rectangular for index in reducer.indices):
        return False
    nested = [inner for inner in reducers_in(reducer.body) if inner.reach.issuperset(reducer.indices)]
    along_rows = any(not reducer.reach.isdisjoint(inner.indices) for inner in nested)
    others = [equation for equation in equations if reducer not in walk(*equation.expressions)]
    beside = any(_runs_along(each, reducer) and reducer.reach <= set(each.indices) for each in others)
    return along_rows or (beside and (not reducer.reach or _runs_down_columns(reducer)))


def _runs_down_columns(reducer: Reduce) -> bool:
    loads = [load for load in loads_in(reducer.body) if load.reach.issuperset(reducer.indices)]
    return any(load.subscripts[-1].reach & reducer.reach for load in loads if len(load.subscripts) > 1)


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
