"""What every sweep's program does: finds its place, keeps its states in tiles, and reads them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.statements import Return
from kdsl.ir.values import I32, ZERO, Type, Value, Variable, broadcast
from kdsl.lowering import stores, tiles
from kdsl.lowering.casts import narrowed
from kdsl.lowering.checks import ON_HOPPER, add_checkers
from kdsl.lowering.nest import bind_grid
from kdsl.lowering.parameters import INT, constant, size
from kdsl.lowering.scope import Scope, spec_line
from kdsl.lowering.values import lower_value
from kdsl.schedules.plan import BoundsCheck
from kdsl.schedules.scan.sweep import Carried, Sweep, is_permutation, moved_subscripts, outer_read
from kdsl.semantics import build, expr
from kdsl.semantics.expr import Expr, Index, Load, Op, Reduce, Tensor
from kdsl.semantics.formula import config, gpu, where
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Equations
from kdsl.transforms.segments import may_be_junk

States = dict[Tensor, Variable]
Bounds = tuple[Value, Value]


def begin(
    scope: Scope,
    sweep: Sweep,
    zero_tail: Callable[[Scope], None] | None,
    dot_rows: Index | None = None,
    check_layout: Value | None = None,
) -> None:
    """Binds the grid and the held indices. The programs of one more segment only zero the rows past the last.

    The tile of `dot_rows` is as tall as the left operands of the launch's dots, if it has any. Gluon needs the layout.
    """
    scope.rule = lambda inner, node: _lower(sweep, inner, node)
    bind_grid(scope, add_checkers(scope, dot_rows and ON_HOPPER & (scope.launch.tiles[dot_rows] >= 64), check_layout))
    bind_held(scope)
    scope.wait_for_previous_launch()
    if zero_tail is not None and sweep.tailed and (segments := sweep.segments) is not None:
        with scope.builder.only_if(scope(segments.batch).eq(scope(segments.count)), "No segment has these rows."):
            first, end = scope.local(sweep.time.lo, f"{sweep.time.name}_lo"), scope(segments.total)
            zero_tail_scope = scope.inner()
            zero_tail_scope.define(sweep.time.hi, end)
            zero_tail_scope.define(sweep.time.lo, first)
            zero_tail(zero_tail_scope)
            scope.builder.add(Return())


def bind_sequence(scope: Scope, sweep: Sweep, tiled: Index) -> Value:
    """For Gluon, which lays out its own lanes: binds the grid's other indices, and gives that one's first lane."""
    scope.rule, launch = lambda inner, node: _lower(sweep, inner, node), scope.launch
    counts = {each: size(f"{each.name}_tiles", launch.tile_count(each)) for each in launch.fusion.grid}
    digits = ops.unravel(ops.program_id(INT), counts)
    for index in (each for each in digits if each is not tiled):
        scope.bind(index, ops.named(index.name, scope.from_start(index, digits[index])))
    return digits[tiled] * scope.block(tiled)


def bind_held(scope: Scope) -> None:
    fusion = scope.launch.fusion
    for index in (each for each in fusion.indices if each in fusion.held):
        bind_whole(scope, index)


def bind_whole(scope: Scope, index: Index) -> None:
    tiles.bind_tile(scope, index, scope(index.lo), scope(index.hi))


def zero_rows(scope: Scope, sweep: Sweep) -> None:
    """Of the outputs that are to be zeroed past the last segment, over the range that the time has here."""
    time = sweep.time
    is_tiled, lo, hi = time in scope.launch.tiling.dimensions, scope(time.lo), scope(time.hi)
    with scope.builder.loop("row", lo, hi, *[scope.block(time)] if is_tiled else []) as row:
        inner = scope.inner()
        if is_tiled:
            inner.bind_lanes(time, row + scope.lanes(time), hi)
        else:
            inner.bind(time, row)
        scope.builder.add(*(stores.store(inner, replace(each, value=expr.Const(0.0))) for each in sweep.tailed))


def time_range(scope: Scope, sweep: Sweep) -> Bounds:
    time = sweep.time
    lo, hi = scope.local(time.lo, f"{time.name}_lo"), scope.local(time.hi, f"{time.name}_hi")
    if may_be_junk(time) and sweep.needed_if:
        hi = ops.named(f"{time.name}_end", ops.where(scope.mask((), sweep.needed_if), hi, lo))
    if may_be_junk(time) and sweep.most_steps is not None:  # scratch has room for no more
        hi = ops.named(f"{time.name}_end", ops.minimum(hi, lo + scope(sweep.most_steps)))
    scope.builder.pin(lo, hi)
    return lo, hi


def tile_count(scope: Scope, sweep: Sweep) -> Value:
    """Along the time. It is not positive if there are no steps."""
    lo, hi = time_range(scope, sweep)
    return scope.builder.let("tiles", ops.apply("tl.cdiv", ops.cast(hi - lo, INT), scope.block(sweep.time)))


def stages(sweep: Sweep) -> Value:
    """For AMD, Triton 3.6 fails to pipeline a loop that has an assertion."""
    has_assertion = any(isinstance(each, BoundsCheck) for each in sweep.during)
    return constant("STAGES", where(gpu.capability > 0, config.stages, 1) if has_assertion else config.stages)


@contextmanager
def each_step(
    scope: Scope, sweep: Sweep, states: States, depth: Value | None, bounds: Bounds | None = None
) -> Iterator[Scope]:
    """A loop with the time bound to one step. `depth` is that of its software pipeline."""
    time, (lo, hi) = sweep.time, bounds or time_range(scope, sweep)
    name = "step" if sweep.is_reversed else time.name
    with scope.builder.loop(name, lo, hi, carries=states.values(), num_stages=depth) as step:
        inner = scope.inner()
        inner.bind(time, ops.named(time.name, (hi - 1 - (step - lo) if sweep.is_reversed else step).to(INT)))
        yield inner


def whole(scope: Scope, value: Value, indices: tuple[Index, ...]) -> Value:
    """With just the shape of a tile of these indices, as a loop's carry must keep."""
    shape = scope.shape(indices)
    return value if value.shape == shape else ops.call(Type(value.type.dtype, shape), "tl.broadcast_to", value, shape)


def padded(scope: Scope, node: Expr, indices: tuple[Index, ...]) -> Value:
    """A whole tile in f32, with 0 in the lanes that are out of range."""
    return whole(scope, ops.where(scope.mask(indices), scope.tensor(build.as_float(node)), 0.0), indices)


def in_state_type(scope: Scope, equation: Equation, node: Expr) -> Value:
    return narrowed(scope.tensor(node), node, equation.target.element)


def state_value(scope: Scope, sweep: Sweep, equation: Equation) -> Value:
    """Of a start or a step."""
    elements = sweep.elements(sweep.step_of(equation.destination))
    return whole(scope, in_state_type(scope, equation, equation.value), elements)


def start_states(scope: Scope, sweep: Sweep) -> States:
    return {
        each.target: scope.builder.variable(each.target.name, state_value(scope, sweep, each), spec_line(each.span))
        for each in sweep.starts
    }


def carry(scope: Scope, sweep: Sweep, step: Equation, lag: int, tile: Value) -> None:
    """Gives a state its value. With no time bound, that is its start or its last step."""
    scope.define(_own_read(step, lag, sweep.time in scope.masks), tile)


def add_outer_stores(scope: Scope, sweep: Sweep, states: States, equations: Equations) -> None:
    """Those before the first step, or after the last."""
    inner = scope.inner()
    for step in sweep.steps:
        carry(inner, sweep, step, 0, states[step.target].value)
    add_stores(inner, equations)


def add_stores(scope: Scope, equations: Equations) -> None:
    if equations:
        stores.add_stores(
            scope, tuple(_with_tile_summed(scope, each) if each.accumulates else each for each in equations)
        )


def _with_tile_summed(scope: Scope, equation: Equation) -> Equation:
    """So that a tile makes one atomic add for each element, and not one for each of its lanes."""
    dimensions, kept = scope.launch.tiling.dimensions, equation.destination.reach
    summed = tuple(each for each in equation.indices if each not in kept and each in dimensions)
    indices = tuple(each for each in equation.indices if each not in summed)
    return (
        replace(equation, value=Reduce("sum", summed, expr.TRUE, equation.value), indices=indices)
        if summed
        else equation
    )


def _own_read(step: Equation, lag: int, is_stepping: bool) -> Carried:
    return Carried(step.target, step.subscripts, lag) if is_stepping else outer_read(step)


def _lower(sweep: Sweep, scope: Scope, node: Expr) -> Value:
    """A read of other elements than the state's own is a transpose or a gather of its tile."""
    if not isinstance(node, Carried):
        return lower_value(scope, _in_base_2(node, sweep.time))
    step = sweep.step_of(node)
    tile = scope.values[_own_read(step, node.lag, sweep.time in scope.masks)]
    moved = moved_subscripts(step.subscripts, node)
    if is_permutation(step.subscripts, node) and scope.launch.fusion.held.issuperset(moved.values()):
        return _transposed(scope, tile, {own: at for own, at in moved.items() if isinstance(at, Index)}, node)
    ((own, at),) = moved.items()
    return _gathered(scope, tile, own, node, at)


def _in_base_2(node: Expr, time: Index) -> Expr:
    """A decay `exp(step * rate)` takes two instructions and not five, with the change of base in the rate."""
    if isinstance(node, Op) and node.op == "exp" and isinstance(power := node.args[0], Op) and power.op == "*":
        rate, step = sorted(power.args, key=lambda each: time in each.axes)
        if time in step.axes - rate.axes and rate.types == expr.F32:
            return Op("exp2", (Op("*", (step, rate * expr.Const(math.log2(math.e)))),))
    return node


def _transposed(scope: Scope, tile: Value, moved: dict[Index, Index], read: Load) -> Value:
    """The dimensions that are moved to have one lane, and take the places that are left."""
    dimensions = scope.launch.tiling.dimensions
    sources = {dimensions[at]: dimensions[own] for own, at in moved.items()}
    sources |= zip(
        sorted({*sources.values()} - sources.keys()), sorted(sources.keys() - {*sources.values()}), strict=True
    )
    order = tuple(sources.get(at, at) for at in range(len(tile.shape)))
    return ops.call(Type(tile.type.dtype, scope.shape(read.axes)), "tl.permute", tile, order)


def _gathered(scope: Scope, tile: Value, own: Index, read: Load, at: Expr) -> Value:
    dimension = scope.launch.tiling.dimensions[own]
    position = whole(scope, ops.cast(scope(at) - (ZERO if own.lo is expr.ZERO else scope(own.lo)), I32), (*at.axes,))
    shape = list(broadcast([tile, position]).shape)
    shape[dimension] = position.shape[dimension]
    taken = ops.call(Type(tile.type.dtype, tuple(shape)), "kl.take", tile, position, dimension)
    return ops.hinted(f"{read.tensor.name}_taken", taken)
