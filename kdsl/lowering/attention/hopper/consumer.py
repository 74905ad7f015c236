"""Hopper attention's consumers. The order of their waits is what hides the softmax under the wgmmas."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from kdsl.ir import ops
from kdsl.ir.printing import name_of
from kdsl.ir.values import BOOL, F32, FALSE, I32, TRUE, ZERO, Operand, Type, Value, Variable, symbol
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.epilogue import store_results
from kdsl.lowering.attention.hopper.shared import Shared, Work, width_of
from kdsl.lowering.attention.hopper.softmax import UNDER, LazySoftmax, by_rows, scaled_rows
from kdsl.lowering.attention.hopper.tiles import bind_columns, bind_rows
from kdsl.lowering.attention.keys import Interior, name_row_bounds
from kdsl.lowering.attention.softmax import RowSums, any_negated, as_rows, kept_weights
from kdsl.lowering.checks import check_while_idle
from kdsl.lowering.parameters import INT, constant, flag
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Pieces
from kdsl.schedules.stream.geometry import tiles_fit_blocks
from kdsl.semantics import build
from kdsl.semantics.formula import config, equal, minimum

_PINGPONG = constant("PINGPONG", equal(config.pingpong, "on"))


class Consumer:
    def __init__(self, shared: Shared, number: Value) -> None:
        self._shared, self._number = shared, number
        self._stream, self._builder = shared.stream, shared.scope.builder
        self._main, self._rest = map(width_of, shared.body.values)
        bits = ops.choose(flag("FP8_SCORES", shared.types.fp8_scores), 8, 16)
        self._score_layout = ops.named("SCORE_LAYOUT", ops.constexpr("hopper.mma_layout", shared.columns, bits))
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
            has_nan = builder.variable("has_nan", ops.full((shared.rows,), False, BOOL, by_rows(self._result_layout)))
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
            p = self._loop_over_keys(scope, work, sums, qk)
            shared.q.release(shared.query_number(tile, self._number))
            builder.assign(tile, tile + 1)
            builder.assign(posted, read())
            with self._in_turn():
                pv, acc = self._start_pv(sums, p), sums.sums[shared.product]
                next_qk = self._start_qk(step + 1, exists())
            self._end_pv(sums, pv, self._groups(shared.body.keys), p)
            builder.assign(step, step + 1)
            builder.assign(acc, self._with_the_rest(acc))
            row_sum = as_rows(sums.finish(), self._result_layout) if isinstance(sums, LazySoftmax) else None
            if has_nan is not None:
                may_change = ops.hinted("may_change", (row_sum.eq(row_sum) if row_sum else TRUE) & round.eq(0))
                flagged = ops.effect("hopper.flag_nan", acc, may_change, shared.redo_flags + work.number)
                with builder.only_if(shared.may_leak):
                    builder.assign(has_nan, has_nan | flagged)
            self._store(scope, work, sums)
            builder.assign(qk, ws.wait(next_qk, 0))
        if shared.tma_result is not FALSE:
            with builder.only_if(shared.tma_result):
                builder.call("hopper.finish_stores")

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Around the start of wgmmas, so that each consumer's run beside the others' softmax."""
        with self._builder.only_if(_PINGPONG):
            self._builder.call("hopper.take_turn", self._number)
        yield
        with self._builder.only_if(_PINGPONG):
            self._builder.call("hopper.give_turn", (self._number + 1) % self._shared.consumers)

    def _start_qk(self, step: Operand, exists: Value | None) -> Value:
        """A new tile's is started whether or not the tile `exists`, which keeps a branch from around the wgmma."""
        shared, query = self._shared, self._shared.query_number(self._tile, self._number)
        if exists is not None:
            shared.q.wait(query, exists)
            shared.k.wait(step, exists)
        q, k = ops.named("q", shared.q.tiles(query)), ops.named("k", shared.k.tiles(step))
        type = Type(F32, (shared.rows, shared.columns), self._score_layout)
        return self._builder.define("next_qk", ops.effect("hopper.queries_by_keys", q, k, type=type))

    def _start_pv(self, sums: RowSums, p: Variable) -> tuple[Value, Value]:
        builder, ring = self._builder, self._shared.v
        ring.wait(self._step)
        pv = builder.define("pv", ws.wgmma(p, ring.tile(self._step), sums.sums[self._shared.product].value))
        weights = ops.call(p.value.type, "hopper.operand_for", ops.guarded(p.value, self._rest), self._rest_layout)
        pv_rest = ops.choose(self._rest, ws.wgmma(weights, ring.tile(self._step, 1), self._acc_rest.value), None)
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
        bind_rows(scope, stream, self._first_row(work), work.end, self._score_layout)
        name_row_bounds(scope, stream)
        self._interior = Interior(scope, work.keys)
        (weights,) = stream.weights
        sums = RowSums(scope, stream, weights) if weights.row_max is None else self._lazy_softmax(scope)
        sums.start(scope, by_rows(self._score_layout), self._acc_layout, self._main)
        zeros = ops.full((self._shared.rows, self._rest), 0, F32, self._rest_layout)
        self._acc_rest = self._builder.variable("acc_rest", ops.choose(self._rest, zeros, None))
        return scope, sums

    def _lazy_softmax(self, scope: Scope) -> LazySoftmax:
        speculates = flag("SPECULATES", self._shared.body.speculates)
        return LazySoftmax(scope, self._stream, self._score_layout, self._shared.dtype, speculates)

    def _loop_over_keys(self, outer: Scope, work: Work, sums: RowSums, qk: Variable) -> Variable:
        """All but a tile's last wgmma. Returns the weights for that one."""
        shared, builder, step = self._shared, self._builder, self._step
        score = self._score(scope := outer.inner(), work, sums, ZERO, qk)
        weights = sums.begin(score) if isinstance(sums, LazySoftmax) else self._plain_weights(scope, sums, score)
        p = builder.variable("p_operand", self._as_operand(scope, weights))
        carries = (*sums.carries, self._acc_rest, p, qk, step)
        with builder.loop("step", 1, work.keys.steps, carries=carries) as number:
            shared.k.wait(step + 1)
            with self._in_turn():
                next_qk, pv = self._start_qk(step + 1, None), self._start_pv(sums, p)
            builder.assign(qk, ws.wait(next_qk, self._groups(shared.body.values)))
            shared.k.release(step + 1)
            score = self._score(scope := outer.inner(), work, sums, number, qk)
            self._take_in(scope, sums, score, pv, p)
            builder.assign(step, step + 1)
        return p

    def _take_in(self, scope: Scope, sums: RowSums, score: Variable, pv: tuple[Value, Value], p: Variable) -> None:
        """Leaves a step's weights in `p`, once the wgmma that reads the last step's has ended."""
        builder, rescale = self._builder, functools.partial(self._rescale, sums)

        def wait() -> None:
            self._end_pv(sums, pv, 0, p)

        def keep(weights: Value) -> None:
            builder.assign(p, self._as_operand(scope, weights))

        def wait_and_keep(weights: Value) -> None:
            with builder.only_if(UNDER):
                builder.call("hopper.scheduling_barrier", self._step)
            wait()
            keep(weights)

        def check_first(softmax: LazySoftmax) -> None:
            with softmax.checking_first(score, rescale) as weights:
                wait_and_keep(weights)

        if isinstance(sums, LazySoftmax):
            builder.when(sums.speculates, lambda: sums.speculate(score, wait, keep, rescale), lambda: check_first(sums))
        else:
            wait_and_keep(self._plain_weights(scope, sums, score))

    def _plain_weights(self, scope: Scope, sums: RowSums, score: Variable) -> Value:
        return sums.update(scope, score, self._builder.declare("rescale", Type()))

    def _score(self, scope: Scope, work: Work, sums: RowSums, visit: Value, qk: Variable) -> Variable:
        """Binds the step's columns, and masks its scores if it has to."""
        shared, stream, builder = self._shared, self._stream, self._builder
        step, is_partial = visit, FALSE
        if stream.spans.blocks:
            posted = ops.effect("hopper.read", shared.step_queue, self._step + int(visit is not ZERO), 2)
            step, partial = (each.value for each in builder.variables(("key_tile", "is_partial"), posted, Type(INT)))
            is_partial = partial.ne(0)
        start, end = work.keys.tile_at(scope, step)
        bind_columns(scope, stream, start, end, self._score_layout)
        scope.define(shared.body.score, qk)
        score = sums.score(scope)
        with builder.only_if(any_negated([sums], self._interior.is_edge(start, end, is_partial))):
            sums.mask(score, self._mask(scope))
        return score

    def _mask(self, scope: Scope) -> Value:
        """A tile that lies in one block of a block-sparse mask needs just its bounds."""
        stream = self._stream
        mask = scope.mask((), [stream.mask])
        if (fits := flag("FITS_BLOCKS", tiles_fit_blocks(stream, scope.launch.tiles[stream.rows.each]))) is not FALSE:
            mask = ops.choose(fits, scope.mask((), [stream.within_bounds]), mask)
        return ops.named("mask", mask, scope.comment(stream.mask))

    def _rescale(self, sums: RowSums, factors: Value) -> None:
        builder, acc, rest = self._builder, sums.sums[self._shared.product], self._acc_rest
        builder.assign(acc, scaled_rows(acc, factors))
        with builder.only_if(self._rest):
            builder.assign(rest, scaled_rows(rest, factors))

    def _as_operand(self, scope: Scope, weights: Value) -> Value:
        dtype, kept = self._shared.dtype, kept_weights(scope, self._shared.product, weights)
        return ops.effect("hopper.as_operand", kept, dtype, self._acc_layout, type=Type(dtype, weights.shape))

    def _first_row(self, work: Work) -> Value:
        return ops.hinted("first_row", work.start + self._number * self._shared.rows)

    def _store(self, scope: Scope, work: Work, sums: RowSums) -> None:
        bind_rows(scope, self._stream, self._first_row(work), work.end, self._result_layout)
        sums.define_results(scope, self._result_layout)
        store_results(scope, self._shared, self._number, self._first_row(work), work.end)
