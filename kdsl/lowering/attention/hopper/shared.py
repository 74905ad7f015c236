"""What the producer and the consumers of Hopper attention have in common."""

from __future__ import annotations

from dataclasses import dataclass

from kdsl.analysis.operands import element_in_attention
from kdsl.ir import ops
from kdsl.ir.values import FALSE, Operand, Value, Variable
from kdsl.lowering.attention.keys import KeyRange
from kdsl.lowering.parameters import INT, constant, element_type, pointer
from kdsl.lowering.scope import Scope
from kdsl.lowering.warp_specialisation import Ring
from kdsl.schedules.stream.body import HopperStream, Piece, Pieces, Stream
from kdsl.schedules.stream.hopper import CONSUMERS, QUERY_SLOTS
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, Load, Reduce, walk
from kdsl.semantics.formula import config, equal

BY_TMA = equal(config.loads, "tma")


@dataclass(frozen=True)
class Work:
    """A work descriptor: what the producer has found for a tile of rows. With no steps, it ends a round."""

    keys: KeyRange
    number: Value
    start: Value
    end: Value
    known: dict[Expr, Value]

    @property
    def fields(self) -> list[Value]:
        return list(dict.fromkeys((*self.keys.fields, self.number, self.start, self.end, *self.known.values())))

    def received(self, fields: list[Value]) -> Work:
        new = dict(zip(self.fields, fields, strict=True))
        known = {node: new[value] for node, value in self.known.items()}
        return Work(self.keys.replaced(new), new[self.number], new[self.start], new[self.end], known)


class Shared:
    """Allocates the work queue and the rings."""

    work: Work  # what the producer posts, once that has been lowered

    def __init__(self, scope: Scope, body: HopperStream) -> None:
        self.scope, self.body, self.stream, builder = scope, body, body.stream, scope.builder
        (self.product,), self.consumers = self.stream.products, constant("CONSUMERS", CONSUMERS)
        assert self.product.feature is not None
        self.feature, self.dtype = self.product.feature, element_type(element_in_attention(body.queries[0].operand))
        self.may_leak = FALSE if self.stream.may_leak is expr.FALSE else constant("MAY_LEAK", self.stream.may_leak)
        self.tma = constant("TMA", BY_TMA) if body.tma_loads else FALSE
        self.rows, self.columns = scope.block(self.stream.row), scope.block(self.stream.column)
        self.redo_flags, self.known = pointer(body.redo_flags), known_to_producer(scope, self.stream)
        flags = None if self.may_leak is FALSE else ops.effect("hopper.make_flags", self.consumers)
        self.flags = builder.variable("flags", flags)
        self.queue = make_work_queue(scope, self.stream, self.known)
        stages, query_slots = constant("STAGES", config.stages), self.consumers * constant("QUERY_SLOTS", QUERY_SLOTS)
        self.q = self._ring("q_ring", query_slots, self.rows, body.queries, 1, FALSE)
        self.k = self._ring("k_ring", stages, self.columns, body.keys, self.consumers, self.tma)
        self.v = self._ring("v_ring", stages, self.columns, body.values, self.consumers, self.tma)

    def _ring(self, name: str, slots: Value, rows: Value, pieces: Pieces, consumers: Operand, by_tma: Value) -> Ring:
        tiles = [(self.dtype, rows, width_of(each)) for each in pieces]
        return Ring(self.scope.builder, name, slots, tiles, consumers, by_tma, has_last=width_of(pieces[-1]))

    def query_number(self, tile: Operand, consumer: Value) -> Value:
        """Each consumer's rows of a tile have a slot of their own."""
        return ops.hinted("query", self.consumers * tile + consumer)


def width_of(piece: Piece) -> Value:
    return constant(f"{piece.feature.name.upper()}_{'REST' if piece.is_rest else 'MAIN'}", piece.width)


def copy_layout(width: Value) -> Value:
    return ops.constexpr("hopper.copy_layout", width)


def make_work_queue(scope: Scope, stream: Stream, known: list[Expr]) -> Variable:
    fields = 3 + len(known) + 3 * len(stream.spans.looped) + bool(stream.spans.prepass)
    queue = ops.effect("hopper.make_work_queue", INT, max(8, 1 << (fields - 1).bit_length()))
    return scope.builder.variable("work_queue", queue)


def known_to_producer(scope: Scope, stream: Stream) -> list[Expr]:
    """What the producer works out anyway, and a consumer would have to load: the batch indices, and some bounds."""
    interior = set(walk(*(bound for span in stream.spans.inner for bound in (span.lo, span.hi))))
    bounds = walk(stream.row.hi, *(bound for span in stream.spans.looped for bound in (span.lo, span.hi)))
    scalars = (n for n in bounds if n.types == expr.INT and n.axes.isdisjoint(scope.launch.tiling.dimensions))
    return [*stream.batch, *(n for n in scalars if isinstance(n, Load) or (isinstance(n, Reduce) and n in interior))]
