"""Epilogue reductions over a matmul's rows or columns. Each tile stores a partial result, for a later merge."""

from dataclasses import replace
from typing import TypeGuard

from kdsl.diagnostics import Span
from kdsl.schedules.contract.roles import Roles
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Expr, Index, Knob, Op, Reduce, Scalar, reduces, rewrite
from kdsl.semantics.graph import descend
from kdsl.transforms.online import to_two_passes
from kdsl.transforms.scratch import Materialiser
from kdsl.transforms.split_reduction import split_reducer


class TileReduce(Reduce):
    """A reducer over the points that are in one tile. `tiles` has that tile's number along each index.

    With no `tiles`, one tile has all the points.
    """

    tiles: tuple[Index, ...] = ()


def topmost(*roots: Expr) -> list[Reduce]:
    """The reducers that are reached without entering another, except one that stays within a tile."""
    return list(filter(_is_whole, descend(roots, lambda node: () if _is_whole(node) else node.children)))


def _is_whole(node: Expr) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and not isinstance(node, TileReduce)


def split_by_tiles(reducer: Reduce, roles: Roles, scratch: Materialiser, span: Span, when: Expr) -> Reduce:
    """Adds each tile's results to `scratch`, and returns the reducer that merges them."""
    height, width = (Knob(f"epilogue{len(scratch.stores)}.{axis}") for axis in ("rows", "columns"))
    tiles = {
        index: Index(f"{index.name}_tile", ZERO, Op("cdiv", (build.length(index), size)))
        for size, indices in ((height, roles.rows), (width, roles.columns))
        for index in indices
        if index in reducer.indices
    }
    others = tuple(index for index in roles.indices if index not in tiles)
    merge = split_reducer(reducer, (*tiles.values(),), lambda r: (_within_tile(r, tiles), others), scratch, span, when)
    return replace(merge, indices=(*merge.indices, *(index for index in reducer.indices if index not in tiles)))


def _within_tile(reducer: Reduce, tiles: dict[Index, Index]) -> Expr:
    """The reducer and its own maximum, over one tile. A reducer in its terms still runs over the whole range."""
    hidden = Scalar("value", max(reducer.value.types)) if reducer.value and reduces(reducer.value) else None
    kept: dict[Expr, Expr] = {part: part for part in (reducer.predicate, reducer.body)}
    kept |= {hidden: reducer.value} if hidden and reducer.value else {}

    def cut(_old: Expr, new: Expr) -> Expr:
        if type(new) is Reduce:
            return TileReduce(new.kind, tuple(tiles), new.predicate, new.body, None, tuple(tiles.values()))
        return new

    passes = to_two_passes(replace(reducer, value=hidden or reducer.value))
    return rewrite(passes, cut, kept | {index: index for index in reducer.indices})


def narrowed_to(roles: Roles, reducer: Reduce) -> Roles:
    """Roles in which a reduced axis is just the reducer's index. The axis's other indices join the batch."""
    rows, columns = (
        tuple(index for index in axis if index in reducer.indices)[-1:] or axis for axis in (roles.rows, roles.columns)
    )
    batch = tuple(index for index in roles.indices if index not in rows + columns)
    return replace(roles, batch=batch, rows=rows, columns=columns)
