"""The portable stream variant, in plain Triton.

A dot gives 0 * NaN to the rows that do not see a value. So a tile of rows whose sums have a NaN is done again: a run
of rows with one mask at a time, or else by a loop that keeps such values out of the dots.
"""

from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.statements import Return
from kdsl.ir.values import BOOL, FALSE, I32, TRUE, Type, Value, lift
from kdsl.lowering import stores
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.key_loop import KeyLoop
from kdsl.lowering.attention.keys import Interior, find_keys, name_row_bounds, split_steps
from kdsl.lowering.attention.operands import load_queries
from kdsl.lowering.attention.softmax import RowSums, rows_with_nan
from kdsl.lowering.checks import ON_HOPPER, add_checkers
from kdsl.lowering.parameters import INT, constant, count, flag, pointer
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import PortableStream
from kdsl.schedules.stream.geometry import DECODES, REDO_LAUNCH, WORKS
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr
from kdsl.semantics.formula import config, equal

_WHY = "A dot gives 0 * NaN to the rows that do not see a value, so such a tile is done again."


def lower_attention(scope: Scope, body: PortableStream) -> None:
    builder = scope.builder
    program = add_checkers(scope, wgmma=ON_HOPPER & (scope.launch.tiles[body.stream.row] >= 64))
    rows.show_alignment(scope, body.stream)
    scope.wait_for_previous_launch()
    if not body.is_redo:
        tile_of_rows(scope, body, ops.named("work", program))
        return
    with (
        builder.only_if(ops.read(Type(BOOL), "kl.any_flagged", _flags(body), works := count("works", WORKS))),
        builder.loop("work", ops.program_id(INT), works, ops.PROGRAMS, hoists=False) as work,
        builder.only_if(ops.effect("kl.take_flag", _flags(body) + work)),
    ):
        tile_of_rows(scope, body, work)


def _flags(body: PortableStream) -> Value:
    assert body.redo_flags is not None
    return pointer(body.redo_flags, exists=True)


def _redoes(body: PortableStream, name: str, when: Expr) -> Value:
    return FALSE if body.is_redo else flag(name, when & ~DECODES if body.may_decode else when)


def tile_of_rows(scope: Scope, body: PortableStream, work: Value) -> None:
    stream, builder = body.stream, scope.builder
    split = stream.split_kv.index if stream.split_kv else None
    start, end = map(lift, rows.locate(scope, stream, work, split, body.may_decode))
    if not stream.row.is_rectangular and not body.is_redo:
        with builder.only_if(start >= end):
            builder.add(Return())
    steps, has_nan = _attend(scope.inner(), body, work, start, end, None)
    if (by_runs := _redoes(body, "REDO_BY_RUNS", stream.splits_rows)) is FALSE:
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
            run_end = builder.define("run_end", ops.apply("kl.end_of_run", run, end, alike))
            _attend(scope.inner(), body, work, run.value, run_end, steps)
            builder.assign(run, run_end)


def _attend(
    scope: Scope, body: PortableStream, work: Value, start: Value, end: Value, tile_steps: Value | None
) -> tuple[Value, Value]:
    """Takes rows through their keys, and stores their results. Returns its steps, and which rows' sums have a NaN.

    `tile_steps` makes it a run of a tile that is done again. Its splits must be the tile's, which others may not redo.
    """
    stream, builder, split_kv = body.stream, scope.builder, body.stream.split_kv
    rows.bind_extremes(scope, stream, start, end)
    rows.bind(scope, stream.row, start, end)
    if tile_steps is None and not body.may_decode:
        scope.tile_origins[stream.row] = (expr.ZERO,)
    rows.bind_features(scope, stream)
    queries = {} if body.is_deep else load_queries(scope, stream)
    keys = find_keys(scope, stream, by_lanes=True)
    name_row_bounds(scope, stream)
    is_split = FALSE if split_kv is None else TRUE if body.is_deep else constant("SPLIT", split_kv.index.hi > 1)
    first, last = split_steps(scope, stream, keys.steps, tile_steps or keys.steps, is_split)
    interior, every = Interior(scope, keys), list[RowSums]()
    for each in stream.passes:
        sums = [RowSums(scope, stream, weights) for weights in each.weights]
        every += sums
        loop = KeyLoop(scope, body, each, sums, queries, interior, (start, end), (first, last), tile_steps is not None)
        _run(loop)
        exact = _redoes(body, "EXACT_REDO", stream.needs_exact_loop)
        if exact is not FALSE and not loop.is_cold and each.products:
            with builder.only_if(ops.both(exact, TRUE if stream.has_holes else interior.rows_differ()), _WHY):
                _redo_exactly(loop, work)
        for state in sums:
            state.define_results(scope)
    builder.when(
        is_split,
        lambda: stores.add_stores(scope.inner(), split_kv.stores if split_kv else ()),
        lambda: stores.add_stores(scope.inner(), stream.equations),
    )
    return keys.steps, ops.hinted("has_nan", rows_with_nan(every))


def _run(loop: KeyLoop) -> None:
    stream, builder = loop.body.stream, loop.scope.builder
    loads = stream.loads_beside(*stream.scores, *stream.value_scales, *stream.kept)
    has_loads = any(stream.column in each.axes for each in loads)

    def unless_empty() -> None:
        # Without this test, ptxas may see a way round a loop to its last wait, and then waits after every dot.
        with builder.only_if(loop.steps[1] > loop.steps[0] if has_loads or stream.has_holes else TRUE):
            loop.run()

    loop.start()
    if loop.body.is_redo:
        loop.exact().run()
    elif stream.spans.blocks:
        loop.run_over_blocks(stream.spans.blocks)
    else:
        skips = constant("SKIP_EMPTY", equal(config.empty, "skip")) if stream.may_skip else FALSE
        builder.when(skips, replace(loop, masks_all=True).run, unless_empty)


def _redo_exactly(loop: KeyLoop, work: Value) -> None:
    builder = loop.scope.builder
    has_nan = builder.let("has_nan", rows_with_nan(loop.sums))

    def here() -> None:
        # It loads the rows' values again: Triton 3.6 may move one that two loops share into the first.
        any_nan = ops.any(ops.expand(has_nan.to(I32), 0))
        summary = "Sums a tile again, keeping NaN and infinity out of the dots."
        with builder.only_if(any_nan), builder.region("redo_exactly", summary, loop.carries):
            loop.start()
            loop.exact().run()

    later = FALSE if loop.body.redo_flags is None else constant("REDO_LAUNCH", REDO_LAUNCH)
    builder.when(later, lambda: builder.call("kl.set_flag", _flags(loop.body) + work, has_nan), here)
