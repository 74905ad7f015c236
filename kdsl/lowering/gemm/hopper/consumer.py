"""The Hopper GEMM's consumer. It takes half of each tile, or with ping-pong the whole of every second tile."""

from kdsl.ir import ops
from kdsl.ir.values import ZERO, Type, Value, Variable
from kdsl.lowering.gemm.hopper.epilogue import Epilogue
from kdsl.lowering.gemm.hopper.mainloop import Mainloop
from kdsl.lowering.gemm.hopper.shared import Shared, Steps
from kdsl.lowering.gemm.hopper.subtiles import Subtiles
from kdsl.lowering.gemm.scheduler import Tile
from kdsl.lowering.scope import Scope


def consume(shared: Shared, number: Value) -> None:
    scope, builder, subtiles = shared.scope.inner(), shared.scope.builder, Subtiles(shared, number)
    mainloop, epilogue = Mainloop(shared, subtiles), Epilogue(shared, subtiles)
    turn = builder.variable("turn", 0)
    with builder.only_if(ops.both(shared.pingpong, number.eq(1))):
        builder.call("hopper.give_turn", 0)
    with shared.each_tile(scope, turn) as (tile, loops, step):

        def work() -> None:
            vectors = epilogue.load_ahead(scope, tile)
            with builder.only_if(shared.pingpong):
                builder.call("hopper.take_turn", number)
            epilogue.run(scope, tile, mainloop.run(scope, tile, loops, step), vectors, loops[-1])

        def skip() -> None:
            count = sum((ops.call(Type(), "hopper.count_steps", *each.range) for each in loops), ZERO)
            builder.when(
                shared.pingpong, lambda: builder.assign(step, step + count), lambda: _pass(shared, loops, step)
            )

        is_its_own = ops.choose(shared.pingpong, (turn % 2).eq(number), _has_rows(shared, scope, tile, subtiles))
        builder.when(is_its_own, work, skip)
        builder.assign(turn, turn + 1)
    builder.call("hopper.wait_for_stores")


def _has_rows(shared: Shared, scope: Scope, tile: Tile, subtiles: Subtiles) -> Value | bool:
    """A consumer whose half of a ragged tile is empty leaves the tensor cores to the other."""
    rows = shared.body.rows
    if not rows.is_ragged:
        return True
    left = shared.uniform(scope(rows.members[0].hi) - tile.row, "rows_left")
    return ops.choose(shared.swap, 0, subtiles.start(ZERO)) < left


def _pass(shared: Shared, loops: list[Steps], step: Variable) -> None:
    for steps in loops if shared.body.rows.is_ragged else ():
        with shared.each_step(shared.scope.inner(), steps, step):
            shared.wait_full(step.value)
            shared.scope.builder.call("hopper.release", shared.ring, step)
