"""The latent stream variant, for values that are a key's first features, as in multi-head latent attention (MLA)."""

import itertools
from dataclasses import replace

from kdsl.analysis.operands import element_in_attention, stored_operand
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.plan import KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.alignment import is_wide
from kdsl.schedules.stream.body import Dot, LatentStream, Piece, Pieces, Stream, TmaLoad
from kdsl.schedules.stream.estimates import latent_estimate
from kdsl.schedules.stream.geometry import ALLOWS_TMA, COLUMNS, KEY_BYTES, WIDTH
from kdsl.schedules.stream.hopper import sum_of_dots
from kdsl.schedules.stream.pages import paged_tma_load
from kdsl.semantics import build
from kdsl.semantics.expr import F32, FALSE, ONE, TRUE, Const, Expr, Knob, Term, reducers_in, walk
from kdsl.semantics.formula import Formula, cdiv, config, equal, gpu, maximum, next_power_of_2, type_name, where
from kdsl.transforms.rewriter import Rewriter

_WGMMA_ROWS = 64
_HEIGHT = Term("stream.height")  # the rows of a wgmma's that a program fills
_FEWEST_VALUES, _MOST_VALUES = 64, 512  # features
_LEAST_FEATURES = 16  # of a wgmma
_SPARE_BYTES = 2048  # barriers, row statistics, and what the warp groups pass to one another
_MERGE_WIDTH = 512
_PREPASS_TILE = 1024


def latent_variant(stream: Stream, rewriter: Rewriter) -> Variant | None:
    if not _suits_the_kernel(stream) or (score := sum_of_dots(stream)) is None:
        return None
    tiles = geometry.tile_sizes(stream, _HEIGHT, with_rest=False) | {stream.row: Const(_WGMMA_ROWS)}
    (product,), shared = stream.products, geometry.shared_keys(stream, tiles)
    assert product.value is not None and product.feature is not None
    if product.value not in shared:
        return None
    latent = next(dot for dot in stream.dots if dot.main.key is shared[product.value][0])
    if (suits_the_call := _suits_the_call(stream, latent)) is FALSE:
        return None
    half = next_power_of_2(build.length(product.feature)) // 2
    tiles[product.feature] = half
    if stream.spans.prepass is not None:
        tiles[stream.spans.prepass.index] = Const(_PREPASS_TILE)
    queries, keys = (_pieces(stream, latent, side, half) for side in ("query", "key"))
    by_tma = _tma_loads(stream, tiles)
    body = LatentStream(stream, score, queries, keys, by_tma)
    parts, columns = stream.split_kv, geometry.column_knob(stream)
    split, busy = ONE if parts is None else parts.index.hi, geometry.busy_programs(stream, _HEIGHT)
    programs = geometry.tile_count(stream, _HEIGHT) * geometry.batch_count(stream) * split
    main = geometry.launch_of(body, tiles, Const(4), programs)
    main = replace(main, options=(("maxnreg", Const(128)),), estimate=latent_estimate(body, tiles, split))
    (main, *merges), last_knobs = with_merges(main, parts.merges if parts else (), rewriter, _MERGE_WIDTH)
    main = replace(main, overlap=config.overlap)  # a merge that started early would crowd onto the few idle SMs
    group, distinct_groups = geometry.group_knob(stream, 1)
    loads, loads_are_legal = geometry.loads_knob(by_tma, Const(_WGMMA_ROWS))
    knobs, sensible = [*_tile_knobs(columns), group, *loads], [distinct_groups]
    knobs.append(KnobRange(config.pingpong, ("on", "off"), Const("on")))
    if isinstance(split, Knob):
        splits = geometry.split_knob(split, busy, cdiv(COLUMNS, columns), (1, 0, 2, 3, 4))
        halved = geometry.split_knob(split, 2 * busy, cdiv(COLUMNS, 2 * columns), (1,))  # with half as much to merge
        knobs.append(replace(splits, alternatives=(*splits.alternatives, halved.default)))
        sensible.append(equal(split, 1) | ((split * busy <= 8 * gpu.sms) & (split * columns <= COLUMNS)))
    terms = {
        **geometry.likely_shape(stream),
        _HEIGHT: _height(stream),
        WIDTH: 2 * half,
        KEY_BYTES: 2 * build.total(each.width for each in keys),
        ALLOWS_TMA: build.all_of(each.legal for each in by_tma.values()),
    }
    return Variant(
        "latent",
        "one warp group loads the keys, one works out their weights, and two each add up half of the values' features",
        (main, *(replace(geometry.merge_by_rows(each, split), when=split > 1) for each in merges)),
        tuple(Scratch(replace(each.target, condition=split > 1)) for each in (parts.stores if parts else ())),
        (*knobs, *last_knobs),
        {**terms, **work.terms(stream)},
        (config.stages <= _stages_that_fit(columns), OVERLAP_IS_LEGAL, loads_are_legal),
        tuple(sensible),
        applies=suits_the_call & _rows_share_masks(stream) & geometry.fits_in_a_tile(stream),
        is_portable=False,
    )


def _tile_knobs(columns: Knob) -> list[KnobRange]:
    """Each step has a fixed cost, so a wide tile is worth more than a third stage."""
    widest = where(_stages_that_fit(Const(64)) >= 2, 64, where(_stages_that_fit(Const(32)) >= 2, 32, 16))
    return [
        KnobRange(columns, (16, 32, 64), widest),
        KnobRange(config.stages, (2, 3, 4), maximum(_stages_that_fit(columns), 2)),
    ]


def _stages_that_fit(columns: Formula) -> Formula:
    """The front half of the values has one more slot, and the queries that meet it are in registers."""
    front_bytes = WIDTH  # half of the features, of two bytes each
    queries_and_weights = _WGMMA_ROWS * (KEY_BYTES - front_bytes + 2 * columns)
    return (gpu.shared_bytes - _SPARE_BYTES - queries_and_weights - columns * front_bytes) // (columns * KEY_BYTES)


def _pieces(stream: Stream, latent: Dot, side: str, half: Formula) -> Pieces:
    """The halves of the values, each of the other dots padded to a power of two, and the rest of the values' key."""

    def padded(length: Formula) -> Formula:
        return maximum(next_power_of_2(length), _LEAST_FEATURES)

    others = (dot.main for dot in stream.dots if dot is not latent)
    whole = (Piece(getattr(each, side), each.feature, padded(build.length(each.feature))) for each in others)
    first = Piece(getattr(latent.main, side), latent.main.feature, half)
    left = build.length(first.feature) - 2 * half
    rest = replace(first, width=where(left > 0, padded(left), 0), start=2 * half)
    return first, replace(first, start=half), *whole, rest


def _tma_loads(stream: Stream, tiles: geometry.Tiles) -> dict[Expr, TmaLoad]:
    """One for each of the keys, or else for none."""
    found = {dot.main.key: load for dot in stream.dots if (load := paged_tma_load(stream, dot.main, tiles))}
    return found if len(found) == len(stream.dots) and stream.live is TRUE else {}


def _height(stream: Stream) -> Formula:
    """A tile has only rows that share a mask. It then loads just what they see, and no 0 * NaN can reach them."""
    alike = maximum(stream.rows_alike, 1)
    return where(stream.may_leak, alike // cdiv(alike, _WGMMA_ROWS), _WGMMA_ROWS)


def _rows_share_masks(stream: Stream) -> Formula:
    height, spans = _height(stream), stream.spans
    bounds = [bound for span in (*spans.looped, *spans.inner) for bound in (span.lo, span.hi)]
    bounds += [spans.prepass.some_row_may_see, spans.prepass.every_row_sees] if spans.prepass else []
    has_lanes = equal(height, next_power_of_2(height)) if stream.rows.each in walk(*bounds) else TRUE
    return (~stream.may_leak | equal(stream.rows_alike % height, 0)) & has_lanes


def _suits_the_kernel(stream: Stream) -> bool:
    """Whether it has rows and one softmax, with loop bounds that show which keys a row sees."""
    if not stream.rows.indices or stream.held or stream.has_holes or stream.leaves_row_tests:
        return False
    if any(len(each) != 1 for each in (stream.passes, stream.products, stream.weights)):
        return False
    (weights,), (product,) = stream.weights, stream.products
    others = (each for each in weights.sums if each is not product)
    if weights.row_max is None or product.scale or any(each.value or each.node.types != F32 for each in others):
        return False
    # Each half of the features is stored by its own warp group, at its own time.
    results = [each.value for each in stream.equations]
    spans_halves = any(product.node in walk(*each.children) for each in reducers_in(*results))
    written = {each.target for each in stream.equations}
    reads_results = any(load.tensor in written for load in stream.loads_beside(*results))
    return stream.features == (product.feature,) and not spans_halves and not reads_results and stream.can_store_twice


def _suits_the_call(stream: Stream, latent: Dot) -> Formula:
    """When the operands are of one 16-bit type, and can be copied to shared memory as they are."""
    (weights,), (feature,) = stream.weights, stream.features
    features = {side: dot.main.feature for dot in stream.dots for side in (dot.main.query, dot.main.key)}
    loads = {load: each for node, each in features.items() if (load := stored_operand(node))}
    elements = [*map(element_in_attention, features), *(each.tensor.element for each in loads)]
    if not weights.may_round or not all(map(stored_operand, features)):
        return FALSE
    if any({"f16", "bf16"}.isdisjoint(each.choices) for each in elements):
        return FALSE
    (first, *others), values = map(type_name, elements), build.length(feature)
    conditions = [equal(gpu.capability, 90), equal(first, "f16") | equal(first, "bf16")]
    conditions += [equal(each, first) for each in others]
    conditions += [values >= _FEWEST_VALUES, values <= _MOST_VALUES, values <= build.length(latent.main.feature)]
    return build.all_of((*conditions, *itertools.starmap(is_wide, loads.items())))
