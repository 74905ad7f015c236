"""What the producer and the consumers of attention's backward have in common."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from kdsl.ir import ops
from kdsl.ir.values import BOOL, F32, FALSE, I32, Operand, Type, Value, Variable, lift
from kdsl.lowering.attention.hopper.shared import Work, known_to_producer, make_work_queue
from kdsl.lowering.attention.keys import tma_rows
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.parameters import constant, descriptor, element_type, pointer
from kdsl.lowering.scope import Scope
from kdsl.lowering.warp_specialisation import Ring, allocate
from kdsl.schedules.stream.backward import CONSUMERS, IS_WIDE
from kdsl.schedules.stream.backward_body import HopperBackward
from kdsl.schedules.stream.body import TmaLoad
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, Tensor

_STAGES = lift(2)


class Shared:
    """Allocates the work queue, the rings, and the tiles through which a step's dq passes."""

    work: Work  # what the producer posts, once that has been lowered

    def __init__(self, scope: Scope, body: HopperBackward) -> None:
        self.scope, self.body, self.stream, builder = scope, body, body.stream, scope.builder
        self.dtype = element_type(body.element)
        self.part = body.stream.split_kv.index if body.stream.split_kv else None
        self.is_split = constant("SPLIT", self.part.hi > 1) if self.part else FALSE
        self.known = [*known_to_producer(scope, body.stream), *filter(None, [self.part])]
        self.rows, self.columns = scope.block(self.stream.row), scope.block(self.stream.column)
        self.is_wide, height = constant("IS_WIDE", IS_WIDE), scope.block(self.stream.rows.each)
        widths = [scope.block(each.dot.main.feature) for each in (body.dk, body.dv)]
        self.queue = make_work_queue(scope, self.stream, self.known)
        self.keys = Ring(builder, "key_ring", lift(1), [(self.dtype, height, each) for each in widths], CONSUMERS)
        self.queries = Ring(
            builder, "query_ring", _STAGES, [(self.dtype, self.columns, each) for each in widths], CONSUMERS
        )
        self.column_buffers = {each: self._column_buffer(each) for each in body.column_values}
        self.weights = builder.define("weight_tiles", allocate(2, self.dtype, height, self.columns))
        # Each consumer's part of dq passes through one of these. With wide heads dv's weights do instead.
        staged = ops.choose(self.is_wide, self.dtype, F32)
        self.staging = builder.define("staging_tiles", allocate(CONSUMERS, staged, self.rows, self.rows))

    def _column_buffer(self, node: Expr) -> Value:
        dtype = I32 if dtype_of(node) is BOOL else dtype_of(node)
        buffer = ops.effect("hopper.allocate_columns", dtype, _STAGES, self.columns)
        return self.scope.builder.define(f"{self.name_of(node)}_ring", buffer)

    def name_of(self, column_value: Expr) -> str:
        return self.scope.name(column_value, expr.loads_in(column_value)[0].tensor.name)

    def redo_unless_finite(self, sums: Operand) -> None:
        self.scope.builder.call("hopper.flag_nonfinite", sums, redo_flag(self.body.progress))

    @contextmanager
    def over_steps(self, outer: Scope, work: Work, carries: Sequence[Variable]) -> Iterator[tuple[Scope, Value, Value]]:
        """Gives each step's scope and columns, in an order in which tiles that run together share those in L2.

        That is from the last down, and in a sliding window from wherever the other tiles are, which `work.number` says.
        """
        scope, builder, steps = outer.inner(), outer.builder, work.keys.steps
        with ExitStack() as loops:
            number = loops.enter_context(builder.loop("step", steps - 1, -1, -1, carries=carries, hoists=False))
            if self.body.slides:
                number = ops.named("rotated", number + work.number)
                number = ops.where(number < steps, number, number - steps)
            start, end = work.keys.tile_at(scope, number)
            builder.pin(start, end)
            for member in self.body.members:
                bounds = scope(member.lo), scope(member.hi)
                scope.bind(
                    member, loops.enter_context(builder.loop(member.name, *bounds, carries=carries, hoists=False))
                )
            yield scope, start, end


def tma_place(scope: Scope, copy: TmaLoad, start: Value, end: Value, feature: Operand = 0) -> tuple[Value, Value]:
    """A tile's descriptor and coordinates."""
    found = descriptor(copy.view, expr.TRUE)[0]
    at = ops.call(Type(), "kl.clipped_rows", found, *tma_rows(scope, copy, start, end), feature)
    return found, ops.hinted(f"{copy.view.tensor.name}_at", at)


def redo_flag(progress: Tensor) -> Value:
    """It follows the count of tiles."""
    return pointer(progress) + 1
