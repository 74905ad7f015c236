"""Hopper attention's consumers. The order of their waits is what hides the softmax under the wgmmas."""

from kdsl.ir import ops
from kdsl.ir.printing import name_of
from kdsl.ir.statements import Store
from kdsl.ir.values import BOOL, F32, FALSE, I32, ONE, TRUE, ZERO, Operand, Type, Value, Variable, symbol
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import COPY_LAYOUT, Shared, Work
from kdsl.lowering.attention.keys import Interior, name_row_bounds
from kdsl.lowering.attention.softmax import RowSums, any_negated, as_rows
from kdsl.lowering.casts import narrowed
from kdsl.lowering.checks import check_while_idle
from kdsl.lowering.memory import access
from kdsl.lowering.parameters import INT, constant, presence
from kdsl.lowering.scope import Scope
from kdsl.semantics.formula import config, equal


class Consumer:
    def __init__(self, shared: Shared, half: Value) -> None:
        self._shared, self._half = shared, half
        self._stream, self._builder = shared.stream, shared.scope.builder
        self._score_layout = ws.accumulator_layout("SCORE_LAYOUT", shared.columns)
        self._acc_layout = ws.accumulator_layout("ACC_LAYOUT", shared.scope.block(shared.feature))

    def run(self) -> None:
        shared, builder = self._shared, self._builder
        if shared.scope.launch.checks:
            with builder.only_if(self._half.eq(0)):
                check_while_idle(shared.scope, symbol("hopper.FLAT_LAYOUT"))
        builder.pin(self._score_layout, self._acc_layout)
        self._tile, self._step = builder.variable("tiles_done", 0), builder.variable("steps_done", 0)
        if shared.may_leak is FALSE:
            self._round(ZERO, None)
            return
        round, rounds = builder.variable("round", 0), builder.variable("rounds", 1)
        with builder.loop_while(lambda: round < rounds, (round, rounds, self._tile, self._step)):
            has_nan = builder.variable("has_nan", ops.full((shared.rows,), False, BOOL, _by_rows(self._acc_layout)))
            self._round(round.value, has_nan)
            with builder.only_if(ops.both(shared.may_leak, round.eq(0))):
                builder.call("hopper.set_flag", shared.flags, self._half, has_nan)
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
            shared.q.release(2 * tile + self._half)
            pv, acc = self._start_pv(sums, rescale, p), sums.sums[shared.product]
            builder.assign(tile, tile + 1)
            builder.assign(posted, read())
            next_qk = self._start_qk(step + 1, exists())
            builder.assign(acc, ws.wait(pv, 1, p))
            shared.v.release(step)
            builder.assign(step, step + 1)
            if has_nan is not None:
                row_max = sums.row_max and as_rows(sums.row_max.value, self._acc_layout)
                may_change = ops.hinted("may_change", (row_max.eq(row_max) if row_max else TRUE) & round.eq(0))
                flagged = ops.effect("hopper.flag_nan", acc, may_change, shared.redo_flags + work.number)
                with builder.only_if(shared.may_leak):
                    builder.assign(has_nan, has_nan | flagged)
            self._store(scope, work, sums)
            builder.assign(qk, ws.wait(next_qk, 0))

    def _start_qk(self, step: Operand, exists: Value | None) -> Value:
        """A new tile's is started whether or not the tile `exists`, which keeps a branch from around the wgmma."""
        shared, query = self._shared, ops.hinted("query", 2 * self._tile + self._half)
        if exists is not None:
            shared.q.wait(query, exists)
        shared.k.wait(step, exists or True)
        q, k = ops.named("q", shared.q.tile(query)), ops.named("k", shared.k.tile(step))
        type = Type(F32, (shared.rows, shared.columns), self._score_layout)
        return self._builder.define("next_qk", ws.wgmma(q, ws.transposed(k), type))

    def _start_pv(self, sums: RowSums, rescale: Variable, p: Variable) -> Value:
        """The wait comes before the rescale, or ptxas may put that among the previous wgmma's instructions."""
        self._shared.v.wait(self._step)
        acc = sums.sums[self._shared.product]
        if sums.row_max is not None:
            self._builder.assign(acc, acc * ops.expand(as_rows(rescale.value, self._acc_layout), 0))
        return self._builder.define("pv", ws.wgmma(p, self._shared.v.tile(self._step), acc.value))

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
        sums.start(scope, _by_rows(self._score_layout), self._acc_layout)
        return scope, sums

    def _loop_over_keys(self, scope: Scope, work: Work, sums: RowSums, qk: Variable) -> tuple[Variable, Variable]:
        """All but a tile's last wgmma. Returns the rescale and the weights for that one."""
        shared, builder, step, acc = self._shared, self._builder, self._step, sums.sums[self._shared.product]
        rescale = builder.declare("rescale", Type(F32, (shared.rows,)))
        p = builder.variable("p_operand", self._as_operand(self._softmax(scope, work, sums, ZERO, qk, rescale)))
        carries = (*sums.carries, *[rescale] * bool(sums.row_max), p, qk, step)
        with builder.loop("step", 1, work.keys.steps, carries=carries) as number:
            next_qk, pv = self._start_qk(step + 1, None), self._start_pv(sums, rescale, p)
            builder.assign(qk, ws.wait(next_qk, 1))
            shared.k.release(step + 1)
            weights = self._softmax(scope, work, sums, number, qk, rescale)
            with builder.only_if(constant("UNDER", equal(config.weights, "under"))):
                builder.call("hopper.scheduling_barrier", step)
            builder.assign(acc, ws.wait(pv, 0, p))
            shared.v.release(step)
            builder.assign(p, self._as_operand(weights))
            builder.assign(step, step + 1)
        return rescale, p

    def _softmax(self, outer: Scope, work: Work, sums: RowSums, step: Value, qk: Variable, rescale: Variable) -> Value:
        scope, stream, layout, columns = outer.inner(), self._stream, self._score_layout, self._shared.columns
        (start, end), type = work.keys.tile_at(outer, step), Type(INT, (ONE, columns), layout)
        base = ops.named(stream.base.name, ops.call(type, "hopper.column_base", start, columns, layout))
        offset = ops.call(type, "hopper.column_offset", columns, layout)
        scope.bind_lanes(stream.column, base + offset, end)
        offset = ops.named(stream.offset.name, offset.to(F32))
        scope.values |= {stream.end: end, stream.base: base, stream.offset: offset}
        scope.define(self._shared.dot.node, qk)
        score = sums.score(scope)
        with self._builder.only_if(any_negated([sums], self._interior.is_edge(start, end))):
            sums.mask(score, ops.named("mask", scope.mask((), [stream.mask]), scope.comment(stream.mask)))
        return sums.update(scope, score, rescale)

    def _as_operand(self, weights: Value) -> Value:
        dtype = self._shared.dtype
        return ops.effect("hopper.as_operand", weights, dtype, self._acc_layout, type=Type(dtype, weights.shape))

    def _bind_rows(self, scope: Scope, work: Work, layout: Value) -> None:
        start = ops.hinted("first_row", work.start + self._half * self._shared.rows)
        rows.bind(scope, self._stream.row, start, work.end, layout)
        rows.bind_features(scope, self._stream, layout)

    def _store(self, scope: Scope, work: Work, sums: RowSums) -> None:
        """A whole tile changes its layout first, so that each thread stores 16 bytes in a row."""
        self._bind_rows(scope, work, self._acc_layout)
        sums.define_results(scope, self._acc_layout)
        for equation in self._stream.equations:
            target, inner = equation.target, scope.inner()
            value = scope.spanning(scope.tensor(equation.value), equation.indices)
            value = ops.named(target.name, narrowed(value, equation.value, target.element), stores.comment(equation))
            if self._shared.feature in equation.indices:
                type = Type(value.type.dtype, value.shape, COPY_LAYOUT)
                value = ops.named(target.name, ops.call(type, "gl.convert_layout", value, COPY_LAYOUT))
                self._bind_rows(inner, work, COPY_LAYOUT)
            with self._builder.only_if(presence(target)):
                self._builder.pin(value)
                pointers, mask = access(inner, equation.destination, equation.indices, equation.predicate)
                self._builder.add(Store(pointers, value, mask))


def _by_rows(layout: Value) -> Value:
    """The layout of a vector with one number for each row."""
    return ops.constexpr("gl.SliceLayout", 1, layout)
