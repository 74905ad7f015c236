"""The Hopper stream variant: which kernels and calls it suits, and its knobs."""

import functools
from collections import Counter
from dataclasses import replace

from kdsl.analysis.contraction import UNSCALED
from kdsl.analysis.operands import is_always_given, stored_operand
from kdsl.cost.model import rate
from kdsl.schedules.nest.knobs import overlap_knob
from kdsl.schedules.plan import IS_DYNAMIC, KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.alignment import is_wide
from kdsl.schedules.stream.body import HopperStream, Piece, Pieces, RowView, Stream
from kdsl.schedules.stream.estimates import hopper_estimate
from kdsl.schedules.stream.geometry import ALLOWS_TMA, COLUMNS, KEY_BYTES, QUERY_BYTES, ROWS, WIDTH, WORKS
from kdsl.schedules.stream.operand_types import OperandTypes, loads_of, operand_types, stored_element
from kdsl.schedules.stream.tma import find_tma_loads, row_view
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import (
    F32,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Index,
    Knob,
    Op,
    Reduce,
    Tensor,
    Term,
    rewrite,
    walk,
)
from kdsl.semantics.formula import Formula, config, equal, gpu, host_call, maximum, minimum, type_bytes, where
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Rewriter

QUERY_SLOTS = Term("stream.query_slots")
CONSUMERS = Term("stream.consumers")
TMA_QUERIES, TMA_RESULT = (Term(f"stream.tma_{each}", ValueType.BOOL) for each in ("queries", "result"))
_WIDENED = Term("stream.widened")  # elements of a key and its value
_CONSUMER_ROWS, _LEAST_FEATURES, _LEAST_BYTES = 64, 16, 32  # of a wgmma
LOADING_SLOTS = 2  # of a ring whose tiles are widened
_SPARE_BYTES = 2048  # barriers, and what the warp groups pass to one another


def hopper_variant(stream: Stream, rewriter: Rewriter) -> Variant | None:
    if not _suits_the_kernel(stream) or (suits_the_call := _suits_the_call(stream)) is None:
        return None
    if (score := sum_of_dots(stream)) is None:
        return None
    rows, columns, (product,) = geometry.row_knob(stream), geometry.column_knob(stream), stream.products
    assert product.value is not None and product.feature is not None
    tiles = geometry.tile_sizes(stream, rows, with_rest=False) | {stream.row: Const(_CONSUMER_ROWS)}
    by_tma = find_tma_loads(stream, tiles, with_rest=False)
    types = operand_types(stream)
    queries = _pieces([(dot.main.query, dot.main.feature) for dot in stream.dots], stream.dots[0].main.key, tiles)
    keys = _pieces([(dot.main.key, dot.main.feature) for dot in stream.dots], stream.dots[0].main.key, tiles)
    values = _pieces([(product.value, product.feature)], product.value, tiles)
    counter = Tensor(rewriter.fresh_name("tile_counter"), Element.fixed("i32"), (ONE,), "scratch")
    flags = Tensor(rewriter.fresh_name("redo_flags"), Element.fixed("i32"), (WORKS,), "scratch")
    works = geometry.tile_count(stream, rows) * geometry.batch_count(stream)
    softmax, speculates = _softmax_knob(stream)
    query_tiles, result_tile = _query_tiles(stream, queries), _result_tile(stream, tiles)
    operands = queries, keys, values
    body = HopperStream(stream, score, *operands, by_tma, counter, flags, query_tiles, result_tile, speculates)
    launch = geometry.launch_of(body, tiles, Const(4), minimum(works, gpu.sms))
    group, distinct_groups = geometry.group_knob(stream, _usual_group(stream))
    loads, loads_are_legal = geometry.loads_knob(by_tma, rows)
    # A static schedule saves clearing a counter, but how evenly it loads the programs changes with every length.
    is_one_wave = works <= 2 * gpu.sms
    needs_counter = ~is_one_wave & (work.is_uneven(stream) | (stream.segments is not None))
    is_balanced = IS_DYNAMIC | is_one_wave | (stream.segments is None)
    terms = geometry.terms(stream, tiles, by_tma, with_rest=False) | _memory_terms(body, tiles, types)
    terms |= {WIDTH: _width(values), CONSUMERS: rows // _CONSUMER_ROWS, WORKS: works}
    registers = where(equal(CONSUMERS, 2), 168, 128)
    # For half of a step's weights beside its scores. A mask that is loaded takes registers too.
    has_room = (CONSUMERS <= 2) & (WIDTH + 2 * columns <= 384) & (not stream.spans.has_left_overs)
    is_under = speculates & has_room if stream.weights[0].row_max else TRUE
    estimate = hopper_estimate(body, tiles, _WIDENED, TMA_RESULT)
    return Variant(
        "hopper",
        "one warp group loads, and the others compute, working out weights while their products run",
        (replace(launch, options=(("maxnreg", registers),), estimate=estimate),),
        (
            Scratch(replace(counter, condition=IS_DYNAMIC), zeroed=True, otherwise=flags),
            Scratch(replace(flags, condition=stream.may_leak)),
        ),
        (
            *_tile_knobs(stream, rows, columns, types),
            *softmax,
            KnobRange(config.weights, ("under", "after"), where(is_under, "under", "after")),  # its own PV wgmma
            KnobRange(config.pingpong, ("on", "off"), where(ALLOWS_TMA if by_tma else FALSE, "on", "off")),
            KnobRange(config.grid, ("static", "dynamic"), where(needs_counter, "dynamic", "static"), is_fragile=True),
            group,
            *loads,
            overlap_knob(),
        ),
        {**terms, **work.terms(stream)},
        (
            where(types.widens_keys, 2, 1) <= QUERY_SLOTS,
            2 * WIDTH + 3 * columns <= where(equal(CONSUMERS, 2), 896, 544),
            loads_are_legal,
        ),
        (ROWS >= 32, (columns >= 64) | (WIDTH > 128), distinct_groups, is_balanced),
        preferred=(ROWS > _CONSUMER_ROWS) & (COLUMNS > 32),
        applies=suits_the_call & geometry.fits_in_a_tile(stream),
        is_portable=False,
    )


def _usual_group(stream: Stream) -> Formula:
    """A short last group has too little work to hide its long tiles. One group serves if L2 holds all the keys."""
    batch, keys = geometry.batch_count(stream), geometry.element_count(stream) * COLUMNS * KEY_BYTES
    return where(work.is_uneven(stream) & (batch > 8) & (batch % 8 > 0) & (keys <= rate.l2_bytes), 64, 8)


def _memory_terms(body: HopperStream, tiles: geometry.Tiles, types: OperandTypes) -> dict[Term, Formula]:
    """The queries get what the keys, the values and the results leave of shared memory."""
    stream, key_bytes = body.stream, where(types.fp8_scores, 1, 2)
    rows, columns, width = tiles[stream.rows.each], tiles[stream.column], tiles[body.values[0].feature]
    left = gpu.shared_bytes - _SPARE_BYTES - columns * (config.stages * KEY_BYTES + LOADING_SLOTS * _WIDENED)
    # Without TMA, results pass through a buffer to change their layout. It never costs the queries a slot.
    slots = minimum(2, (left - rows * minimum(width, 128)) // (rows * QUERY_BYTES))
    by_tma = geometry.uses_tma(body.tma_loads) if body.tma_loads else TRUE
    tma_result: Formula = FALSE
    if (result := body.result_tile) is not None:
        size = rows * (QUERY_SLOTS * QUERY_BYTES + width * type_bytes(result.place.tensor.element))
        tma_result = by_tma & result.legal & (size <= left)
    legal = build.all_of(each.legal for each in body.query_tiles.values())
    return {
        QUERY_BYTES: key_bytes * _width(body.queries),
        KEY_BYTES: key_bytes * _width(body.keys) + 2 * _width(body.values),
        _WIDENED: where(types.widens_keys, _width(body.keys), 0) + where(types.widens_values, _width(body.values), 0),
        QUERY_SLOTS: slots,
        TMA_QUERIES: by_tma & legal & bool(body.query_tiles),
        TMA_RESULT: tma_result,
    }


def _query_tiles(stream: Stream, queries: Pieces) -> dict[Expr, RowView]:
    found = {}
    for piece in (each for each in queries if not each.is_rest):
        load = stored_operand(piece.operand)
        if load is None or (view := row_view(load, piece.feature, piece.width, stream, _CONSUMER_ROWS)) is None:
            return {}
        found[piece.operand] = view
    return found


def _result_tile(stream: Stream, tiles: geometry.Tiles) -> RowView | None:
    """For the one result that has features, if all its elements are stored."""
    (feature,) = stream.features
    match [each for each in stream.equations if feature in each.indices]:
        case [equation] if equation.predicate is TRUE and is_always_given(place := equation.destination):
            return row_view(place, feature, tiles[feature], stream, _CONSUMER_ROWS)
    return None


def _softmax_knob(stream: Stream) -> tuple[list[KnobRange], Formula]:
    """And when it says to speculate. That fails at every step of scores that keep rising, as under ALiBi."""
    if not _can_do_without_maximum(stream):
        return [], FALSE
    dots: dict[Expr, Expr] = dict.fromkeys((dot.node for dot in stream.dots), UNSCALED)
    biases = work.instructions_for(
        (stream.column,), *(rewrite(each, lambda old, new: dots.get(old, new)) for each in stream.scores)
    )
    default = where(equal(biases, 0), "speculative", "checked")
    return [KnobRange(config.softmax, ("speculative", "checked"), default)], equal(config.softmax, "speculative")


def _can_do_without_maximum(stream: Stream) -> bool:
    """Whether the results are the same for any shift: they have only ratios of the sums, and logsumexps."""
    (weights,), (product,) = stream.weights, stream.products
    if weights.row_max is None:
        return False
    (total,) = (each.node for each in weights.sums if each is not product)
    values = list(expressions_of(stream.equations))
    shift, reciprocal = Op("finite_or_zero", (weights.row_max,)), Op("/", (UNSCALED, total))
    ratios = [node for node in walk(*values) if isinstance(node, Op) and node.op == "*" and reciprocal in node.args]
    beside_ratios = set(walk(*values, skipping=[*ratios, build.op("==", total, ZERO)]))
    if weights.row_max in walk(*values, skipping=[shift]) or product.node in beside_ratios:
        return False
    return (total in beside_ratios) == (shift in beside_ratios)


def _tile_knobs(stream: Stream, rows: Knob, columns: Knob, types: OperandTypes) -> list[KnobRange]:
    """A third consumer hides more of the softmax, but only small heads leave it the registers."""
    has_room = (KEY_BYTES <= 640) & (WIDTH <= 128) & ~(types.widens_keys & (KEY_BYTES > 256))
    keeps_all = equal(work.instructions_for((stream.column,), *stream.kept), 0)  # dropout's Philox takes registers
    blocks = stream.spans.blocks
    is_long = (COLUMNS > 64) & (blocks.length > 64 if blocks and blocks.length.is_static else TRUE)
    return [
        KnobRange(rows, _row_counts(stream), Const(128), alternatives=(where(keeps_all & (WIDTH <= 64), 192, 128),)),
        KnobRange(columns, (32, 64, 128, 256), where(has_room & keeps_all & is_long, 128, 64)),
        KnobRange(config.stages, (2, 3, 4), where(has_room & (columns <= 64), 3, 2)),
    ]


def _pieces(operands: list[tuple[Expr, Index]], streamed: Expr, tiles: geometry.Tiles) -> Pieces:
    """A head size such as 80 or 192 is two powers of two. Of several dots, the others are padded to one."""
    *others, (operand, feature) = operands
    least = _LEAST_BYTES // type_bytes(stored_element(streamed))
    main, rest = (host_call(each, build.length(feature), least) for each in ("main_tile", "rest_tile"))
    whole = (Piece(*each, maximum(tiles[each[1]], least)) for each in others)
    return *whole, Piece(operand, feature, main), Piece(operand, feature, rest, main)


def _width(pieces: Pieces) -> Formula:
    return build.total(each.width for each in pieces)


def sum_of_dots(stream: Stream) -> Expr | None:
    """The one node through which the score has all its reducers, if it just adds up the dots."""
    dots, (score,) = Counter[Expr](dot.node for dot in stream.dots), stream.scores

    @functools.cache
    def terms(node: Expr) -> Counter[Expr]:
        return sum(map(terms, node.args), Counter()) if isinstance(node, Op) and node.op == "+" else Counter([node])

    if (total := next((node for node in walk(score) if terms(node) == dots), None)) is None:
        return None
    return None if any(isinstance(node, Reduce) for node in walk(score, skipping=[total])) else total


def _row_counts(stream: Stream) -> tuple[int, ...]:
    """A bound that is worked out in each row of a tile needs a power of two of them."""
    bounds = walk(*(bound for span in (*stream.spans.looped, *stream.spans.inner) for bound in (span.lo, span.hi)))
    return (128,) if stream.spans.prepass or stream.spans.blocks or stream.rows.each in bounds else (128, 192)


def _suits_the_kernel(stream: Stream) -> bool:
    """Whether it has rows, and one tile of weights between its matmuls."""
    if not stream.rows.indices or stream.held or any(each.accumulates for each in stream.equations):
        return False
    spans = stream.spans
    if stream.has_holes and spans.has_left_overs and not (spans.blocks or spans.prepass or spans.certain):
        return False  # a consumer would wait for a dense mask at every step
    if stream.may_leak is not FALSE and not stream.can_store_twice:
        return False
    if any(len(each) != 1 for each in (stream.passes, stream.products, stream.weights)):
        return False
    (weights,) = stream.weights
    others = (each for each in weights.sums if each.feature is None)
    is_plain = all(each.value is None and each.node.types == F32 for each in others)
    (product,) = stream.products
    return is_plain and not product.scale and not product.read and stream.features == (stream.products[0].feature,)


def _suits_the_call(stream: Stream) -> Formula | None:
    """When a wgmma takes the operands' types, and they can be copied to shared memory as they are. None if never."""
    features = {dot.main.query: dot.main.feature for dot in stream.dots} | stream.keys_and_values(with_rest=False)
    if not all(map(loads_of, features)):
        return None
    conditions = [equal(gpu.capability, 90), operand_types(stream).are_served]
    conditions += [(length >= _LEAST_FEATURES) & (length <= 256) for length in map(build.length, features.values())]
    conditions += [is_wide(load, feature) for operand, feature in features.items() for load in loads_of(operand)]
    return None if (suits := build.all_of(conditions)) is FALSE else suits
