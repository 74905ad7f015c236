"""The tile scheduler, which numbers a GEMM's tiles: by batch, then by split, then by row and column."""

from dataclasses import dataclass

from kdsl.ir import ops
from kdsl.ir.values import FALSE, ONE, TRUE, ZERO, Type, Value
from kdsl.lowering.gemm import axes
from kdsl.lowering.parameters import INT, constant, count, flag
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.model import Axis, Contraction, points
from kdsl.schedules.contract.wave_tail import can_have_tail
from kdsl.semantics import build, expr
from kdsl.semantics.formula import Formula, next_power_of_2, num_tiles

_INDEX = Type(INT)


@dataclass(frozen=True)
class Tile:
    row: Value
    column: Value
    height: Value
    width: Value
    split: Value  # which part of the sums it has
    fits_tma: Value = TRUE  # whether it is as high as the left operand's descriptor

    def along(self, is_rows: bool) -> tuple[Value, Value]:
        """Its start and its size."""
        return (self.row, self.height) if is_rows else (self.column, self.width)

    def bind(
        self,
        scope: Scope,
        body: Contraction,
        even: Value,
        suffix: str = "",
        layout: Value | None = None,
        pins: bool = True,
    ) -> None:
        """Binds the rows and columns of its results. `even` says whether tiles divide the columns."""
        axes.bind_axis(scope, body.rows, axes.lanes(self.row, self.height, 0, layout), FALSE, suffix, pins=pins)
        axes.bind_axis(scope, body.columns, axes.lanes(self.column, self.width, 1, layout), even, suffix, pins=pins)
        first, *others = body.columns.members
        if first.is_rectangular and not others:  # a tile that moves back does so by a multiple of 8
            scope.tile_origins[first] = (first.lo,)


def is_split(body: Contraction) -> Value:
    return constant("SPLIT", body.settings.split > 1) if body.partials else FALSE


def split_count(body: Contraction) -> Value:
    """It is not worth a compile to know how many parts there are."""
    return count("splits", body.settings.split)


def split_range(
    scope: Scope, body: Contraction, tile: Tile, name: str, lo: Value, hi: Value, step: Value
) -> list[Value]:
    """The tile's part of a range that its sums run over."""
    share = ops.call(Type(), "kl.split_k_range", lo, hi, tile.split, split_count(body), step, is_split(body))
    scope.builder.pin(*(bounds := ops.results(share, [(f"{name}_{end}", _INDEX) for end in ("first", "end")])))
    return bounds


class TileScheduler:
    def __init__(
        self,
        scope: Scope,
        body: Contraction,
        rows: Formula,
        columns: Formula,
        splits: Value = ONE,
        layout: Value | None = None,
    ) -> None:
        """Gluon needs the `layout` of a vector with a lane for each group."""
        self._body, self._splits, self._layout = body, splits, layout
        self._height, self._width = axes.block_of(body.rows, rows), axes.block_of(body.columns, columns)
        has_tail = scope.launch.body is body and can_have_tail(body)
        across = body.settings.column_tiles if has_tail else num_tiles(body.columns.length, columns)
        self._columns = count(f"{body.columns.name}_tiles", across)
        self._first = count(f"first_{body.columns.name}_tile", body.settings.first_tile) if has_tail else ZERO
        self._batches = count("batches", build.product(map(points, body.outer))) if body.outer else ONE
        if body.rows.is_ragged:
            self._rows = self._count_ragged(scope)
        else:
            self._rows = count(f"{body.rows.name}_tiles", num_tiles(body.rows.length, rows))
        self.count = self._batches * splits * self._rows * self._columns

    def _count_ragged(self, outer: Scope) -> Value:
        """In a grouped GEMM, each lane counts the tiles of one group."""
        scope, (rows, *_), owner, live = outer.inner(), self._body.rows.members, self._body.owner, TRUE
        if owner is not None:
            groups = constant(f"{owner.name.upper()}_LANES", next_power_of_2(points(owner)))
            lanes = ops.lanes(groups, INT, layout=self._layout)
            every = ops.named(f"every_{owner.name}", scope.from_start(owner, lanes))
            scope.bind(owner, every, live := ops.named(f"every_{owner.name}_mask", every < scope(owner.hi)))
        counts = ops.apply("kl.count_tiles", scope(rows.lo), scope(rows.hi), live, self._height, INT)
        if owner is not None:
            counts = ops.named("tile_counts", counts)
            self._ends = outer.builder.let("tile_ends", ops.call(counts.type, "tl.cumsum", counts, 0))
        return outer.builder.let(f"{rows.name}_tiles", counts if owner is None else ops.reduce("tl.sum", counts, 0))

    def locate(
        self,
        scope: Scope,
        number: Value,
        group: Value,
        backs_up: Formula = expr.FALSE,
        backs_left: Formula = expr.FALSE,
    ) -> Tile:
        """Binds the batch indices of a tile. The last ones may move back, to end with the rows or the columns."""
        body, builder = self._body, scope.builder
        place = ops.call(Type(), "kl.grouped_order", number, self._rows, self._columns, group)
        if body.has_whole_rows and body.outer:
            place = ops.call(Type(), "kl.grouped_batches", number, self._rows, self._batches, self._splits, group)
        names = ("batch", f"{body.rows.name}_tile", f"{body.columns.name}_tile")
        batch, row, column = ops.results(place, [(name, _INDEX) for name in names])
        split = ZERO if self._splits is ONE else builder.let("split", batch % self._splits)
        if body.part is not None:
            scope.bind(body.part, split)
        for index, digit in axes.digits(scope, body.outer, batch // self._splits).items():
            scope.bind(index, builder.let(index.name, digit))
        if body.owner is not None:
            found = ops.call(Type(), "kl.find_group", row, self._ends)
            owner, row = ops.results(found, [(body.owner.name, _INDEX), (names[1], _INDEX)])
            scope.bind(body.owner, builder.let(body.owner.name, scope.from_start(body.owner, owner)))
        start = row * self._height
        if body.rows.is_ragged:
            (rows,) = body.rows.members
            scope.define(rows.lo, scope.local(rows.lo, f"{rows.name}_lo"))
            scope.define(rows.hi, scope.local(rows.hi, f"{rows.name}_hi"))
            start = scope.from_start(rows, start)
        else:
            start = _moved_back(scope, start, self._height, body.rows, flag("BACKS_UP", backs_up))
        row = builder.let(f"{body.rows.name}_start", start)
        start = (self._first + column) * self._width
        start = _moved_back(scope, start, self._width, body.columns, flag("BACKS_LEFT", backs_left))
        return Tile(row, builder.let(f"{body.columns.name}_start", start), self._height, self._width, split)


def _moved_back(scope: Scope, start: Value, size: Value, axis: Axis, moves: Value) -> Value:
    return ops.choose(moves, ops.maximum(ops.minimum(start, scope(axis.length) - size), 0), start)
