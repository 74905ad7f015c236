"""The consumers of attention's backward. Each step has five wgmmas, and its other work runs under them."""

import math

from kdsl.ir import ops
from kdsl.ir.printing import name_of
from kdsl.ir.statements import Store
from kdsl.ir.values import BOOL, F32, I32, ONE, Operand, Type, Value, Variable, symbol
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.backward.shared import Shared, redo_flag, tma_place
from kdsl.lowering.attention.hopper.shared import Work
from kdsl.lowering.attention.hopper.tiles import bind_columns
from kdsl.lowering.attention.keys import Interior, name_row_bounds
from kdsl.lowering.casts import dtype_of, narrowed
from kdsl.lowering.checks import check_while_idle
from kdsl.lowering.memory import access
from kdsl.lowering.parameters import INT, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.backward_weights import random_tests
from kdsl.semantics import build, expr
from kdsl.semantics.expr import Expr, walk
from kdsl.transforms.rewriter import Equations

_Q, _DO = 0, 1  # the tiles of a slot of queries. Those of keys are k and v, which their dots have on the left.


class Consumer:
    def __init__(self, shared: Shared, number: Value) -> None:
        self._shared, self._number, self._body = shared, number, shared.body
        self._stream, self._builder = shared.stream, shared.scope.builder
        self._score_layout = ws.accumulator_layout("SCORE_LAYOUT", shared.columns)
        self._acc_layout = ws.accumulator_layout("ACC_LAYOUT", shared.width)
        self._scores = Type(F32, (shared.rows, shared.columns), self._score_layout)
        self._flag = redo_flag(shared.body.progress)

    def run(self) -> None:
        shared, builder = self._shared, self._builder
        if shared.scope.launch.checks:
            with builder.only_if(self._number.eq(0)):
                check_while_idle(shared.scope, symbol("hopper.FLAT_LAYOUT"))
        builder.pin(self._score_layout, self._acc_layout)
        tile, step = self._tile, self._step = builder.variable("tiles_done", 0), builder.variable("steps_done", 0)

        def read() -> Value:
            return ops.effect("hopper.read", shared.queue, tile, len(shared.work.fields))

        posted = builder.variable("posted", read())
        with builder.loop_while(lambda: ops.item(posted.value, 0, Type(INT)) > 0, (posted, tile, step)):
            fields = builder.variables(map(name_of, shared.work.fields), posted.value, Type(INT))
            self._take_tile(shared.work.received([each.value for each in fields]))
            builder.assign(tile, tile + 1)
            builder.assign(posted, read())
        builder.call("hopper.wait_for_stores")

    def _take_tile(self, work: Work) -> None:
        shared, stream, builder, scope = self._shared, self._stream, self._builder, self._shared.scope.inner()
        for index in (*stream.batch, *filter(None, [shared.part])):
            scope.bind(index, work.known[index])
        scope.values |= work.known
        rows.bind_extremes(scope, stream, work.start, work.end)
        self._bind_rows(scope, work, self._score_layout)
        scope.tile_origins[stream.row] = (expr.ZERO,)
        name_row_bounds(scope, stream)
        interior = Interior(scope, work.keys)
        is_short = builder.define("is_short", work.start + scope.block(stream.rows.each) > work.end)
        zeros = ops.full((shared.rows, shared.width), 0, F32, self._acc_layout)
        dk, dv = builder.variable("dk_sum", zeros), builder.variable("dv_sum", zeros)
        first_step = builder.define("first_step", self._step)
        members = (scope(build.length(each)) for each in self._body.members)
        end_step = builder.define("end_step", first_step + math.prod(members, start=work.keys.steps).to(I32))
        shared.keys.wait(self._tile)
        qk = builder.variable("qk", ws.wait(self._start_qk(self._step.value, True), 0))
        with shared.over_steps(scope, work, (qk, dk, dv, self._step)) as (inner, start, end):
            bind_columns(inner, stream, start, end, self._score_layout)
            inner.define(self._body.dk.dot.node, qk)
            next_dq = self._multiply(inner, interior.is_edge(start, end) | is_short, dk, dv)
            next_qk = self._start_qk(self._step + 1, self._step + 1 < end_step)
            dq = builder.define("dq_part", ws.wait(next_dq, 1))
            self._add_dq(inner, dq, start, end)
            with builder.only_if(self._step.eq(first_step), "A key that is not finite spoils every step's dq."):
                builder.call("hopper.flag_nonfinite", dq, self._flag)
            builder.assign(qk, ws.wait(next_qk, 0))
            builder.assign(self._step, self._step + 1)
        shared.keys.release(self._tile)
        builder.call("hopper.flag_nonfinite", dk + dv, self._flag)
        self._store(scope, work, dk.value, dv.value)

    def _multiply(self, scope: Scope, is_edge: Value, dk: Variable, dv: Variable) -> Value:
        """Takes a step from its scores on. Each wgmma starts as soon as it can, and the last, for dq, is returned."""
        shared, body, builder = self._shared, self._body, self._builder
        for test in random_tests(body.dv.weights):  # Philox needs the registers that the second dot will take
            flags = scope(test)
            packed = ops.effect("hopper.as_bytes", flags, type=Type(I32, flags.shape, self._score_layout))
            scope.define(test, builder.define("kept", packed).ne(0))
        next_dp = self._start_dot("next_dp", self._step.value, _DO)
        early, late = body.early, body.late
        self._load_columns(scope, early, body.dv.weights)
        if late is None:
            scope.define(body.dv.dot.node, builder.define("dp", ws.wait(next_dp, 0)))
        self._mask(scope, is_edge)
        ds = builder.define("ds_factor", scope.tensor(early))
        p = self._as_operand("p_operand", scope.tensor(body.dv.weights))
        next_dv = self._start_sum(p, _DO, dv)
        if late is not None:
            scope.define(body.dv.dot.node, builder.define("dp", ws.wait(next_dp, 1)))
            self._load_columns(scope, late)
            ds *= scope(late)
        ds = self._as_operand("ds_operand", ds)
        next_dk = self._start_sum(ds, _Q, dk)
        # Two tiles take turns, so one barrier a step keeps a consumer from overwriting what the other reads.
        ds_tile = builder.define("ds_tile", ops.call(Type(), ".index", shared.weights, self._step & 1))
        builder.call("hopper.share_weights", ds_tile, ds, self._number)
        builder.assign(dv, ws.wait(next_dv, 1, p))
        half = Type(F32, (shared.rows, shared.rows))
        started = ops.effect("hopper.keys_by_weights", self._keys(_Q), ds_tile, self._number, type=half)
        next_dq = builder.define("next_dq", started)
        builder.assign(dk, ws.wait(next_dk, 1, ds))
        shared.queries.release(self._step)
        return next_dq

    def _mask(self, scope: Scope, is_edge: Value) -> None:
        stream, builder = self._stream, self._builder
        tiles = {
            each: builder.variable("weight", scope.tensor(each), scope.comment(each)) for each in self._body.masked
        }
        with builder.only_if(is_edge):
            self._load_columns(edge := scope.inner(), stream.mask)
            mask = ops.named("mask", edge.mask([stream.row], [stream.mask]), scope.comment(stream.mask))
            for tile in tiles.values():
                builder.assign(tile, ops.where(mask, tile, 0.0))
        scope.values |= {node: tile.value for node, tile in tiles.items()}

    def _load_columns(self, scope: Scope, *roots: Expr) -> None:
        """Those of the producer's values for each column that these need."""
        shared, needed = self._shared, set(walk(*roots))
        for node, buffer in shared.column_buffers.items():
            if node in needed and node not in scope.values:
                arguments = shared.queries.variable, self._step, buffer, self._score_layout
                type = Type(dtype_of(node), (ONE, shared.columns), self._score_layout)
                loaded = ops.effect("hopper.load_columns", *arguments, type=type)
                value = self._builder.define(shared.name_of(node), loaded)
                scope.define(node, value.ne(0) if type.dtype is BOOL else value)

    def _keys(self, which: int) -> Value:
        return ops.call(Type(), "hopper.held_tile", self._shared.keys.variable, self._step, which)

    def _start_qk(self, step: Value, exists: Operand) -> Value:
        """It is started whether or not the step `exists`, which keeps a branch from around the wgmma."""
        self._shared.queries.wait(step, exists)
        return self._start_dot("next_qk", step, _Q)

    def _start_dot(self, name: str, step: Value, which: int) -> Value:
        keys = ops.call(Type(), "hopper.own_rows", self._keys(which), self._number)
        queries = ws.transposed(self._shared.queries.tile(step, which))
        return self._builder.define(name, ws.wgmma(keys, queries, self._scores))

    def _start_sum(self, weights: Value, which: int, total: Variable) -> Value:
        started = ws.wgmma(weights, self._shared.queries.tile(self._step, which), total.value)
        return self._builder.define(f"next_{total.name}", started)

    def _add_dq(self, scope: Scope, dq: Value, start: Value, end: Value) -> None:
        """The consumers divide the features of a wide head between them, and else the queries."""
        shared, half = self._shared, self._number * self._shared.rows
        is_wide = shared.width > shared.rows
        place = tma_place(scope, self._body.dq, start + ops.choose(is_wide, 0, half), end, ops.choose(is_wide, half, 0))
        self._builder.call("hopper.tma_add", *place, dq, ops.call(Type(), ".index", shared.staging, self._number))

    def _as_operand(self, name: str, weights: Value) -> Value:
        dtype = self._shared.dtype
        rounded = ops.effect("hopper.as_operand", weights, dtype, self._acc_layout, type=Type(dtype, weights.shape))
        return self._builder.define(name, rounded)

    def _bind_rows(self, scope: Scope, work: Work, layout: Value) -> None:
        start = ops.hinted("first_row", work.start + self._number * self._shared.rows)
        rows.bind(scope, self._stream.row, start, work.end, layout)

    def _store(self, outer: Scope, work: Work, dk: Value, dv: Value) -> None:
        """Neighbouring threads swap some results first, so that together they store whole sectors."""
        scope, shared, builder = outer.inner(), self._shared, self._builder
        self._bind_rows(scope, work, self._acc_layout)
        rows.bind_features(scope, self._stream, self._acc_layout)
        for total, acc in ((self._body.dk.total, dk), (self._body.dv.total, dv)):
            (feature,) = total.axes.intersection(self._stream.features)
            scope.define(total, ops.retyped(acc, Type(F32, (shared.rows, scope.block(feature)), self._acc_layout)))
        layout = ops.named("STORE_LAYOUT", ops.constexpr("hopper.in_fours", shared.rows, shared.width, 1))
        builder.pin(layout)
        stored = outer.inner()
        self._bind_rows(stored, work, layout)
        rows.bind_features(stored, self._stream, layout)

        def store(equations: Equations) -> None:
            for equation in equations:
                target = equation.target
                with builder.only_if(presence(target)):
                    value = narrowed(scope.tensor(equation.value), equation.value, target.element)
                    value = ops.call(Type(value.type.dtype, value.shape, layout), "gl.convert_layout", value, layout)
                    builder.pin(value := ops.named(target.name, value, stores.comment(equation)))
                    pointers, mask = access(stored, equation.destination, equation.indices, equation.predicate)
                    builder.add(Store(pointers, value, mask))

        partials = self._stream.split_kv.stores if self._stream.split_kv else ()
        builder.when(shared.is_split, lambda: store(partials), lambda: store(self._stream.equations))
