"""The Hopper stream variant, in Gluon.

The producer finds each tile's keys, posts that as a work descriptor, and fills three rings. Each consumer takes a
share of a tile's rows. While one wgmma runs they work out the softmax for the next, and they store one tile while its
successor's first wgmma runs.

A dot gives 0 * NaN to the rows that do not see a value. So a tile whose sums have a NaN is flagged, and a second round
takes each run of its rows that share a mask as a tile of its own, which loads only the values that those rows see.
"""

from kdsl.ir import ops
from kdsl.ir.values import FALSE
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.consumer import Consumer
from kdsl.lowering.attention.hopper.producer import Producer
from kdsl.lowering.attention.hopper.shared import Shared
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import HopperStream


def lower_hopper_attention(scope: Scope, body: HopperStream) -> None:
    rows.show_alignment(scope, body.stream)
    shared = Shared(scope, body)
    searches, widens = (
        body.stream.spans.prepass or body.stream.spans.blocks,
        ops.either(shared.k.widens, shared.v.widens),
    )
    is_light = FALSE if searches else ops.both(shared.tma, ops.negated(widens))
    scope.wait_for_previous_launch()
    scope.builder.pipeline(
        (shared.queue, shared.q.variable),
        ("Finds each tile's keys, and keeps the rings full.", lambda: Producer(shared).run()),
        ("Takes its share of each tile's rows through their keys.", lambda number: Consumer(shared, number).run()),
        3,
        ops.constexpr("hopper.consumer_registers", shared.consumers, is_light),
        shared.consumers,
    )
