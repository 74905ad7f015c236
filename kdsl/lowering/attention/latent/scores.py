"""The warp group of latent attention that works out the scores and their softmax."""

from kdsl.analysis.operands import stored_operand
from kdsl.ir import ops
from kdsl.ir.values import F32, TRUE, Type, Value, Variable
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import width_of
from kdsl.lowering.attention.hopper.tiles import bind_columns
from kdsl.lowering.attention.keys import Interior, name_row_bounds
from kdsl.lowering.attention.latent.shared import PINGPONG, Shared, exists
from kdsl.lowering.attention.softmax import RowSums, any_negated, kept_weights
from kdsl.lowering.memory import load_as_stored
from kdsl.lowering.parameters import INT
from kdsl.lowering.scope import Scope


def work_out_weights(shared: Shared) -> None:
    scope, stream, builder = shared.scope.inner(), shared.stream, shared.scope.builder
    layout = ws.accumulator_layout("SCORE_LAYOUT", shared.columns)
    rows.bind(scope, stream.row, shared.start, shared.end, layout)
    name_row_bounds(scope, stream)
    interior, sums = Interior(scope, shared.keys), RowSums(scope, stream, shared.weights)
    sums.start(scope, ops.constexpr("gl.SliceLayout", 1, layout), layout)
    statistics = sums.statistics
    queries = _queries_in_registers(shared, layout)
    shared.q.wait(0)
    with builder.loop("step", shared.steps, carries=statistics) as step:
        started = _start_scores(shared, queries, step, layout)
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


def _queries_in_registers(shared: Shared, layout: Value) -> Value:
    """Those that meet the front half of the keys. That frees the shared memory for one more slot of it."""
    scope, piece, row = shared.scope.inner(), shared.body.queries[0], shared.stream.row
    layout = ops.named("QUERY_LAYOUT", ops.constexpr("gl.DotOperandLayout", 0, layout, 2))
    rows.bind(scope, row, shared.start, shared.end, layout)
    scope.bind(piece.feature, ops.named(piece.feature.name, ops.lanes(width_of(piece), INT, 1, 2, layout)))
    load = stored_operand(piece.operand)
    assert load is not None
    return scope.builder.define(load.tensor.name, load_as_stored(scope, load, (row, piece.feature)))


def _start_scores(shared: Shared, queries: Value, step: Value, layout: Value) -> Variable:
    """Gathers end in order and a fence is slow, so with pointers it waits only for the back ring."""
    builder, front, back = shared.scope.builder, shared.front, shared.back
    builder.when(shared.tma, lambda: front.wait(step), lambda: back.wait(step))
    type = Type(F32, (shared.rows, shared.columns), layout)
    total = builder.variable("next_qk", ws.wgmma(queries, ws.transposed(front.tile(step)), type))
    with builder.only_if(shared.tma):
        back.wait(step)
    for at, piece in enumerate(shared.body.keys[1:]):
        with builder.only_if(exists(piece) if at else TRUE):
            builder.assign(total, ws.wgmma(shared.q.tile(0, at), ws.transposed(back.tile(step, at)), total.value))
    return total


def _give_turn(shared: Shared, step: Value) -> None:
    """The front half of the step before waited for these scores' wgmmas, so that it runs under their softmax."""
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
