"""What becomes of a tile's sums: the equations' stores, or a part that a later launch merges."""

from collections.abc import Sequence
from dataclasses import dataclass

from kdsl.emit import steps
from kdsl.emit.contract.context import Context
from kdsl.emit.contract.loops import as_value, sum_type
from kdsl.emit.stores import Stores
from kdsl.schedules.contract.model import TmaAccess
from kdsl.semantics import printing
from kdsl.semantics.expr import TRUE, ZERO, Reduce
from kdsl.semantics.kernel import Equation
from kdsl.semantics.printing import Text, call


@dataclass(frozen=True)
class Output:
    """With a descriptor, a call that has one stores through it instead."""

    store: steps.Step
    descriptor: str | None = None
    at: str = ""
    value: str = ""


@dataclass(frozen=True)
class Results:
    steps: list[steps.Step]
    outputs: list[Output]


class ResultWriter(Stores):
    def __init__(self, context: Context, row: Text, height: Text) -> None:
        super().__init__(context.launch, context.parameters, context.values)
        self._context, self._body = context, context.body
        self._row, self._height = row, height

    def parts(self, totals: dict[Reduce, Text], column: Text, width: Text) -> Results:
        with self._context.scopes.loop(is_last_pass=False) as scope:
            self._bind_tile(column, width, "_part")
            outputs = []
            for total, place in zip(self._body.totals, self._body.partials, strict=True):
                address, mask = self._values.memory.access(place.tensor, place.subscripts, place.reach, TRUE)
                address = self._values.memory.named_address(place.tensor, address, place.reach, None)
                is_f32 = sum_type(total, self._context) == "tl.float32"
                value = totals[total] if is_f32 else call(f"{totals[total]}.to", "tl.float32", "bitcast=True")
                outputs.append(Output(steps.Store(address.text, value.text, mask.text if mask else None, False, None)))
        return Results(scope.body, outputs)

    def piece(self, totals: dict[Reduce, Text], column: Text, width: Text, number: Text, count: Text) -> Results:
        context = self._context
        with context.scopes.loop(is_last_pass=False) as scope:
            width = printing.apply("//", width, count)
            column = context.assign("piece_start", printing.apply("+", column, printing.apply("*", number, width)))
            self._bind_tile(column, width, "_out")
            self._number_tiles(column, width)
            for total, tile in totals.items():
                self._define(total, call("kp.piece", tile, number, count))
            outputs = self._outputs(column, self._body.copies)
        return Results(scope.body, outputs)

    def merged(self, column: Text, width: Text) -> Results:
        context, values = self._context, self._values
        with context.scopes.loop(is_last_pass=False) as scope:
            self._bind_tile(column, width, "")
            for total, place in zip(self._body.totals, self._body.partials, strict=True):
                number, part, *point = place.subscripts
                scope.masks |= dict.fromkeys(part.axes)
                address, mask = values.memory.access(place.tensor, (number, ZERO, *point), place.reach, TRUE)
                address = values.memory.named_address(place.tensor, address, place.reach, None)
                stride = context.parameters.pointer(place.tensor).strides[1]
                parts = context.constant("SPLIT", self._body.settings.split)
                self._define(
                    total, call("kp.add_parts", address, stride, mask or "True", parts, sum_type(total, context))
                )
            outputs = self._outputs(column, [None] * len(self._body.equations))
        return Results(scope.body, outputs)

    def rounded(self, equation: Equation) -> Text:
        return self._rounded(equation)

    def _bind_tile(self, column: Text, width: Text, suffix: str) -> None:
        context, body = self._context, self._body
        context.bind_axis(body.rows, printing.apply("+", self._row, context.arange(self._height, 0)), None, suffix)
        even = context.even(body.columns, body.settings.columns) if suffix else None
        context.bind_axis(body.columns, printing.apply("+", column, context.arange(width, 1)), even, suffix)

    def _number_tiles(self, column: Text, width: Text) -> None:
        numbered = {
            number: index
            for each in self._body.tile_reductions
            for index, number in zip(each.indices, each.tiles, strict=True)
        }
        for number, index in numbered.items():
            start, size = (self._row, self._height) if index in self._body.rows.members else (column, width)
            self._context.bind(number, printing.apply("//", start, size))

    def _define(self, total: Reduce, tile: Text) -> None:
        name = self._context.assign(self._values.name_for(total), as_value(total, tile, self._context))
        self._values.define(total, name.text)

    def _outputs(self, column: Text, copies: Sequence[TmaAccess | None]) -> list[Output]:
        equations = self._body.equations
        for equation in equations:
            self._values.variable(equation.value, equation.target.name)
        prepared = [step for step, _ in self.prepare(equations)]
        barriers, stores = prepared[: -len(equations)], prepared[-len(equations) :]
        outputs = list(map(Output, barriers))
        for equation, store, copy in zip(equations, stores, copies, strict=True):
            outputs.append(Output(store) if copy is None else self._copied(equation, store, copy, column))
        return outputs

    def _copied(self, equation: Equation, store: steps.Step, copy: TmaAccess, column: Text) -> Output:
        descriptor = self._parameters.descriptor(copy.view, copy.when)
        return Output(
            store, descriptor, self._context.coordinates(copy, self._row, column), self._rounded(equation).text
        )
