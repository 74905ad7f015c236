"""What every stream template needs for one tile of rows: where it is, which keys it loops over, and its scores."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from kdsl.analysis.contraction import UNSCALED
from kdsl.analysis.operands import without_tf32
from kdsl.emit import operators, steps
from kdsl.emit.formula_text import extent
from kdsl.emit.names import Namer
from kdsl.emit.operands import Operands
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.emit.stream.values import TileValues
from kdsl.schedules.plan import Launch, Plan
from kdsl.schedules.stream.body import Stream, Sum, TmaLoad, Weights
from kdsl.schedules.stream.geometry import DECODES, batch_count, row_run, tile_count, unsegmented_batch
from kdsl.semantics import printing
from kdsl.semantics.expr import F32, ONE, TRUE, ZERO, Cast, Expr, Index, Op, Reduce, walk
from kdsl.semantics.formula import Formula
from kdsl.semantics.printing import Text, call


class Names(dict[str, str]):
    """A template's own variables, kept apart from the spec's."""

    def __init__(self, namer: Namer) -> None:
        super().__init__()
        self._namer = namer

    def __missing__(self, wanted: str) -> str:
        self[wanted] = self._namer.claim(wanted)
        return self[wanted]


@dataclass(frozen=True)
class ScanText:
    steps: list[steps.Step]
    block: str
    column: str
    may: str
    surely: str


@dataclass(frozen=True)
class BlocksText:
    steps: list[steps.Step]
    count: str  # of tiles that are looked at together
    stride: str  # between the columns that are looked at
    holds: str
    is_all: bool


@dataclass(frozen=True)
class SpansText:
    setup: list[steps.Step]
    looped: list[tuple[str, str]]
    unmasked: list[tuple[str | None, str]]
    scan: ScanText | None
    has_left_overs: bool
    block: str
    is_unsigned: bool  # the columns are divided, which is quicker once the compiler knows that none is negative
    certain: tuple[str, str] | None = None
    blocks: BlocksText | None = None


@dataclass
class SumText:
    kind: str
    name: str
    dtype: str
    identity: str
    width: str = ""  # of its features, if it has any
    value: str = ""
    precision: str = ""
    scale: str = ""


@dataclass
class WeightsText:
    name: str
    sums: list[SumText]
    peak: str = ""
    sign: str = ""  # empty for a score with no scale
    rate: str = "kl.LOG2_E"
    rounding: str = "{}"  # from the masked weights to a dot's operand
    may_round: bool = False
    value: str = ""
    loads: list[steps.Step] = field(default_factory=list)
    product: str = ""  # the first that it is made from


class TileWriter:
    def __init__(
        self, plan: Plan, launch: Launch, stream: Stream, parameters: Parameters, namer: Namer, names: Names
    ) -> None:
        self.stream, self.parameters, self.names, self._launch = stream, parameters, names, launch
        self.scopes = Scopes(namer)
        self.values = TileValues(plan, launch, parameters, self.scopes)
        self.operands = Operands(parameters, self.values)
        self._int = parameters.int_type

    def lanes(self, index: Index, layout: str) -> Text:
        """From 0, along the index's dimension. Only Gluon has a use for the layout."""
        tiles = self.values.tiles
        return Text(f"tl.arange(0, {tiles.block(index)}).to({self._int}){tiles.placement(index)}")

    def bind(self, index: Index, start: str | None, end: str | None = None, layout: str = "") -> None:
        """With no `end`, the index's own range holds."""

        def lanes() -> Text:
            offsets = [] if end or index.lo is ZERO else [self.values.text(index.lo)]
            found = self.lanes(index, layout)
            for offset in (*offsets, *([Text(start)] if start else [])):
                found = printing.apply("+", offset, found)
            return found

        def in_range(name: Text) -> Text:
            inside = printing.apply("<", name, Text(end) if end else self.values.text(index.hi))
            if end or start:
                return inside
            is_whole = f"{self._launch.tiles[index]} <= {extent(index)}"
            return printing.apply("|", inside, Text(self.parameters.constant(f"EVEN_{index.name.upper()}", is_whole)))

        self.scopes.current.starts[index] = None
        self.values.offer_lanes(index, lanes, in_range)

    def bind_features(self, layout: str = "") -> None:
        stream = self.stream
        for index in (*stream.features, *stream.held, *(dot.main.feature for dot in stream.dots)):
            self.bind(index, None, layout=layout)

    def counts(self, may_decode: bool = False) -> tuple[str, str]:
        """The tiles of rows in each batch element, and the elements."""
        tiles = tile_count(self.stream, self._launch.tiles[self.stream.rows.each], may_decode)
        return self.parameters.count("row_tiles", tiles), self.parameters.count("batch_count", batch_count(self.stream))

    def locate(self, work: str, parts: Index | None, may_decode: bool = False) -> tuple[str, str]:
        """Binds the batch indices for a piece of work. Returns its first row, and how many its batch element has."""
        stream, values, names = self.stream, self.values, self.names
        block, (tiles, batches) = values.tiles.block(stream.rows.each), self.counts(may_decode)
        decodes = may_decode and self.parameters.constant("DECODES", DECODES)
        tile, element = names["tile"], names["element"]
        split = values.text(parts.hi) if parts else None
        deal = call(
            "kl.deal",
            work,
            f"{tiles} * {split}" if split else tiles,
            batches,
            self.parameters.count("group", "config.group"),
        )
        self.scopes.current.add(steps.Assign(f"{tile}, {element}", deal.text))
        if parts:
            values.bind_scalar(parts, values.assign(parts.name, f"{tile} % {split}"))
            self.scopes.current.add(steps.Assign(tile, f"{tile} // {split}"))
        batch = unsegmented_batch(stream)
        for place, index in enumerate(batch):
            position = Text(element)
            for inner in reversed(batch[place + 1 :]):
                position = printing.apply("//", position, Text(self._count(inner)))
            position = printing.apply("%", position, Text(self._count(index))) if place else position
            position = position if index.lo is ZERO else printing.apply("+", values.text(index.lo), position)
            values.bind_scalar(index, values.assign(index.name, position))
        per_step = self._per_step()
        if (segments := stream.segments) is not None:
            offsets, segment = self.parameters.pointer(segments.offsets), self.scopes.name(segments.batch.name)
            segment_count = values.text(segments.batch.hi)
            search = (offsets.name, offsets.strides[0], segment_count, tile, per_step, block)
            found = call("kl.find_segment", *search, values.text(segments.total), *([decodes] if decodes else []))
            self.scopes.current.add(steps.Assign(f"{segment}, {tile}", found.text))
            values.bind_scalar(segments.batch, segment)
        start = values.assign(
            "row_start", f"{tile} * ({per_step} if {decodes} else {block})" if decodes else f"{tile} * {block}"
        )
        count = values.assign("row_count", call("tl.cast", values.text(stream.row.hi), self._int))
        if decodes:
            self.scopes.current.add(
                steps.When(decodes, [steps.Assign(count, f"tl.minimum({count}, {start} + {per_step})")])
            )
        self.offer_extremes(start, count)
        return start, count

    def _count(self, index: Index) -> str:
        return self.parameters.value(f"{index.name}_count", f"tiles({extent(index)}, 1)")

    def _per_step(self) -> str:
        per_step = self.stream.rows_per_step
        return "1" if per_step is ONE else self.values.text(per_step).at_least(operators.ATOM)

    def rows_alike(self) -> str:
        return self.values.text(self.stream.rows_alike).text

    def _last_row(self, row: Index, start: str, count: str) -> Text:
        end = call("tl.minimum", f"{start} + {self.values.tiles.block(row)}", count)
        return printing.apply("-", end, Text("1"))

    def offer_extremes(self, start: str, count: str) -> None:
        rows, values, per_step = self.stream.rows, self.values, self._per_step()

        def first_index_at(row: Text) -> Text:
            row = row if per_step == "1" else printing.apply("//", row, Text(per_step))
            return row if rows.indices[0].lo is ZERO else printing.apply("+", values.text(rows.indices[0].lo), row)

        last = self._last_row(rows.each, start, count)
        values.offer(rows.first, rows.first.name, lambda: first_index_at(Text(start)))
        values.offer(rows.last, rows.last.name, lambda: first_index_at(last))
        self.bind(rows.each, start, count, "hopper.SCAN")
        for node in walk(*self._launch.fusion.derived):
            if isinstance(node, Reduce) and node.indices == (rows.each,):
                self._offer_reduced(node)

    def spans(self) -> SpansText:
        """Without the parts that need no mask, which `with_unmasked` adds."""
        values, spans = self.values, self.stream.spans
        with values.naming("bound"):
            looped = [(self._bound(span.lo, "lo"), self._bound(span.hi, "hi")) for span in spans.looped]
        scan = None
        if spans.prepass is not None:
            index, conditions = spans.prepass.index, (spans.prepass.some_row_may_see, spans.prepass.every_row_sees)
            with values.nested():
                self.bind(index, self.names["scan_start"], looped[-1][1], "hopper.SCAN")
                may, surely = (str(values.mask([index], [each])) for each in conditions)
                column = values.text(index).text
                scan = ScanText(values.take(), values.tiles.block(index), column, may, surely)
        divides = any(
            isinstance(node, Op) and node.op in ("//", "%") and self.stream.key in node.axes
            for node in walk(*self._launch.fusion.derived)
        )
        is_unsigned = divides and self.stream.rows.prover.nonnegative(self.stream.column.lo)
        return SpansText(
            values.take(), looped, [], scan, spans.has_left_overs, values.tiles.block(self.stream.column), is_unsigned
        )

    def with_unmasked(self, text: SpansText) -> SpansText:
        column, values = self.stream.column, self.values
        with values.naming("bound"):
            unmasked = [
                (
                    None if span.lo is column.lo else values.variable(span.lo, f"{column.name}_inner_lo").text,
                    values.variable(span.hi, f"{column.name}_inner_hi").text,
                )
                for span in self.stream.spans.unmasked
            ]
            span = self.stream.spans.certain
            certain = None if span is None else (self._bound(span.lo, "seen_lo"), self._bound(span.hi, "seen_hi"))
        return replace(text, unmasked=unmasked, certain=certain)

    def blocks(self, row_start: str, row_count: str) -> BlocksText | None:
        stream, values, sizes = self.stream, self.values, self._launch.tiles
        if (blocks := stream.spans.blocks) is None:
            return None
        height = self.parameters.constant("ROW_RUN", row_run(stream, sizes[stream.row]))
        clipped = call("tl.minimum", values.text(blocks.length), values.tiles.block(stream.column))
        length = values.assign("run", f"tl.maximum({clipped}, 1).to({self._int})")
        last = self._last_row(stream.row, row_start, row_count)
        rows = call("tl.minimum", f"{row_start} + {self.lanes(blocks.row, '')} * {height}", last)
        with values.nested():
            values.offer_lanes(blocks.row, lambda: rows, lambda name: printing.apply(">=", name, Text("0")))
            values.offer_lanes(
                blocks.column, lambda: Text(self.names["sample"]), lambda _: Text(self.names["is_ahead"])
            )
            holds = str(values.mask([blocks.row, blocks.column], [blocks.condition]))
            return BlocksText(values.take(), values.tiles.block(blocks.column), length, holds, blocks.is_all)

    def _bound(self, node: Expr, end: str) -> str:
        value = call("tl.cast", self.values.text(node), self._int)
        return self.values.assign(f"{self.stream.column.name}_{end}", value)

    def _offer_reduced(self, node: Reduce) -> None:
        function, name = ("kl.greatest", "greatest") if node.kind == "max" else ("kl.least", "least")
        self.values.offer(node, name, lambda: call(function, self.values.masked_body(node)))

    def bind_columns(self, layout: str = "") -> None:
        self.bind(self.stream.column, self.names["start"], self.names["end"], layout)
        near, far = self.stream.near, self.stream.far
        self.values.offer(near, near.name, lambda: self.near(layout))
        self.values.offer(far, far.name, lambda: self.far(layout))

    def near(self, layout: str) -> Text:
        return Text(self.names["start"])

    def far(self, layout: str) -> Text:
        return operators.method(self.lanes(self.stream.column, layout), "to", "tl.float32")

    def bind_keys(self, layout: str = "") -> None:
        self.bind(self.stream.key, self.names["start"], self.names["end"], layout)

    def seen(self, with_rows: bool = False, by_bounds_alone: bool = False) -> str:
        stream, values = self.stream, self.values
        values.define(stream.end, self.names["end"])
        with values.naming("row_bound"):
            mask = values.mask([stream.row] * with_rows, [stream.within_bounds if by_bounds_alone else stream.mask])
        return mask.text if mask and mask.text.isidentifier() else values.assign("seen", str(mask), stream.mask)

    def descriptor(self, copy: TmaLoad, when: Formula | str, feature_start: str = "0") -> tuple[str, Text]:
        """Its name, and the coordinates of the loop's current tile."""
        values, tensor = self.values, copy.view.tensor
        name, strides = self.parameters.descriptor(copy.view, when), self.parameters.pointer(tensor).strides
        start, end = (Text(self.names[each]) for each in ("start", "end"))
        if copy.is_inside is not TRUE:
            end = call("tl.where", values.text(copy.is_inside), end, start)
        if copy.shift is not ZERO:
            start, end = (printing.apply("+", values.text(copy.shift), each) for each in (start, end))
        terms = [printing.apply("*", values.text(each), Text(strides[at])).text for at, each in copy.subscripts.items()]
        end = call("tl.minimum", end, values.text(tensor.shape[copy.dimension]))
        offset = " + ".join(terms) or "0"
        return name, call("kl.clipped_rows", name, offset, strides[copy.dimension], start, end, feature_start)

    def start_weights(self, weights: Weights) -> WeightsText:
        """Names its state, and works out its scale."""
        text = WeightsText(
            self.scopes.name("weight" if weights.row_max is None else "score"), list(map(self._start_sum, weights.sums))
        )
        text.may_round = weights.may_round
        if weights.row_max is not None:
            text.peak = self.scopes.name("peak")
        if weights.scale is not UNSCALED:
            text.sign, text.rate = self.scopes.name("sign"), self.scopes.name("rate")
            split = call("kl.sign_and_rate", self.values.tensor(weights.scale))
            self.scopes.current.add(steps.Assign(f"{text.sign}, {text.rate}", split.text))
        return text

    def _start_sum(self, each: Sum) -> SumText:
        values, node = self.values, each.node
        name = self.scopes.name("acc" if each.feature else {"max": "most", "min": "least"}.get(node.kind, "total"))
        width = values.tiles.block(each.feature) if each.feature else ""
        return SumText(node.kind, name, values.dtype(node), values.identity(node), width)

    def render_weights(self, weights: Weights, text: WeightsText) -> None:
        rest, values = weights.rest, self.values
        if weights.row_max is None and all(each.feature for each in weights.sums):
            rest = without_tf32(rest)
        if weights.row_max is None and isinstance(rest, Cast) and rest.value.types == F32:
            rounded = operators.narrowed(Text("{}"), rest.value, rest.element, self.parameters.element(rest.element))
            rest, text.rounding = rest.value, rounded.text
        value = values.tensor(rest) if rest.types == F32 else call("tl.cast", values.text(rest), values.dtype(rest))
        if not any(dot.node in walk(rest) for dot in self.stream.dots):
            value = call("tl.broadcast_to", value, values.tiles.shape((self.stream.row, self.stream.column)))
        text.value = value.text

    def offer_results(self, weights: Weights, text: WeightsText, as_rows: str = "{}[:, None]") -> None:
        """`as_rows` lays a result that has one number for each row down a tile."""
        if weights.row_max is not None:
            self.values.offer(
                weights.row_max, "row_peak", lambda: self._scaled(Text(as_rows.format(text.peak)), weights)
            )
        for each, state in zip(weights.sums, text.sums, strict=True):
            result = Text(state.name if each.feature else as_rows.format(state.name))
            self.values.offer(each.node, f"row_{state.name.partition('_')[0]}", lambda result=result: result)  # type: ignore[misc]

    def _scaled(self, peak: Text, weights: Weights) -> Text:
        if weights.scale is UNSCALED:
            return peak
        return printing.apply("*", peak, call("kl.size_of_scale", self.values.tensor(weights.scale)))
