"""Hopper attention's producer."""

from contextlib import ExitStack
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import FALSE, I32, TRUE, ZERO, Operand, Type, Value, Variable
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import BY_TMA, Shared, Work, width_of
from kdsl.lowering.attention.hopper.tiles import first_feature, gather
from kdsl.lowering.attention.keys import find_keys, tma_rows
from kdsl.lowering.parameters import INT, count, descriptor, pointer
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Piece
from kdsl.schedules.stream.hopper import IS_DYNAMIC
from kdsl.semantics import expr
from kdsl.semantics.formula import where

_DYNAMIC = count("dynamic", where(IS_DYNAMIC, 1, 0))


class Producer:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._stream, self._builder = shared, shared.stream, shared.scope.builder
        self._tile, self._step = self._builder.variable("tiles_done", 0), self._builder.variable("steps_done", 0)

    def run(self) -> None:
        shared, builder = self._shared, self._builder
        if shared.may_leak is FALSE:
            self._round(FALSE)
            return
        rounds = ops.choose(shared.may_leak, 2, 1)
        with (
            builder.loop("REDO", rounds, carries=(self._tile, self._step), unroll=True) as redo,
            builder.only_if(ops.either(ops.negated(redo), ops.effect("hopper.any_flag", shared.flags))),
        ):
            self._round(redo)

    def _round(self, redo: Value) -> None:
        scope, stream, builder = self._shared.scope.inner(), self._stream, self._builder
        work, turn = builder.variable("work", ops.choose(redo, 0, ops.PROGRAM)), builder.variable("turn", 0)
        tiles, batches = rows.tile_counts(scope, stream)
        with builder.loop_while(lambda: work < tiles * batches, (work, turn, self._tile, self._step)):
            start, end = rows.locate(scope, stream, work.to(INT), None, False)
            with builder.only_if(TRUE if stream.row.is_rectangular else start < end), ExitStack() as loops:
                if redo is not FALSE:
                    self._loop_over_runs(scope, loops, redo, work.value, start, end)
                self._load_tile(scope, redo, work.value, start.value, end.value)
            builder.assign(turn, turn + 1)
            counter = pointer(self._shared.body.tile_counter, exists=True)
            taken = ops.effect("hopper.next_work", turn, counter, _DYNAMIC, type=Type(I32))
            builder.assign(work, ops.choose(redo, turn, taken))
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
        runs, carries = ops.choose(redo, runs, 1), (start, end, self._tile, self._step)
        run = loops.enter_context(builder.loop("run", runs, carries=carries, hoists=False))
        with builder.only_if(redo):
            builder.assign(start, ops.where(run.eq(0), start, end))
            builder.assign(end, ops.apply("kl.end_of_run", start, last, alike))

    def _load_tile(self, scope: Scope, redo: Value, number: Value, start: Value, end: Value) -> None:
        shared, stream, builder = self._shared, self._stream, self._builder
        rows.bind_extremes(scope, stream, start, end)
        keys = find_keys(scope, stream, by_lanes=False)
        why = "With nothing to see, it takes one step that is all masked."
        keys.steps = builder.define("steps", ops.maximum(keys.steps, 1), why)
        known = {node: scope(node) for node in shared.known}
        shared.work = Work(keys, start if redo is FALSE else number, start, end, known)
        self._post(redo, tuple(shared.work.fields))
        with builder.loop("CONSUMER", shared.consumers, unroll=True) as consumer:
            number = shared.query_number(self._tile, consumer)
            with shared.q.gathering(number, FALSE):
                for at, piece in enumerate(shared.body.queries):
                    first = start + consumer * shared.rows
                    gather(scope, shared.q.tile(number, at), piece, stream.row, first, end, expr.TRUE)
        with builder.loop("step", keys.steps, carries=[self._step], hoists=False) as step:
            self._load_step(scope.inner(), redo, start, *keys.tile_at(scope, step))
            builder.assign(self._step, self._step + 1)
        builder.assign(self._tile, self._tile + 1)

    def _load_step(self, scope: Scope, redo: Value, first_row: Value, start: Value, end: Value) -> None:
        shared, stream = self._shared, self._stream
        operands = ((shared.k, shared.body.keys), (shared.v, shared.body.values))
        # Conditions that the bounds of a run of rows do not capture are taken from its first row's mask.
        is_masked = redo if stream.leaves_row_tests else FALSE
        self._builder.pin(start, end)

        def by_tma() -> None:
            for ring, pieces in operands:
                descriptors, places = zip(*(self._tma_source(scope, each, start, end) for each in pieces), strict=True)
                ring.tma_load(self._step, descriptors, places)

        def is_seen(inner: Scope) -> Value:
            return TRUE if is_masked is FALSE else ops.choose(is_masked, self._seen_by(inner, first_row, end), True)

        def by_pointers() -> None:
            for (ring, pieces), wanted in zip(operands, ((), (is_seen,)), strict=True):
                with ring.gathering(self._step, FALSE if is_masked is FALSE else shared.tma):
                    for at, piece in enumerate(pieces):
                        gather(scope, ring.tile(self._step, at), piece, stream.key, start, end, stream.live, *wanted)

        self._builder.when(ops.both(shared.tma, ops.negated(is_masked)), by_tma, by_pointers)

    def _tma_source(self, scope: Scope, piece: Piece, start: Value, end: Value) -> tuple[Value, Value]:
        """The piece's descriptor, which is None if it has no features, and its coordinates."""
        load, suffix = self._shared.body.tma_loads[piece.operand], "_rest" * piece.is_rest
        view = replace(load.view, block=(*load.view.block[:-1], piece.width))
        found = descriptor(view, BY_TMA & (piece.width > 0), suffix, guard=self._shared.tma)[0]
        found = ops.guarded(found, width_of(piece)) if piece.is_rest else found
        at = ops.call(Type(), "kl.clipped_rows", found, *tma_rows(scope, load, start, end), first_feature(piece))
        return found, ops.hinted(f"{view.tensor.name}{suffix}_at", at)

    def _seen_by(self, scope: Scope, row: Value, end: Value) -> Value:
        stream = self._stream
        scope.bind(stream.row, row, row >= 0)
        scope.bind(stream.column, scope(stream.key), scope.masks[stream.key])
        scope.define(stream.end, end)
        return ops.named("is_seen", scope.mask((), [stream.mask]))
