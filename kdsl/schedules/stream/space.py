"""The stream schedule's variants: their launches, knobs and defaults."""

from __future__ import annotations

from dataclasses import replace

from kdsl.schedules.formulas import extent, formula, knob_name, largest, operand, times
from kdsl.schedules.knobs import OVERLAP_IS_LEGAL, with_merges
from kdsl.schedules.operands import element_of, stored_operand, type_bytes, type_name
from kdsl.schedules.plan import Formula, KnobRange, Launch, Scratch, Stage, Tiling, Variant
from kdsl.schedules.rewriter import Rewriter
from kdsl.schedules.stream.body import Copy, Hopper, Portable, Stream
from kdsl.schedules.stream.copies import find_copies, streamed_operands
from kdsl.schedules.views import bytes_of, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import F32, ONE, TRUE, Expr, Index, substitute
from kdsl.semantics.names import python_name

_MOST_KEY_FEATURES, _MOST_VALUE_FEATURES = 1024, 512
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_SCANNED_AT_ONCE = 2048
_HOPPER_ROWS = 128  # two warp groups of 64
_HOPPER_SPARE_BYTES = 1024  # barriers, and what the warp groups pass to one another

_ROWS, _COLUMNS = "stream.rows", "stream.columns"  # in a typical batch element
_KEY_BYTES, _QUERY_BYTES, _WIDTH = "stream.key_bytes", "stream.query_bytes", "stream.width"


def tile_count(stream: Stream, block: Formula) -> Formula:
    """Of rows, for each element of `unsegmented_batch`."""
    if stream.segments is None:
        return f"tiles({formula(stream.most_rows)}, {block})"
    return f"({operand(stream.most_rows)} // {block} + {formula(stream.segments.batch.hi)})"


def unsegmented_batch(stream: Stream) -> list[Index]:
    return [index for index in stream.batch if stream.segments is None or index is not stream.segments.batch]


def batch_count(stream: Stream) -> Formula:
    return times(f"tiles({extent(index)}, 1)" for index in unsegmented_batch(stream))


def shared_keys(stream: Stream, tiles: dict[Index, Formula]) -> dict[Expr, tuple[Expr, Formula]]:
    """The values that are a key's first features, each with that key and when their tiles are the same."""
    found = {}
    for product, dot in ((product, dot) for each in stream.passes for product in each.products for dot in each.dots):
        feature, other = product.feature, dot.main.feature
        assert feature is not None and product.value is not None
        if feature.lo is other.lo and substitute(product.value, {feature: other}) is dot.main.key:
            is_same = (
                f"{tiles[feature]} == {tiles[other]} and {extent(feature)} == min({extent(other)}, {tiles[other]})"
            )
            found[product.value] = dot.main.key, is_same
    return found


def portable_variant(stream: Stream, rewriter: Rewriter) -> Variant:
    rows, columns, parts = _row_knob(stream), knob_name(f"tile.{stream.column.name}"), _split_knob(stream)
    tiles = _tiles(stream, rows, columns, with_rest=True)
    copies = find_copies(stream, streamed_operands(stream, with_rest=True), tiles, rewriter.prover)
    batches = batch_count(stream)
    launch = _launch(stream, Portable(stream, copies), tiles, "config.warps")
    launch = replace(launch, programs=times((tile_count(stream, rows), batches, parts)))
    launches, merge_knobs = with_merges(launch, stream.parts.merges if stream.parts else (), rewriter, width=128)
    launches = (launches[0], *(replace(each, when=f"{parts} > 1") for each in launches[1:]))
    is_split = build.op(">", stream.parts.index.hi, ONE) if stream.parts else TRUE
    scratch = (
        [Scratch(replace(each.target, condition=is_split)) for each in stream.parts.stores] if stream.parts else []
    )

    busy = f"max({times((batches, f'tiles({_ROWS}, {rows})', _segment_count(stream)))}, 1)"
    room = f"(gpu.shared_bytes * 7 // 8 - {rows} * {_QUERY_BYTES})"
    least = "32" if _is_one_byte(stream) else "16"
    knobs = [
        KnobRange(
            rows,
            (16, 32, 64, 128, 256),
            f"fit({_ROWS}, min(64, 16384 // {_WIDTH}, gpu.shared_bytes // (4 * {_QUERY_BYTES})))",
        ),
        KnobRange(
            columns, (16, 32, 64, 128, 256), f"max(fit({_COLUMNS}, min(64, {room} // (2 * {_KEY_BYTES}))), {least})"
        ),
        KnobRange("warps", (1, 2, 4, 8, 16), "4"),
        KnobRange("stages", (1, 2, 3, 4, 5), f"max(min(3, {room} // ({columns} * {_KEY_BYTES})), 1)"),
        _group_knob(),
        *_loads_knob(copies, "gpu.tma"),
    ]
    if stream.parts is not None:
        wanted = f"min(2 * gpu.sms // {busy}, {_COLUMNS} // (2 * {columns}))"
        knobs.append(KnobRange(parts, _SPLITS, f"fit(128, {wanted}) if {busy} <= gpu.sms else 1"))
    if stream.has_holes:
        knobs.append(KnobRange("empty", ("skip", "compute"), "'skip'"))
    threads = "config.warps * gpu.warp_size"
    return Variant(
        "stream",
        "each program takes a tile of rows through its keys",
        launches,
        tuple(scratch),
        (*knobs, *merge_knobs),
        _terms(stream, tiles),
        (
            f"{rows} * max({_WIDTH}, {columns}) <= 65536",
            f"{columns} >= {least}",
            f"{threads} <= 1024",
            OVERLAP_IS_LEGAL,
            *_loads_are_legal(copies, "gpu.tma"),
        ),
        (
            f"{rows} <= max(16, next_power_of_2({_ROWS}) * {'1' if stream.segments is None else f'(1 if {_ROWS} <= {operand(stream.rows_per_step)} else 4)'})",
            f"{rows} >= min(64, {_ROWS} // 2, 8192 // {_WIDTH})",
            f"{columns} <= max(32, next_power_of_2({_COLUMNS}))",
            f"{columns} >= min(32, 32768 // {_KEY_BYTES})",
            f"{rows} * ({_WIDTH} + {columns}) <= 208 * {threads}",
            f"{threads} <= max({rows} * 4, 128, {rows} * {_WIDTH} // 32)",
            f"{rows} < 64 or config.warps >= 4",
            f"{rows} * {_QUERY_BYTES} + max(config.stages - 1, 1) * {columns} * {_KEY_BYTES} <= gpu.shared_bytes",
            f"config.group == 1 or config.group < 8 * {batches}",
            *(
                [f"{parts} == 1 or ({parts} * {busy} <= 32 * gpu.sms and {parts} * {columns} <= {_COLUMNS})"]
                if stream.parts
                else []
            ),
            *([f"{parts} > 1 or config.overlap != 'within'"] if stream.parts else []),
            *([f"{parts} > 1 or config.merge == 128"] if any(knob.name == "merge" for knob in merge_knobs) else []),
        ),
        "True",
        _fits_in_a_tile(stream),
    )


def hopper_variant(stream: Stream, rewriter: Rewriter) -> Variant | None:
    """For one product each side of the scores, of operands that can be copied to shared memory as they are."""
    if len(stream.passes) > 1 or len(stream.dots) > 1 or len(stream.products) != 1 or stream.held or stream.has_holes:
        return None
    (dot,), (product,), (weights, *others) = stream.dots, stream.products, stream.passes[0].weights
    assert product.value is not None and product.feature is not None
    is_plain = all(each is product or (each.value is None and each.node.types == F32) for each in weights.sums)
    if others or not is_plain or stream.features != (product.feature,) or any(e.accumulates for e in stream.equations):
        return None
    features = {dot.main.query: dot.main.feature, **streamed_operands(stream, with_rest=False)}
    loads = [stored_operand(each) for each in features]
    if any(
        load is None or load.subscripts[-1] is not feature
        for load, feature in zip(loads, features.values(), strict=True)
    ):
        return None
    tensors = list(dict.fromkeys(load.tensor for load in loads if load))
    elements = [*map(element_of, features), *(each.element for each in tensors)]
    elements += [] if weights.may_round else [element_of(weights.rest)]
    names = list(dict.fromkeys(map(type_name, elements)))
    if any({"f16", "bf16"}.isdisjoint(each.choices) for each in elements):
        return None

    columns = knob_name(f"tile.{stream.column.name}")
    tiles = _tiles(stream, str(_HOPPER_ROWS), columns, with_rest=False) | {stream.row: str(_HOPPER_ROWS // 2)}
    copies = find_copies(stream, streamed_operands(stream, with_rest=False), tiles, rewriter.prover)
    works = times((tile_count(stream, str(_HOPPER_ROWS)), batch_count(stream)))
    launch = _launch(stream, Hopper(stream, copies), tiles, "4")
    programs = f"min({works}, gpu.sms) if config.grid == 'persistent' else {works}"
    launches, overlap = with_merges(replace(launch, programs=programs, options=(("maxnreg", "168"),)), (), rewriter)
    # A copy is 16 bytes only if the compiler knows that every row starts at a multiple of 16 elements.
    aligned = [
        f"aligned.{python_name(each.name)} and {stride_of(each, len(each.shape) - 1)} == 1"
        + "".join(f" and {stride_of(each, place)} % 16 == 0" for place in range(len(each.shape) - 1))
        for each in tensors
    ]
    sizes = [
        f"32 <= {extent(each)} and {extent(each)} <= 256 and ({extent(each)}) % 16 == 0"
        for each in dict.fromkeys(features.values())
    ]
    queue = f"config.stages * {columns} * {_KEY_BYTES} + {_HOPPER_ROWS} * {_WIDTH} * 2 + {_HOPPER_SPARE_BYTES}"
    return Variant(
        "hopper",
        "one warp group loads, and two take turns on the tensor cores, with the scores worked out under the products",
        launches,
        (),
        (
            KnobRange(columns, (32, 64, 128, 256), f"128 if {_WIDTH} + {_QUERY_BYTES} // 2 <= 256 else 64"),
            KnobRange("stages", (2, 3, 4), "2"),
            KnobRange("weights", ("under", "after"), "'under'"),  # whether a group's own product runs meanwhile
            KnobRange("grid", ("persistent", "full"), "'persistent'"),
            _group_knob(),
            *_loads_knob(copies, "True"),
            *overlap,
        ),
        _terms(stream, tiles, with_rest=False)
        | {
            "stream.query_slots": f"min(2, (gpu.shared_bytes - ({queue.replace(f'{_WIDTH} * 2', f'min({_WIDTH}, 128) * 2')})) // ({_HOPPER_ROWS} * {_QUERY_BYTES}))"
        },
        ("stream.query_slots >= 1", f"2 * {_WIDTH} + 3 * {columns} <= 768", *_loads_are_legal(copies, "True")),
        (
            f"{_ROWS} >= 32",
            f"{columns} >= 64 or {_WIDTH} > 128",
            f"config.group == 1 or config.group < 8 * {batch_count(stream)}",
        ),
        "False",
        " and ".join(
            (
                "gpu.capability == 90",
                f"({names[0]} == 'f16' or {names[0]} == 'bf16')",
                *(f"{name} == {names[0]}" for name in names[1:]),
                *dict.fromkeys(sizes),
                *aligned,
                _fits_in_a_tile(stream),
            )
        ),
        needs_table=True,
    )


def _row_knob(stream: Stream) -> str:
    return knob_name(
        f"tile.{stream.rows.indices[0].name.removesuffix('_member')}" if stream.rows.indices else "tile.row"
    )


def _split_knob(stream: Stream) -> Formula:
    return "1" if stream.parts is None else formula(stream.parts.index.hi)


def _group_knob() -> KnobRange:
    """How many batch elements run side by side, longest rows first. Their keys should fit in the cache together."""
    return KnobRange("group", (1, 8, 64, 512), "8")


def _loads_knob(copies: dict[Expr, Copy], available: Formula) -> list[KnobRange]:
    default = f"'tma' if {available} and stream.describable else 'pointers'"
    return [KnobRange("loads", ("pointers", "tma"), default)] if copies else []


def _loads_are_legal(copies: dict[Expr, Copy], available: Formula) -> list[Formula]:
    return [f"config.loads == 'pointers' or ({available} and stream.describable)"] if copies else []


def _segment_count(stream: Stream) -> Formula:
    return "1" if stream.segments is None else operand(stream.segments.count)


def _is_one_byte(stream: Stream) -> bool:
    """Whether the weights may reach the tensor cores in 8 bits, which take 32 at a time."""
    plain = (weights.rest for each in stream.passes for weights in each.weights if weights.peak is None)
    return any(type_bytes(element_of(each)) not in ("2", "4") and "e4m3" in element_of(each).choices for each in plain)


def _tiles(stream: Stream, rows: Formula, columns: Formula, with_rest: bool) -> dict[Index, Formula]:
    tiles = {stream.row: rows, stream.rows.each: rows, stream.column: columns, stream.key: columns}
    tiles |= {index: f"max(next_power_of_2({extent(index)}), 16)" for index in (*stream.features, *stream.held)}
    if stream.spans.scan is not None:
        tiles[stream.spans.scan.index] = str(_SCANNED_AT_ONCE)
    for dot in stream.dots:
        size = extent(dot.main.feature)
        least = (
            "16"
            if type_bytes(element_of(dot.main.query)) in ("2", "4")
            else f"max(32 // {type_bytes(element_of(dot.main.query))}, 16)"
        )
        tiles[dot.main.feature] = f"main_tile({size}, {least})" if with_rest else f"next_power_of_2({size})"
        tiles[dot.rest.feature] = f"rest_tile({size}, {least})" if with_rest else "0"
    return tiles


def _terms(stream: Stream, tiles: dict[Index, Formula], with_rest: bool = True) -> dict[str, Formula]:
    def row_bytes(operands: dict[Expr, Index]) -> Formula:
        return " + ".join(f"{tiles[feature]} * {_bytes(node)}" for node, feature in operands.items())

    pieces = [piece for dot in stream.dots for piece in (dot.main, dot.rest)[: 1 + with_rest]]
    streamed = streamed_operands(stream, with_rest)
    shared = shared_keys(stream, tiles) if with_rest else {}
    saved = "".join(f" - ({row_bytes({node: streamed[node]})} if {same} else 0)" for node, (_, same) in shared.items())
    copies = find_copies(stream, streamed, tiles, stream.rows.prover)
    terms = {
        _ROWS: f"max(cdiv({formula(stream.most_rows)}, max({_segment_count(stream)}, 1)), 1)",
        _COLUMNS: stream.likely_columns,
        _WIDTH: " + ".join(tiles[each.feature] for each in stream.products if each.feature) or "16",
        _QUERY_BYTES: row_bytes({piece.query: piece.feature for piece in pieces}),
        _KEY_BYTES: row_bytes(streamed) + saved,
    }
    legal = dict.fromkeys(copy.view.legal for copy in copies.values())
    return terms | ({"stream.describable": " and ".join(legal)} if copies else {})


def _bytes(node: Expr) -> Formula:
    """In shared memory, where an f32 that is split for the tensor cores takes twice its size."""
    size = type_bytes(element_of(node))
    return size if size in ("1", "2") else "8" if size == "4" else f"(8 if {size} == 4 else 2)"


def _fits_in_a_tile(stream: Stream) -> Formula:
    keys = largest(extent(index) for index in (*(dot.main.feature for dot in stream.dots), *stream.held))
    conditions = [f"{keys} <= {_MOST_KEY_FEATURES}"]
    conditions += [f"{largest(map(extent, stream.features))} <= {_MOST_VALUE_FEATURES}"] if stream.features else []
    return " and ".join(conditions + ([] if stream.rows_per_step is ONE else [f"{formula(stream.rows_per_step)} > 0"]))


def _launch(stream: Stream, body: Portable | Hopper, tiles: dict[Index, Formula], warps: Formula) -> Launch:
    spans, scan = stream.spans, stream.spans.scan
    derived: list[Expr] = [stream.row, stream.rows.each, stream.column, stream.key, stream.seen, stream.live]
    derived += [bound for span in (*spans.looped, *spans.unmasked) for bound in (span.lo, span.hi)]
    derived += [scan.some_row_may_see, scan.every_row_sees, scan.index] if scan else []
    derived += [part for dot in stream.dots for piece in (dot.main, dot.rest) for part in (piece.query, piece.key)]
    for weights in (weights for each in stream.passes for weights in each.weights):
        derived += [weights.rest, weights.scale, *(each.value for each in weights.sums if each.value)]
    equations = stream.equations + (stream.parts.stores if stream.parts and isinstance(body, Portable) else ())
    dimensions = dict.fromkeys(tiles, 1) | {stream.row: 0, stream.key: 0} | stream.held
    stage = Stage("", equations, stream.batch, frozenset(dimensions), tuple(derived))
    return Launch(stage, Tiling(dimensions, (), frozenset()), tiles, warps, frozenset(), body=body)
