"""The Hopper stream variant, in Gluon: a function that loads, one that computes, and the kernel that runs both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kdsl.analysis.operands import stored_operand
from kdsl.emit import operators, steps
from kdsl.emit.bounds import write_for_idle_warps
from kdsl.emit.formula_text import formula
from kdsl.emit.function import BINDER_NAMES, RESERVED
from kdsl.emit.names import Namer
from kdsl.emit.parameters import Parameters
from kdsl.emit.stream.tile import Names, SpansText, TileWriter
from kdsl.emit.templates import template
from kdsl.emit.written import Written, written
from kdsl.schedules.plan import Launch, Plan
from kdsl.schedules.stream.body import HopperStream
from kdsl.semantics import printing
from kdsl.semantics.expr import FALSE, INT, TRUE, Expr, Index, Load, Reduce, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.printing import Text, call

_COPY = "hopper.COPY"


class _GluonTileWriter(TileWriter):
    def lanes(self, index: Index, layout: str) -> Text:
        dimension = self._launch.tiling.dimensions[index]
        return call("hopper.lanes", self.values.tiles.block(index), str(dimension), layout, self.parameters.int_type)

    def bind_columns(self, layout: str = "") -> None:
        super().bind_columns(layout)
        column = self.stream.column
        self.values.offer(
            column, column.name, lambda: printing.apply("+", self.values.text(self.stream.near), self._far(layout))
        )

    def near(self, layout: str) -> Text:
        return call("hopper.near", self.names["start"], self.values.tiles.block(self.stream.column), layout)

    def far(self, layout: str) -> Text:
        return operators.method(self._far(layout), "to", "tl.float32")

    def _far(self, layout: str) -> Text:
        return call("hopper.far", self.values.tiles.block(self.stream.column), layout)


@dataclass(frozen=True)
class _Task:
    """What the loader works out for a tile of rows, and posts for the others."""

    known: dict[Expr, str]
    start: str
    count: str
    spans: SpansText

    def half(self, tile: TileWriter) -> str:
        """The first row of one warp group's share."""
        return f"{self.start} + {tile.names['HALF']} * {tile.values.tiles.block(tile.stream.row)}"


def write_hopper(plan: Plan, launch: Launch, name: str, summary: str) -> Written:
    return _HopperWriter(plan, launch, name).write(summary)


class _HopperWriter:
    def __init__(self, plan: Plan, launch: Launch, name: str) -> None:
        assert isinstance(launch.body, HopperStream)
        self._plan, self._launch, self._name = plan, launch, name
        self._stream, self._copies = launch.body.stream, launch.body.copies
        self._claimed, self._marks = launch.body.tile_counter, launch.body.redo_flags
        self._redoes = self._stream.may_leak is not FALSE
        self._namer = Namer((*RESERVED, *BINDER_NAMES, "kp", f"{name}_load", f"{name}_compute"))
        self._parameters = Parameters(plan.kernel, launch.fusion, self._namer)
        self._names = Names(self._namer)
        (self._dot,), (self._product,) = self._stream.dots, self._stream.products

    def write(self, summary: str) -> Written:
        parameters, stream = self._parameters, self._stream
        query = stored_operand(self._dot.main.query)
        assert query is not None and self._product.feature is not None
        tile = self._tile()
        tiles = tile.values.tiles
        checks = write_for_idle_warps(self._plan, self._launch, parameters, self._namer)
        load = self._load()
        text = {
            "checks": checks,
            "load": load,
            "task": load["task"],
            "compute": self._compute(load["task"]),
            "claimed": parameters.pointer(self._claimed).name,
            "marks": self._redoes and parameters.pointer(self._marks).name,
            "may_leak": self._redoes and parameters.constant("ROW_MASKS", formula(stream.may_leak)),
            "is_dynamic": parameters.constant("DYNAMIC", "config.grid == 'dynamic'"),
            "works": " * ".join(tile.counts()),
            "dtype": parameters.element(query.tensor.element),
            "rows": tiles.block(stream.row),
            "columns": tiles.block(stream.column),
            "key_width": tiles.block(self._dot.main.feature),
            "value_width": tiles.block(self._product.feature),
            "stages": parameters.constant("STAGES", "config.stages"),
            "query_slots": parameters.constant("QUERY_SLOTS", "stream.query_slots"),
            "tma": parameters.constant("TMA", "config.loads == 'tma'") if self._copies else "False",
            "under": parameters.constant("UNDER", "config.weights == 'under'"),
            "overlap": parameters.constant("OVERLAP", self._launch.overlap),
            "may_be_empty": not stream.row.is_rectangular,
        }
        source = template("stream_hopper.jinja").render(
            name=self._name, summary=summary, parameters=parameters, n=self._names, **text
        )
        return written(self._name, source, parameters)

    def _tile(self) -> TileWriter:
        return _GluonTileWriter(self._plan, self._launch, self._stream, self._parameters, self._namer, self._names)

    def _load(self) -> dict[str, Any]:
        stream, dot, product = self._stream, self._dot, self._product
        assert product.value is not None and product.feature is not None
        with self._namer.borrowed():
            tile = self._tile()
            values = tile.values
            start, count = tile.locate(f"{self._names['work']}.to({self._parameters.int_type})", None)
            locating, spans = values.take(), tile.spans()
            unmasked = set(walk(*(bound for span in stream.spans.inner for bound in (span.lo, span.hi))))
            known: dict[Expr, str] = {
                node: name.text
                for node, name in tile.scopes.current.values.items()
                if node in stream.batch
                or (isinstance(node, Load) and node.types == INT and not values.tiles.tiled(node.axes))
                or (isinstance(node, Reduce) and node.types == INT and node in unmasked)
            }
            task = _Task(known, start, count, spans)
            half = task.half(tile)
            with values.nested():
                tile.bind(stream.row, half, count, _COPY)
                tile.bind_features(_COPY)
                query = self._pointers(tile, dot.main.query, (stream.row, dot.main.feature), TRUE)
            operands = {dot.main.key: dot.main.feature, product.value: product.feature}
            copies = [tile.descriptor(self._copies[each], "config.loads == 'tma'") for each in operands if self._copies]
            with values.nested():
                tile.bind_keys(_COPY)
                tile.bind_features(_COPY)
                pointers = [
                    self._pointers(tile, each, (stream.key, feature), stream.live) for each, feature in operands.items()
                ]
                seen = self._keys_of_first_row(tile, start) if self._redoes and stream.leaves_row_tests else None
            return {
                "task": task,
                "seen": seen,
                "rows_alike": tile.rows_alike(),
                "locating": locating,
                "setup": values.take(),
                "query": query,
                "copies": copies,
                "pointers": pointers,
            }

    def _keys_of_first_row(self, tile: TileWriter, start: str) -> tuple[list[steps.Step], str]:
        """Its mask with the keys down, for conditions that the bounds of a run of rows do not capture."""
        stream, values = self._stream, tile.values
        values.offer_lanes(stream.row, lambda: Text(start), lambda row: printing.apply(">=", row, Text("0")))
        values.offer_lanes(
            stream.column,
            lambda: values.text(stream.key),
            lambda key: printing.apply("<", key, Text(self._names["end"])),
        )
        seen = tile.seen()
        return values.take(), seen

    def _pointers(
        self, tile: TileWriter, operand: Expr, indices: tuple[Index, ...], live: Expr
    ) -> tuple[list[steps.Step], str, str]:
        load, memory = stored_operand(operand), tile.values.memory
        assert load is not None
        address, mask = memory.access(load.tensor, load.subscripts, {*indices, *load.reach}, live)
        address = memory.named_address(load.tensor, address, indices, None)
        return tile.values.take(), address.text, str(mask)

    def _compute(self, task: _Task) -> dict[str, Any]:
        stream, names = self._stream, self._names
        (weights,) = stream.passes[0].weights
        with self._namer.borrowed():
            tile = self._tile()
            values = tile.values
            half, count = task.half(tile), task.count
            for name in (*task.known.values(), task.start, count, *(end for span in task.spans.looped for end in span)):
                tile.scopes.name(name)
            for index in stream.batch:
                values.bind_scalar(index, task.known[index])
            for node, name in task.known.items():
                values.define(node, name)
            tile.offer_extremes(task.start, count)
            tile.bind(stream.row, half, count, names["SCORES"])
            spans = tile.with_unmasked(task.spans)
            text = tile.start_weights(weights)
            with values.nested():
                tile.bind_columns(names["SCORES"])
                values.define(self._dot.node, names["product"])
                tile.render_weights(weights, text)
                with values.nested():
                    tile.bind_columns(names["SCORES"])
                    seen = tile.seen()
                    masking = values.take()
                scoring = values.take()
            setup = values.take()
            with values.nested():
                tile.bind(stream.row, half, count, names["SUMS"])
                tile.bind_features(names["SUMS"])
                tile.offer_results(weights, text, f"hopper.as_rows({{}}, {names['SUMS']})[:, None]")
                stores = [step for equation in stream.equations for step in self._store(tile, equation, half, count)]
            return {
                "spans": spans,
                "setup": setup,
                "scoring": scoring,
                "masking": masking,
                "seen": seen,
                "weights": text,
                "finishing": values.take() + stores,
            }

    def _store(self, tile: TileWriter, equation: Equation, half: str, count: str) -> list[steps.Step]:
        """A whole tile goes through shared memory first, so that each thread stores 16 bytes in a row."""
        values, target = tile.values, equation.target
        is_tile = self._product.feature in equation.indices
        with values.forgotten():
            value = values.memory.spanning(values.tensor(equation.value), [equation.value], equation.indices)
            value = operators.narrowed(value, equation.value, target.element, self._parameters.element(target.element))
            name = values.assign(
                target.name, call("gl.convert_layout", value, _COPY) if is_tile else value, equation.value
            )
            body = values.take()
        with values.nested():
            tile.bind(self._stream.row, half, count, _COPY if is_tile else self._names["SUMS"])
            tile.bind_features(_COPY)
            address, mask = values.memory.access(target, equation.subscripts, equation.indices, equation.predicate)
            address = values.memory.named_address(target, address, equation.indices, None)
            body += [*values.take(), steps.Store(address.text, name, str(mask), False, None)]
        present = self._parameters.presence_of(target)
        return body if present is None else [steps.When(present, body)]
