"""The latent stream variant, in Gluon.

A tile's accumulator takes half of an SM's registers, so two warp groups each hold half of its features. A third works
out the scores and the softmax, and hands them the weights. One tile of keys in shared memory serves all three.

The front half of the values has a ring of its own, with one more slot. So its wgmma can wait, and run under the next
softmax, while the back half's runs at once and frees its slot.
"""

from kdsl.ir import ops
from kdsl.ir.values import Value
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.latent.producer import load_keys
from kdsl.lowering.attention.latent.scores import work_out_weights
from kdsl.lowering.attention.latent.shared import Shared
from kdsl.lowering.attention.latent.values import add_up_values
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import LatentStream

# For the scores, and for each half of the values. The producer has the rest of 512, and needs more for pointers.
_REGISTERS_WITH_TMA, _REGISTERS = (160, 160, 160), (152, 160, 160)


def lower_latent_attention(scope: Scope, body: LatentStream) -> None:
    builder = scope.builder
    rows.show_alignment(scope, body.stream)
    shared = Shared(scope, body)

    def consume(number: Value) -> None:
        def scores() -> None:
            with builder.region("scores", "Multiplies the queries by each tile of keys, and hands on its weights."):
                work_out_weights(shared)

        def values() -> None:
            with builder.region("values", "Adds up half of the values' features, and stores their results."):
                add_up_values(shared, number - 1)

        builder.when(number.eq(0), scores, values)

    builder.pipeline(
        (shared.front.variable, shared.back.variable),
        ("Keeps the rings of keys full.", lambda: load_keys(shared)),
        ("The first works out the weights, and the others apply them.", consume),
        len(_REGISTERS),
        ops.choose(shared.tma, _REGISTERS_WITH_TMA, _REGISTERS),
    )
