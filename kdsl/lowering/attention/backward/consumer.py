"""The consumers of attention's backward: their loop over tiles of keys, and the stores of dk and dv."""

import math

from kdsl.ir import ops
from kdsl.ir.printing import name_of
from kdsl.ir.statements import Store
from kdsl.ir.values import F32, I32, Type, Value, symbol
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.backward.shared import Shared
from kdsl.lowering.attention.backward.steps import Half, Tile
from kdsl.lowering.attention.backward.steps_by_features import StepsByFeatures
from kdsl.lowering.attention.backward.steps_by_keys import StepsByKeys
from kdsl.lowering.attention.hopper.shared import Work
from kdsl.lowering.attention.keys import Interior, name_row_bounds
from kdsl.lowering.casts import narrowed
from kdsl.lowering.checks import check_while_idle
from kdsl.lowering.memory import access
from kdsl.lowering.parameters import INT, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.backward_body import Pair
from kdsl.semantics import build, expr
from kdsl.transforms.rewriter import Equations


class Consumer:
    def __init__(self, shared: Shared, number: Value) -> None:
        self._shared, self._half, self._body = shared, Half(shared, number), shared.body
        self._stream, self._builder = shared.stream, shared.scope.builder
        self._pairs = shared.body.dk, shared.body.dv

    def run(self) -> None:
        shared, builder = self._shared, self._builder
        if shared.scope.launch.checks:
            with builder.only_if(self._half.number.eq(0)):
                check_while_idle(shared.scope, symbol("hopper.FLAT_LAYOUT"))
        builder.pin(
            self._half.score_layout,
            *map(self._half.sum_layout, self._pairs),
            *map(self._half.store_layout, self._pairs),
        )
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
        shared, stream, builder, half = self._shared, self._stream, self._builder, self._half
        scope = shared.scope.inner()
        for index in (*stream.batch, *filter(None, [shared.part])):
            scope.bind(index, work.known[index])
        scope.values |= work.known
        rows.bind_extremes(scope, stream, work.start, work.end)
        half.bind_rows(scope, work, half.score_layout)
        scope.tile_origins[stream.row] = (expr.ZERO,)
        name_row_bounds(scope, stream)
        interior = Interior(scope, work.keys)
        is_short = builder.define("is_short", work.start + scope.block(stream.rows.each) > work.end)
        dk, dv = (
            builder.variable("dk_sum", self._zeros(self._body.dk)),
            builder.variable("dv_sum", self._zeros(self._body.dv)),
        )
        first_step = builder.define("first_step", self._step)
        members = (scope(build.length(each)) for each in self._body.members)
        end_step = builder.define("end_step", first_step + math.prod(members, start=work.keys.steps).to(I32))
        shared.keys.wait(self._tile)
        tile = Tile(scope, work, interior, is_short, self._step, first_step, end_step, dk, dv)
        builder.when(shared.is_wide, StepsByFeatures(half, tile).run, StepsByKeys(half, tile).run)
        shared.keys.release(self._tile)
        shared.redo_unless_finite(dk)
        shared.redo_unless_finite(dv)
        self._store(scope, work, (dk.value, dv.value))

    def _zeros(self, pair: Pair) -> Value:
        return ops.full((self._shared.rows, self._half.width(pair)), 0, F32, self._half.sum_layout(pair))

    def _store(self, outer: Scope, work: Work, sums: tuple[Value, Value]) -> None:
        shared, builder, half = self._shared, self._builder, self._half
        placed = {}
        for pair, total in zip(self._pairs, sums, strict=True):
            layout = half.store_layout(pair)
            scope, stored = (self._with_results(outer, work, pair, each) for each in (half.sum_layout(pair), layout))
            scope.define(pair.total, total)
            placed[pair.total] = scope, stored, layout

        def store(equations: Equations) -> None:
            for equation in equations:
                target, (total, *_) = equation.target, placed.keys() & expr.walk(equation.value)
                scope, stored, layout = placed[total]
                with builder.only_if(presence(target)):
                    value = narrowed(scope.tensor(equation.value), equation.value, target.element)
                    builder.pin(value := ops.named(target.name, ws.in_layout(value, layout), stores.comment(equation)))
                    pointers, mask = access(stored, equation.destination, equation.indices, equation.predicate)
                    builder.add(Store(pointers, value, mask))

        partials = self._stream.split_kv.stores if self._stream.split_kv else ()
        builder.when(shared.is_split, lambda: store(partials), lambda: store(self._stream.equations))

    def _with_results(self, outer: Scope, work: Work, pair: Pair, layout: Value) -> Scope:
        scope, (feature,) = outer.inner(), pair.total.axes.intersection(self._stream.features)
        self._half.bind_rows(scope, work, layout)
        self._half.bind_features(scope, pair, feature, layout)
        return scope
