"""The Hopper fp8 GEMM, in Gluon. A producer loads by TMA, and two consumers each take half of a tile's rows."""

from collections.abc import Callable

from kdsl.ir import ops
from kdsl.ir.values import F32, FALSE, ZERO, Type, Value, Variable, lift
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.packed import lower_packed
from kdsl.lowering.gemm.scheduler import Tile, TileScheduler
from kdsl.lowering.parameters import INT, constant, descriptor
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper import WGMMA_ROWS, WIDTH, HopperGemm
from kdsl.schedules.contract.model import BlockLoop
from kdsl.schedules.contract.packing import Repeat
from kdsl.schedules.contract.wave_tail import backs_up
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, loads_in, walk


def lower_hopper_gemm(plan: Plan, launch: Launch) -> Scope:
    assert isinstance(launch.body, HopperGemm)
    scope = Scope(plan, launch, _lower)
    _Kernel(scope, launch.body).build()
    return scope


def _lower(scope: Scope, node: Expr) -> Value:
    """A scale's run of lanes covers the tile."""
    return scope.tensor(node.value) if type(node) is Repeat else lower_packed(scope, node)


class _Kernel:
    def __init__(self, scope: Scope, gemm: HopperGemm) -> None:
        self._scope, self._gemm, self._body = scope, gemm, gemm.contraction
        (self._loop,), rows = self._body.loops, self._body.settings.rows
        self._left, self._right, self._result = (
            descriptor(x.view, expr.TRUE)[0] for x in (gemm.left, gemm.right, gemm.result)
        )
        self._subtiles = constant("SUBTILES", rows // (2 * WGMMA_ROWS))  # of a consumer's rows, each a wgmma high
        self._layout = ws.accumulator_layout("ACC_LAYOUT", lift(WIDTH), 8)

    def build(self) -> None:
        builder, settings = self._scope.builder, self._body.settings
        stages, height = constant("STAGES", settings.stages), axes.block_of(self._body.rows, settings.rows)
        tiles = [(ops.dtype_of(self._left), height, WIDTH), (ops.dtype_of(self._right), lift(WIDTH), WIDTH)]
        self._ring = ws.Ring(builder, "ring", stages, tiles, consumers=2)
        self._staging = builder.variable("staging", ws.allocate(2, ops.dtype_of(self._result), WGMMA_ROWS, WIDTH))
        builder.call("kl.pdl_wait", constant("OVERLAP", self._scope.launch.overlap))
        producer = "Keeps the ring full.", lambda: self._each_tile(self._produce)
        builder.pipeline(
            [self._ring.variable], producer, ("Works out half of each tile's rows.", self._consume), 2, lift((232, 232))
        )

    def _each_tile(self, work: Callable[[Scope, Tile, Variable], None]) -> None:
        scope, settings = self._scope.inner(), self._body.settings
        scheduler = TileScheduler(scope, self._body, settings.rows, settings.columns)
        step = scope.builder.variable("step", 0)
        with scope.builder.loop(
            "tile", ops.program_id(INT), scheduler.count, ops.PROGRAMS, carries=[step], hoists=False
        ) as number:
            work(scope, scheduler.locate(scope, number, constant("GROUP", settings.group), backs_up(self._body)), step)

    def _each_step(
        self, scope: Scope, step: Variable, carries: list[Variable], work: Callable[[Scope, Value], None]
    ) -> None:
        loop, inner = self._loop, scope.inner()
        bounds = (
            (scope(loop.index.lo), scope(loop.index.hi))
            if isinstance(loop, BlockLoop)
            else (0, scope(loop.axis.length), WIDTH)
        )
        with scope.builder.loop("k_tile", *bounds, carries=[step, *carries], hoists=False) as at:
            if isinstance(loop, BlockLoop):
                inner.bind(loop.index, at)
            work(inner, ZERO if isinstance(loop, BlockLoop) else at)
            scope.builder.assign(step, step + 1)

    def _produce(self, scope: Scope, tile: Tile, step: Variable) -> None:
        def fill(inner: Scope, depth: Value) -> None:
            at = (
                axes.coordinates(inner, x, start, depth)
                for x, start in ((self._gemm.left, tile.row), (self._gemm.right, tile.column))
            )
            self._ring.tma_load(step, (self._left, self._right), tuple(at))

        self._each_step(scope, step, [], fill)

    def _consume(self, consumer: Value) -> None:
        def work(scope: Scope, tile: Tile, step: Variable) -> None:
            zeros = ops.full((lift(WGMMA_ROWS), tile.width), 0, F32, self._layout)
            totals = scope.builder.variable("totals", (zeros, zeros))
            self._each_step(scope, step, [totals], lambda inner, _: self._multiply(inner, tile, consumer, step, totals))
            self._store(scope, tile, consumer, totals)

        self._scope.builder.pin(self._layout)
        self._each_tile(work)
        self._scope.builder.call("hopper.wait_for_stores")

    def _bind_subtile(self, scope: Scope, tile: Tile, first_row: Value) -> None:
        body = self._body
        axes.bind_axis(scope, body.rows, axes.lanes(first_row, lift(WGMMA_ROWS), 0, self._layout), FALSE)
        even = axes.is_even(body.columns, body.settings.columns)
        axes.bind_axis(scope, body.columns, axes.lanes(tile.column, tile.width, 1, self._layout), even)

    def _multiply(self, scope: Scope, tile: Tile, consumer: Value, step: Variable, totals: Variable) -> None:
        builder, ring, term, matmul = scope.builder, self._ring, self._gemm.term, self._body.dots[0].matmuls[0]
        with builder.loop("subtile", self._subtiles, carries=[totals], unroll=True) as subtile:
            offset = (consumer * self._subtiles + subtile) * WGMMA_ROWS
            self._bind_subtile(scope, tile, ops.named("subtile_start", tile.row + offset))
            for group in self._loop.lane_groups if isinstance(self._loop, BlockLoop) else ():
                scope.bind(group.coarse, ops.named(group.coarse.name, tile.column // scope(group.run)))
            # The scales are loaded first, so that they arrive while the wgmma runs.
            builder.pin(*(scope(each) for each in loads_in(term, skipping=[matmul]) if matmul not in walk(each)))
            with builder.only_if(subtile.eq(0)):
                ring.wait(step)
            a = ops.call(Type(), ".slice", ring.tile(step), offset, WGMMA_ROWS)
            type = Type(F32, (lift(WGMMA_ROWS), tile.width), self._layout)
            started = builder.variable("pending", ws.wgmma(ops.named("a", a), ws.transposed(ring.tile(step, 1)), type))
            block = builder.variable("block", ws.wait(started, 0))
            with builder.only_if(subtile.eq(self._subtiles - 1)):
                ring.release(step)
            scope.define(matmul, block)
            builder.assign(totals, ops.effect("hopper.accumulate", totals, subtile, scope(term)))

    def _store(self, scope: Scope, tile: Tile, consumer: Value, totals: Variable) -> None:
        builder, (equation,), (total,) = scope.builder, self._body.equations, self._body.totals
        with builder.loop("subtile", self._subtiles, unroll=True) as subtile:
            start = builder.let("subtile_start", tile.row + (consumer * self._subtiles + subtile) * WGMMA_ROWS)
            self._bind_subtile(scope, tile, start)
            type = Type(F32, (lift(WGMMA_ROWS), tile.width), self._layout)
            scope.define(total, ops.named(scope.name(total, "total"), ops.item(totals.value, subtile, type)))
            at, value = axes.coordinates(scope, self._gemm.result, start, tile.column), stores.rounded(scope, equation)
            staged = ops.call(Type(), ".index", self._staging, consumer)
            builder.call(
                "hopper.tma_store",
                self._result,
                at,
                ops.broadcast_to(value, type.shape),
                staged,
                comment=stores.comment(equation),
            )
