"""A GEMM in plain Triton: the loop over its tiles, their epilogue, and the launch that merges split-K partials."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.statements import Evaluate, If, Statement, Store
from kdsl.ir.values import F32, FALSE, ONE, Type, Value
from kdsl.lowering import stores
from kdsl.lowering.casts import BITCAST
from kdsl.lowering.checks import ON_HOPPER, add_checkers, checkers
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.mainloop import Mainloop, Totals, accumulator_type, define_total, flatten
from kdsl.lowering.gemm.scheduler import Tile, TileScheduler, is_split, split_count
from kdsl.lowering.memory import access, align_rows
from kdsl.lowering.parameters import constant, descriptor, stride
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.model import Contraction, SplitKMerge, TmaAccess, points
from kdsl.schedules.contract.wave_tail import backs_up, can_halve_rows
from kdsl.semantics import expr
from kdsl.semantics.expr import conjuncts


def lower_gemm(scope: Scope, body: Contraction) -> None:
    settings, builder = body.settings, scope.builder
    pid = builder.let("pid", add_checkers(scope, ON_HOPPER))
    workers = ops.PROGRAMS - checkers(scope.launch)
    splits = ops.named("parts", ops.choose(is_split(body), split_count(body), ONE))
    scope.wait_for_previous_launch()
    align_rows(scope)
    scheduler = TileScheduler(scope, body, settings.rows, settings.columns, splits)
    with ExitStack() as loops:
        if body.rows.is_ragged:
            number = loops.enter_context(builder.loop("tile", pid, scheduler.count, workers))
        else:
            turns = ops.apply("tl.cdiv", scheduler.count - (ops.PROGRAM - checkers(scope.launch)), workers)
            turns = ops.choose(constant("PERSISTENT", settings.resident > 0), turns, 1)
            turn = loops.enter_context(builder.loop("turn", ops.named("turns", turns), flatten=flatten(body)))
            number = builder.let("tile", pid + turn * workers)
        tile = scheduler.locate(scope, number, constant("GROUP", settings.group), backs_up(body))
        if can_halve_rows(body):
            rows, halves = body.rows.members[0], constant("HALVED_TAIL", settings.halved_tail)
            left = builder.let(f"{rows.name}_left", scope(rows.hi) - tile.row)
            is_short = loops.enter_context(builder.loop("IS_SHORT", ops.choose(halves, 2, 1), unroll=True))
            fits = ops.either(ops.negated(halves), (left <= tile.height // 2).eq(is_short))
            loops.enter_context(builder.only_if(fits, "A group's last tile is half as high, if that holds it."))
            height = builder.let("HEIGHT", ops.apply(">>", tile.height, is_short))
            tile = replace(tile, height=height, fits_tma=ops.negated(is_short))
        if body.domain is not expr.TRUE:
            tile.bind(lanes := scope.inner(), body, FALSE, "_lanes")
            has_results = axes.in_any_lane(lanes, (body.rows, body.columns), conjuncts(body.domain))
            loops.enter_context(builder.only_if(has_results, "A tile with nothing to store loads no operand."))
        totals = Mainloop(body, tile).run(scope.inner())
        builder.when(
            is_split(body),
            lambda: store_partials(scope.inner(), body, tile, totals, axes.is_even(body.columns, settings.columns)),
            lambda: _epilogue(scope.inner(), body, tile, totals),
        )


def lower_split_k_merge(scope: Scope, merge: SplitKMerge) -> None:
    body, launch = merge.contraction, scope.launch
    number = scope.builder.let("pid", add_checkers(scope, ON_HOPPER))
    scope.wait_for_previous_launch()
    scheduler = TileScheduler(scope, body, launch.tiles[body.rows.members[0]], launch.tiles[body.columns.members[0]])
    with ExitStack() as loops:
        if body.rows.is_ragged:
            number = loops.enter_context(scope.builder.loop("tile", number, scheduler.count, ops.PROGRAMS))
        tile = scheduler.locate(scope, number, ONE)
        tile.bind(scope, body, FALSE)
        for total, place in zip(body.totals, body.partials, strict=True):
            pointers, mask = access(scope, place, exists=True)  # of the first part
            dtype, step = accumulator_type(body, total), stride(place.tensor, 1)
            arguments = pointers, step, mask, split_count(body), dtype
            define_total(scope, total, ops.read(Type(dtype, pointers.shape), "kl.sum_partials", *arguments))
        _store_results(scope, body, tile, [None] * len(body.equations))


def store_partials(
    scope: Scope, body: Contraction, tile: Tile, totals: Totals, even: Value, layout: Value | None = None
) -> None:
    """The partials of an integer sum are kept as their bits."""
    tile.bind(scope, body, even, "_out", layout)
    for value, place in zip(totals.values(), body.partials, strict=True):
        pointers, mask = access(scope, place, exists=True)
        scope.builder.add(Store(pointers, value if value.type.dtype is F32 else value.to(F32, BITCAST), mask))


def _epilogue(scope: Scope, body: Contraction, tile: Tile, totals: Totals) -> None:
    """Stores a few columns at a time, which takes less shared memory and fewer registers."""
    count = constant("PIECES", body.settings.pieces)
    with scope.builder.loop("piece", count, unroll=True) as piece:
        width = tile.width // count
        tile = replace(tile, column=scope.builder.let("piece_start", tile.column + piece * width), width=width)
        tile.bind(scope, body, axes.is_even(body.columns, body.settings.columns), "_out")
        bind_tile_numbers(scope, body, tile)
        for total, value in totals.items():
            type = Type(value.type.dtype, (tile.height, width))
            define_total(scope, total, ops.call(type, "kl.subtile", value, piece, count))
        _store_results(scope, body, tile, body.copies)


def bind_tile_numbers(scope: Scope, body: Contraction, tile: Tile) -> None:
    """Those that pick a tile's partial result of an epilogue reduction."""
    for reduction in body.tile_reductions:
        for index, number in zip(reduction.indices, reduction.tiles, strict=True):
            start, size = tile.along(index in body.rows.members)
            scope.bind(number, ops.named(number.name, start // size), start < scope(points(index)))


def _store_results(scope: Scope, body: Contraction, tile: Tile, accesses: Sequence[TmaAccess | None]) -> None:
    made: list[Statement] = []
    for equation, tma in zip(body.equations, accesses, strict=True):
        scope.define(equation.value, scope.local(equation.value, equation.target.name))
        made.append(stores.store(scope, equation))
        if tma is not None:
            (found, exists), at = descriptor(tma.view, tma.when), axes.coordinates(scope, tma, tile.row, tile.column)
            copy = Evaluate(ops.effect("kl.tma_store", found, at, stores.rounded(scope, equation)))
            made[-1] = If(exists, [copy], [replace(made[-1], comment="")], comment=stores.comment(equation))
    scope.builder.add(*stores.after_loads(scope, body.equations, made))
