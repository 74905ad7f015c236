"""A reducer over a product's rows or columns. Each tile leaves its own result, and a later launch merges those."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kdsl.diagnostics import Span
from kdsl.schedules.contract.roles import Roles
from kdsl.semantics import build, reducers
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Knob, Load, Op, Reduce, Scalar, Tensor, reduces, rewrite
from kdsl.semantics.kernel import Equation
from kdsl.semantics.primitives import ONLINE
from kdsl.transforms import online
from kdsl.transforms.rewriter import Equations


@dataclass(frozen=True, eq=False)
class TileReduce(Reduce):
    """Over the points of its indices that are in one tile. `tiles` has that tile's number along each.

    With no `tiles`, one tile has all the points.
    """

    tiles: tuple[Index, ...] = ()


def topmost(*roots: Expr) -> list[Reduce]:
    """The reducers that are reached without entering another, except one that stays within a tile."""
    found, seen, pending = list[Reduce](), set[Expr](), list(roots[::-1])
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if isinstance(node, Reduce) and not isinstance(node, TileReduce):
                found.append(node)
            else:
                pending += node.children[::-1]
    return found


def tile_size(number: Index) -> str:
    """The term that must be given the size of the tiles which the index counts."""
    size = number.hi.children[1]
    assert isinstance(size, Knob)
    return size.name


def in_tiles(
    reducer: Reduce, roles: Roles, scratch: list[tuple[str, Element]], condition: Expr, span: Span
) -> tuple[Equations, Reduce]:
    """The equations for a tile's results, one for each of `needed(reducer)`, and the reducer that merges them."""
    tiles = {
        index: Index(f"{index.name}_tile", ZERO, Op("cdiv", (build.length(index), Knob(f"{scratch[0][0]}.{axis}"))))
        for axis, indices in (("rows", roles.rows), ("columns", roles.columns))
        for index in indices
        if index in reducer.indices
    }
    others = tuple(index for index in (*roles.batch, *roles.rows, *roles.columns) if index not in tiles)
    axes = (*tiles.values(), *others)
    places = tuple(build.op("-", axis, axis.lo) for axis in axes)
    shape = tuple(build.op("maximum", build.length(axis), ZERO) for axis in axes)

    equations = []
    for part, (name, element) in zip(needed(reducer), scratch, strict=True):
        value = _within_tile(part, tiles)
        target = Tensor(name, element, shape, "scratch", condition=condition)
        equations.append(Equation(target, places, value, axes, TRUE, False, span))
    merged = (*tiles.values(), *(index for index in reducer.indices if index not in tiles))
    return tuple(equations), Reduce(reducer.kind, merged, TRUE, *(Load(each.target, places) for each in equations))


def _within_tile(reducer: Reduce, tiles: dict[Index, Index]) -> Expr:
    """Only the reducer and its own maximum are cut to the tile. One in its terms still runs over the whole range."""
    hidden = Scalar("value", max(reducer.value.types)) if reducer.value and reduces(reducer.value) else None
    kept: dict[Expr, Expr] = {part: part for part in (reducer.predicate, reducer.body)}
    kept |= {hidden: reducer.value} if hidden and reducer.value else {}

    def cut(_old: Expr, new: Expr) -> Expr:
        if type(new) is Reduce:
            return TileReduce(new.kind, tuple(tiles), new.predicate, new.body, None, tuple(tiles.values()))
        return new

    passes = online.to_two_passes(replace(reducer, value=hidden or reducer.value), lambda _: False)
    return rewrite(passes, cut, kept | {index: index for index in reducer.indices})


def needed(reducer: Reduce) -> tuple[Reduce, ...]:
    return (reducers.maximum_of(reducer), reducer) if reducer.kind in ONLINE else (reducer,)


def narrowed_to(roles: Roles, reducer: Reduce) -> Roles:
    """An axis that it reduces along is that one index, so the axis's others join the batch."""
    rows, columns = (
        tuple(index for index in axis if index in reducer.indices)[-1:] or axis for axis in (roles.rows, roles.columns)
    )
    batch = tuple(index for index in (*roles.batch, *roles.rows, *roles.columns) if index not in rows + columns)
    return replace(roles, batch=batch, rows=rows, columns=columns)
