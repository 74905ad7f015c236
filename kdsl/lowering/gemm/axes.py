"""Binds the indices of a GEMM tile's axes. An axis may run through several indices, the last fastest."""

from collections.abc import Iterable, Sequence

from kdsl.ir import ops
from kdsl.ir.values import FALSE, Operand, Type, Value, lift
from kdsl.lowering.parameters import INT, constant, size
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.model import Axis, Contraction, KLoop, TmaAccess, points
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.semantics import expr
from kdsl.semantics.expr import Const, Expr, Index
from kdsl.semantics.formula import Formula, divides, maximum, minimum


def block_of(axis: Axis, tile: Formula) -> Value:
    return constant(f"BLOCK_{axis.name.upper()}", tile)


def is_even(axis: Axis, tile: Formula) -> Value:
    return FALSE if axis.is_ragged else constant(f"EVEN_{axis.name.upper()}", divides(tile, axis.length))


def lanes(start: Value, count: Value, dimension: int, layout: Value | None = None) -> Value:
    return start + ops.lanes(count, INT, dimension, 2, layout)


def bind_axis(
    scope: Scope,
    axis: Axis,
    positions: Value,
    even: Value = FALSE,
    suffix: str = "",
    is_summed: bool = False,
    pins: bool = True,
) -> None:
    """Positions count from 0 along the axis, except that a ragged one's are its index's own values."""
    first, *others = axis.members
    is_shifted = not others and first.is_rectangular
    positions = ops.named(axis.name + suffix, scope.from_start(first, positions) if is_shifted else positions)
    mask = ops.named(f"{axis.name}{suffix}_mask", (positions < scope(axis.length if others else first.hi)) | even)
    if pins:
        scope.builder.pin(positions, mask)
    for index, digit in (digits(scope, axis.members, positions, is_summed) if others else {first: positions}).items():
        scope.bind(index, ops.named(index.name + suffix, digit), mask)


def digits(scope: Scope, indices: tuple[Index, ...], position: Value, is_summed: bool = False) -> dict[Index, Value]:
    """The point at a position. Each step along a summed axis divides afresh, so its lengths are compiled in."""
    lengths = {index: maximum(points(index), 1) for index in indices}
    counts = {
        index: constant(f"{index.name.upper()}_LENGTH", each) if is_summed else size(f"{index.name}_length", each)
        for index, each in lengths.items()
    }
    return {index: scope.from_start(index, digit) for index, digit in ops.unravel(position, counts).items()}


def in_any_lane(scope: Scope, axes: Iterable[Axis], conditions: Sequence[Expr]) -> Value:
    """Whether some lane that is in range meets all the conditions."""
    spanned = [index for axis in axes for index in axis.members if any(index in each.reach for each in conditions)]
    mask = scope.mask(spanned, conditions)
    return ops.any(mask) if spanned else mask


def narrowed_range(scope: Scope, body: Contraction, loop: KLoop, first: Value, end: Value) -> tuple[Value, Value]:
    """The steps of a K loop in which some lane of the tile has a term."""
    block, (lo, hi) = block_of(loop.axis, loop.tile), loop.axis.bounds

    def over_lanes(function: str, bound: Expr, neutral: Expr) -> Value:
        position = scope(maximum(minimum(bound, loop.axis.length), 0)).to(INT)
        if not (spanned := bound.reach.intersection(body.rows.members + body.columns.members)):
            return position
        return ops.reduce(function, ops.where(scope.mask(spanned), position, scope(neutral)))

    for bound in loop.starts:
        first = ops.maximum(first, over_lanes("tl.min", bound, hi) // block * block)
    for bound in loop.ends:
        end = ops.minimum(end, over_lanes("tl.max", bound, lo))
    return first, end


def bind_lane_group(scope: Scope, group: LaneGroup, start: Value, block: Value, even: Value) -> None:
    coarse, count = group.coarse, scope.block(group.coarse)
    start = start if group.base is expr.ZERO else scope(group.base) + start
    runs = ops.call(Type(INT, (count,)), "kl.runs", start, run_of(scope, group), block, count, INT)
    scope.bind_lanes(coarse, ops.expand(runs, scope.launch.tiling.dimensions[coarse]), scope(coarse.hi), even)


def run_of(scope: Scope, group: LaneGroup) -> Value:
    run = group.run // group.inner
    return scope(run) if isinstance(run, Const) else constant("RUN", run)


def coordinates(scope: Scope, access: TmaAccess, *last: Operand) -> Value:
    return lift((*map(scope, access.leading), *last))
