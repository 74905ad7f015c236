"""The Hopper variant of attention's backward, in Gluon, and the portable launches that may redo its results."""

from kdsl.ir import ops
from kdsl.ir.values import I32, TRUE, symbol
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.backward.consumer import Consumer
from kdsl.lowering.attention.backward.producer import Producer
from kdsl.lowering.attention.backward.shared import Shared, redo_flag
from kdsl.lowering.attention.portable import tile_of_rows
from kdsl.lowering.parameters import INT
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.backward import CONSUMERS
from kdsl.schedules.stream.backward_body import HopperBackward, RedoStream

_CONSUMER_REGISTERS = 240


def lower_hopper_backward(scope: Scope, body: HopperBackward) -> None:
    rows.show_alignment(scope, body.stream)
    shared = Shared(scope, body)
    scope.wait_for_previous_launch()
    scope.builder.pipeline(
        (shared.queue, shared.keys.variable, shared.queries.variable),
        ("Finds the queries that see each tile of keys, and keeps the rings full.", lambda: Producer(shared).run()),
        (
            "Takes each tile of keys through its queries, for half of the keys or of the features.",
            lambda number: Consumer(shared, number).run(),
        ),
        CONSUMERS,
        symbol(str([_CONSUMER_REGISTERS] * CONSUMERS)),
    )


def lower_redo(scope: Scope, body: RedoStream) -> None:
    assert body.redo_flags is not None
    builder, (tiles, batches) = scope.builder, rows.tile_counts(scope, body.stream)
    rows.show_alignment(scope, body.stream)
    scope.wait_for_previous_launch()
    with (
        builder.only_if(ops.load(redo_flag(body.redo_flags), TRUE, I32).ne(0)),
        builder.loop("work", ops.program_id(INT), tiles * batches, ops.PROGRAMS, hoists=False) as work,
    ):
        tile_of_rows(scope, body, work)
