"""The Hopper GEMM's producer."""

from dataclasses import replace
from functools import reduce

from kdsl.ir import ops
from kdsl.ir.values import FALSE, TRUE, ZERO, Type, Value, Variable, operator, symbol
from kdsl.lowering import memory
from kdsl.lowering.gemm import axes, operands
from kdsl.lowering.gemm.hopper.shared import Shared
from kdsl.lowering.gemm.scheduler import Tile
from kdsl.lowering.parameters import descriptor, element_type, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper.model import PART_SUFFIXES, Buffer, Operand
from kdsl.schedules.contract.model import TmaAccess
from kdsl.semantics import expr
from kdsl.semantics.formula import Formula, replaced


def produce(shared: Shared) -> None:
    scope, builder = shared.scope.inner(), shared.scope.builder
    with shared.each_tile(scope) as (tile, steps, step), shared.each_step(scope, steps, step) as at:
        term = ZERO if shared.body.block_loops else at
        copied = ((each, buffer) for buffer, each in shared.gemm.buffers.items() if buffer.copies)
        sources = [_tma_source(shared, scope, each, buffer, _start(tile, each), term, step) for each, buffer in copied]
        if sources:
            descriptors, coordinates, parts = (reduce(Value.__add__, each) for each in zip(*sources, strict=True))
            builder.call("hopper.load_parts", shared.ring, step, descriptors, coordinates, parts)
        else:
            builder.call("hopper.wait_free", shared.ring, step)
        for operand in shared.gemm.in_registers:
            _prefetch_side_loads(shared, scope, operand, _start(tile, operand), term)
        if shared.gemm.gathers:
            for operand in (each for each in shared.gemm.buffers.values() if each.is_gathered):
                _gather(shared, scope.inner(), operand, _start(tile, operand), term, step)
            builder.call("hopper.commit_gathers", shared.ring, step)


def _prefetch_side_loads(shared: Shared, outer: Scope, operand: Operand, start: Value, term: Value) -> None:
    """Those that take new sectors at each step. A consumer loads them only as far ahead as L2's latency."""
    layout = symbol("hopper.COLUMN_LAYOUT")
    for load, group in operand.side_loads:
        if load.subscripts[-1].axes.isdisjoint(operand.own.members):
            continue
        scope, rows = outer.inner(), axes.lanes(start, shared.block(operand), 0, layout)
        axes.bind_axis(scope, operand.own, rows, suffix="_ahead", pins=False)
        shared.bind_terms(scope, group, term, layout)
        with scope.builder.only_if(presence(load.tensor)):
            scope.builder.call("kl.prefetch", *memory.access(scope, load))


def _start(tile: Tile, operand: Operand) -> Value:
    return tile.row if operand.is_left else tile.column


def _tma_source(
    shared: Shared, scope: Scope, operand: Operand, buffer: Buffer, start: Value, term: Value, step: Variable
) -> tuple[Value, Value, Value]:
    """The descriptors of a buffer's parts, their coordinates, and their places in the step's slot."""
    s, sizes = shared.body.settings, shared.gemm.geometry.sizes(operand.is_left)
    term = term if buffer.words is None else term // scope(buffer.words.run)

    def described(copy: TmaAccess, size: Formula, suffix: str) -> Value:
        block = (replaced(each, {s.rows if operand.is_left else s.columns: size}) for each in copy.view.block)
        when = copy.when if buffer.copies[1:] else expr.TRUE
        return descriptor(replace(copy.view, block=tuple(block)), when & (size > 0), suffix, TRUE)[0]

    def source(copy: TmaAccess) -> tuple[Value, Value, Value]:
        parts = [described(copy, *each) for each in zip(sizes, PART_SUFFIXES, strict=False)]
        places = axes.coordinates(scope, copy), start, term, shared.sizes(operand), shared.transposed(buffer)
        return parts[0], shared.of_parts(parts, operand), ops.call(Type(), "hopper.part_coordinates", *places)

    *others, (_, descriptors, coordinates) = map(source, buffer.copies)
    for whole, own, at in others:
        exists = operator("is not", whole, None)
        descriptors, coordinates = ops.choose(exists, own, descriptors), ops.choose(exists, at, coordinates)
    name, parts = buffer.load.tensor.name, shared.parts_in_slot(buffer, step.value)
    return (
        ops.hinted(f"{name}_descs", descriptors),
        ops.hinted(f"{name}_at", coordinates),
        ops.hinted(f"{name}_parts", parts),
    )


def _gather(shared: Shared, scope: Scope, operand: Operand, start: Value, term: Value, step: Variable) -> None:
    """Lanes past the end of the sum, or that are not live, are 0."""
    (buffer,), summed = operand.buffers, shared.summed
    size, is_transposed = shared.block(operand), buffer.transposed is expr.TRUE
    layout = ops.constexpr(
        "hopper.vector_layout", size if is_transposed else shared.depth, element_type(buffer.element)
    )
    own, along = (1, 0) if is_transposed else (0, 1)
    suffix = "" if operand.is_left else "_across"
    axes.bind_axis(scope, operand.own, axes.lanes(start, size, own, layout), FALSE, suffix, pins=False)
    even = axes.is_even(summed, shared.body.settings.depth)
    axes.bind_axis(scope, summed, axes.lanes(term, shared.depth, along, layout), even, suffix, is_summed=True)
    indices = {*operand.own.members, *summed.members}
    pointers, mask = memory.access(scope, buffer.load, indices, buffer.live)
    if (window := operands.window(scope, buffer.load, summed, indices)) is not None:
        pointers = window
    scope.builder.call("hopper.gather", shared.call("in_slot", step.value, shared.tiles[buffer]), pointers, mask)
