"""What a GEMM takes of the GPU, as formulas: tiles, registers and shared memory."""

from collections.abc import Callable

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import DualLoad, element_in_dot, is_as_loaded, stored_choices, when_i8, without_tf32
from kdsl.schedules.contract.exactness import half_factors
from kdsl.schedules.contract.model import Axis, BlockLoop, Contraction, Dot, Factor, KLoop, points
from kdsl.schedules.contract.packing import BitFields, Repeat, has_bit_fields, is_look_up
from kdsl.schedules.nest import extents
from kdsl.semantics import build, formula
from kdsl.semantics.expr import FALSE, ONE, TRUE, Cast, Const, Expr, Index, Load, loads_in, walk
from kdsl.semantics.formula import Formula, equal, fit, gpu, largest, maximum, num_tiles, type_bytes, where
from kdsl.transforms.segments import segments_of

_REDONE_REGISTERS = 32


def likely_length(index: Index, body: Contraction) -> Formula:
    """The likely length of a range. For a segment it is the mean one's."""
    if index.is_rectangular:
        return points(index)
    if (segments := segments_of(index)) is not None:
        return formula.cdiv(segments.total, maximum(segments.count, 1))
    loads = loads_in(*(total for loop in body.loops for total in loop.totals))
    if not any(index in each.subscripts for each in loads) and (mean := _mean_length(index)) is not None:
        return mean
    return extents.likely_length(index, [*(equation.destination for equation in body.equations), *loads], guess=1024)


def _mean_length(index: Index) -> Formula | None:
    """Of a range that follows from other indices alone, at four places along theirs."""
    others = index.reach - {index}
    places = ({each: each.lo + points(each) * eighths // 8 for each in others} for eighths in (1, 3, 5, 7))
    lengths = [maximum(build.refolded(build.length(index), each), 0) for each in places]
    return maximum(build.total(lengths) // 4, 1) if all(each.is_static for each in lengths) else None


def likely_points(axis: Axis, body: Contraction) -> Formula:
    return build.product(likely_length(index, body) for index in axis.members)


def row_tiles(body: Contraction, tile: Formula) -> Formula:
    """The number of tiles of rows. For ragged rows it is an estimate, and programs take the actual tiles in turn."""
    if not body.rows.is_ragged:
        return num_tiles(body.rows.length, tile)
    rows, owners = body.rows.members[0], ONE if body.owner is None else points(body.owner)
    if (segments := segments_of(rows)) is not None:
        return formula.minimum(segments.total // tile + owners, segments.total)
    return owners * maximum(num_tiles(likely_length(rows, body), tile), 1)


def tile_count(body: Contraction, rows: Formula, columns: Formula) -> Formula:
    return build.product(map(points, body.outer)) * row_tiles(body, rows) * num_tiles(body.columns.length, columns)


def held_tiles(body: Contraction) -> int:
    """How many accumulators there are at once."""
    in_a_block = (len(each.totals) for loop in body.block_loops for each in loop.k_loops)
    return len(body.totals) + max(in_a_block, default=0)


def redone_pieces(body: Contraction) -> Formula:
    """In how many pieces a tile with a NaN is summed again, so that each takes a few registers of a thread."""
    s = body.settings
    return fit(s.columns // 16, s.rows * s.columns // (s.warps * gpu.warp_size * _REDONE_REGISTERS))


def operand_bytes(factor: Factor) -> Formula:
    """The size of an element as it reaches the dot."""
    return type_bytes(element_in_dot(factor.value))


def needs_work(body: Contraction) -> Formula:
    """Whether the right factor passes through registers, so that one program cannot keep the tensor cores busy."""
    left, right = body.dots[-1].left, body.dots[-1].right
    return TRUE if right.is_computed else ~equal(operand_bytes(left), operand_bytes(right))


def unpacks_in_registers(dot: Dot) -> bool:
    """Triton unpacks bytes along the summed axis where the dot needs them. The rest goes through shared memory."""
    for node in walk(dot.right.value):
        is_rounded_from_f32 = isinstance(node, Cast) and not node.is_integer and half_factors(node) is None
        looks_up = isinstance(node, LookupTable) or (isinstance(node, Load) and has_bit_fields(node))
        if looks_up or (is_rounded_from_f32 and has_bit_fields(node)):
            return False
    words = [group for group in dot.lane_groups if group.whole]
    return all(each.narrowest == each.inner == 1 and each.fine not in dot.columns.members for each in words)


def accumulators(body: Contraction) -> Formula:
    """How many tiles of registers the sums take."""
    count, dot = held_tiles(body), body.dots[0]
    element, size = element_in_dot(dot.left.value), operand_bytes(dot.left)
    if isinstance(body.loops[0], BlockLoop) or not {"e4m3", "e5m2", "f32"}.intersection(element.choices):
        return Const(count)
    # Partial sums of fp8, and those of the three products that make one of f32, have registers of their own.
    is_plain = (
        equal(size, 2) | equal(operand_bytes(dot.right), 2) | when_i8(dot.left.value) | (equal(size, 1) & dot.fast)
    )
    return where(is_plain, count, count + len(dot.matmuls))


def widest_operand(*dots: Dot) -> Formula:
    """The size in bytes of the largest element that reaches the dots."""
    return largest(operand_bytes(each) for dot in dots for each in (dot.left, dot.right))


def least_depth(body: Contraction) -> Formula:
    """Triton gives each of four threads 8 neighbours from unpacked bytes, and is wrong if a tile has fewer than 32."""
    factors = walk(*(each.value for dot in body.dots for each in (dot.left, dot.right)))
    least = 32 if any(isinstance(node, BitFields | LookupTable) for node in factors) else 16
    summed = {index for loop in body.k_loops for index in loop.axis.members}
    words = (group.run for group in body.lane_groups if group.whole and group.fine in summed)
    return maximum(least, 32 // widest_operand(*body.dots), *words)


def stage_bytes(body: Contraction) -> Formula:
    """The shared memory for one pipeline stage's loads."""
    return largest(
        _shared_bytes(body, loop, lambda factor, _, loop: _loaded_bits(factor, loop)) for loop in body.k_loops
    )


def fetched_bytes(body: Contraction, loop: KLoop) -> Formula:
    """What one step loads. An operand that every block shares is loaded once, if it is one tile."""
    blocks = {each.index for each in body.block_loops if loop in each.k_loops}

    def bits(factor: Factor, _: Dot, loop: KLoop) -> Formula:
        is_hoisted = (likely_points(loop.axis, body) <= loop.tile) & (not blocks <= factor.value.reach)
        return where(is_hoisted, 0, _loaded_bits(factor, loop))

    return _shared_bytes(body, loop, bits)


def conversion_bytes(body: Contraction) -> Formula:
    """The shared memory through which factors that are not used as loaded reach the tensor cores."""

    def bits(factor: Factor, dot: Dot, _: KLoop) -> Formula:
        size = widest_operand(dot)
        is_direct = FALSE if factor.is_computed else equal(operand_bytes(factor), size)
        return where(size > 2, 64, where(is_direct, 0, 8 * size))

    return largest(_shared_bytes(body, loop, bits) for loop in body.k_loops)


def stored_bytes(body: Contraction) -> Formula:
    """The bytes that the epilogue stores for each element of a tile."""
    whole = (each for each in body.equations if {*body.rows.members, *body.columns.members} <= set(each.indices))
    return build.total(type_bytes(equation.target.element) for equation in whole)


def _shared_bytes(body: Contraction, loop: KLoop, bits: Callable[[Factor, Dot, KLoop], Formula]) -> Formula:
    """For one step, given the bits for an element of each factor."""
    factors = factor_tiles(body, loop).items()
    return build.total(elements * bits(factor, dot, loop) for factor, (dot, elements) in factors) // 8


def factor_tiles(body: Contraction, loop: KLoop) -> dict[Factor, tuple[Dot, Formula]]:
    """Each factor, with a dot that it goes into and the elements of its tile."""
    s, found = body.settings, dict[Factor, tuple[Dot, Formula]]()
    for dot in loop.dots:
        found.setdefault(dot.left, (dot, s.rows * loop.tile))
        found.setdefault(dot.right, (dot, len(dot.matmuls) * s.columns * loop.tile))
    return found


def _loaded_bits(factor: Factor, loop: KLoop) -> Formula:
    if is_as_loaded(factor.value):
        sides: list[Expr] = [load for _, load in stored_choices(factor.value)]
        return 8 * largest(type_bytes(element_in_dot(each)) for each in sides or [factor.value])
    seen, pending, bits = set[Expr](), [factor.value], list[Formula]()
    while pending:
        if (node := pending.pop()) in seen or len(node.axes) < 2 or node.axes.isdisjoint(loop.axis.members):
            continue
        seen.add(node)
        if isinstance(node, Repeat):
            bits.append(Const(node.bits if isinstance(node, BitFields) else 1))
        elif isinstance(node, DualLoad) or (isinstance(node, Load) and not is_look_up(node)):
            bits.append(8 * type_bytes(element_in_dot(node)))
        else:
            pending += node.children
    return build.total(bits)


def is_first_in_registers(dot: Dot, body: Contraction) -> Formula:
    """Whether the dot's first operand comes from registers, having been computed, widened or transposed."""

    def in_registers(own: Factor, other: Factor) -> Formula:
        if own.is_computed:
            return TRUE
        if without_tf32(own.value) is not own.value:  # the dot cannot transpose 32-bit elements itself
            return own.transposed if own.copies else TRUE
        size, other_size = operand_bytes(own), operand_bytes(other)
        return FALSE if size is other_size else size < other_size

    return where(body.settings.swap, in_registers(dot.right, dot.left), in_registers(dot.left, dot.right))
