"""The portable stream variant, in plain Triton.

A dot gives 0 * NaN to the rows that do not see a value. So a tile of rows whose sums have a NaN is done again: a run
of rows with one mask at a time, or else by a loop that keeps such values out of the dots.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

from kdsl.ir import ops
from kdsl.ir.statements import Return
from kdsl.ir.values import BOOL, F32, FALSE, I32, ONE, TRUE, ZERO, Type, Value, Variable, lift, symbol
from kdsl.lowering import stores
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.keys import Interior, KeyRange, find_keys, name_row_bounds
from kdsl.lowering.attention.operands import Step, load_queries, weighted_sum
from kdsl.lowering.attention.softmax import RowSums
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.checks import ON_HOPPER, add_checkers
from kdsl.lowering.parameters import INT, constant, count, flag, pointer
from kdsl.lowering.scope import Binding, Scope
from kdsl.schedules.plan import Launch, Plan
from kdsl.schedules.stream.body import FeatureTile, Pass, PortableStream
from kdsl.schedules.stream.geometry import DECODES, REDO_LAUNCH, WORKS, row_run, tiles_fit_blocks
from kdsl.semantics.expr import Expr, walk
from kdsl.semantics.formula import config, equal

_COLD: dict[str, Any] = {"num_stages": 1, "disable_licm": True}  # a cold loop must add no registers
_WHY = "A dot gives 0 * NaN to the rows that do not see a value, so such a tile is done again."


def lower_attention(plan: Plan, launch: Launch) -> Scope:
    body = launch.body
    assert isinstance(body, PortableStream)
    scope = Scope(plan, launch, functools.partial(rows.lower_stream_value, body.stream))
    builder, workers = scope.builder, add_checkers(scope, ON_HOPPER & (launch.tiles[body.stream.row] >= 64))
    builder.call("kl.pdl_wait", constant("OVERLAP", launch.overlap))
    if not body.is_redo:
        _tile_of_rows(scope, body, ops.named("work", workers.program))
        return scope
    assert body.redo_flags is not None
    flags, works = pointer(body.redo_flags, exists=True), count("works", WORKS)
    with (
        builder.only_if(ops.read(Type(BOOL), "kl.any_flagged", flags, works)),
        builder.loop("work", ops.program_id(INT), works, ops.PROGRAMS, hoists=False) as work,
        builder.only_if(ops.effect("kl.take_flag", flags + work)),
    ):
        _tile_of_rows(scope, body, work)
    return scope


def _flag(body: PortableStream, name: str, when: Expr) -> Value:
    return flag(name, when & ~DECODES if body.may_decode else when)


def _tile_of_rows(scope: Scope, body: PortableStream, work: Value) -> None:
    stream, builder = body.stream, scope.builder
    start, end = map(
        lift, rows.locate(scope, stream, work, stream.split_kv.index if stream.split_kv else None, body.may_decode)
    )
    if not stream.row.is_rectangular and not body.is_redo:
        with builder.only_if(start >= end):
            builder.add(Return())
    first = _Rows(scope.inner(), body, start, end, work)
    has_nan = first.run()
    if (by_runs := FALSE if body.is_redo else _flag(body, "REDO_BY_RUNS", stream.splits_rows)) is FALSE:
        return
    end, alike = rows.tile_end(scope, stream.row, start, end), scope(stream.rows_alike)
    with (
        builder.only_if(by_runs, _WHY),
        builder.only_if(ops.call(Type(BOOL), "kl.has_leak", has_nan, start, end, alike)),
        builder.region("redo_runs", "Does a tile again, for each run of rows that share a mask."),
    ):
        builder.call("tl.debug_barrier", comment="Other threads will overwrite what has been stored.")
        run = builder.variable("run_start", start)
        with builder.loop_while(lambda: ops.call(Type(BOOL), "tl.condition", run < end, disable_licm=True), [run]):
            run_end = builder.variable("run_end", ops.apply("kl.end_of_run", run, end, alike))
            _Rows(scope.inner(), body, run.value, run_end.value, work).run(first.keys.steps)
            builder.assign(run, run_end)


@dataclass(frozen=True)
class _Loop:
    """One pass through the keys."""

    work: Pass
    sums: list[RowSums]
    options: dict[str, Any]
    masks_all: bool = False  # so that it can skip a tile, or keep values out of a dot
    is_exact: bool = False


class _Rows:
    """Takes some rows through their keys, and stores their results."""

    def __init__(self, scope: Scope, body: PortableStream, start: Value, end: Value, work: Value) -> None:
        self._scope, self._body, self._stream, self._builder = scope, body, body.stream, scope.builder
        self._start, self._end, self._work = start, end, work
        rows.bind_extremes(scope, self._stream, start, end)
        rows.bind(scope, self._stream.row, start, end)
        rows.bind_features(scope, self._stream)
        self._queries: dict[FeatureTile, Value] = load_queries(scope, body)
        self.keys: KeyRange = find_keys(scope, self._stream, by_lanes=True)
        name_row_bounds(scope, self._stream)
        self._first, self._last = ZERO, self.keys.steps

    def run(self, tile_steps: Value | None = None) -> Value:
        """`tile_steps` makes it a run of a tile that is done again. Returns which rows' sums have a NaN."""
        scope, stream, body, split_kv = self._scope, self._stream, self._body, self._stream.split_kv
        is_split = FALSE if split_kv is None else TRUE if body.is_deep else constant("SPLIT", split_kv.index.hi > 1)
        if split_kv is not None:
            # A run's splits must be those of its tile, which other programs may not redo.
            steps, part, parts = tile_steps or self._last, scope(split_kv.index), scope(split_kv.index.hi)
            self._first = self._builder.define("first_step", ops.choose(is_split, part * steps // parts, 0))
            self._last = self._builder.define("end_step", ops.choose(is_split, (part + 1) * steps // parts, self._last))
        self._interior, has_nan = Interior(scope, self.keys), list[Value]()
        for each in stream.passes:
            sums = [RowSums(scope, stream, weights) for weights in each.weights]
            self._pass(_Loop(each, sums, _COLD if tile_steps else {"num_stages": constant("STAGES", config.stages)}))
            has_nan += (test for each in sums for test in each.rows_with_nan())
            for state in sums:
                state.define_results(scope)
        self._builder.when(
            is_split,
            lambda: stores.add_stores(scope.inner(), split_kv.stores if split_kv else ()),
            lambda: stores.add_stores(scope.inner(), stream.equations),
        )
        return ops.hinted("has_nan", functools.reduce(operator.or_, has_nan, FALSE))

    def _pass(self, loop: _Loop) -> None:
        stream, builder, exact_loop = (
            self._stream,
            self._builder,
            replace(loop, options=_COLD, masks_all=True, is_exact=True),
        )
        for state in loop.sums:
            state.start(self._scope)
        # Without this test, ptxas may see a way round a loop to its last wait, and then waits after every dot.
        has_steps = self._last > self._first
        if self._body.is_redo:
            self._loop(exact_loop)
        elif stream.spans.blocks:
            self._loop_over_blocks(loop)
        else:
            skips = constant("SKIP_EMPTY", equal(config.empty, "skip")) if stream.may_skip else FALSE
            has_loads = any(
                stream.column in each.axes for each in stream.loads_beside(*stream.scores, *stream.value_scales)
            )

            def unless_empty() -> None:
                with builder.only_if(has_steps if has_loads or stream.has_holes else TRUE):
                    self._loop(loop)

            builder.when(skips, lambda: self._loop(replace(loop, masks_all=True)), unless_empty)
        exact = _flag(self._body, "EXACT_REDO", stream.needs_exact_loop)
        if exact is not FALSE and loop.options is not _COLD and not self._body.is_redo and loop.work.products:
            with builder.only_if(ops.both(exact, TRUE if stream.has_holes else self._interior.rows_differ()), _WHY):
                self._redo_exactly(exact_loop)

    def _redo_exactly(self, loop: _Loop) -> None:
        builder, flags = self._builder, self._body.redo_flags
        has_nan = builder.let(
            "has_nan", functools.reduce(operator.or_, (x for each in loop.sums for x in each.rows_with_nan()))
        )

        def here() -> None:
            # It loads the rows' values again: Triton 3.6 may move one that two loops share into the first.
            summary, results = "Sums a tile again, keeping NaN and infinity out of the dots.", self._carries(loop)
            with (
                builder.only_if(ops.any(ops.expand(has_nan.to(I32), 0))),
                builder.region("redo_exactly", summary, results),
            ):
                for state in loop.sums:
                    state.start(self._scope)
                self._loop(loop)

        def later() -> None:
            assert flags is not None
            builder.call("kl.set_flag", pointer(flags, exists=True) + self._work, has_nan)

        builder.when(FALSE if flags is None else constant("REDO_LAUNCH", REDO_LAUNCH), later, here)

    def _carries(self, loop: _Loop) -> list[Variable]:
        return [variable for each in loop.sums for variable in each.carries]

    def _loop(self, loop: _Loop) -> None:
        with self._builder.loop("step", self._first, self._last, carries=self._carries(loop), **loop.options) as step:
            self._step(loop, step)

    def _loop_over_blocks(self, loop: _Loop) -> None:
        """Sets a bit for each of the next tiles that some row may see, and for each that is whole, and visits those."""
        scope, stream, builder, blocks = self._scope.inner(), self._stream, self._builder, self._stream.spans.blocks
        assert blocks is not None
        block, ahead, carries = self.keys.block, scope.block(blocks.column), self._carries(loop)
        run = builder.let("run", ops.maximum(ops.minimum(scope(blocks.length), block), 1).to(INT))
        height = constant("ROW_RUN", row_run(stream, scope.launch.tiles[stream.row]))
        last_row = rows.tile_end(scope, stream.row, self._start, self._end) - 1
        row = ops.named(blocks.row.name, ops.minimum(self._start + scope.lanes(blocks.row) * height, last_row))
        scope.bind(blocks.row, row, Binding(row >= 0))
        with builder.loop("chunk", self._first, self._last, ahead, carries=carries) as chunk:
            steps = builder.let("steps_ahead", chunk + scope.lanes(blocks.column))
            exists, (starts, ends) = builder.let("exists", steps < self._last), self.keys.tile_at(scope, steps)
            some, every = (
                builder.variable("some", ops.full((ONE, ahead), False, BOOL)),
                builder.variable("every", exists),
            )
            with builder.loop("offset", 0, block + run - 1, run, carries=(some, every)) as offset:
                sample = ops.named(blocks.column.name, ops.minimum(starts + ops.minimum(offset, block - 1), ends - 1))
                scope.bind(blocks.column, sample, Binding(exists))
                holds = ops.hinted("holds", scope.mask([blocks.row, blocks.column], [blocks.condition]))
                builder.assign((some, every), ops.call(Type(), "kl.some_and_every", some, every, holds))
            wanted = builder.variable("wanted", ops.call(Type(symbol("tl.uint64")), "kl.as_bits", some))
            whole = builder.let("whole", ops.call(wanted.value.type, "kl.as_bits", every))
            visits = builder.let("visits", ops.reduce("tl.sum", some.to(I32)))
            with builder.only_if(visits > 0), builder.loop("visit", visits, carries=[*carries, wanted], **loop.options):
                builder.assign(
                    (bit := builder.declare("bit", Type(I32)), wanted), ops.call(Type(), "kl.take_lowest", wanted)
                )
                is_partial = (ops.apply(">>", whole, bit) & 1).eq(0) if blocks.is_all else FALSE
                self._step(loop, ops.named("step", chunk + bit), is_partial)

    def _step(self, loop: _Loop, number: Value, is_partial: Value = FALSE) -> None:
        scope, stream, builder = self._scope.inner(), self._stream, self._builder
        start, end = self.keys.tile_at(scope, number)
        builder.pin(start, end)
        for index in (stream.column, stream.key):
            rows.bind(scope, index, start, end)
        scope.values |= {
            stream.end: end,
            stream.near: start,
            stream.far: ops.named(stream.far.name, scope.lanes(stream.column).to(F32)),
        }
        mask = ops.named("mask", scope.mask([stream.row] * loop.masks_all, [stream.mask]), scope.comment(stream.mask))
        is_edge = (
            TRUE
            if loop.masks_all
            else self._interior.is_edge(start, end, (x.is_negated for x in loop.sums), is_partial)
        )
        if loop.masks_all:
            builder.pin(mask)
        elif stream.whole_tiles(stream.mask):
            mask = self._load_mask(scope, mask, is_edge)
        is_seen = (
            ops.reduce("tl.max", ops.reduce("tl.max", mask.to(I32), 1), 0)
            if loop.masks_all and not loop.is_exact
            else TRUE
        )
        with builder.only_if(is_seen):
            step = Step(self._body, self._queries, start, end, by_tma=not loop.masks_all)
            # Loads of whole tiles go before the dots, or Triton gives the softmax their layout.
            builder.pin(*map(scope, stream.whole_tiles(*(each.rest for each in loop.work.weights))))
            for dot in loop.work.dots:
                step.multiply_keys(scope, dot)
            scores = [each.score(scope) for each in loop.sums]
            with builder.only_if(is_edge):
                for state, score in zip(loop.sums, scores, strict=True):
                    state.mask(score, mask)
            for state, score in zip(loop.sums, scores, strict=True) if loop.sums[1:] or not loop.masks_all else ():
                source = next((each.node for each in loop.work.dots if each.node in walk(state.weights.rest)), None)
                if source is not None and dtype_of(state.weights.sums[0].node) is F32:
                    builder.assign(score, ops.apply("kl.depend_on", score, scope(source), start))
            for state, score in zip(loop.sums, scores, strict=True):
                self._accumulate(scope, step, state, score, mask if loop.is_exact else None)

    def _load_mask(self, scope: Scope, mask: Value, is_edge: Value) -> Value:
        """One that is read from a tensor goes before the dots too. A tile within one block needs just bounds."""
        stream, builder = self._stream, self._builder
        fits = flag("FITS_BLOCKS", tiles_fit_blocks(stream, scope.launch.tiles[stream.row]))
        if is_edge is TRUE:
            builder.pin(mask)
        else:
            loaded = builder.variable("mask", ops.full(scope.shape((stream.row, stream.column)), True, BOOL))
            with builder.only_if(ops.both(ops.negated(fits), is_edge)):
                builder.assign(loaded, mask)
            mask = loaded.value
        return mask if fits is FALSE else ops.choose(fits, mask & scope.mask((), [stream.within_bounds]), mask)

    def _accumulate(self, scope: Scope, step: Step, state: RowSums, score: Variable, exact_mask: Value | None) -> None:
        builder, weights = self._builder, state.weights
        products = {each: step.load_values(scope, each) for each in weights.sums if each.feature}
        builder.pin(
            *(scope(x) for each in weights.sums for x in (each.scale, None if each.feature else each.value) if x)
        )
        rescale = builder.declare("rescale", Type(F32, (scope.block(self._stream.row),)))
        p = state.update(scope, score, rescale)
        for each, values in products.items():
            acc, factor = state.sums[each], state.rounded(p)
            before = acc.value if state.row_max is None else acc * ops.expand(rescale.value, 0)
            if each.scale:
                factor = ops.named("p_scaled", ops.where(p.eq(0), 0.0, p * scope.tensor(each.scale)))
            finite = values if exact_mask is None else ops.named("finite", ops.apply("kl.finite_values", values))
            builder.assign(acc, weighted_sum(weights, each, factor, finite, before, bool(each.scale)))
            if exact_mask is not None:
                factor = state.rounded(p) * (scope.tensor(each.scale) if each.scale else 1)
                builder.assign(acc, ops.call(acc.value.type, "kl.add_nonfinite", factor, values, acc, exact_mask))
