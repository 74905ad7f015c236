"""The producer of attention's backward."""

from collections.abc import Iterable
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import I32, TRUE, Operand, Type, Value, symbol
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.backward.shared import Shared, tma_place
from kdsl.lowering.attention.hopper.shared import Work
from kdsl.lowering.attention.keys import KeyRange, find_keys
from kdsl.lowering.parameters import INT, pointer
from kdsl.lowering.scope import Scope
from kdsl.lowering.warp_specialisation import Ring
from kdsl.semantics.expr import Index


class Producer:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._stream, self._builder = shared, shared.stream, shared.scope.builder
        self._tile, self._step = self._builder.variable("tiles_done", 0), self._builder.variable("steps_done", 0)

    def run(self) -> None:
        scope, stream, builder = self._shared.scope.inner(), self._stream, self._builder
        work, (tiles, batches) = builder.variable("work", ops.PROGRAM), rows.tile_counts(scope, stream)
        part = self._shared.part
        works = tiles * batches * (scope(part.hi) if part else 1)
        with builder.loop_while(lambda: work < works, (work, self._tile, self._step)):
            start, end = rows.locate(scope, stream, work.to(INT), part, False)
            with builder.only_if(TRUE if stream.row.is_rectangular else start < end):
                self._load_tile(scope, start.value, end.value)
            counter = pointer(self._shared.body.progress)
            builder.assign(work, ops.effect("hopper.take_work", counter, type=Type(I32)))
        builder.call("hopper.post", self._shared.queue, self._tile, (0,), comment="No steps: the work ends.")

    def _load_tile(self, scope: Scope, start: Value, end: Value) -> None:
        shared, stream, builder, body = self._shared, self._stream, self._builder, self._shared.body
        rows.bind_extremes(scope, stream, start, end)
        queries = find_keys(scope, stream, by_lanes=False)
        beyond = (scope(stream.column.hi) - queries.bounds[0][1]) // queries.block if body.slides else None
        if shared.part:
            queries = _part_of(scope, queries, shared.part)
        why = "With no queries, it takes one step on zeros."
        queries.steps = builder.define("steps", ops.maximum(queries.steps, 1), why)
        rotation = start if beyond is None else builder.define("rotation", ops.maximum(beyond, 0) % queries.steps)
        shared.work = Work(queries, rotation, start, end, {node: scope(node) for node in shared.known})
        builder.call("hopper.post", shared.queue, self._tile, tuple(shared.work.fields))
        first_step = builder.define("first_step", self._step)
        with shared.over_steps(scope, shared.work, [self._step]) as (inner, *columns):
            self._store_columns(inner, *columns)
            _load(shared.queries, self._step, (tma_place(inner, each.columns, *columns) for each in (body.dk, body.dv)))
            with builder.only_if(self._step.eq(first_step), "The keys' slot is the last to come free."):
                _load(shared.keys, self._tile, (tma_place(scope, each.rows, start, end) for each in (body.dk, body.dv)))
            builder.assign(self._step, self._step + 1)
        builder.assign(self._tile, self._tile + 1)

    def _store_columns(self, scope: Scope, start: Value, end: Value) -> None:
        """They are loaded before the slot is free, which hides that wait."""
        shared, builder, column = self._shared, self._builder, self._stream.column
        if not shared.column_buffers:
            return
        rows.bind(scope, column, start, end, symbol("hopper.QUERY_LAYOUT"))
        values = tuple(
            builder.define(shared.name_of(each), ops.where(scope.masks[column], scope.tensor(each), False))
            for each in shared.column_buffers
        )
        ring, buffers = shared.queries.variable, tuple(shared.column_buffers.values())
        builder.call("hopper.wait_free", ring, self._step)
        builder.call("hopper.store_columns", ring, self._step, buffers, values)


def _part_of(scope: Scope, queries: KeyRange, part: Index) -> KeyRange:
    """A program's share of the steps, which lie in one interval."""
    ((lo, hi),), builder = queries.bounds, scope.builder
    first, end = (each * queries.steps // scope(part.hi) for each in (scope(part), scope(part) + 1))
    part_lo = builder.define("part_lo", lo + first * queries.block)
    part_hi = builder.define("part_hi", ops.minimum(lo + end * queries.block, hi))
    return replace(queries, bounds=[(part_lo, part_hi)], steps=builder.define("steps", end - first))


def _load(ring: Ring, number: Operand, places: Iterable[tuple[Value, Value]]) -> None:
    descriptors, coordinates = zip(*places, strict=True)
    ring.tma_load(number, descriptors, coordinates)
