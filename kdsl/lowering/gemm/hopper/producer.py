"""The Hopper GEMM's producer."""

from functools import reduce

from kdsl.ir import ops
from kdsl.ir.values import FALSE, ZERO, Type, Value, Variable, operator, symbol
from kdsl.lowering import memory
from kdsl.lowering.gemm import axes, operands
from kdsl.lowering.gemm.hopper.shared import Shared
from kdsl.lowering.gemm.scheduler import Tile
from kdsl.lowering.parameters import element_type, part_descriptor, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper.model import PART_SUFFIXES, Buffer, Operand
from kdsl.schedules.contract.model import KLoop, TmaAccess
from kdsl.semantics import expr
from kdsl.semantics.formula import Formula, replaced


def produce(shared: Shared) -> None:
    scope = shared.scope.inner()
    with shared.each_tile(scope) as (tile, loops, step):
        for steps in loops:
            with shared.each_step(scope, steps, step) as at:
                _fill_slot(shared, scope, steps.loop, tile, ZERO if shared.body.block_loops else at, step)
                _prepare_last(shared, step, at > steps.first)
            _prepare_last(shared, step, steps.end > steps.first)


def _fill_slot(shared: Shared, scope: Scope, loop: KLoop, tile: Tile, term: Value, step: Variable) -> None:
    builder, loaded = scope.builder, shared.gemm.operands_in(loop)
    copied = ((each, buffer) for buffer, each in shared.gemm.buffers_in(loop).items() if buffer.copies)
    sources = [_tma_source(shared, scope, each, buffer, _start(tile, each), term, step) for each, buffer in copied]
    if sources:
        descriptors, coordinates, parts = (reduce(Value.__add__, each) for each in zip(*sources, strict=True))
        builder.call("hopper.load_parts", shared.ring, step, descriptors, coordinates, parts)
    else:
        builder.call("hopper.wait_free", shared.ring, step)
    for operand in loaded:
        _prefetch_side_loads(shared, scope, operand, _start(tile, operand), term)
    for operand in (each for each in loaded if each.is_gathered):
        _gather(shared, scope.inner(), operand, _start(tile, operand), term, step)
    if shared.gemm.gathers:
        builder.call("hopper.commit_gathers", shared.ring, step)


def _prepare_last(shared: Shared, step: Variable, exists: Value) -> None:
    """Splits or permutes the second operand of the step before, whose tiles have had time to arrive."""
    builder = shared.scope.builder
    if shared.splits_f32 is not FALSE:
        with builder.only_if(shared.splits_f32), builder.only_if(exists):
            builder.call("hopper.store_errors", shared.ring, step - 1, shared.second_tiles, shared.errors)
    if shared.permutes is not FALSE:
        with builder.only_if(shared.permutes), builder.only_if(exists):
            builder.call("hopper.permute_terms", shared.ring, step - 1, shared.second_tiles, shared.permuted)


def _prefetch_side_loads(shared: Shared, outer: Scope, operand: Operand, start: Value, term: Value) -> None:
    """Those that take new sectors at each step. A consumer loads them only as far ahead as L2's latency."""
    layout = symbol("hopper.COLUMN_LAYOUT")
    for load, group in operand.side_loads:
        if load.subscripts[-1].axes.isdisjoint((*operand.own.members, *(each.coarse for each in operand.words))):
            continue
        scope, rows = outer.inner(), axes.lanes(start, shared.block(operand), 0, layout)
        shared.bind_own(scope, operand, rows, "_ahead")
        shared.bind_terms(scope, operand.summed, group, term, layout)
        with scope.builder.only_if(presence(load.tensor)):
            scope.builder.call("kl.prefetch", *memory.access(scope, load))


def _start(tile: Tile, operand: Operand) -> Value:
    return tile.row if operand.is_left else tile.column


def _tma_source(
    shared: Shared, scope: Scope, operand: Operand, buffer: Buffer, start: Value, term: Value, step: Variable
) -> tuple[Value, Value, Value]:
    """The descriptors of a buffer's parts, their coordinates, and their places in the step's slot."""
    s, sizes = shared.body.settings, shared.gemm.geometry.sizes(operand.is_left)
    start, term = start // buffer.fields, term if buffer.words is None else term // scope(buffer.words.run)

    def described(copy: TmaAccess, size: Formula, suffix: str) -> Value:
        block = tuple(replaced(each, {s.rows if operand.is_left else s.columns: size}) for each in copy.view.block)
        return part_descriptor(copy.view, block, size, copy.when if buffer.copies[1:] else expr.TRUE, suffix)

    def source(copy: TmaAccess) -> tuple[Value, Value, Value]:
        parts = [described(copy, *each) for each in zip(sizes, PART_SUFFIXES, strict=False)]
        places = axes.coordinates(scope, copy), start, term, shared.sizes(buffer), shared.transposed(buffer)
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
    (buffer,), summed = operand.buffers, operand.summed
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
    pointers, mask = memory.access(operands.with_range_tests(scope, buffer.live), buffer.load, indices, buffer.live)
    if (window := operands.window(scope, buffer.load, summed, indices)) is not None:
        pointers = window
    scope.builder.call("hopper.gather", shared.call("in_slot", step.value, shared.tiles[buffer]), pointers, mask)
