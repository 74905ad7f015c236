"""Hopper attention's producer."""

from contextlib import ExitStack
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import FALSE, I32, TRUE, ZERO, Operand, Type, Value, Variable, symbol
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.blocks import BlockTests
from kdsl.lowering.attention.hopper.loader import Loader
from kdsl.lowering.attention.hopper.shared import Shared, Work
from kdsl.lowering.attention.hopper.tiles import descriptor_of, first_feature, gather, tma_positions
from kdsl.lowering.attention.keys import KeyRange, find_keys
from kdsl.lowering.parameters import INT, count, pointer
from kdsl.lowering.scope import Scope
from kdsl.schedules.plan import IS_DYNAMIC
from kdsl.schedules.stream.hopper import TMA_QUERIES
from kdsl.semantics import expr
from kdsl.semantics.formula import where

_DYNAMIC = count("dynamic", where(IS_DYNAMIC, 1, 0))
_BLOCKS_LAYOUT = symbol("hopper.STEPS_LAYOUT")


class Producer:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._stream, self._builder = shared, shared.stream, shared.scope.builder
        self._tile, self._loader = self._builder.variable("tiles_done", 0), Loader(shared)

    def run(self) -> None:
        shared, builder = self._shared, self._builder
        if shared.may_leak is FALSE:
            self._round(FALSE)
            return
        rounds = ops.choose(shared.may_leak, 2, 1)
        with (
            builder.loop("REDO", rounds, carries=(self._tile, *self._loader.carries), unroll=True) as redo,
            builder.only_if(ops.either(ops.negated(redo), ops.effect("hopper.any_flag", shared.flags))),
        ):
            self._round(redo)

    def _round(self, redo: Value) -> None:
        scope, stream, builder = self._shared.scope.inner(), self._stream, self._builder
        work, turn = builder.variable("work", ops.choose(redo, 0, ops.PROGRAM)), builder.variable("turn", 0)
        tiles, batches = rows.tile_counts(scope, stream)
        with builder.loop_while(lambda: work < tiles * batches, (work, turn, self._tile, *self._loader.carries)):
            start, end = rows.locate(scope, stream, work.to(INT), None, False)
            with builder.only_if(TRUE if stream.row.is_rectangular else start < end), ExitStack() as loops:
                if redo is not FALSE:
                    self._loop_over_runs(scope, loops, redo, work.value, start, end)
                self._load_tile(scope, redo, work.value, start.value, end.value)
            builder.assign(turn, turn + 1)
            counter = pointer(self._shared.body.tile_counter, exists=True)
            taken = ops.effect("hopper.next_work", turn, counter, _DYNAMIC, type=Type(I32))
            builder.assign(work, ops.choose(redo, turn, taken))
        self._loader.catch_up()
        self._post(redo, (0,), "No steps: the round ends.")

    def _post(self, redo: Value, fields: tuple[Operand, ...], comment: str = "") -> None:
        number = self._tile + (ZERO if redo is FALSE else redo)
        self._builder.call("hopper.post", self._shared.queue, number, fields, comment=comment)

    def _loop_over_runs(
        self, scope: Scope, loops: ExitStack, redo: Value, work: Value, start: Variable, end: Variable
    ) -> None:
        """In the second round, loops over the runs of a flagged tile's rows. In the first, the tile is one run."""
        builder, alike = self._builder, scope(self._stream.rows_alike)
        last = builder.let("row_end", ops.minimum(start + scope.block(self._stream.rows.each), end))
        flag = ops.guarded(self._shared.redo_flags, redo) + work
        runs = ops.read(Type(I32), "hopper.runs_to_redo", flag, start, last, alike)
        runs, carries = ops.choose(redo, runs, 1), (start, end, self._tile, *self._loader.carries)
        run = loops.enter_context(builder.loop("run", runs, carries=carries, hoists=False))
        with builder.only_if(redo):
            builder.assign(start, ops.where(run.eq(0), start, end))
            builder.assign(end, ops.apply("kl.end_of_run", start, last, alike))

    def _load_tile(self, scope: Scope, redo: Value, number: Value, start: Value, end: Value) -> None:
        shared, stream, builder = self._shared, self._stream, self._builder
        rows.bind_extremes(scope, stream, start, end)
        keys = find_keys(scope, stream, by_lanes=False)
        tests = stream.spans.blocks and BlockTests(scope, keys, stream.spans.blocks, (start, end), _BLOCKS_LAYOUT)
        seen = tests.count(keys.steps) if tests else keys.steps
        why = "With nothing to see, it takes one step that is all masked."
        visits = builder.define("steps", ops.maximum(seen, 1), why)
        known = {node: scope(node) for node in shared.known}
        shared.work = Work(replace(keys, steps=visits), start if redo is FALSE else number, start, end, known)
        self._post(redo, tuple(shared.work.fields))
        with builder.loop("CONSUMER", shared.consumers, unroll=True) as consumer:
            self._load_queries(scope, shared.query_number(self._tile, consumer), start + consumer * shared.rows, end)
        if tests:
            with tests.visiting(0, keys.steps, self._loader.carries) as (step, is_partial):
                self._take_step(scope, redo, start, keys, step, is_partial)
            with builder.only_if(seen.eq(0)):
                self._take_step(scope, redo, start, keys, keys.steps, TRUE)
        else:
            with builder.loop("step", visits, carries=self._loader.carries, hoists=False) as step:
                self._take_step(scope, redo, start, keys, step, FALSE)
        builder.assign(self._tile, self._tile + 1)

    def _load_queries(self, scope: Scope, number: Value, start: Value, end: Value) -> None:
        shared, stream, pieces = self._shared, self._stream, self._shared.body.queries

        def by_tma() -> None:
            tiles = [shared.body.query_tiles[each.operand] for each in pieces]
            views = [
                descriptor_of(*each, TMA_QUERIES, shared.tma_queries)
                for each in zip(pieces, (x.view for x in tiles), strict=True)
            ]
            places = zip(tiles, views, map(first_feature, pieces), strict=True)
            at = (tma_positions(scope, stream, tile, view, start, end, feature) for tile, view, feature in places)
            shared.q.tma_load(number, tuple(views), tuple(at))

        def by_pointers() -> None:
            with shared.q.gathering(number, FALSE):
                for at, piece in enumerate(pieces):
                    gather(scope, shared.q.tile(number, at), piece, stream.row, start, end, expr.TRUE)

        self._builder.when(shared.tma_queries, by_tma, by_pointers)

    def _take_step(
        self, scope: Scope, redo: Value, first_row: Value, keys: KeyRange, step: Value, is_partial: Value
    ) -> None:
        if self._stream.spans.blocks:
            self._builder.call(
                "hopper.post", self._shared.step_queue, self._loader.step, (step, ops.cast(is_partial, INT))
            )
        self._loader.take_step(scope, redo, first_row, *keys.tile_at(scope, step))
