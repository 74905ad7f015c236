"""The Hopper fp8 GEMM, in Gluon. A producer loads by TMA, and two consumers each take half of a tile's rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import F32, ZERO, Type, Value, Variable, lift
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.packed import lower_packed
from kdsl.lowering.gemm.scheduler import Tile, TileScheduler
from kdsl.lowering.parameters import INT, constant, descriptor
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper import WGMMA_ROWS, WIDTH, HopperGemm
from kdsl.schedules.contract.model import BlockLoop, Contraction
from kdsl.schedules.contract.packing import Repeat
from kdsl.schedules.contract.wave_tail import backs_up
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, loads_in, walk

_LAYOUT = ws.accumulator_layout("ACC_LAYOUT", lift(WIDTH), 8)


def lower_scales(scope: Scope, node: Expr) -> Value:
    """A scale's run of lanes covers the tile."""
    return scope.tensor(node.value) if type(node) is Repeat else lower_packed(scope, node)


def lower_hopper_gemm(scope: Scope, gemm: HopperGemm) -> None:
    body, builder = gemm.contraction, scope.builder
    left, right, result = (descriptor(each.view, expr.TRUE)[0] for each in (gemm.left, gemm.right, gemm.result))
    height = axes.block_of(body.rows, body.settings.rows)
    tiles = [(ops.dtype_of(left), height, WIDTH), (ops.dtype_of(right), lift(WIDTH), WIDTH)]
    ring = ws.Ring(builder, "ring", constant("STAGES", body.settings.stages), tiles, consumers=2)
    staging = builder.variable("staging", ws.allocate(2, ops.dtype_of(result), WGMMA_ROWS, WIDTH))
    scope.wait_for_previous_launch()

    def produce() -> None:
        with _each_tile(inner := scope.inner(), body) as (tile, step), _each_step(inner, body, step) as depth:
            left_at = axes.coordinates(inner, gemm.left, tile.row, depth)
            ring.tma_load(step, (left, right), (left_at, axes.coordinates(inner, gemm.right, tile.column, depth)))

    def consume(consumer: Value) -> None:
        builder.pin(_LAYOUT)
        with _each_tile(outer := scope.inner(), body) as (tile, step):
            type = Type(F32, (lift(WGMMA_ROWS), tile.width), _LAYOUT)
            totals = builder.variable("totals", (ops.full(type.shape, 0, F32, _LAYOUT),) * 2)
            with (
                _each_step(inner := outer.inner(), body, step, totals),
                _each_subtile(inner, body, tile, consumer, totals) as (subtile, offset),
            ):
                _multiply(inner, gemm, tile, ring, step, subtile, offset)
                builder.assign(totals, ops.effect("hopper.accumulate", totals, subtile, inner(gemm.term)))
            with _each_subtile(outer, body, tile, consumer) as (subtile, offset):
                (total,), (equation,) = body.totals, body.equations
                outer.define(total, ops.named(outer.name(total, "total"), ops.item(totals.value, subtile, type)))
                at = axes.coordinates(outer, gemm.result, ops.named("subtile_start", tile.row + offset), tile.column)
                value = ops.broadcast_to(stores.rounded(outer, equation), type.shape)
                own = ops.call(Type(), ".index", staging, consumer)
                builder.call("hopper.tma_store", result, at, value, own, comment=stores.comment(equation))
        builder.call("hopper.wait_for_stores")

    roles = ("Keeps the ring full.", produce), ("Works out half of each tile's rows.", consume)
    builder.pipeline([ring.variable], *roles, 2, lift((232, 232)))


@contextmanager
def _each_tile(scope: Scope, body: Contraction) -> Iterator[tuple[Tile, Variable]]:
    """Loops over this program's tiles. Gives each, and the count of steps so far."""
    settings, builder = body.settings, scope.builder
    scheduler, step = TileScheduler(scope, body, settings.rows, settings.columns), builder.variable("step", 0)
    with builder.loop("tile", ops.program_id(INT), scheduler.count, ops.PROGRAMS, carries=[step], hoists=False) as at:
        yield scheduler.locate(scope, at, constant("GROUP", settings.group), backs_up(body)), step


@contextmanager
def _each_step(scope: Scope, body: Contraction, step: Variable, *carries: Variable) -> Iterator[Value]:
    """Loops over a tile's steps along K. Gives the operands' last TMA coordinate."""
    (loop,) = body.loops
    bounds = map(scope, loop.index.children) if isinstance(loop, BlockLoop) else (0, scope(loop.axis.length), WIDTH)
    with scope.builder.loop("k_tile", *bounds, carries=[step, *carries], hoists=False) as at:
        if isinstance(loop, BlockLoop):
            scope.bind(loop.index, at)
        yield ZERO if isinstance(loop, BlockLoop) else at
        scope.builder.assign(step, step + 1)


def _subtiles(body: Contraction) -> Value:
    return constant("SUBTILES", body.settings.rows // (2 * WGMMA_ROWS))


@contextmanager
def _each_subtile(
    scope: Scope, body: Contraction, tile: Tile, consumer: Value, *carries: Variable
) -> Iterator[tuple[Value, Value]]:
    """Loops over a consumer's rows, a wgmma at a time. Gives each subtile's number and first row within the tile."""
    with scope.builder.loop("subtile", _subtiles(body), carries=carries, unroll=True) as subtile:
        offset = (consumer * _subtiles(body) + subtile) * WGMMA_ROWS
        own = replace(tile, row=ops.named("subtile_start", tile.row + offset), height=lift(WGMMA_ROWS))
        own.bind(scope, body, axes.is_even(body.columns, body.settings.columns), layout=_LAYOUT)
        yield subtile, offset


def _multiply(scope: Scope, gemm: HopperGemm, tile: Tile, ring: ws.Ring, step: Variable, at: Value, row: Value) -> None:
    """Subtile number `at`, from `row`. A consumer's first subtile waits for the slot, and its last releases it."""
    builder, (loop,), matmul = scope.builder, gemm.contraction.loops, gemm.contraction.dots[0].matmuls[0]
    for group in loop.lane_groups if isinstance(loop, BlockLoop) else ():
        scope.bind(group.coarse, ops.named(group.coarse.name, tile.column // scope(group.run)))
    # The scales are loaded first, so that they arrive while the wgmma runs.
    builder.pin(*(scope(each) for each in loads_in(gemm.term, skipping=[matmul]) if matmul not in walk(each)))
    with builder.only_if(at.eq(0)):
        ring.wait(step)
    a, b = ops.named("a", ops.call(Type(), ".slice", ring.tile(step), row, WGMMA_ROWS)), ring.tile(step, 1)
    type = Type(F32, (lift(WGMMA_ROWS), tile.width), _LAYOUT)
    started = builder.variable("pending", ws.wgmma(a, ws.transposed(b), type))
    scope.define(matmul, builder.variable("block", ws.wait(started, 0)))
    with builder.only_if(at.eq(_subtiles(gemm.contraction) - 1)):
        ring.release(step)
