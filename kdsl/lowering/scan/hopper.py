"""A matrix state's chunks on Hopper, in Gluon. The steps are those of `chunks.py`, with the dots running meanwhile."""

from dataclasses import dataclass, replace

from kdsl.ir import ops
from kdsl.ir.statements import Store
from kdsl.ir.values import F32, I32, ONE, ZERO, Type, Value, Variable, lift
from kdsl.lowering import memory, stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.casts import narrowed
from kdsl.lowering.parameters import INT, constant, element_type, presence, stride
from kdsl.lowering.scan import chunking, program, views
from kdsl.lowering.scope import Scope
from kdsl.schedules.scan.bodies import CONSUMER_COLUMNS, HopperChunks
from kdsl.schedules.scan.factors import Factor
from kdsl.semantics.expr import Expr, Index, Load, Op
from kdsl.semantics.formula import config

_MOST_CONSUMERS, _REGISTERS = 2, 232


def lower_hopper_chunks(scope: Scope, body: HopperChunks) -> None:
    shared = _Shared(scope, body)
    scope.wait_for_previous_launch()
    scope.builder.pipeline(
        [shared.ring.variable],
        ("Keeps the ring full.", shared.produce),
        ("Takes its columns of the state through the chunks.", lambda number: _Consumer(shared, number).run()),
        _MOST_CONSUMERS,
        ops.constexpr("hopper.repeated", _REGISTERS, shared.consumers),
        shared.consumers,
    )


class _Shared:
    """The ring, whose slots have all that a chunk loads, and the tiles that the stores pass through."""

    def __init__(self, scope: Scope, body: HopperChunks) -> None:
        self.scope, self.body, self.sweep, self.matrix = scope, body, body.chunked.sweep, body.chunked.matrix
        self.consumers = constant("CONSUMERS", scope.launch.tiles[self.matrix.columns] // CONSUMER_COLUMNS)
        self.first_column = program.bind_sequence(scope, self.sweep, self.matrix.columns)
        self.names: list[Load] = [*body.loads, *body.factors]
        self._views = [*(each.view for each in body.loads.values()), *body.factors.values()]
        slots, vectors = constant("STAGES", config.stages), body.chunked.vectors
        size = constant("VECTORS", vectors.tensor.shape[-2])
        buffers = (
            ops.effect("hopper.allocate_vectors", slots, size) if name is vectors else views.buffer(slots, view)
            for name, view in zip(self.names, self._views, strict=True)
        )
        self.ring = ws.Ring(scope.builder, "ring", slots, buffers, self.consumers)
        staged = (*(each.view for each in body.stores.values()), *filter(None, [body.checkpoints]))
        self.staging = {
            each.tensor: scope.builder.variable(f"{each.tensor.name}_staging", views.buffer(self.consumers, each))
            for each in staged
        }

    def produce(self) -> None:
        scope, body = self.scope.inner(), self.body
        with chunking.each_chunk(scope, self.sweep, hoists=False) as (taken, number):
            bounds = chunking.bounds(scope, self.sweep, number)
            firsts = {each: self.first_column if self.matrix.columns in each.axes else ZERO for each in body.loads}
            tiles = (views.rows_at(scope, load, bounds, firsts[each]) for each, load in body.loads.items())
            factors = (
                (views.tile_number(scope, place, number) * views.shape_of(view)[0], ZERO)
                for place, view in body.factors.items()
            )
            descriptors = tuple(views.descriptor_of(each) for each in self._views)
            self.ring.tma_load(taken, descriptors, (*tiles, *map(lift, factors)))


@dataclass(frozen=True)
class _Running:
    """A sum of wgmmas that may not have ended."""

    token: Value
    operands: tuple[Value, ...]  # whose registers they read
    number: int  # of the last, among all that a chunk starts


class _Consumer:
    def __init__(self, shared: _Shared, number: Value) -> None:
        self._shared, self._body, self._number = shared, shared.body, number
        self._sweep, self._matrix, self._builder = shared.sweep, shared.matrix, shared.scope.builder
        scope, matrix = shared.scope, shared.matrix
        self._dtype, self._started = element_type(matrix.element), 0
        self._layouts = {
            matrix.rows: ws.accumulator_layout("STATE", scope.block(matrix.rows)),
            matrix.time: ws.accumulator_layout("VALUES", scope.block(matrix.time)),
        }
        self._first = ops.named("first_column", shared.first_column + number * CONSUMER_COLUMNS)

    def _with_columns(self, along: Index) -> Scope:
        """A scope for the accumulators whose other index is that."""
        scope, columns = self._shared.scope.inner(), self._matrix.columns
        scope.launch = replace(scope.launch, tiling=replace(scope.launch.tiling, dimensions={columns: 0, along: 1}))
        lanes = ops.lanes(lift(CONSUMER_COLUMNS), INT, 0, 2, self._layouts[along])
        scope.bind_lanes(columns, scope(columns.lo) + self._first + lanes, scope(columns.hi))
        return scope

    def run(self) -> None:
        sweep, matrix, builder, (start,) = self._sweep, self._matrix, self._builder, self._sweep.starts
        builder.pin(*self._layouts.values())
        scope, rows = self._with_columns(matrix.rows), matrix.rows
        scope.bind_lanes(rows, scope(rows.lo) + scope.lanes(rows, self._layouts[rows]), scope(rows.hi))
        zeros = ops.full((lift(CONSUMER_COLUMNS), scope.block(rows)), 0, F32, self._layouts[rows])
        first = ops.where(scope.mask((rows, matrix.columns)), program.in_state_type(scope, start, start.value), zeros)
        state = builder.variable(start.target.name, first)
        program.add_outer_stores(scope, sweep, {start.target: state}, sweep.before)
        values = self._with_columns(matrix.time)
        probe = builder.variable("probe", ops.full((lift(CONSUMER_COLUMNS), ONE), 0, F32, self._layouts[matrix.time]))
        with chunking.each_chunk(scope, sweep, carries=(state, probe), hoists=False) as (taken, number):
            self._add_chunk(
                chunking.with_lanes(values, sweep, number, self._layouts[matrix.time]), taken, number, state, probe
            )
        program.add_outer_stores(scope, sweep, {start.target: state}, sweep.after)
        self._flag(scope, ops.call(Type(), "hopper.has_nonfinite", state, probe))
        builder.call("hopper.wait_for_stores")

    def _flag(self, scope: Scope, is_redone: Value) -> None:
        flags, (pointers, _) = self._body.flags.tensor, memory.access(scope, self._body.flags)
        part = self._first // CONSUMER_COLUMNS
        at = pointers + part * stride(flags, len(flags.shape) - 1)
        self._builder.add(Store(at, is_redone.to(I32), part < scope(flags.shape[-1])))

    def _add_chunk(self, scope: Scope, taken: Value, number: Value, state: Variable, probe: Variable) -> None:
        matrix, builder, ring, time = self._matrix, self._builder, self._shared.ring, self._matrix.time
        entering = self._operand(f"{state.name}_in", state.value, time)
        ring.wait(taken)
        self._tiles = builder.let("tiles", ring.tiles(taken))
        queries = [ws.transposed(self._tile("query", reader)) for reader in range(len(matrix.readers))]
        reads = {query: self._start(entering, query, self._accumulator(scope)) for query in dict.fromkeys(queries)}
        builder.call("hopper.reclaim_staging")
        self._stage_checkpoint(state)
        values = self._values(scope)
        builder.assign(state, state * self._row(Factor("decay"), matrix.rows))
        operands = {
            write: self._operand("value", each, time)
            for write, each in enumerate(values)
            if write or not matrix.correction
        }
        finished: dict[Value, Value] = {}

        def read(reader: int) -> Value | _Running:
            """From the state on entry, and from all the writes but a corrected one."""
            query = queries[reader]
            if query not in finished:
                finished[query] = self._finish("entering", reads[query])
            total: Value | _Running = finished[query]
            if not matrix.has_row_decays:
                total = finished[query] * self._row(Factor("from_start", (reader,)), time)
            for write, operand in operands.items():
                total = self._start(operand, ws.transposed(self._tile("scores", reader, write)), total)
            return total

        wanted = dict.fromkeys(map(matrix.readers.index, matrix.readouts.values()))
        if matrix.correction is None:
            totals = {reader: read(reader) for reader in wanted}
        else:
            first = self._finish("predicted", read(0))
            known = self._operand("known", values[0] + scope.tensor(matrix.correction[0]) * first, time)
            solving = self._start(known, ws.transposed(self._tile("inverse")), self._accumulator(scope))
            totals = {reader: self._pinned(read(reader)) if reader else first for reader in wanted}
            values[0] = self._finish("corrected", solving)
            corrected = self._operand("value", values[0], time)
            for reader, total in totals.items():
                totals[reader] = self._start(corrected, ws.transposed(self._tile("scores", reader, 0)), total)
        advancing: Value | _Running = state.value
        for operand, key in [self._write(write, value) for write, value in enumerate(values)]:
            advancing = self._start(operand, key, advancing)
        results = {reader: self._finish("readout", total) for reader, total in totals.items()}
        for node, readout in matrix.readouts.items():
            scope.define(node, results[matrix.readers.index(readout)])
        self._add_stores(scope, number)
        for result in results.values():
            builder.assign(probe, probe + ops.reduce("gl.sum", result, 1, keep=True))
        builder.assign(state, self._finish("advanced", advancing))
        ring.release(taken)

    def _write(self, write: int, value: Value) -> tuple[Value, Value]:
        matrix = self._matrix
        decayed = value if matrix.has_row_decays else value * self._row(Factor("to_end"), matrix.time)
        return self._operand("decayed", decayed, matrix.rows), self._tile("key", write)

    def _values(self, scope: Scope) -> list[Value]:
        """A product of what is 0 past the sequence's end needs no mask."""
        matrix, layout = self._matrix, self._layouts[self._matrix.time]
        for number, node in enumerate(matrix.scalars):
            scope.define(node, self._row(Factor("scalar", (number,)), matrix.time))
        padded = [each for each in self._body.loads if matrix.columns in each.axes]
        type = self._accumulator(scope)
        for load in padded:
            tile = ops.read(
                type._replace(dtype=element_type(load.tensor.element)),
                "hopper.load_column_slice",
                self._slot(load),
                self._number * CONSUMER_COLUMNS,
                layout,
            )
            scope.define(load, ops.named(load.tensor.name, tile.to(F32)))

        def tile_of(value: Expr) -> Value:
            factors = value.args if isinstance(value, Op) and value.op == "*" else (value,)
            if all(each in (*padded, *matrix.scalars) for each in factors):
                return scope(value)
            return ops.where(
                scope.mask((matrix.columns, matrix.time)), scope.tensor(value), ops.full(type.shape, 0, F32, layout)
            )

        return [self._builder.let("value", tile_of(each.value)) for each in matrix.writes]

    def _stage_checkpoint(self, state: Variable) -> None:
        for saving in self._sweep.saving:
            rounded = narrowed(state.value, saving.value, saving.target.element)
            self._builder.call(".store", self._staging(saving.destination), rounded)

    def _add_stores(self, scope: Scope, number: Value) -> None:
        body, builder, shape = self._body, self._builder, self._accumulator(scope).shape
        staged = [each for each in self._matrix.stores if each.destination in body.stores]
        program.add_stores(scope, tuple(each for each in self._matrix.stores if each not in staged))
        for equation in staged:
            with builder.only_if(presence(equation.target)):
                value = ops.broadcast_to(stores.rounded(scope, equation), shape)
                staging = ws.transposed(self._staging(equation.destination))
                builder.call(".store", staging, value, comment=stores.comment(equation))
        builder.call("hopper.synchronise")
        bounds = chunking.bounds(scope, self._sweep, number)
        for access, load in body.stores.items():
            with builder.only_if(presence(access.tensor)):
                at = views.rows_at(scope, load, bounds, self._first)
                builder.call("hopper.store_staged", views.descriptor_of(load.view), at, self._staging(access))
        if body.checkpoints is not None:
            place = self._sweep.saving[0].destination
            at = lift((views.tile_number(scope, place, ZERO, -2), self._first, ZERO))
            builder.call("hopper.store_staged", views.descriptor_of(body.checkpoints), at, self._staging(place))

    def _staging(self, access: Load) -> Value:
        return ops.call(Type(), ".index", self._shared.staging[access.tensor].value, self._number)

    def _slot(self, name: Load) -> Value:
        return ops.item(self._tiles, self._shared.names.index(name), Type())

    def _tile(self, kind: str, *numbers: int) -> Value:
        """A factor in shared memory."""
        matrix, place = self._matrix, self._body.chunked.prepared.get(Factor(kind, numbers))
        if place is not None:
            return self._slot(place)
        vector = matrix.readers[numbers[0]].vector if kind == "query" else matrix.writes[numbers[0]].key
        assert isinstance(vector, Load)
        return self._slot(vector)

    def _row(self, factor: Factor, along: Index) -> Value:
        chunked, scope = self._body.chunked, self._shared.scope
        side, _ = factor.sides(self._sweep, self._matrix)
        length, layout = ONE if side is None else scope.block(side), self._layouts[along]
        args = self._slot(chunked.vectors), constant("AT", chunked.offsets[factor]), length, layout
        return ops.named(factor.kind, ops.read(Type(F32, (ONE, length), layout), "hopper.load_row", *args))

    def _accumulator(self, scope: Scope) -> Type:
        time = self._matrix.time
        return Type(F32, (lift(CONSUMER_COLUMNS), scope.block(time)), self._layouts[time])

    def _operand(self, name: str, tile: Value, along: Index) -> Value:
        return self._builder.define(name, ops.effect("hopper.as_operand", tile, self._dtype, self._layouts[along]))

    def _pinned(self, total: Value | _Running) -> Value | _Running:
        return total if isinstance(total, _Running) else self._builder.define("readout", total)

    def _start(self, a: Value, b: Value, total: Value | Type | _Running) -> _Running:
        earlier, acc = (total.operands, total.token) if isinstance(total, _Running) else ((), total)
        self._started += 1
        return _Running(self._builder.define("running", ws.wgmma(a, b, acc)), (*earlier, a), self._started)

    def _finish(self, name: str, total: Value | _Running) -> Value:
        if not isinstance(total, _Running):
            return total
        args = self._started - total.number, total.token, total.operands
        return self._builder.define(name, ops.effect("hopper.finish", *args, type=total.token.type))
