"""The steps of a consumer that holds half of a tile's keys. Each has five wgmmas, with its other work under them."""

from kdsl.ir import ops
from kdsl.ir.values import F32, Operand, Type, Value, Variable
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention.backward.shared import tma_place
from kdsl.lowering.attention.backward.steps import DO, Q, Steps
from kdsl.lowering.attention.hopper.tiles import bind_columns
from kdsl.lowering.scope import Scope


class StepsByKeys(Steps):
    def run(self) -> None:
        tile, step, builder = self.tile, self.step, self.builder
        qk = builder.variable("qk", ws.wait(self._start_qk(step.value, True), 0))
        with self.shared.over_steps(tile.scope, tile.work, (qk, tile.dk, tile.dv, step)) as (scope, start, end):
            bind_columns(scope, self.body.stream, start, end, self.half.score_layout)
            scope.define(self.body.dk.dot.node, qk)
            next_dq = self._multiply(scope, start, end)
            next_qk = self._start_qk(step + 1, step + 1 < tile.end_step)
            dq = builder.define("dq_part", ws.wait(next_dq, 1))
            self._add_dq(scope, dq, start, end)
            self.check_keys(dq)
            builder.assign(qk, ws.wait(next_qk, 0))
            builder.assign(step, step + 1)

    def _multiply(self, scope: Scope, start: Value, end: Value) -> Value:
        """Takes a step from its scores on. Each wgmma starts as soon as it can, and the last, for dq, is returned."""
        shared, body, builder, dk, dv = self.shared, self.body, self.builder, self.tile.dk, self.tile.dv
        self.draw(scope)
        next_dp = self._start_dot("next_dp", self.step.value, DO)
        early, late = body.early, body.late
        self.load_columns(scope, [early, body.dv.weights])
        if late is None:
            scope.define(body.dv.dot.node, builder.define("dp", ws.wait(next_dp, 0)))
        self.mask(scope, start, end)
        ds = builder.define("ds_factor", scope.tensor(early))
        p = self._as_operand("p_operand", scope.tensor(body.dv.weights))
        next_dv = self._start_sum(p, DO, dv)
        if late is not None:
            scope.define(body.dv.dot.node, builder.define("dp", ws.wait(next_dp, 1)))
            self.load_columns(scope, [late])
            ds *= scope(late)
        ds = self._as_operand("ds_operand", ds)
        next_dk = self._start_sum(ds, Q, dk)
        # Two tiles take turns, so one barrier a step keeps a consumer from overwriting what the other reads.
        ds_tile = builder.define("ds_tile", ops.call(Type(), ".index", shared.weights, self.step & 1))
        builder.call("hopper.share_weights", ds_tile, ds, self.half.number)
        builder.assign(dv, ws.wait(next_dv, 1, p))
        quarter = Type(F32, (shared.rows, shared.rows))
        started = ops.effect("hopper.keys_by_weights", self.keys(Q), ds_tile, self.half.number, type=quarter)
        next_dq = builder.define("next_dq", started)
        builder.assign(dk, ws.wait(next_dk, 1, ds))
        shared.queries.release(self.step)
        return next_dq

    def _start_qk(self, step: Value, exists: Operand) -> Value:
        """It is started whether or not the step `exists`, which keeps a branch from around the wgmma."""
        self.shared.queries.wait(step, exists)
        return self._start_dot("next_qk", step, Q)

    def _start_dot(self, name: str, step: Value, which: int) -> Value:
        queries = ws.transposed(self.shared.queries.tile(step, which))
        return self.builder.define(name, ws.wgmma(self.own(self.keys(which), 0), queries, self.scores))

    def _start_sum(self, weights: Value, which: int, total: Variable) -> Value:
        started = ws.wgmma(weights, self.shared.queries.tile(self.step, which), total.value)
        return self.builder.define(f"next_{total.name}", started)

    def _add_dq(self, scope: Scope, dq: Value, start: Value, end: Value) -> None:
        """The consumers divide the features between them if there are enough, and else the queries."""
        shared, number = self.shared, self.half.number
        by_features, half = scope.block(self.body.dk.dot.main.feature) > shared.rows, number * shared.rows
        first_row, first_feature = start + ops.choose(by_features, 0, half), ops.choose(by_features, half, 0)
        place = tma_place(scope, self.body.dq, first_row, end, first_feature)
        self.builder.call("hopper.tma_add", *place, dq, ops.call(Type(), ".index", shared.staging, number))

    def _as_operand(self, name: str, weights: Value) -> Value:
        dtype, layout = self.shared.dtype, self.half.sum_layout(self.body.dk)
        rounded = ops.effect("hopper.as_operand", weights, dtype, layout, type=Type(dtype, weights.shape))
        return self.builder.define(name, rounded)
