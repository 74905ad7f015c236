"""Hopper attention's consumers. The order of their waits is what hides the softmax under the wgmmas."""

from kdsl.ir import ops
from kdsl.ir.printing import name_of
from kdsl.ir.statements import Store
from kdsl.ir.values import BOOL, F32, FALSE, I32, TRUE, ZERO, Operand, Type, Value, Variable, symbol
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import Shared, Work, copy_layout, width_of
from kdsl.lowering.attention.hopper.tiles import bind_columns
from kdsl.lowering.attention.keys import Interior, name_row_bounds
from kdsl.lowering.attention.softmax import RowSums, any_negated, as_rows, kept_weights
from kdsl.lowering.casts import narrowed
from kdsl.lowering.checks import check_while_idle
from kdsl.lowering.memory import access
from kdsl.lowering.parameters import INT, constant, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Pieces
from kdsl.semantics import build
from kdsl.semantics.formula import config, equal, minimum

_PINGPONG = constant("PINGPONG", equal(config.pingpong, "on"))


class Consumer:
    def __init__(self, shared: Shared, number: Value) -> None:
        self._shared, self._number = shared, number
        self._stream, self._builder = shared.stream, shared.scope.builder
        self._score_layout = ws.accumulator_layout("SCORE_LAYOUT", shared.columns)
        self._main, self._rest = map(width_of, shared.body.values)
        self._acc_layout = ws.accumulator_layout("ACC_LAYOUT", self._main)
        self._rest_layout = ops.constexpr("hopper.mma_layout", self._rest, 16)
        self._result_layout = ws.accumulator_layout("RESULT_LAYOUT", shared.scope.block(shared.feature))

    def run(self) -> None:
        shared, builder = self._shared, self._builder
        if shared.scope.launch.checks:
            with builder.only_if(self._number.eq(0)):
                check_while_idle(shared.scope, symbol("hopper.FLAT_LAYOUT"))
        builder.pin(self._score_layout, self._acc_layout)
        self._tile, self._step = builder.variable("tiles_done", 0), builder.variable("steps_done", 0)
        with builder.only_if(ops.both(_PINGPONG, self._number.eq(shared.consumers - 1))):
            builder.call("hopper.give_turn", 0)
        if shared.may_leak is FALSE:
            self._round(ZERO, None)
            return
        round, rounds = builder.variable("round", 0), builder.variable("rounds", 1)
        with builder.loop_while(lambda: round < rounds, (round, rounds, self._tile, self._step)):
            has_nan = builder.variable("has_nan", ops.full((shared.rows,), False, BOOL, _by_rows(self._result_layout)))
            self._round(round.value, has_nan)
            with builder.only_if(ops.both(shared.may_leak, round.eq(0))):
                builder.call("hopper.set_flag", shared.flags, self._number, has_nan)
                builder.assign(rounds, rounds + ops.effect("hopper.any_flag", shared.flags).to(I32))
            builder.assign(round, round + 1)

    def _round(self, round: Value, has_nan: Variable | None) -> None:
        shared, builder, tile, step = self._shared, self._builder, self._tile, self._step

        def read() -> Value:
            return ops.effect("hopper.read", shared.queue, tile + round, len(shared.work.fields))

        def exists() -> Value:
            return ops.item(posted.value, 0, Type(INT)) > 0

        posted = builder.variable("posted", read())
        qk = builder.variable("qk", ws.wait(self._start_qk(step, exists()), 0))
        with builder.loop_while(exists, (posted, qk, tile, step, *filter(None, [has_nan]))):
            shared.k.release(step)
            fields = builder.variables(map(name_of, shared.work.fields), posted.value, Type(INT))
            work = shared.work.received([each.value for each in fields])
            scope, sums = self._start_tile(work)
            rescale, p = self._loop_over_keys(scope, work, sums, qk)
            shared.q.release(shared.query_number(tile, self._number))
            pv, acc = self._start_pv(sums, rescale, p), sums.sums[shared.product]
            builder.assign(tile, tile + 1)
            builder.assign(posted, read())
            next_qk = self._start_qk(step + 1, exists())
            self._end_pv(sums, pv, self._groups(shared.body.keys), p)
            builder.assign(step, step + 1)
            builder.assign(acc, self._with_the_rest(acc))
            if has_nan is not None:
                row_max = sums.row_max and as_rows(sums.row_max.value, self._result_layout)
                may_change = ops.hinted("may_change", (row_max.eq(row_max) if row_max else TRUE) & round.eq(0))
                flagged = ops.effect("hopper.flag_nan", acc, may_change, shared.redo_flags + work.number)
                with builder.only_if(shared.may_leak):
                    builder.assign(has_nan, has_nan | flagged)
            self._store(scope, work, sums)
            builder.assign(qk, ws.wait(next_qk, 0))

    def _start_qk(self, step: Operand, exists: Value | None) -> Value:
        """A new tile's is started whether or not the tile `exists`, which keeps a branch from around the wgmma."""
        shared, query = self._shared, self._shared.query_number(self._tile, self._number)
        if exists is not None:
            shared.q.wait(query, exists)
        shared.k.wait(step, exists or True)
        q, k = ops.named("q", shared.q.tiles(query)), ops.named("k", shared.k.tiles(step))
        type = Type(F32, (shared.rows, shared.columns), self._score_layout)
        return self._builder.define("next_qk", ops.effect("hopper.queries_by_keys", q, k, type=type))

    def _start_pv(self, sums: RowSums, rescale: Variable, p: Variable) -> tuple[Value, Value]:
        """The wait comes before the rescale, or ptxas may put that among the previous wgmma's instructions."""
        builder, ring, acc, rest = self._builder, self._shared.v, sums.sums[self._shared.product], self._acc_rest
        ring.wait(self._step)
        if sums.row_max is not None:
            builder.assign(acc, acc * ops.expand(as_rows(rescale.value, self._acc_layout), 0))
            with builder.only_if(self._rest):
                builder.assign(rest, rest * ops.expand(as_rows(rescale.value, self._rest_layout), 0))
        pv = builder.define("pv", ws.wgmma(p, ring.tile(self._step), acc.value))
        weights = ops.call(p.value.type, "hopper.operand_for", p, self._rest_layout)
        pv_rest = ops.choose(self._rest, ws.wgmma(weights, ring.tile(self._step, 1), rest.value), None)
        return pv, builder.define("pv_rest", pv_rest)

    def _end_pv(self, sums: RowSums, pv: tuple[Value, Value], pending: Operand, p: Variable) -> None:
        self._builder.assign(sums.sums[self._shared.product], ws.wait(pv[0], pending, p))
        with self._builder.only_if(self._rest):
            self._builder.assign(self._acc_rest, ws.wait(pv[1], pending))
        self._shared.v.release(self._step)

    def _groups(self, pieces: Pieces) -> Value:
        """How many wgmmas a wait must count for these."""
        return constant(
            f"{pieces[0].feature.name.upper()}_PIECES", build.total(minimum(each.width, 1) for each in pieces)
        )

    def _with_the_rest(self, acc: Variable) -> Value:
        """Both accumulators as one tile, so that the epilogue is written once."""
        shared = self._shared
        whole = Type(F32, (shared.rows, shared.scope.block(shared.feature)), self._result_layout)
        joined = ops.call(whole, "hopper.side_by_side", acc, self._acc_rest)
        return ops.retyped(ops.choose(self._rest, joined, acc), whole)

    def _start_tile(self, work: Work) -> tuple[Scope, RowSums]:
        scope, stream = self._shared.scope.inner(), self._stream
        for index in stream.batch:
            scope.bind(index, work.known[index])
        scope.values |= work.known
        rows.bind_extremes(scope, stream, work.start, work.end)
        self._bind_rows(scope, work, self._score_layout)
        name_row_bounds(scope, stream)
        self._interior = Interior(scope, work.keys)
        sums = RowSums(scope, stream, stream.passes[0].weights[0])
        sums.start(scope, _by_rows(self._score_layout), self._acc_layout, self._main)
        zeros = ops.full((self._shared.rows, self._rest), 0, F32, self._rest_layout)
        self._acc_rest = self._builder.variable("acc_rest", ops.choose(self._rest, zeros, None))
        return scope, sums

    def _loop_over_keys(self, scope: Scope, work: Work, sums: RowSums, qk: Variable) -> tuple[Variable, Variable]:
        """All but a tile's last wgmma. Returns the rescale and the weights for that one."""
        shared, builder, step = self._shared, self._builder, self._step
        rescale = builder.declare("rescale", Type(F32, (shared.rows,)))
        p = builder.variable("p_operand", self._as_operand(self._softmax(scope, work, sums, ZERO, qk, rescale)))
        carries = (*sums.carries, self._acc_rest, *[rescale] * bool(sums.row_max), p, qk, step)
        with builder.loop("step", 1, work.keys.steps, carries=carries) as number:
            with builder.only_if(_PINGPONG):
                builder.call("hopper.take_turn", self._number)
            next_qk, pv = self._start_qk(step + 1, None), self._start_pv(sums, rescale, p)
            with builder.only_if(_PINGPONG):
                builder.call("hopper.give_turn", (self._number + 1) % shared.consumers)
            builder.assign(qk, ws.wait(next_qk, self._groups(shared.body.values)))
            shared.k.release(step + 1)
            weights = self._softmax(scope, work, sums, number, qk, rescale)
            with builder.only_if(constant("UNDER", equal(config.weights, "under"))):
                builder.call("hopper.scheduling_barrier", step)
            self._end_pv(sums, pv, 0, p)
            builder.assign(p, self._as_operand(weights))
            builder.assign(step, step + 1)
        return rescale, p

    def _softmax(self, outer: Scope, work: Work, sums: RowSums, step: Value, qk: Variable, rescale: Variable) -> Value:
        scope, stream, (start, end) = outer.inner(), self._stream, work.keys.tile_at(outer, step)
        bind_columns(scope, stream, start, end, self._score_layout)
        scope.define(self._shared.body.score, qk)
        score = sums.score(scope)
        with self._builder.only_if(any_negated([sums], self._interior.is_edge(start, end))):
            sums.mask(score, ops.named("mask", scope.mask((), [stream.mask]), scope.comment(stream.mask)))
        return kept_weights(scope, self._shared.product, sums.update(scope, score, rescale))

    def _as_operand(self, weights: Value) -> Value:
        dtype = self._shared.dtype
        return ops.effect("hopper.as_operand", weights, dtype, self._acc_layout, type=Type(dtype, weights.shape))

    def _bind_rows(self, scope: Scope, work: Work, layout: Value) -> None:
        start = ops.hinted("first_row", work.start + self._number * self._shared.rows)
        rows.bind(scope, self._stream.row, start, work.end, layout)
        rows.bind_features(scope, self._stream, layout)

    def _store(self, scope: Scope, work: Work, sums: RowSums) -> None:
        """A whole tile changes its layout first, so that each thread stores 16 bytes in a row."""
        self._bind_rows(scope, work, self._result_layout)
        sums.define_results(scope, self._result_layout)
        stored = ops.named("STORE_LAYOUT", copy_layout(scope.block(self._shared.feature)))
        for equation in self._stream.equations:
            target, inner = equation.target, scope.inner()
            value = scope.spanning(scope.tensor(equation.value), equation.indices)
            value = ops.named(target.name, narrowed(value, equation.value, target.element), stores.comment(equation))
            if self._shared.feature in equation.indices:
                type = Type(value.type.dtype, value.shape, stored)
                value = ops.named(target.name, ops.call(type, "gl.convert_layout", value, stored))
                self._bind_rows(inner, work, stored)
            with self._builder.only_if(presence(target)):
                self._builder.pin(value)
                pointers, mask = access(inner, equation.destination, equation.indices, equation.predicate)
                self._builder.add(Store(pointers, value, mask))


def _by_rows(layout: Value) -> Value:
    """The layout of a vector with one number for each row."""
    return ops.constexpr("gl.SliceLayout", 1, layout)
