"""The Hopper variant of attention's backward: its launches, its knobs, and the calls that it suits.

dk and dv stay in registers, and each step adds its part of dq to f32 scratch, which makes five matmuls for each tile.
Wide heads would not fit, so there the consumers share a tile's keys, and each holds half of the features.
A dot gives 0 * NaN to what a mask hides, so if any sum is not finite, portable launches redo all three.
"""

from dataclasses import replace

from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.plan import KnobRange, Launch, Scratch, Variant
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.alignment import HEAD_MULTIPLE, head_multiple
from kdsl.schedules.stream.backward_body import HopperBackward, RedoStream, by_member, find_body, stream_of
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.stream.estimates import backward_estimate, redo_estimate
from kdsl.schedules.stream.geometry import COLUMNS, ROWS, Tiles
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build, formula
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import ONE, TRUE, Const, Knob, Tensor, Term
from kdsl.semantics.formula import Formula, cdiv, equal, gpu, minimum, type_name, where
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Equations, Rewriter

CONSUMERS = 2
IS_WIDE = Term("stream.is_wide", ValueType.BOOL)
_CONSUMER_ROWS = Const(64)  # of a wgmma
_HELD_FEATURES = 128  # dk and dv then take half of a consumer's registers
_REGISTERS = Const(168)  # of each thread at the start: a third of an SM's for each warp group
_PREPASS_TILE = Const(1024)  # the producer has few registers
_REDO_ROWS, _REDO_COLUMNS = where(IS_WIDE, 16, 64), Const(32)


def backward_variant(
    dq: Equations, dk_dv: Equations, queries: Tensor, dq_sum: Tensor, staged: tuple[Tensor, ...], rewriter: Rewriter
) -> Variant:
    """Its first launch reads the `staged` operands, and leaves the sums of dq in `dq_sum`. Raises `Missed`."""
    whole = stream_of(dk_dv, rewriter)
    stream, members = by_member(dk_dv, whole, rewriter)
    tiles, parts = _tiles(stream), stream.split_kv
    split = parts.index.hi if parts else ONE
    progress = Tensor(rewriter.fresh_name("progress"), Element.fixed("i32"), (Const(2),), "scratch")
    body = find_body(stream, members, tiles, queries, dq_sum, progress)
    main = _main_launch(body, tiles, split)
    (main, *merges), last_knobs = with_merges(main, parts.merges if parts else (), rewriter, _HELD_FEATURES)
    merges = [replace(each, when=split > 1, warps=ONE) for each in merges]  # so that no sum crosses warps
    redos = (_redo_launch(each, progress) for each in (stream_of(dq, rewriter), whole))
    partials = (Scratch(replace(each.target, condition=split > 1)) for each in (parts.stores if parts else ()))
    group, distinct_groups = geometry.group_knob(stream, 8)
    facts, is_wide = scratch_facts([dq_sum, *staged], with_spans=True), _most_features(stream) > _HELD_FEATURES
    return Variant(
        "hopper",
        "one warp group loads, and two take a tile of keys through its queries, with five matmuls a step",
        (main, *merges, *redos),
        (Scratch(dq_sum, zeroed=True), Scratch(progress, zeroed=True), *partials, *map(Scratch, staged)),
        (group, *_split_knob(stream, tiles, split), *last_knobs),
        {**facts, IS_WIDE: is_wide, **geometry.terms(stream, tiles, {}, with_rest=False), **work.terms(stream)},
        (OVERLAP_IS_LEGAL,),
        (distinct_groups, equal(split, 1) | (split * tiles[stream.column] <= COLUMNS)),
        preferred=(ROWS > _CONSUMER_ROWS) & (COLUMNS > 32),
        applies=formula.replaced(_suits_the_call(body), facts | {IS_WIDE: is_wide}),
        is_portable=False,
        schedule="stream",
    )


def _tiles(stream: Stream) -> Tiles:
    """Narrow heads leave room for twice the columns."""
    is_narrow, rows = _most_features(stream) <= 64, where(IS_WIDE, 1, CONSUMERS) * _CONSUMER_ROWS
    tiles = geometry.tile_sizes(stream, rows, with_rest=False) | {stream.row: _CONSUMER_ROWS}
    tiles |= dict.fromkeys((stream.column, stream.key), where(is_narrow, 128, 64))
    for feature in (*stream.features, *(dot.main.feature for dot in stream.dots)):
        holders = where(build.length(feature) > _HELD_FEATURES, CONSUMERS, 1)
        tiles[feature] = where(is_narrow, 64, holders * _HELD_FEATURES)
    return tiles | ({stream.spans.prepass.index: _PREPASS_TILE} if stream.spans.prepass else {})


def _main_launch(body: HopperBackward, tiles: Tiles, split: Formula) -> Launch:
    stream, members = body.stream, build.product(map(build.length, body.members))
    works = geometry.tile_count(stream, tiles[stream.rows.each]) * geometry.batch_count(stream) * split
    launch = geometry.launch_of(body, tiles, Const(4), minimum(works, gpu.sms))
    equations = (*stream.equations, *(stream.split_kv.stores if stream.split_kv else ()), _adding_to_dq(body))
    return replace(
        launch,
        fusion=replace(launch.fusion, equations=equations),
        options=(("maxnreg", _REGISTERS),),
        estimate=backward_estimate(stream, tiles, split, members, body.dq_place.tensor, IS_WIDE),
    )


def _adding_to_dq(body: HopperBackward) -> Equation:
    """For the analyses that go by a launch's equations."""
    stream, place, keys = body.stream, body.dq_place, body.dk.dot.main
    indices = (*stream.batch, *body.members, stream.row, stream.key, keys.feature)
    term = body.dk.weights * keys.query
    return Equation(place.tensor, place.subscripts, term, indices, TRUE, True, stream.equations[0].span)


def _redo_launch(stream: Stream, progress: Tensor) -> Launch:
    rows, columns = geometry.row_knob(stream), geometry.column_knob(stream)
    tiles = geometry.tile_sizes(stream, rows, with_rest=True)
    works = geometry.tile_count(stream, _REDO_ROWS) * geometry.batch_count(stream)
    body = RedoStream(replace(stream, split_kv=None), {}, redo_flags=progress, is_redo=True)
    launch = geometry.launch_of(body, tiles, Const(4), minimum(works, 2 * gpu.sms))
    renames: dict[Formula, Formula] = {rows: _REDO_ROWS, columns: _REDO_COLUMNS, HEAD_MULTIPLE: head_multiple(stream)}
    return replace(launch, fusion=replace(launch.fusion, purpose="redo"), renames=renames, estimate=redo_estimate())


def _split_knob(stream: Stream, tiles: Tiles, split: Formula) -> list[KnobRange]:
    """With few KV heads, there may be too few tiles of keys to keep the SMs busy."""
    busy, steps = geometry.busy_programs(stream, tiles[stream.rows.each]), cdiv(COLUMNS, tiles[stream.column])
    return [geometry.split_knob(split, busy, steps, (0, 1, 2))] if isinstance(split, Knob) else []


def _most_features(stream: Stream) -> Formula:
    return formula.largest(map(build.length, stream.features))


def _suits_the_call(body: HopperBackward) -> Formula:
    name, copies = type_name(body.element), (body.dk.rows, body.dk.columns, body.dv.rows, body.dv.columns, body.dq)
    conditions = [equal(gpu.capability, 90), equal(name, "f16") | equal(name, "bf16"), body.stream.assumptions]
    conditions += [_most_features(body.stream) <= CONSUMERS * _HELD_FEATURES]
    conditions += [build.length(each) > 0 for each in body.members]
    return build.all_of((*conditions, *(each.legal for each in copies)))
