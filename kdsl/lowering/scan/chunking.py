"""Finds a program's chunk of steps. Chunks count from the time's low end, whichever way it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from kdsl.ir import ops
from kdsl.ir.statements import Return
from kdsl.ir.values import Type, Value
from kdsl.lowering.parameters import pointer, stride
from kdsl.lowering.scan import program
from kdsl.lowering.scope import Scope
from kdsl.schedules.scan.slots import Slots
from kdsl.schedules.scan.sweep import Sweep

S = TypeVar("S", bound=Scope)


def number_in_sequence(scope: Scope, sweep: Sweep, slots: Slots) -> Value:
    """Of the program's slot. It binds the segment, and returns from a slot that has no steps."""
    number, time, builder = scope(slots.index), sweep.time, scope.builder
    if slots.offsets is not None:
        offsets, (batch,) = slots.offsets.tensor, slots.offsets.axes
        assert offsets.splits is not None
        segments = pointer(offsets), stride(offsets, 0), scope(offsets.shape[0] - 1), scope(offsets.splits)
        found = ops.read(Type(), "kl.find_segment", *segments, number, 1, scope.block(time), False)
        segment, number = ops.results(found, [(batch.name, number.type), ("chunk", number.type)])
        scope.bind(batch, segment)
    if not time.has_static_range:
        lo, hi = program.time_range(scope, sweep)
        with builder.only_if(number * scope.block(time) >= hi - lo):
            builder.add(Return())
    return number


@contextmanager
def each_chunk(scope: Scope, sweep: Sweep, **options: Any) -> Iterator[tuple[Value, Value]]:
    """A loop with the count of chunks so far, and the number of the one in hand."""
    count = program.tile_count(scope, sweep)
    with scope.builder.loop("chunk", 0, count, **options) as taken:
        yield taken, scope.builder.let("number", count - 1 - taken) if sweep.is_reversed else taken


def numbered(scope: S, sweep: Sweep, number: Value) -> S:
    """A scope that knows the place of the chunk's checkpoints."""
    inner = cast(S, scope.inner())
    if sweep.chunking is not None:
        inner.bind(sweep.chunking.chunk, number)
    return inner


def with_lanes(scope: S, sweep: Sweep, number: Value, layout: Value | None = None) -> S:
    time, (lo, hi) = sweep.time, program.time_range(scope, sweep)
    lanes = scope.lanes(time, layout)
    inner, steps = numbered(scope, sweep, number), ops.named("steps", number * scope.block(time) + lanes)
    inner.bind(time, scope.builder.let(time.name, lo + steps), scope.builder.let(f"{time.name}_mask", steps < hi - lo))
    return inner


def bounds(scope: Scope, sweep: Sweep, number: Value) -> program.Bounds:
    (lo, hi), length = program.time_range(scope, sweep), scope.block(sweep.time)
    first = scope.builder.let("first", lo + number * length)
    return first, scope.builder.let("end", ops.minimum(first + length, hi))
