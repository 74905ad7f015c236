"""What a consumer of attention's backward holds, and what its two ways through a tile's queries have in common."""

from dataclasses import dataclass

from kdsl.ir import ops
from kdsl.ir.values import BOOL, F32, I32, ONE, Operand, Type, Value, Variable
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.backward.shared import Shared
from kdsl.lowering.attention.hopper.shared import Work
from kdsl.lowering.attention.keys import Interior
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.parameters import INT, constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.backward import CONSUMERS
from kdsl.schedules.stream.backward_body import Pair
from kdsl.schedules.stream.backward_weights import random_tests
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, walk

Q, DO = 0, 1  # the tiles of a slot of queries. Those of keys are k and v, which their dots have on the left.


class Half:
    """A consumer's part of a tile: half of the keys, or with wide heads half of the scores and of the features."""

    def __init__(self, shared: Shared, number: Value) -> None:
        self.shared, self.number = shared, number
        self.columns = self._halved(shared.columns)
        self.score_layout = ws.accumulator_layout("SCORE_LAYOUT", self.columns)

    def width(self, pair: Pair) -> Value:
        return self._halved(self.shared.scope.block(pair.dot.main.feature))

    def sum_layout(self, pair: Pair) -> Value:
        return ws.accumulator_layout(f"{self._name(pair)}_LAYOUT", self.width(pair))

    def store_layout(self, pair: Pair) -> Value:
        """Neighbouring threads swap some results, so that each has 16 bytes of f32, and together whole sectors."""
        layout = ops.constexpr("hopper.in_fours", self.shared.rows, self.width(pair), 1)
        return ops.named(f"{self._name(pair)}_STORE_LAYOUT", layout)

    def _name(self, pair: Pair) -> str:
        return "DK" if pair is self.shared.body.dk else "DV"

    def bind_rows(self, scope: Scope, work: Work, layout: Value) -> None:
        start = work.start + ops.choose(self.shared.is_wide, 0, self.number * self.shared.rows)
        rows.bind(scope, self.shared.stream.row, ops.hinted("first_row", start), work.end, layout)

    def bind_features(self, scope: Scope, pair: Pair, feature: Index, layout: Value) -> None:
        width = self.width(pair)
        lanes = ops.choose(self.shared.is_wide, self.number * width, 0) + ops.lanes(width, INT, 1, 2, layout)
        even = constant(f"EVEN_{feature.name.upper()}", scope.launch.tiles[feature] <= build.length(feature))
        scope.bind_lanes(feature, scope.from_start(feature, lanes), scope(feature.hi), even)

    def _halved(self, length: Value) -> Value:
        return ops.choose(self.shared.is_wide, length // CONSUMERS, length)


@dataclass(frozen=True)
class Tile:
    """A tile of keys, as its steps find it."""

    scope: Scope
    work: Work
    interior: Interior
    is_short: Value
    step: Variable
    first_step: Value
    end_step: Value
    dk: Variable
    dv: Variable


class Steps:
    def __init__(self, half: Half, tile: Tile) -> None:
        self.half, self.tile, self.step = half, tile, tile.step
        self.shared, self.body, self.builder = half.shared, half.shared.body, half.shared.scope.builder
        self.scores = Type(F32, (self.shared.rows, half.columns), half.score_layout)

    def keys(self, which: int) -> Value:
        return ops.call(Type(), "hopper.held_tile", self.shared.keys.variable, self.step, which)

    def own(self, tile: Value, dimension: int) -> Value:
        """This consumer's half of a tile in shared memory."""
        return ops.call(Type(), "hopper.half_of", tile, self.half.number, dimension)

    def draw(self, scope: Scope) -> None:
        """Works out which weights dropout keeps, while Philox has the registers."""
        for test in random_tests(self.body.dv.weights):
            flags = scope(test)
            packed = ops.effect("hopper.as_bytes", flags, type=Type(I32, flags.shape, self.half.score_layout))
            scope.define(test, self.builder.define("kept", packed).ne(0))

    def mask(self, scope: Scope, start: Value, end: Value, *half: Operand) -> None:
        stream, builder = self.body.stream, self.builder
        tiles = {each: builder.variable("weight", scope.tensor(each), scope.comment(each)) for each in self.body.masked}
        with builder.only_if(self.tile.interior.is_edge(start, end) | self.tile.is_short):
            self.load_columns(edge := scope.inner(), [stream.mask], *half)
            mask = ops.named("mask", edge.mask([stream.row], [stream.mask]), scope.comment(stream.mask))
            for tile in tiles.values():
                builder.assign(tile, ops.where(mask, tile, 0.0))
        scope.values |= {node: tile.value for node, tile in tiles.items()}

    def load_columns(self, scope: Scope, roots: list[Expr], *half: Operand) -> None:
        """Those of the producer's values for each column that the roots need, or for one half of the columns."""
        shared, needed, layout = self.shared, set(walk(*roots)), self.half.score_layout
        for node, buffer in shared.column_buffers.items():
            if node in needed and node not in scope.values:
                type = Type(dtype_of(node), (ONE, self.half.columns), layout)
                arguments = shared.queries.variable, self.step, buffer, layout, *half
                value = self.builder.define(
                    shared.name_of(node), ops.effect("hopper.load_columns", *arguments, type=type)
                )
                scope.define(node, value.ne(0) if type.dtype is BOOL else value)

    def check_keys(self, dq: Value) -> None:
        with self.builder.only_if(
            self.step.eq(self.tile.first_step), "A key that is not finite spoils every step's dq."
        ):
            self.shared.redo_unless_finite(dq)
