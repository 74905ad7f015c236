"""The warp groups of latent attention that each add up half of the values' features."""

from kdsl.ir import ops
from kdsl.ir.values import F32, Type, Value, Variable
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.latent.shared import HALVES, PINGPONG, Shared
from kdsl.lowering.attention.softmax import RowSums
from kdsl.lowering.parameters import constant
from kdsl.semantics import build
from kdsl.semantics.formula import minimum

_WIDEST_WGMMA = 128  # ptxas fits each instruction in the registers that a warp group starts with


def add_up_values(shared: Shared, half: Value) -> None:
    scope, builder, feature = shared.scope, shared.scope.builder, shared.feature
    with builder.only_if(half.eq(0)):
        shared.check_subscripts()
    width, tile = scope.block(feature), scope.launch.tiles[feature]
    layout = ws.accumulator_layout("ACC_LAYOUT", constant("WGMMA_WIDTH", minimum(tile, _WIDEST_WGMMA)))
    acc = builder.variable("acc", ops.full((shared.rows, width), 0, F32, layout))
    keys = builder.define("keys", ops.choose(half.eq(0), shared.front.variable, shared.back.variable))
    with builder.loop("step", shared.steps, carries=[acc]) as step:
        shared.p.wait(step)
        rescale = builder.define("rescale", shared.p.rows(step, 1, shared.rows, layout))
        builder.assign(acc, acc * ops.expand(rescale, 0))
        with builder.only_if(ops.both(PINGPONG, half.eq(0))):
            builder.call("hopper.wait_for_signal", shared.turns, step)
        values = ops.call(Type(), "hopper.slot", keys, step)
        builder.assign(acc, ws.wait(ws.wgmma(shared.p.tile(step), values, acc.value), 0))
        builder.call("hopper.release", keys, step)
        shared.p.release(step)
    _store(shared, half, acc)


def _store(shared: Shared, half: Value, acc: Variable) -> None:
    scope, builder, feature = shared.scope.inner(), shared.scope.builder, shared.feature
    width, tile = scope.block(feature), scope.launch.tiles[feature]
    layout = ops.named("STORE_LAYOUT", ops.constexpr("hopper.sector_layout", width))
    builder.assign(acc, ws.in_layout(acc.value, layout))
    rows.bind(scope, shared.stream.row, shared.start, shared.end, layout)
    lanes = scope.from_start(feature, half * width + scope.lanes(feature, layout))
    is_even = constant(f"EVEN_{feature.name.upper()}", HALVES * tile <= build.length(feature))
    scope.bind_lanes(feature, lanes, scope(feature.hi), is_even)
    sums = RowSums(scope, shared.stream, shared.weights)
    shared.totals.wait(0)
    for at, variable in enumerate(sums.statistics):
        builder.assign(variable, shared.totals.rows(0, at, shared.rows, layout))
    sums.sums[shared.product] = acc
    sums.define_results(scope)
    shared.store(scope, has_features=True)
