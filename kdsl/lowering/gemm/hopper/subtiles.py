"""A consumer's subtiles, and the loads that it makes for them a step ahead."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.values import ONE, Operand, Type, Value, Variable, lift
from kdsl.lowering.gemm.hopper.shared import Shared
from kdsl.lowering.gemm.scheduler import Tile
from kdsl.lowering.parameters import constant
from kdsl.schedules.contract.hopper.model import WGMMA_ROWS


class Shapes(NamedTuple):
    """Each is a tuple, with an item for each part."""

    heights: Value
    widths: Value
    layouts: Value


class Subtiles:
    """They are numbered by their slice of the first operand, and then by their part of the second."""

    def __init__(self, shared: Shared, consumer: Value) -> None:
        geometry, self._swap, self._builder = shared.gemm.geometry, shared.swap, shared.scope.builder
        self._half = self._builder.let("HALF", ops.choose(shared.pingpong, 0, consumer))
        self.other_consumer = ONE - consumer
        self.stacked, self.parts, self.widths = constant("STACKED", geometry.stacked), shared.parts, shared.widths
        self._starts = self._builder.let("STARTS", lift((0, *accumulate(self.widths[:-1]))))  # of the parts
        self.count = self.stacked * self.parts

    def start(self, stack: Value) -> Value:
        """Along the first operand's tile."""
        return (self._half * self.stacked + stack) * WGMMA_ROWS

    def shapes(self, prefix: str, widths: Sequence[Value]) -> Shapes:
        """For results with so many lanes of each part. Call it outside any unrolled loop."""
        lanes = tuple(ops.choose(self.parts > at, each, widths[0]) if at else each for at, each in enumerate(widths))
        slices = (WGMMA_ROWS,) * len(lanes)
        layouts = tuple(ops.constexpr("hopper.result_layout", each, self._swap) for each in lanes)
        sides = ops.choose(self._swap, lanes, slices), ops.choose(self._swap, slices, lanes)
        names = (f"{prefix}{each}" for each in ("HEIGHTS", "WIDTHS", "LAYOUTS"))
        return Shapes(*map(self._builder.let, names, (*sides, lift(layouts))))

    def located(self, tile: Tile, at: Value, shapes: Shapes, offset: Operand = 0) -> tuple[Tile, Value]:
        """A subtile, or a piece of it that starts at an offset along the second operand. And its layout."""
        part = at % self.parts
        first, second = self.start(at // self.parts), ops.item(self._starts, part, Type()) + offset
        row = ops.named("first_row", tile.row + ops.choose(self._swap, second, first))
        column = ops.named("first_column", tile.column + ops.choose(self._swap, first, second))
        height, width, layout = (ops.item(each, part, Type()) for each in shapes)
        return replace(tile, row=row, column=column, height=height, width=width), layout


class Lookahead:
    """Small loads, such as scales. Each iteration makes those of the next, so that nothing waits for memory."""

    def __init__(
        self, builder: Builder, count: Value, load: Callable[[Value, Value], Iterable[Value]], name: str = "scales"
    ) -> None:
        """Given where an iteration starts, `load` gives those for one of `count` subtiles."""
        self._builder, self._count, self._load, self._name = builder, count, load, name
        self.next = builder.declare(f"{name}_ahead", Type())

    def fetch(self, start: Value) -> None:
        self._builder.assign(self.next, ())
        with self._builder.loop("ahead", self._count, carries=[self.next], unroll=True) as at:
            values = tuple(self._load(start, at))
            self._loads = len(values)
            self._builder.assign(self.next, self.next + values)

    def take(self, step: Variable) -> None:
        """Those that were fetched become the current ones."""
        self._current = self._builder.define(self._name, ops.effect("hopper.taken", self.next, step))

    def fetched(self, at: Value, number: int) -> Value:
        return ops.item(self.next.value, at * self._loads + number, Type())

    def item(self, at: Value, number: int, type: Type) -> Value:
        return ops.item(self._current, at * self._loads + number, type)
