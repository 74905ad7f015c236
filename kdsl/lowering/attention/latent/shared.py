"""What the warp groups of latent attention have in common: their rings, and their program's rows and keys."""

from kdsl.analysis.operands import element_in_attention
from kdsl.ir import ops
from kdsl.ir.statements import Return
from kdsl.ir.values import FALSE, ONE, TRUE, Operand, Value, symbol
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import width_of
from kdsl.lowering.attention.hopper.tiles import gather
from kdsl.lowering.attention.keys import find_keys, split_steps
from kdsl.lowering.checks import check_while_idle
from kdsl.lowering.parameters import INT, constant, element_type, flag
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import LatentStream, Piece, Pieces
from kdsl.schedules.stream.geometry import uses_tma
from kdsl.semantics import expr
from kdsl.semantics.expr import Index
from kdsl.semantics.formula import config, equal
from kdsl.transforms.rewriter import Equations

HALVES = 2
PINGPONG = constant("PINGPONG", equal(config.pingpong, "on"))


def exists(piece: Piece) -> Value:
    return width_of(piece) if piece.is_rest else TRUE


class Shared:
    """Builds what runs before the warp groups part."""

    def __init__(self, scope: Scope, body: LatentStream) -> None:
        self.scope, self.body, self.stream, builder = scope, body, body.stream, scope.builder
        (self.weights,), (self.product,) = self.stream.weights, self.stream.products
        (self.feature,) = self.stream.features
        self.dtype = element_type(element_in_attention(body.queries[0].operand))
        self.rows, self.columns = scope.block(self.stream.row), scope.block(self.stream.column)
        self.tma = flag("TMA", uses_tma(body.tma_loads))
        self._allocate()
        scope.wait_for_previous_launch()
        parts = self.stream.split_kv
        start, end = rows.locate(scope, self.stream, ops.program_id(INT), parts.index if parts else None, False)
        self.start = start.value
        self.end = builder.define("row_end", rows.tile_end(scope, self.stream.rows.each, start.value, end.value))
        if not self.stream.row.is_rectangular:
            with builder.only_if(self.start >= self.end):
                self.check_subscripts()
                builder.add(Return())
        self.fill(self.q, 0, body.queries[1:], self.stream.row, self.start, self.end)
        rows.bind_extremes(scope, self.stream, self.start, self.end)
        self.keys = find_keys(scope, self.stream, by_lanes=False)
        self.is_split = FALSE if parts is None else constant("SPLIT", parts.index.hi > 1)
        self._first_step, last = split_steps(scope, self.stream, self.keys.steps, self.keys.steps, self.is_split)
        self.steps = builder.define("own_steps", last - self._first_step)

    def _allocate(self) -> None:
        builder, stages = self.scope.builder, constant("STAGES", config.stages)
        self.q = self._ring("q_ring", ONE, self.rows, self.body.queries[1:], FALSE)
        self.front = self._ring("front_ring", stages + 1, self.columns, self.body.keys[:1], self.tma)
        self.back = self._ring("back_ring", stages, self.columns, self.body.keys[1:], self.tma)
        weights = ws.allocate(1, self.dtype, self.rows, self.columns)
        self.p = ws.Handoff(builder, "p_ring", (weights, ws.allocate_rows(1, self.rows)), HALVES)
        statistics = tuple(ws.allocate_rows(1, self.rows) for _ in self.weights.sums)  # the maximum, and plain sums
        self.totals = ws.Handoff(builder, "totals", statistics, HALVES)
        self.turns = builder.variable("turns", ops.effect("hopper.make_barriers", 2, 1))

    def _ring(self, name: str, slots: Value, height: Value, pieces: Pieces, by_tma: Value) -> ws.Ring:
        tiles = [(self.dtype, height, width_of(each)) for each in pieces]
        return ws.Ring(self.scope.builder, name, slots, tiles, 1, by_tma, has_last=exists(pieces[-1]))

    def tile_at(self, step: Value) -> tuple[Value, Value]:
        """For one of this program's own steps."""
        return self.keys.tile_at(self.scope, self._first_step + step)

    def fill(self, ring: ws.Ring, number: Operand, pieces: Pieces, index: Index, start: Value, end: Value) -> None:
        """Gathers the queries or keys from `start` into a slot."""
        live = self.stream.live if index is self.stream.key else expr.TRUE
        with ring.gathering(number, FALSE):
            for at, piece in enumerate(pieces):
                gather(self.scope, ring.tile(number, at), piece, index, start, end, live)

    def check_subscripts(self) -> None:
        if self.scope.launch.checks:
            check_while_idle(self.scope, symbol("hopper.FLAT_LAYOUT"))

    def store(self, scope: Scope, has_features: bool) -> None:
        """The results, or else the partial ones, that have the values' features or that lack them."""

        def add(equations: Equations) -> None:
            stores.add_stores(scope.inner(), tuple(e for e in equations if (self.feature in e.indices) == has_features))

        parts = self.stream.split_kv
        scope.builder.when(
            self.is_split, lambda: add(parts.stores if parts else ()), lambda: add(self.stream.equations)
        )
