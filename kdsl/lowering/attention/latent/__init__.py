"""The latent stream variant, in Gluon.

A tile's accumulator takes half of an SM's registers, so two warp groups each hold half of its features. A third works
out the scores and the softmax, and hands them the weights. One tile of keys in shared memory serves all three.
"""

from kdsl.ir.values import Value, lift
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.latent.producer import load_keys
from kdsl.lowering.attention.latent.scores import work_out_weights
from kdsl.lowering.attention.latent.shared import Shared
from kdsl.lowering.attention.latent.values import add_up_values
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import LatentStream

_REGISTERS = 152, 160, 160  # for the scores, and for each half of the values; the producer has the other 40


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
        (shared.k.variable,),
        ("Keeps the ring of keys full.", lambda: load_keys(shared)),
        ("The first works out the weights, and the others apply them.", consume),
        len(_REGISTERS),
        lift(_REGISTERS),
    )
