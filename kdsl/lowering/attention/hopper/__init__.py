"""The Hopper stream variant, in Gluon.

The producer finds each tile's keys, posts that as a work descriptor, and fills three rings. Two consumers each take
half of a tile's rows. While one wgmma runs they work out the softmax for the next, and they store one tile while its
successor's first wgmma runs.

A dot gives 0 * NaN to the rows that do not see a value. So a tile whose sums have a NaN is flagged, and a second round
takes each run of its rows that share a mask as a tile of its own, which loads only the values that those rows see.
"""

import functools

from kdsl.ir import ops
from kdsl.ir.values import FALSE
from kdsl.lowering.attention.hopper.consumer import Consumer
from kdsl.lowering.attention.hopper.producer import Producer
from kdsl.lowering.attention.hopper.shared import Shared
from kdsl.lowering.attention.rows import lower_stream_value
from kdsl.lowering.parameters import constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.plan import Launch, Plan
from kdsl.schedules.stream.body import HopperStream


def lower_hopper_attention(plan: Plan, launch: Launch) -> Scope:
    assert isinstance(launch.body, HopperStream)
    scope = Scope(plan, launch, functools.partial(lower_stream_value, launch.body.stream))
    producer = Producer(shared := Shared(scope, launch.body))
    scope.builder.call("kl.pdl_wait", constant("OVERLAP", launch.overlap))
    scope.builder.pipeline(
        (shared.queue, shared.q.variable, shared.k.variable, shared.v.variable),
        ("Finds each tile's keys, and keeps the rings full.", producer.run),
        (
            "Takes half of each tile's rows through their keys.",
            lambda half: Consumer(shared, producer.work, half).run(),
        ),
        2,
        ops.constexpr("hopper.consumer_registers", FALSE if shared.stream.spans.prepass else shared.tma),
    )
    return scope
