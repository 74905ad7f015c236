"""The portable stream variant, in plain Triton."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

from kdsl.analysis.operands import element_of, stored_operand
from kdsl.emit import steps
from kdsl.emit.bounds import ON_HOPPER, write_checkers
from kdsl.emit.formula_text import formula, operand
from kdsl.emit.function import BINDER_NAMES, RESERVED
from kdsl.emit.names import Namer
from kdsl.emit.operators import method
from kdsl.emit.parameters import Parameters
from kdsl.emit.stores import Stores
from kdsl.emit.stream.tile import Names, TileWriter, WeightsText
from kdsl.emit.templates import template
from kdsl.emit.written import Written, written
from kdsl.schedules.plan import Launch, Plan
from kdsl.schedules.stream.body import Dot, FeatureTile, Pass, PortableStream, Sum, Weights
from kdsl.schedules.stream.geometry import DECODES, REDO_LAUNCH, WORKS, shared_keys, tiles_fit_blocks
from kdsl.semantics import printing
from kdsl.semantics.expr import F32, FALSE, TRUE, Expr, Index, Load, walk
from kdsl.semantics.printing import Text, call
from kdsl.transforms.rewriter import Equations


@dataclass(frozen=True)
class _StepText:
    sighting: list[steps.Step]  # the mask, where it decides whether there are loads
    early_masking: list[steps.Step]  # the mask, where it has to come before the dots
    scoring: list[steps.Step]
    masking: list[steps.Step]
    seen: str
    weights: list[WeightsText]


@dataclass(frozen=True)
class _PassText:
    setup: list[steps.Step]
    step: _StepText
    masked: _StepText | None  # masks every tile, so that it can skip one or keep unseen values out of a dot


def write_portable(plan: Plan, launch: Launch, name: str, summary: str) -> Written:
    return _PortableWriter(plan, launch).write(name, summary)


class _PortableWriter:
    def __init__(self, plan: Plan, launch: Launch) -> None:
        assert isinstance(launch.body, PortableStream)
        namer = Namer((*RESERVED, *BINDER_NAMES, "kp"))
        self._launch, self._body, self._stream = launch, launch.body, launch.body.stream
        self._is_deep = launch.body.is_deep
        self._parameters = Parameters(plan.kernel, launch.fusion, namer)
        wgmma = f"{ON_HOPPER} and {launch.tiles[self._stream.row]} >= 64"
        self._checkers = write_checkers(plan, launch, self._parameters, namer, wgmma)
        self._tile = TileWriter(plan, launch, self._stream, self._parameters, namer, Names(namer))
        self._values, self._scopes = self._tile.values, self._tile.scopes
        self._shared = shared_keys(self._stream, dict(launch.tiles))
        fits = tiles_fit_blocks(self._stream, launch.tiles[self._stream.row])
        self._fits_blocks = fits is not FALSE and self._parameters.constant("FITS_BLOCKS", fits)
        self._queries: dict[FeatureTile, str] = {}
        self._keys: dict[Expr, str] = {}
        self._copies = self._body.copies  # in the step that is being written

    def write(self, name: str, summary: str) -> Written:
        stream, tile, values, parameters = self._stream, self._tile, self._values, self._parameters
        parts = stream.split_kv
        work, marks = method(self._checkers.program_id, "to", parameters.int_type).text, self._body.redo_flags
        if marks is not None:
            work = tile.names["work"] if self._body.is_redo else values.assign("work", work)
        row_start, row_count = tile.locate(work, parts.index if parts else None, self._body.may_decode)
        locating = values.take()
        tile.bind(stream.row, row_start, row_count)
        tile.bind_features()
        for dot in () if self._is_deep else stream.dots:
            self._load_queries(dot)
        spans = replace(tile.with_unmasked(tile.spans()), blocks=tile.blocks(row_start, row_count))
        text = {
            "checks": self._checkers.steps,
            "locating": locating,
            "spans": spans,
            "passes": list(map(self._pass, stream.passes)),
            "partial": self._stores(parts.stores) if parts else None,
            "final": None if self._is_deep else self._stores(stream.equations),
            "part": parts and (values.text(parts.index).text, values.text(parts.index.hi).text),
            "is_split": parts and not self._is_deep and parameters.constant("SPLIT", f"{formula(parts.index.hi)} > 1"),
            "may_be_empty": not stream.row.is_rectangular,
            "row_start": row_start,
            "row_count": row_count,
            "rows": values.tiles.block(stream.row),
            "is_redo": self._body.is_redo,
            "work": work,
            "marks": marks and parameters.pointer(marks).name,
            "works": self._body.is_redo and parameters.count("works", WORKS),
            "redo_launch": marks and not self._body.is_redo and parameters.constant("REDO_LAUNCH", REDO_LAUNCH),
            "has_holes": stream.has_holes,
            "exact": self._flag("EXACT_REDO", stream.needs_exact_loop),
            "by_runs": not self._body.is_redo and self._flag("REDO_BY_RUNS", stream.splits_rows),
            "rows_alike": tile.rows_alike(),
            "fits_blocks": self._fits_blocks,
            "skips": stream.may_skip
            and not self._body.is_redo
            and parameters.constant("SKIP_EMPTY", "config.empty == 'skip'"),
            "loads_for_scores": any(
                stream.column in load.axes for load in stream.loads_beside(*stream.scores, *stream.value_scales)
            ),
            "stages": self._body.is_redo or parameters.constant("STAGES", "config.stages"),
            "overlap": parameters.constant("OVERLAP", self._launch.overlap),
        }
        source = template("stream.jinja").render(
            name=name, summary=summary, parameters=parameters, n=tile.names, **text
        )
        return written(name, source, parameters)

    def _flag(self, name: str, when: Expr) -> str:
        """Empty if it never holds."""
        if when is not FALSE and self._body.may_decode:
            return self._parameters.constant(name, f"{operand(when)} and not {DECODES}")
        return "" if when is FALSE else "True" if when is TRUE else self._parameters.constant(name, formula(when))

    def _load_queries(self, dot: Dot) -> None:
        def load(piece: FeatureTile) -> None:
            tile = self._tile.operands.tile(piece.query, {self._stream.row, piece.feature, *piece.query.reach})
            self._queries[piece] = self._values.assign(
                self._name_of(piece.query, "query", piece is dot.rest), tile, dot.node
            )

        load(dot.main)
        with self._values.nested():
            self._bind_rest(dot)
            load(dot.rest)
            rest = self._values.take()
        self._scopes.current.add(steps.When(self._values.tiles.block(dot.rest.feature), rest))

    def _bind_rest(self, dot: Dot) -> None:
        self._tile.bind(dot.rest.feature, self._values.tiles.block(dot.main.feature))

    def _name_of(self, operand: Expr, otherwise: str, is_rest: bool = False) -> str:
        load = stored_operand(operand)
        return (load.tensor.name if load else otherwise) + "_rest" * is_rest

    def _pass(self, each: Pass) -> _PassText:
        weights = list(map(self._tile.start_weights, each.weights))
        step = self._step(each, weights, is_masked=False)
        is_needed = (
            self._body.is_redo
            or self._stream.may_skip
            or (each.products and self._stream.needs_exact_loop is not FALSE)
        )
        masked = self._step(each, copy.deepcopy(weights), is_masked=True) if is_needed else None
        for source, text in zip(each.weights, weights, strict=True):
            self._tile.offer_results(source, text)
        return _PassText(self._values.take(), step, masked)

    def _step(self, each: Pass, weights: list[WeightsText], is_masked: bool) -> _StepText:
        tile, values = self._tile, self._values
        sighting, early, masking, seen = [], [], [], ""
        with values.nested():
            tile.bind_columns()
            tile.bind_keys()
            self._copies = {} if is_masked else self._body.copies
            if is_masked:
                seen = tile.seen(with_rows=True)
                sighting = values.take()
            # Loads of whole tiles go before the dots, or Triton gives the softmax their layout.
            elif self._stream.whole_tiles(self._stream.mask):
                with values.nested():
                    tile.bind_columns()
                    seen, early = tile.seen(), values.take()
            for load in self._stream.whole_tiles(*(source.rest for source in each.weights)):
                values.text(load)
            for dot in each.dots:
                (self._multiply_in_a_loop if self._is_deep else self._multiply)(dot)
            for source, text in zip(each.weights, weights, strict=True):
                tile.render_weights(source, text)
                text.product = next((values.text(d.node).text for d in each.dots if d.node in walk(source.rest)), "")
            if not seen:
                with values.nested():
                    tile.bind_columns()
                    seen = tile.seen()
                    masking = values.take()
            elif early and self._fits_blocks:
                with values.nested():
                    tile.bind_columns()
                    plain = steps.Assign(seen, f"{seen} & {tile.seen(by_bounds_alone=True)}")
                    masking = [steps.When(self._fits_blocks, [*values.take(), plain])]
            scoring = values.take()
            for source, text in zip(each.weights, weights, strict=True):
                for total, state in zip(source.sums, text.sums, strict=True):
                    state.value, state.precision = self._value(source, total)
                    state.scale = values.tensor(total.scale).text if total.scale else ""
                text.loads = values.take()
        return _StepText(sighting, early, scoring, masking, seen, weights)

    def _multiply(self, dot: Dot) -> None:
        values = self._values

        def product(piece: FeatureTile, total: str, start: str) -> Text:
            fetched = self._fetch(piece.key, piece.feature, start)
            key = self._keys[piece.key] = values.assign(
                self._name_of(piece.key, "key", piece is dot.rest), fetched, dot.node
            )
            precision = self._tile.operands.precision(piece.query, piece.key)
            return call("kl.dot", self._queries[piece], f"{key}.T", total, precision)

        name = values.assign(values.name_for(dot.node, "product"), product(dot.main, "None", "0"))
        with values.nested():
            self._bind_rest(dot)
            rest = product(dot.rest, name, values.tiles.block(dot.main.feature))
            body = [*values.take(), steps.Assign(name, rest.text)]
        self._scopes.current.add(steps.When(values.tiles.block(dot.rest.feature), body))
        if "i8" in element_of(dot.main.query).choices and dot.node.types == F32:
            name = values.assign(f"{name}_f32", f"{name}.to(tl.float32)")
        elif dot.node.is_integer:
            name = values.assign(f"{name}_int", f"{name}.to({values.dtype(dot.node)})")
        values.define(dot.node, name)

    def _multiply_in_a_loop(self, dot: Dot) -> None:
        stream, values, piece = self._stream, self._values, dot.main
        zeros = call("tl.zeros", values.tiles.shape((stream.row, stream.column)), "tl.float32")
        name = values.assign(values.name_for(dot.node, "product"), zeros)
        lo, hi = (values.text(bound).text for bound in piece.feature.children)
        with values.nested():
            start = self._scopes.name(f"{piece.feature.name}_start")
            self._tile.bind(piece.feature, start, hi)
            query = self._tile.operands.tile(piece.query, {stream.row, piece.feature, *piece.query.reach})
            query_name = values.assign(self._name_of(piece.query, "query"), query, dot.node)
            key = values.assign(self._name_of(piece.key, "key"), self._fetch(piece.key, piece.feature))
            product = call(
                "kl.dot", query_name, f"{key}.T", name, self._tile.operands.precision(piece.query, piece.key)
            )
            if not isinstance(piece.query, Load) or element_of(piece.query) != element_of(piece.key):
                product = call("kl.finished", product, self._parameters.constant("WAIT", "gpu.reuses_registers"))
            body = [*values.take(), steps.Assign(name, product.text)]
        stages = self._parameters.constant("STAGES", "config.stages")
        self._scopes.current.add(steps.Loop(start, lo, hi, values.tiles.block(piece.feature), stages, body))
        values.define(dot.node, name)

    def _fetch(self, operand: Expr, feature: Index, start: str = "0") -> Text:
        operands, tiles = self._tile.operands, self._values.tiles
        indices = {self._stream.key, feature, *operand.reach}

        def either_way(load: Load) -> Text:
            when = f"config.loads == 'tma' and {self._launch.tiles[feature]} > 0"
            descriptor, coordinates = self._tile.descriptor(self._copies[operand], when, start)
            copied = method(
                call(f"{descriptor}.load", coordinates), "reshape", tiles.block(self._stream.key), tiles.block(feature)
            )
            uses_copies = Text(self._parameters.constant("TMA", "config.loads == 'tma'"))
            return printing.conditional(uses_copies, copied, operands.load(load, indices, self._stream.live))

        return operands.tile(operand, indices, self._stream.live, either_way if self._copies else None)

    def _value(self, weights: Weights, total: Sum) -> tuple[str, str]:
        """What the weights multiply, and the precision of their dot."""
        if total.value is None:
            return "", ""
        if total.feature is None:
            return self._values.variable(total.value).text, ""
        tile = self._fetch(total.value, total.feature)
        if total.value in self._shared:
            key, is_same = self._shared[total.value]
            tile = printing.conditional(
                Text(self._parameters.constant("KEY_IS_VALUE", is_same)), Text(self._keys[key]), tile
            )
        name = self._values.assign(self._name_of(total.value, "value"), tile, total.node)
        return name, self._tile.operands.precision(weights.rest, total.value)

    def _stores(self, equations: Equations) -> list[steps.Step]:
        with self._values.forgotten():
            for step, span in Stores(self._launch, self._parameters, self._values).prepare(equations):
                self._scopes.current.add(step, span)
            return self._values.take()
