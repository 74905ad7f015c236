"""The Hopper GEMM, in Gluon. A producer loads by TMA, and two consumers each take half of a tile's rows.

A consumer has one or two subtiles, each a wgmma's. The second lies below the first, or has the rest of the columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import FALSE, ZERO, Operand, Type, Value, Variable, lift
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.mainloop import accumulator_type, define_total
from kdsl.lowering.gemm.packed import lower_packed
from kdsl.lowering.gemm.scheduler import Tile, TileScheduler
from kdsl.lowering.parameters import INT, constant, descriptor, flag
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.hopper import CONSUMERS, WGMMA_ROWS, HopperGemm
from kdsl.schedules.contract.model import BlockLoop, TmaAccess
from kdsl.schedules.contract.packing import Repeat
from kdsl.schedules.contract.wave_tail import backs_up
from kdsl.semantics import expr, formula
from kdsl.semantics.expr import Expr, loads_in, walk


def lower_scales(scope: Scope, node: Expr) -> Value:
    """A scale's run of lanes covers the tile."""
    return scope.tensor(node.value) if type(node) is Repeat else lower_packed(scope, node)


def lower_hopper_gemm(scope: Scope, gemm: HopperGemm) -> None:
    lowering = _Lowering(scope, gemm)
    scope.wait_for_previous_launch()
    roles = ("Keeps the ring full.", lowering.produce), ("Works out half of each tile's rows.", lowering.consume)
    scope.builder.pipeline([lowering.ring.variable], *roles, CONSUMERS, lift((232, 232)))


class _Lowering:
    def __init__(self, scope: Scope, gemm: HopperGemm) -> None:
        self._scope, self._builder, self._gemm, self._body = scope, scope.builder, gemm, gemm.contraction
        body, s, right = self._body, self._body.settings, gemm.main.right
        size, stacked = footprint.widest_operand(*body.dots), s.rows // (CONSUMERS * WGMMA_ROWS)
        self._main, self._rest = constant("MAIN", gemm.main.width), constant("REST", gemm.rest.width)
        self._has_rest = FALSE if gemm.rest.width is expr.ZERO else self._rest > 0
        self._depth, self._promotes = axes.block_of(body.k_loops[0].axis, s.depth), flag("PROMOTES", gemm.promotes)
        self._transposed = flag(f"{right.view.tensor.name.upper()}_TRANSPOSED", right.transposed & (size > 1))
        self._dtype = accumulator_type(body, body.totals[0])
        self._stacked = constant("STACKED", stacked)
        self._subtiles = constant("SUBTILES", stacked + formula.minimum(gemm.rest.width, 1))
        self._widths = ops.named("WIDTHS", (self._main, ops.choose(self._has_rest, self._rest, self._main)))
        layouts = (ops.constexpr("hopper.mma_layout", self._width(at), constant("BITS", 8 * size)) for at in (0, 1))
        self._layouts = ops.named("LAYOUTS", tuple(layouts))
        self._left = descriptor(gemm.left.view, expr.TRUE)[0]
        self._rights = self._descriptors(gemm.main.right, gemm.rest.right)
        self._results = self._descriptors(gemm.main.result, gemm.rest.result)
        self.ring, self._staging = self._make_ring(), self._make_staging()

    def produce(self) -> None:
        scope, gemm = self._scope.inner(), self._gemm
        with self._each_tile(scope) as (tile, step), self._each_step(scope, step) as depth:
            starts = {"main_at": tile.column, "rest_at": tile.column + self._main}
            right_at = (ops.hinted(name, self._right_at(scope, column, depth)) for name, column in starts.items())
            left_at = axes.coordinates(scope, gemm.left, tile.row, depth)
            self.ring.tma_load(step, (self._left, *self._rights), (left_at, *right_at))

    def consume(self, consumer: Value) -> None:
        builder, outer = self._builder, self._scope.inner()
        builder.pin(self._layouts)
        with self._each_tile(outer) as (tile, step):
            types = map(self._accumulator, (0, 1))
            totals = builder.variable(
                "totals", tuple(ops.full(each.shape, 0, self._dtype, each.layout) for each in types)
            )
            with (
                self._each_step(inner := outer.inner(), step, totals) as depth,
                builder.loop("subtile", self._subtiles, carries=[totals], unroll=True) as at,
            ):
                with builder.only_if(at.eq(0)):
                    self.ring.wait(step)
                a, b = self._operands(step, consumer, at)
                builder.when(
                    self._promotes,
                    lambda: self._add_block(inner, self._subtile(inner, tile, consumer, at), a, b, step, totals, at),
                    lambda: self._multiply(a, b, step, depth, totals, at),
                )
            with builder.loop("subtile", self._subtiles, unroll=True) as at:
                total = builder.variable("total", ops.item(totals.value, at, self._accumulator(at)))
                builder.when(self._promotes, lambda: None, lambda: self._finish(total, step, at))
                self._store(outer, self._subtile(outer, tile, consumer, at), total.value, consumer, at)
        builder.call("hopper.wait_for_stores")

    def _descriptors(self, main: TmaAccess, rest: TmaAccess) -> tuple[Value, Value]:
        optional = descriptor(rest.view, self._gemm.rest.width > 0, "_rest", self._has_rest)[0]
        return descriptor(main.view, expr.TRUE)[0], optional

    def _make_ring(self) -> ws.Ring:
        body, depth = self._body, self._depth
        tiles = [(ops.dtype_of(self._left), axes.block_of(body.rows, body.settings.rows), depth)]
        for width in (self._main, self._rest):
            shape = ops.choose(self._transposed, depth, width), ops.choose(self._transposed, width, depth)
            tiles.append((ops.dtype_of(self._rights[0]), *shape))
        slots = constant("STAGES", body.settings.stages)
        return ws.Ring(self._builder, "ring", slots, tiles, CONSUMERS, has_last=self._has_rest)

    def _make_staging(self) -> Variable:
        """The shared memory from which TMA stores each consumer's results."""
        dtype = ops.dtype_of(self._results[0])
        main, rest = (ws.allocate(CONSUMERS, dtype, WGMMA_ROWS, width) for width in (self._main, self._rest))
        return self._builder.variable("staging", ops.choose(self._has_rest, (main, rest), (main,)))

    def _right_at(self, scope: Scope, column: Value, depth: Value) -> Value:
        orders = (axes.coordinates(scope, self._gemm.main.right, *each) for each in ((depth, column), (column, depth)))
        return ops.choose(self._transposed, *orders)

    def _width(self, at: Operand) -> Value:
        return ops.item(self._widths, at, Type())

    def _accumulator(self, at: Operand) -> Type:
        return Type(self._dtype, (lift(WGMMA_ROWS), self._width(at)), ops.item(self._layouts, at, Type()))

    def _part(self, at: Value) -> Value:
        """0 for the main columns, and 1 for the rest."""
        return ZERO if self._has_rest is FALSE else at // self._stacked

    def _first_row(self, consumer: Value, at: Value) -> Value:
        return (consumer * self._stacked + at % self._stacked) * WGMMA_ROWS

    @contextmanager
    def _each_tile(self, scope: Scope) -> Iterator[tuple[Tile, Variable]]:
        """Loops over this program's tiles. Gives each, and the count of steps so far."""
        body, s, builder = self._body, self._body.settings, self._builder
        scheduler, step = TileScheduler(scope, body, s.rows, s.columns), builder.variable("step", 0)
        # A block's scale must cover the tile, and a transposed operand's tile must start on a multiple of 16 bytes.
        backs_left = expr.FALSE if body.block_loops else backs_up(body) & formula.equal(body.columns.length % 8, 0)
        bounds = ops.program_id(INT), scheduler.count, ops.PROGRAMS
        with builder.loop("tile", *bounds, carries=[step], hoists=False) as at:
            yield scheduler.locate(scope, at, constant("GROUP", s.group), backs_up(body), backs_left), step

    @contextmanager
    def _each_step(self, scope: Scope, step: Variable, *carries: Variable) -> Iterator[Value]:
        """Loops over a tile's steps along K. Gives the operands' TMA coordinate along it."""
        (loop,) = self._body.loops
        block = loop.index if isinstance(loop, BlockLoop) else None
        bounds = map(scope, block.children) if block else (0, scope(self._body.k_loops[0].axis.length), self._depth)
        with self._builder.loop("k_tile", *bounds, carries=[step, *carries], hoists=False) as at:
            if block:
                scope.bind(block, at)
            yield ZERO if block else at
            self._builder.assign(step, step + 1)

    def _subtile(self, scope: Scope, tile: Tile, consumer: Value, at: Value) -> Tile:
        """Binds its rows and columns."""
        body, type = self._body, self._accumulator(at)
        row = ops.named("first_row", tile.row + self._first_row(consumer, at))
        column = ops.named("first_column", tile.column + self._part(at) * self._main)
        own = replace(tile, row=row, column=column, height=type.shape[0], width=type.shape[1])
        own.bind(scope, body, axes.is_even(body.columns, body.settings.columns), layout=type.layout)
        return own

    def _operands(self, step: Variable, consumer: Value, at: Value) -> tuple[Value, Value]:
        tiles = self._builder.let("tiles", self.ring.tiles(step))
        left, right = (ops.item(tiles, each, Type()) for each in (0, self._part(at) + 1))
        a = self._builder.let("a", ops.call(Type(), ".slice", left, self._first_row(consumer, at), WGMMA_ROWS))
        return a, self._builder.let("b", ops.choose(self._transposed, right, ws.transposed(right)))

    def _multiply(self, a: Value, b: Value, step: Variable, depth: Value, totals: Variable, at: Value) -> None:
        """The wgmma runs on into the next step, which then releases its slot."""
        self._builder.assign(totals, ops.effect("hopper.multiply_into", totals, at, a, b))
        with self._builder.only_if(ops.both(at.eq(0), depth > 0)):
            self.ring.release(step - 1)

    def _finish(self, total: Variable, step: Variable, at: Value) -> None:
        self._builder.assign(total, ws.wait(total, 0))
        with self._builder.only_if(at.eq(0)):
            self.ring.release(step - 1)

    def _add_block(
        self, scope: Scope, tile: Tile, a: Value, b: Value, step: Variable, totals: Variable, at: Value
    ) -> None:
        builder, term, (loop,), matmul = self._builder, self._gemm.term, self._body.loops, self._body.dots[0].matmuls[0]
        for group in loop.lane_groups if isinstance(loop, BlockLoop) else ():
            scope.bind(group.coarse, ops.named(group.coarse.name, tile.column // scope(group.run)))
        # The scales are loaded first, so that they arrive while the wgmma runs.
        builder.pin(*(scope(each) for each in loads_in(term, skipping=[matmul]) if matmul not in walk(each)))
        started = builder.variable("pending", ws.wgmma(a, b, self._accumulator(at)))
        scope.define(matmul, builder.variable("block", ws.wait(started, 0)))
        with builder.only_if(at.eq(self._subtiles - 1)):
            self.ring.release(step)
        builder.assign(totals, ops.effect("hopper.accumulate", totals, at, scope(term)))

    def _store(self, scope: Scope, tile: Tile, total: Value, consumer: Value, at: Value) -> None:
        (equation,), part = self._body.equations, self._part(at)
        define_total(scope, self._body.totals[0], total)
        where = axes.coordinates(scope, self._gemm.main.result, tile.row, tile.column)
        value = ops.broadcast_to(stores.rounded(scope, equation), total.shape)
        result = ops.choose(ops.both(self._has_rest, part.eq(1)), *reversed(self._results))
        staging = ops.call(Type(), ".index", ops.item(self._staging.value, part, Type()), consumer)
        self._builder.call("hopper.tma_store", result, where, value, staging, comment=stores.comment(equation))
