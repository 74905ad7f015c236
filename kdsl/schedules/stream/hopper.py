"""The Hopper stream variant: which kernels and calls it suits, and its knobs."""

import functools
import itertools
from collections import Counter
from dataclasses import replace

from kdsl.analysis.operands import element_in_attention, stored_operand
from kdsl.schedules.nest.knobs import overlap_knob
from kdsl.schedules.plan import KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.alignment import is_wide
from kdsl.schedules.stream.body import HopperStream, Piece, Pieces, Stream
from kdsl.schedules.stream.estimates import hopper_estimate
from kdsl.schedules.stream.geometry import ALLOWS_TMA, COLUMNS, KEY_BYTES, QUERY_BYTES, ROWS, WIDTH, WORKS
from kdsl.schedules.stream.tma import find_tma_loads
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, FALSE, ONE, Const, Expr, Index, Knob, Op, Reduce, Tensor, Term, walk
from kdsl.semantics.formula import Formula, config, equal, gpu, host_call, minimum, type_name, where
from kdsl.transforms.rewriter import Rewriter

QUERY_SLOTS = Term("stream.query_slots")
CONSUMERS = Term("stream.consumers")
IS_DYNAMIC = equal(config.grid, "dynamic")
_CONSUMER_ROWS, _LEAST_FEATURES = 64, 16  # of a wgmma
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
    queries = _pieces([(dot.main.query, dot.main.feature) for dot in stream.dots], tiles)
    keys = _pieces([(dot.main.key, dot.main.feature) for dot in stream.dots], tiles)
    values = _pieces([(product.value, product.feature)], tiles)
    counter = Tensor(rewriter.fresh_name("tile_counter"), Element.fixed("i32"), (ONE,), "scratch")
    flags = Tensor(rewriter.fresh_name("redo_flags"), Element.fixed("i32"), (WORKS,), "scratch")
    works = geometry.tile_count(stream, rows) * geometry.batch_count(stream)
    body = HopperStream(stream, score, queries, keys, values, by_tma, counter, flags)
    launch = geometry.launch_of(body, tiles, Const(4), minimum(works, gpu.sms))
    group, distinct_groups = geometry.group_knob(stream, 8)
    loads, loads_are_legal = geometry.loads_knob(by_tma, rows)
    # A static schedule saves clearing a counter, but how evenly it loads the programs changes with every length.
    is_one_wave = works <= 2 * gpu.sms
    needs_counter = ~is_one_wave & (work.is_uneven(stream) | (stream.segments is not None))
    is_balanced = IS_DYNAMIC | is_one_wave | (stream.segments is None)
    # Beside the queries: the keys and values, and what each group's results pass through.
    left = gpu.shared_bytes - config.stages * columns * KEY_BYTES - rows * minimum(tiles[product.feature], 128)
    terms = geometry.terms(stream, tiles, by_tma, with_rest=False) | {
        WIDTH: _width(values),
        QUERY_BYTES: 2 * _width(queries),
        KEY_BYTES: 2 * (_width(keys) + _width(values)),
        QUERY_SLOTS: minimum(2, (left - _SPARE_BYTES) // (rows * QUERY_BYTES)),
        CONSUMERS: rows // _CONSUMER_ROWS,
        WORKS: works,
    }
    registers = where(equal(CONSUMERS, 2), 168, 128)
    estimate = hopper_estimate(body, tiles)
    return Variant(
        "hopper",
        "one warp group loads, and the others compute, working out weights while their products run",
        (replace(launch, options=(("maxnreg", registers),), estimate=estimate),),
        (
            Scratch(replace(counter, condition=IS_DYNAMIC), zeroed=True, otherwise=flags),
            Scratch(replace(flags, condition=stream.may_leak)),
        ),
        (
            *_tile_knobs(stream, rows, columns),
            KnobRange(config.weights, ("under", "after"), Const("under")),  # a group's own matmul with the values
            KnobRange(config.pingpong, ("on", "off"), where(ALLOWS_TMA if by_tma else FALSE, "on", "off")),
            KnobRange(config.grid, ("static", "dynamic"), where(needs_counter, "dynamic", "static"), is_fragile=True),
            group,
            *loads,
            overlap_knob(),
        ),
        {**terms, **work.terms(stream)},
        (QUERY_SLOTS >= 1, 2 * WIDTH + 3 * columns <= where(equal(CONSUMERS, 2), 896, 544), loads_are_legal),
        (ROWS >= 32, (columns >= 64) | (WIDTH > 128), distinct_groups, is_balanced),
        preferred=(ROWS > _CONSUMER_ROWS) & (COLUMNS > 32),
        applies=suits_the_call & geometry.fits_in_a_tile(stream),
        is_portable=False,
    )


def _tile_knobs(stream: Stream, rows: Knob, columns: Knob) -> list[KnobRange]:
    """A third consumer hides more of the softmax, but only small heads leave it the registers."""
    has_room = (KEY_BYTES <= 640) & (WIDTH <= 128)
    keeps_all = equal(work.instructions_for((stream.column,), *stream.kept), 0)  # dropout's Philox takes registers
    return [
        KnobRange(rows, _row_counts(stream), Const(128), alternatives=(where(keeps_all & (WIDTH <= 64), 192, 128),)),
        KnobRange(columns, (32, 64, 128, 256), where(has_room & keeps_all & (COLUMNS > 64), 128, 64)),
        KnobRange(config.stages, (2, 3, 4), where(has_room & (columns <= 64), 3, 2)),
    ]


def _pieces(operands: list[tuple[Expr, Index]], tiles: geometry.Tiles) -> Pieces:
    """A head size such as 80 or 192 is two powers of two. Of several dots, the others are padded to one."""
    *others, (operand, feature) = operands
    main, rest = (host_call(each, build.length(feature), _LEAST_FEATURES) for each in ("main_tile", "rest_tile"))
    whole = (Piece(*each, tiles[each[1]]) for each in others)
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
    return (128,) if stream.spans.prepass or stream.rows.each in bounds else (128, 192)


def _suits_the_kernel(stream: Stream) -> bool:
    """Whether it has rows, and one tile of weights between its matmuls."""
    if not stream.rows.indices or stream.held or stream.has_holes or any(each.accumulates for each in stream.equations):
        return False
    if stream.may_leak is not FALSE and not stream.can_store_twice:
        return False
    if any(len(each) != 1 for each in (stream.passes, stream.products, stream.weights)):
        return False
    (weights,) = stream.weights
    others = (each for each in weights.sums if each.feature is None)
    is_plain = all(each.value is None and each.node.types == F32 for each in others) and not stream.products[0].scale
    return is_plain and stream.features == (stream.products[0].feature,)


def _suits_the_call(stream: Stream) -> Formula | None:
    """When the operands are of one 16-bit type, and can be copied to shared memory as they are. None if never."""
    (weights,), queries = stream.weights, {dot.main.query: dot.main.feature for dot in stream.dots}
    features = queries | stream.keys_and_values(with_rest=False)
    loads = {load: feature for node, feature in features.items() if (load := stored_operand(node))}
    if not all(map(stored_operand, features)):
        return None
    elements = [*map(element_in_attention, features), *(each.tensor.element for each in loads)]
    elements += [] if weights.may_round else [element_in_attention(weights.rest)]
    if any({"f16", "bf16"}.isdisjoint(each.choices) for each in elements):
        return None
    first, *others = map(type_name, elements)
    conditions = [equal(gpu.capability, 90), equal(first, "f16") | equal(first, "bf16")]
    conditions += [equal(each, first) for each in others]
    conditions += [(length >= _LEAST_FEATURES) & (length <= 256) for length in map(build.length, features.values())]
    suits = build.all_of((*conditions, *itertools.starmap(is_wide, loads.items())))
    return None if suits is FALSE else suits
