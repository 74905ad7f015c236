"""The warp group of latent attention that works out the scores and their softmax."""

from kdsl.ir import ops
from kdsl.ir.values import F32, Type, Value, Variable
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.tiles import bind_columns
from kdsl.lowering.attention.keys import Interior, name_row_bounds
from kdsl.lowering.attention.latent.shared import PINGPONG, Shared
from kdsl.lowering.attention.softmax import RowSums, any_negated, kept_weights
from kdsl.lowering.scope import Scope


def work_out_weights(shared: Shared) -> None:
    scope, stream, builder = shared.scope.inner(), shared.stream, shared.scope.builder
    layout = ws.accumulator_layout("SCORE_LAYOUT", shared.columns)
    rows.bind(scope, stream.row, shared.start, shared.end, layout)
    name_row_bounds(scope, stream)
    interior, sums = Interior(scope, shared.keys), RowSums(scope, stream, shared.weights)
    sums.start(scope, ops.constexpr("gl.SliceLayout", 1, layout), layout)
    statistics = sums.statistics
    shared.q.wait(0)
    why = "Shared memory is too slow to feed a narrow wgmma with both its operands."
    q = builder.define("q", ops.effect("hopper.in_registers", shared.q.tiles(0), shared.first_half, layout), why)
    with builder.loop("step", shared.steps, carries=statistics) as step:
        shared.k.wait(step)
        type = Type(F32, (shared.rows, shared.columns), layout)
        started = builder.define("next_qk", ops.effect("hopper.queries_by_keys", q, shared.k.tiles(step), type=type))
        _give_turn(shared, step)
        inner = scope.inner()
        inner.define(shared.body.score, builder.define("qk", ws.wait(started, 0)))
        rescale = builder.declare("rescale", Type(F32, (shared.rows,)))
        score = _masked_score(shared, inner, sums, interior, step, layout)
        p = kept_weights(inner, shared.product, sums.update(inner, score, rescale))
        shared.p.hand_over(step, (p.to(shared.dtype), rescale.value))
    _give_turn(shared, shared.steps)
    shared.totals.hand_over(0, tuple(each.value for each in statistics))
    sums.define_results(scope, layout)
    shared.store(scope, has_features=False)


def _give_turn(shared: Shared, step: Value) -> None:
    """The step before gets the tensor cores once this one's scores have had them, and so runs under this softmax."""
    with shared.scope.builder.only_if(PINGPONG):
        shared.scope.builder.call("hopper.signal", shared.turns, step - 1, step > 0)


def _masked_score(
    shared: Shared, scope: Scope, sums: RowSums, interior: Interior, step: Value, layout: Value
) -> Variable:
    stream, (start, end) = shared.stream, shared.tile_at(step)
    bind_columns(scope, stream, start, end, layout)
    score = sums.score(scope)
    with scope.builder.only_if(any_negated([sums], interior.is_edge(start, end))):
        sums.mask(score, ops.named("mask", scope.mask((), [stream.mask]), scope.comment(stream.mask)))
    return score
