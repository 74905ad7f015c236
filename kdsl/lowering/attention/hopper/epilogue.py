"""Stores a consumer's rows of the results."""

import functools

from kdsl.ir import ops
from kdsl.ir.statements import Store
from kdsl.ir.values import FALSE, ZERO, Type, Value
from kdsl.lowering import stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention.hopper.shared import Shared, copy_layout
from kdsl.lowering.attention.hopper.tiles import bind_rows, tma_positions
from kdsl.lowering.casts import narrowed
from kdsl.lowering.memory import access
from kdsl.lowering.parameters import descriptor, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.hopper import TMA_RESULT
from kdsl.semantics.kernel import Equation


def store_results(scope: Scope, shared: Shared, consumer: Value, start: Value, end: Value) -> None:
    """The scope has the rows and features in an accumulator's layout, and the reducers' results."""
    for equation in shared.stream.equations:
        value = scope.spanning(scope.tensor(equation.value), equation.indices)
        value = narrowed(value, equation.value, equation.target.element)
        value = ops.named(equation.target.name, value, stores.comment(equation))
        tile = shared.body.result_tile
        by_tma = shared.tma_result if tile and tile.place is equation.destination else FALSE
        scope.builder.when(
            by_tma,
            functools.partial(_by_tma, scope, shared, value, consumer, start, end),
            functools.partial(_by_pointers, scope.inner(), shared, equation, value, start, end),
        )


def _by_tma(scope: Scope, shared: Shared, value: Value, consumer: Value, start: Value, end: Value) -> None:
    """The consumer goes on while its tile leaves shared memory."""
    tile = shared.body.result_tile
    assert tile is not None
    found = descriptor(tile.view, TMA_RESULT, guard=shared.tma_result)[0]
    at = tma_positions(scope, shared.stream, tile, found, start, end, ZERO)
    scope.builder.call("hopper.tma_store", found, at, value, ops.call(Type(), ".index", shared.staging, consumer))


def _by_pointers(scope: Scope, shared: Shared, equation: Equation, value: Value, start: Value, end: Value) -> None:
    """A whole tile changes its layout first, so that each thread stores 16 bytes in a row."""
    if shared.feature in equation.indices:
        layout = ops.named("STORE_LAYOUT", copy_layout(scope.block(shared.feature)))
        converted = ws.in_layout(value, layout)
        value = ops.named(equation.target.name, converted)
        bind_rows(scope, shared.stream, start, end, layout)
    with scope.builder.only_if(presence(equation.target)):
        scope.builder.pin(value)
        pointers, mask = access(scope, equation.destination, equation.indices, equation.predicate)
        scope.builder.add(Store(pointers, value, mask))
