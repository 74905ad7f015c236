"""How each operand of a Hopper GEMM reaches wgmma, and the calls whose types and layouts allow that."""

from collections.abc import Iterator, Sequence

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import element_in_dot, stored_choices, when_i8
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import operand_loads
from kdsl.schedules.contract.hopper.model import Buffer, Operand, Sum
from kdsl.schedules.contract.model import Axis, Contraction, Dot, Factor, KLoop, spans
from kdsl.schedules.contract.packing import BitFields, LaneGroup, Repeat, is_look_up
from kdsl.schedules.contract.space import fits_i32
from kdsl.schedules.contract.tma import Tile, tma_load
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Index, Load, loads_in
from kdsl.semantics.formula import Formula, equal, gpu, type_name, where
from kdsl.semantics.graph import descend
from kdsl.semantics.prover import Prover

_HALVES = frozenset(TYPE_CLASSES["half"])
_WGMMA_TYPES = _HALVES | {"i8", "f32", *TYPE_CLASSES["fp8"]}
_THREADS_DOWN = 8  # each takes every eighth row of wgmma's first operand


def operands_of(body: Contraction, loop: KLoop, dot: Dot, prover: Prover) -> tuple[Operand, Operand] | None:
    """The left and the right. One that is computed or widened goes through registers, beside one of 16 bits."""
    sides = (dot.left, body.rows, True), (dot.right, dot.columns, False)
    computed = _needs_registers(dot.left, dot.right), _needs_registers(dot.right, dot.left)
    found = []
    for (factor, own, is_left), in_registers in zip(sides, computed, strict=True):
        types = _HALVES if any(computed) else _WGMMA_TYPES
        if in_registers:
            found.append(_from_registers(factor, own, is_left, body, loop, dot, prover))
        elif not types.isdisjoint(element_in_dot(factor.value).choices):
            found.append(_from_shared_memory(factor, own, is_left, loop.axis))
    left, right, *_ = *found, None, None
    return (left, right) if left and right and not all(computed) else None


def _needs_registers(factor: Factor, other: Factor) -> bool:
    own, others = ({DTYPES[choice].size for choice in element_in_dot(e.value).choices} for e in (factor, other))
    return factor.is_computed or (own == {1} and 1 not in others)


def _from_shared_memory(factor: Factor, own: Axis, is_left: bool, summed: Axis) -> Operand | None:
    loads = [load for _, load in stored_choices(factor.value)]
    if not loads or (len(factor.copies) < len(loads) and len(loads) > 1):
        return None
    copies = tuple(copy for _, copy in factor.copies)
    if copies:
        buffer = Buffer(loads[0], element_in_dot(factor.value), copies, factor.transposed)
        return Operand(factor, own, summed, is_left, (buffer,))
    along = loads[0].subscripts[-1].axes
    buffer = Buffer(loads[0], element_in_dot(factor.value), (), Const(summed.members[-1] not in along), factor.live)
    # A gather's mask must be the same for a whole vector.
    return Operand(factor, own, summed, is_left, (buffer,)) if along.isdisjoint(factor.live.axes) else None


def _from_registers(
    factor: Factor, own: Axis, is_left: bool, body: Contraction, loop: KLoop, dot: Dot, prover: Prover
) -> Operand | None:
    """TMA must be able to load whatever has an element for each lane, or a word for each few."""
    if factor.live is not TRUE or body.block_loops or element_in_dot(factor.value).choices == ("f32",):
        return None
    groups = {group.coarse: group for group in dot.lane_groups}
    tile = body.settings.rows if is_left else body.settings.columns
    buffers, side_loads = list[Buffer](), list[tuple[Load, LaneGroup | None]]()
    for node in _parts(factor.value):
        if isinstance(node, Repeat | LookupTable) and not _suits_registers(node, own, loop.axis):
            return None
        if isinstance(node, BitFields | Load) and spans(node, own, loop.axis):
            if (buffer := _buffer_of(node, (own, tile), loop, groups, prover)) is None:
                return None
            buffers.append(buffer)
        elif isinstance(node, Repeat) and spans(node, loop.axis):
            side_loads += [(load, groups[node.coarse]) for load in _outermost_loads(node.value)]
        elif isinstance(node, Load) and spans(node, loop.axis):
            side_loads.append((node, None))
    loads = [each.load for each in buffers] + [load for load, _ in side_loads]
    is_plain = not any(each.tensor.splits or is_look_up(each) for each in loads) and len({*loads}) == len(loads)
    if not buffers or not is_plain or any(each.load.tensor.optional for each in buffers):
        return None
    words = tuple(group for group in dot.lane_groups if group.fine in own.members)
    return Operand(factor, own, loop.axis, is_left, tuple(buffers), True, words, tuple(side_loads))


def _buffer_of(
    node: BitFields | Load, own: Tile, loop: KLoop, groups: dict[Index, LaneGroup], prover: Prover
) -> Buffer | None:
    summed, words, fields = (loop.axis, loop.tile), None, 1
    if isinstance(node, BitFields) and node.fine in own[0].members:
        fields = len(node.shifts)
        own = Axis((node.coarse,)), own[1] // fields
    elif isinstance(node, BitFields):
        words = groups[node.coarse]
        summed = Axis((words.coarse,)), loop.tile // words.run
    load = node.value if isinstance(node, BitFields) else node
    if not isinstance(load, Load) or not (copy := tma_load(load, own, summed, None, gpu.tma, prover)):
        return None
    return Buffer(load, load.tensor.element, (copy,), copy.transposed, words=words, fields=fields)


def _suits_registers(node: Repeat | LookupTable, own: Axis, summed: Axis) -> bool:
    """A thread unpacks just its own pairs of terms. What a run shares may have no lanes but those of its loads."""
    if isinstance(node, LookupTable):
        return isinstance(node.code, BitFields) and node.code.fine in summed.members
    if node.fine not in summed.members:
        return _is_one_field_a_thread(node, own)
    if isinstance(node, BitFields) and node.pair_step is None:
        return False
    return all(_is_one_field_a_thread(each, own) for each in _parts(node.value) if isinstance(each, Index | Repeat))


def _is_one_field_a_thread(node: Expr, own: Axis) -> bool:
    """Whether it is a word along the operand's own axis, of which a thread always takes the same bits of one half."""
    if not isinstance(node, BitFields) or node.fine not in own.members or not isinstance(node.value, Load):
        return False
    is_within_halves = all(each % 16 + node.bits <= 16 and each < 32 for each in node.shifts)
    return is_within_halves and node.inner == 1 and len(node.shifts) <= _THREADS_DOWN


def _outermost_loads(root: Expr) -> list[Load]:
    nodes = descend([root], lambda each: () if isinstance(each, Load) else each.children)
    return [each for each in nodes if isinstance(each, Load) and each.axes]


def scales_of(total: Sum, index: Index) -> list[Load]:
    """What a block's term loads afresh for each block."""
    inside = set(loads_in(*total.dot.matmuls))
    return [each for each in _outermost_loads(total.term) if index in each.axes and each not in inside]


def may_permute(sums: Sequence[Sum]) -> Formula:
    """Whether each 32 terms may change places: only 4-bit codes and one stored operand tell them apart."""
    computed = [each for total in sums for each in (total.left, total.right) if each.in_registers]
    stored = {each for total in sums for each in (total.left, total.right) if not each.in_registers}
    if not computed or len(stored) > 1 or not all(map(_has_only_codes, computed)):
        return FALSE
    (other,), buffers = stored, [buffer for each in computed for buffer in each.buffers]
    groups = [group for each in computed for _, group in each.side_loads if group]
    lengths = other.summed.length, *(number for each in groups for number in (each.run, *each.steps))
    across = (each.transposed for each in (*other.buffers, *buffers) if each.words is None or each.words.narrowest < 4)
    return build.all_of(equal(each % 32, 0) for each in lengths) & ~build.any_of(across) & (not other.is_gathered)


def _has_only_codes(operand: Operand) -> bool:
    """Whether whatever differs from term to term is a field that fills its word, with another 16 bits from it."""
    nodes = list(_parts(operand.factor.value))
    fields = [each for each in nodes if isinstance(each, BitFields)]
    fills_words = all(e.words and e.words.run is Const(2 * e.words.narrowest) for e in operand.buffers)
    has_others = any(isinstance(e, Index | LookupTable | Load) and spans(e, operand.summed) for e in nodes)
    return fills_words and not has_others and operand.factor.kept is TRUE and all(e.paired_shifts for e in fields)


def _parts(value: Expr) -> Iterator[Expr]:
    """An operand's nodes, down to its loads and what its runs share."""
    return iter(descend([value], lambda each: () if isinstance(each, Load | Repeat) else each.children))


def splits_f32(dot: Dot) -> Formula:
    may_be_f32 = all("f32" in element_in_dot(each.value).choices for each in (dot.left, dot.right))
    return equal(footprint.widest_operand(dot), 4) & (may_be_f32 and not dot.is_tf32)


def conditions(body: Contraction, total: Sum) -> Iterator[Formula]:
    """wgmma takes two operands of fp8, i8 or f32 that are contiguous along K, or two of one 16-bit type."""
    dot, operands = total.dot, (total.left, total.right)
    yield equal(footprint.widest_operand(dot), footprint.widest_operand(*body.dots))
    size, values = footprint.widest_operand(dot), [each.factor.value for each in operands]
    names = [type_name(element_in_dot(each)) for each in values]
    is_fp8 = equal(size, 1) & ~build.any_of(map(when_i8, values))
    is_half = equal(size, 2) & equal(*names)
    if any(each.in_registers for each in operands):
        yield is_half | (equal(size, 2) & build.any_of(equal(footprint.operand_bytes(e.factor), 1) for e in operands))
    else:
        is_f32 = equal(size, 4) & equal(*names)
        yield is_fp8 if body.block_loops else is_fp8 | is_half | is_f32 | (dot.is_integer & fits_i32(dot))
        # The first operand of 3xTF32 goes through registers, and so may lie either way.
        across = [each.buffers[0].transposed for each in operands]
        yield is_half | where(splits_f32(dot), ~build.all_of(across), ~build.any_of(across))
    for operand in operands:
        for buffer in operand.buffers:
            yield build.any_of(each.when for each in buffer.copies) if buffer.copies else TRUE
        if operand.is_gathered:
            accesses = operand_loads(body, total.loop, dot, operand.factor)
            is_transposed = operand.buffers[0].transposed is TRUE
            yield from (each.has_vectors_along(each.first if is_transposed else each.second) for each in accesses)
