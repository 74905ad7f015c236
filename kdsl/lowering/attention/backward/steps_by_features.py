"""The steps of a consumer that holds half of the features of wide heads.

It works out the weights of half of a step's queries, and the consumers swap those through shared memory. That leaves no
room there for dq, which is added from registers.
"""

from kdsl.ir import ops
from kdsl.ir.statements import Store
from kdsl.ir.values import F32, Operand, Type, Value
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.backward.steps import DO, Q, Steps
from kdsl.lowering.attention.hopper.tiles import bind_columns
from kdsl.lowering.memory import access
from kdsl.lowering.scope import Scope


class StepsByFeatures(Steps):
    def run(self) -> None:
        tile, step, builder, shared = self.tile, self.step, self.builder, self.shared
        next_qk, next_dp = self._start_dots(step.value, True)
        qk, dp = builder.variable("qk", ws.wait(next_qk, 1)), builder.variable("dp", ws.wait(next_dp, 0))
        with shared.over_steps(tile.scope, tile.work, (qk, dp, tile.dk, tile.dv, step)) as (scope, start, end):
            p, ds = self._share_weights(scope, start, end, qk.value, dp.value)
            shape = scope.block(self.body.stream.key), tile.dk.value.shape[1]
            part = Type(F32, shape, self.half.sum_layout(self.body.dk))
            next_dq = builder.define("next_dq", ws.wgmma(ws.transposed(ds), self.own(self.keys(Q), 1), part))
            next_dv = builder.define("next_dv_sum", ws.wgmma(p, self._own_features(DO), tile.dv.value))
            next_dk = builder.define("next_dk_sum", ws.wgmma(ds, self._own_features(Q), tile.dk.value))
            dq = builder.define("dq_part", ws.wait(next_dq, 2))
            self._add_dq(scope, dq, start, end)
            self.check_keys(dq)
            next_qk, next_dp = self._start_dots(step + 1, step + 1 < tile.end_step)
            builder.assign(tile.dv, ws.wait(next_dv, 3))
            builder.assign(tile.dk, ws.wait(next_dk, 2))
            shared.queries.release(step)
            builder.assign(qk, ws.wait(next_qk, 1))
            builder.assign(dp, ws.wait(next_dp, 0))
            builder.assign(step, step + 1)

    def _start_dots(self, step: Value, exists: Operand) -> list[Value]:
        """They are started whether or not the step `exists`, which keeps a branch from around the wgmmas."""
        self.shared.queries.wait(step, exists)
        columns = (ws.transposed(self.own(self.shared.queries.tile(step, each), 0)) for each in (Q, DO))
        dots = (ws.wgmma(self.keys(each), own, self.scores) for each, own in zip((Q, DO), columns, strict=True))
        return [self.builder.define(name, dot) for name, dot in zip(("next_qk", "next_dp"), dots, strict=True)]

    def _share_weights(self, outer: Scope, start: Value, end: Value, qk: Value, dp: Value) -> tuple[Value, Value]:
        """The tiles of dv's weights and dk's. Two pairs take turns, so a step needs only one barrier."""
        scope, body, builder, half = outer.inner(), self.body, self.builder, self.half
        bind_columns(scope, body.stream, start + half.number * half.columns, end, half.score_layout, half.columns)
        scope.values |= {body.dk.dot.node: qk, body.dv.dot.node: dp}
        del scope.tile_origins[body.stream.row]  # keys that shared a Philox call would need shared memory too
        self.draw(scope)
        self.load_columns(scope, [body.early, body.dv.weights, *filter(None, [body.late])], half.number)
        self.mask(scope, start, end, half.number)
        ds = scope.tensor(body.early) if body.late is None else scope.tensor(body.early) * scope(body.late)
        p_tile = builder.define("p_tile", ops.call(Type(), ".index", self.shared.staging, self.step & 1))
        ds_tile = builder.define("ds_tile", ops.call(Type(), ".index", self.shared.weights, self.step & 1))
        builder.call("hopper.share_columns", (p_tile, ds_tile), (scope.tensor(body.dv.weights), ds), half.number)
        return p_tile, ds_tile

    def _own_features(self, which: int) -> Value:
        return self.own(self.shared.queries.tile(self.step, which), 1)

    def _add_dq(self, outer: Scope, dq: Value, start: Value, end: Value) -> None:
        """Features are added to the rows' pointers last, so that they become the instructions' own offsets."""
        scope, body, layout = outer.inner(), self.body, self.half.store_layout(self.body.dk)
        dq = ws.in_layout(dq, layout)
        query, feature = body.stream.key, body.dk.dot.main.feature
        rows.bind(scope, query, start, end, layout)
        scope.bind(feature, 0)
        pointers, mask = access(scope, body.dq_place, (query, feature))
        self.half.bind_features(scope, body.dk, feature, layout)
        self.builder.add(Store(pointers + scope(feature), dq, mask & scope.masks[feature], is_atomic_add=True))
