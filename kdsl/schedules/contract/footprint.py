"""What a GEMM takes of the GPU, as formulas: tiles, registers and shared memory."""

from collections.abc import Callable, Iterator

from kdsl.analysis.operands import DualLoad, element_in_dot, is_as_loaded, stored, stored_choices, when_i8, without_tf32
from kdsl.analysis.subscripts import linear_in
from kdsl.schedules.contract.model import BlockLoop, Contraction, Dot, Factor, KLoop, points
from kdsl.schedules.contract.packing import BitFields, Repeat, is_look_up
from kdsl.schedules.nest import extents
from kdsl.semantics import build, formula
from kdsl.semantics.expr import FALSE, ONE, TRUE, Const, Expr, Index, Load, loads_in
from kdsl.semantics.formula import Formula, equal, largest, maximum, num_tiles, type_bytes, where
from kdsl.semantics.polynomial import Polynomial
from kdsl.transforms.segments import segments_of

_VECTOR = 8  # elements of 16 bits


def likely_length(index: Index, body: Contraction) -> Formula:
    """The likely length of a range. For a segment it is the mean one's."""
    if index.is_rectangular:
        return points(index)
    if (segments := segments_of(index)) is not None:
        return formula.cdiv(segments.total, maximum(segments.count, 1))
    loads = loads_in(*(total for loop in body.loops for total in loop.totals))
    return extents.likely_length(index, [*(equation.destination for equation in body.equations), *loads], guess=1024)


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
    return len(body.totals) + max(in_a_block, default=any(map(body.may_hide_nan, body.dots)))


def operand_bytes(factor: Factor) -> Formula:
    """The size of an element as it reaches the dot."""
    return type_bytes(element_in_dot(factor.value))


def needs_work(body: Contraction) -> Formula:
    """Whether the right factor passes through registers, so that one program cannot keep the tensor cores busy."""
    left, right = body.dots[-1].left, body.dots[-1].right
    return TRUE if right.is_computed else ~equal(operand_bytes(left), operand_bytes(right))


def gathers(body: Contraction) -> Formula:
    """Whether some factor's elements are loaded one by one, each from an address that takes registers."""
    found = []
    for loop in body.k_loops:
        last = loop.axis.members[-1]
        for own, factor in ((axis, f) for d in loop.dots for axis, f in ((body.rows, d.left), (d.columns, d.right))):
            for load in loads_in(factor.value) if not factor.copies else ():
                if load.axes.isdisjoint(own.members) or load.axes.isdisjoint(loop.axis.members):
                    continue
                if _may_be_contiguous(load, last):
                    found.append(~equal(points(last) % _VECTOR, 0) if len(loop.axis.members) > 1 else FALSE)
                elif load is stored(factor.value) and not _may_be_contiguous(load, own.members[-1]):
                    return TRUE
    return build.any_of(found)


def _may_be_contiguous(load: Load, index: Index) -> bool:
    """Whether the index may have unit stride: in the last dimension, or in another by the strides of a call."""
    linear = linear_in(load.subscripts[-1], index)
    is_plain = index in load.subscripts and all(isinstance(each, Index) for each in load.subscripts)
    return is_plain or (linear is not None and linear[0] == Polynomial.constant(1))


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


def stage_bytes(body: Contraction) -> Formula:
    """The shared memory for one pipeline stage's loads."""
    return _shared_bytes(body, lambda factor, _, loop: build.total(_loaded_bits(factor, loop)))


def conversion_bytes(body: Contraction) -> Formula:
    """The shared memory through which factors that are not used as loaded reach the tensor cores."""

    def bits(factor: Factor, dot: Dot, _: KLoop) -> Formula:
        size = widest_operand(dot)
        is_direct = FALSE if factor.is_computed else equal(operand_bytes(factor), size)
        return where(size > 2, 64, where(is_direct, 0, 8 * size))

    return _shared_bytes(body, bits)


def stored_bytes(body: Contraction) -> Formula:
    """The bytes that the epilogue stores for each element of a tile."""
    whole = (each for each in body.equations if {*body.rows.members, *body.columns.members} <= set(each.indices))
    return build.total(type_bytes(equation.target.element) for equation in whole)


def _shared_bytes(body: Contraction, bits: Callable[[Factor, Dot, KLoop], Formula]) -> Formula:
    """The shared memory of the K loop that needs most, given the bits for an element of each factor."""

    def in_loop(loop: KLoop) -> Formula:
        sizes: dict[Factor, Formula] = {}
        for dot in loop.dots:
            lengths = {dot.left: body.settings.rows, dot.right: len(dot.matmuls) * body.settings.columns}
            sizes |= {each: n * bits(each, dot, loop) for each, n in lengths.items() if each not in sizes}
        return build.total(sizes.values()) * loop.tile // 8

    return largest(map(in_loop, body.k_loops))


def _loaded_bits(factor: Factor, loop: KLoop) -> Iterator[Formula]:
    if is_as_loaded(factor.value):
        sides: list[Expr] = [load for _, load in stored_choices(factor.value)]
        yield 8 * largest(type_bytes(element_in_dot(each)) for each in sides or [factor.value])
        return
    seen, pending = set[Expr](), [factor.value]
    while pending:
        if (node := pending.pop()) in seen or len(node.axes) < 2 or node.axes.isdisjoint(loop.axis.members):
            continue
        seen.add(node)
        if isinstance(node, Repeat):
            yield Const(node.bits if isinstance(node, BitFields) else 1)
        elif isinstance(node, DualLoad) or (isinstance(node, Load) and not is_look_up(node)):
            yield 8 * type_bytes(element_in_dot(node))
        else:
            pending += node.children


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
