"""What a contraction takes of the GPU, as formulas: tiles, registers and shared memory."""

from collections.abc import Callable

from kdsl.analysis.operands import (
    DualLoad,
    element_in_dot,
    is_as_loaded,
    stored,
    stored_choices,
    type_bytes,
    type_name,
    without_tf32,
)
from kdsl.analysis.subscripts import linear_in
from kdsl.schedules.contract.model import BlockLoop, Contraction, Dot, Factor, KLoop, points
from kdsl.schedules.contract.packing import BitFields, Repeat, is_look_up
from kdsl.schedules.formulas import formula, largest, operand, times
from kdsl.schedules.plan import Formula
from kdsl.semantics.expr import FALSE, TRUE, Expr, Given, Index, Load, loads_in
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.polynomial import Polynomial
from kdsl.transforms.segments import segments_of

_UNKNOWN_LENGTH = "1024"
_VECTOR = 8  # elements of 16 bits


def likely_length(index: Index, body: Contraction) -> Formula:
    """Of a range that the host does not know: the mean segment's, or that of a dimension which the index addresses."""
    if index.is_rectangular:
        return operand(points(index))
    if (segments := segments_of(index)) is not None:
        return f"cdiv({formula(segments.total)}, max({formula(segments.count)}, 1))"
    accesses = [equation.destination for equation in body.equations]
    accesses += loads_in(*(total for loop in body.loops for total in loop.totals))
    sizes = (each.tensor.shape[each.subscripts.index(index)] for each in accesses if index in each.subscripts)
    return next(map(operand, sizes), _UNKNOWN_LENGTH)


def row_tiles(body: Contraction, tile: Formula) -> Formula:
    """For ragged rows, about as many as there can be. Programs take what tiles there are in turn."""
    rows, owner = body.rows.members[0], body.owner
    if not body.rows.is_ragged:
        return f"tiles({formula(body.rows.length)}, {tile})"
    owners = "1" if owner is None else operand(points(owner))
    if (segments := segments_of(rows)) is not None:
        return f"min({operand(segments.total)} // {tile} + {owners}, {formula(segments.total)})"
    return times([owners, f"max(tiles({likely_length(rows, body)}, {tile}), 1)"])


def strip_count(body: Contraction, rows: Formula) -> Formula:
    """Of tiles side by side."""
    return times([*(operand(points(index)) for index in body.outer), row_tiles(body, rows)])


def tile_count(body: Contraction, rows: Formula, columns: Formula) -> Formula:
    return f"{strip_count(body, rows)} * tiles({formula(body.columns.length)}, {columns})"


def held_tiles(body: Contraction) -> int:
    """How many tiles of sums there are at once."""
    in_a_block = (len(k_loop.totals) for loop in body.loops if isinstance(loop, BlockLoop) for k_loop in loop.k_loops)
    return len(body.totals) + max(in_a_block, default=any(map(body.may_hide_nan, body.dots)))


def loads_whole_tiles(body: Contraction) -> bool:
    """Whether the results need more of memory than vectors."""
    rows, columns = set(body.rows.members), set(body.columns.members)
    return any(load.axes & rows and load.axes & columns for load in _loads_for_results(body))


def loads_for_results(body: Contraction) -> Formula:
    tensors = dict.fromkeys(load.tensor for load in _loads_for_results(body))
    if not all(tensor.optional for tensor in tensors):
        return "True"
    return " or ".join(formula(Given(tensor.name)) for tensor in tensors) or "False"


def _loads_for_results(body: Contraction) -> list[Load]:
    return loads_in(*expressions_of(body.equations), skipping=body.totals)


def needs_work(body: Contraction) -> Formula:
    """Whether the right factor passes through registers, so that one program cannot keep the tensor cores busy."""
    left, right = body.dots[-1].left, body.dots[-1].right
    if not is_as_loaded(right.value) or right.kept is not TRUE:
        return "True"
    sizes = dict.fromkeys(type_bytes(element_in_dot(each.value)) for each in (left, right))
    return " != ".join(sizes) if len(sizes) > 1 else "False"


def gathers(body: Contraction) -> Formula:
    """Whether some factor's elements are loaded one by one, each from an address that takes registers."""
    found = []
    for k_loop in body.k_loops:
        last = k_loop.axis.members[-1]
        for own, factor in ((axis, f) for d in k_loop.dots for axis, f in ((body.rows, d.left), (d.columns, d.right))):
            for load in loads_in(factor.value) if not factor.copies else ():
                if load.axes.isdisjoint(own.members) or load.axes.isdisjoint(k_loop.axis.members):
                    continue
                if _steps_by_one(load, last):
                    found += [f"{operand(points(last))} % {_VECTOR} != 0"] if len(k_loop.axis.members) > 1 else []
                elif load is stored(factor.value) and not _steps_by_one(load, own.members[-1]):
                    return "True"
    return " or ".join(dict.fromkeys(found)) or "False"


def _steps_by_one(load: Load, index: Index) -> bool:
    """Along its last dimension, or along one that the strides of a call may make contiguous."""
    linear = linear_in(load.subscripts[-1], index)
    is_plain = index in load.subscripts and all(isinstance(each, Index) for each in load.subscripts)
    return is_plain or (linear is not None and linear[0] == Polynomial.constant(1))


def accumulators(body: Contraction) -> Formula:
    """How many tiles of registers the sums take."""
    count = held_tiles(body)
    dot = body.dots[0]
    element = element_in_dot(dot.left.value)
    if isinstance(body.loops[0], BlockLoop) or not {"e4m3", "e5m2", "f32"}.intersection(element.choices):
        return str(count)
    # Partial sums of fp8, and those of the three products that make one of f32, have registers of their own.
    plain = [f"{type_bytes(element)} == 2", f"{type_bytes(element_in_dot(dot.right.value))} == 2"]
    plain += [f"{type_name(element)} == 'i8'"] * ("i8" in element.choices)
    plain += [f"{type_bytes(element)} == 1 and {operand(dot.fast)}"] * (dot.fast is not FALSE)
    return f"{count} if {' or '.join(dict.fromkeys(plain))} else {count + len(dot.matmuls)}"


def widest_operand(body: Contraction) -> Formula:
    """In bytes."""
    return largest(type_bytes(element_in_dot(each.value)) for dot in body.dots for each in (dot.left, dot.right))


def stage_bytes(body: Contraction) -> Formula:
    """The shared memory for one step's loads."""
    return largest(_for_each_factor(k_loop, body, _loaded_bits) for k_loop in body.k_loops)


def staging_bytes(body: Contraction) -> Formula:
    """The shared memory through which factors that are not used as loaded reach the tensor cores."""
    return largest(_for_each_factor(k_loop, body, _staged_bits) for k_loop in body.k_loops)


def stored_bytes(body: Contraction) -> Formula:
    """For one element of each result that is a whole tile."""
    whole = (each for each in body.equations if {*body.rows.members, *body.columns.members} <= set(each.indices))
    return " + ".join(type_bytes(equation.target.element) for equation in whole) or "0"


def _for_each_factor(k_loop: KLoop, body: Contraction, size: Callable[[Factor, Dot, KLoop], Formula]) -> Formula:
    terms, seen = [], set[Factor]()
    for dot in k_loop.dots:
        columns = times([str(len(dot.matmuls)), body.settings.columns])
        lengths = {dot.left: body.settings.rows, dot.right: columns}
        for factor, length in lengths.items():
            if factor not in seen and (bits := size(factor, dot, k_loop)) != "0":
                terms.append(times([length, bits]))
        seen.update(lengths)
    return f"({' + '.join(terms)}) * {k_loop.tile} // 8" if terms else "0"


def _loaded_bits(factor: Factor, dot: Dot, k_loop: KLoop) -> Formula:
    if is_as_loaded(factor.value):
        sides: list[Expr] = [load for _, load in stored_choices(factor.value)]
        return f"8 * {largest(type_bytes(element_in_dot(each)) for each in sides or [factor.value])}"
    terms = []
    seen, pending = set[Expr](), [factor.value]
    while pending:
        if (node := pending.pop()) in seen or len(node.axes) < 2 or node.axes.isdisjoint(k_loop.axis.members):
            continue
        seen.add(node)
        if isinstance(node, Load) and is_look_up(node):
            pending += node.children
        elif isinstance(node, Repeat):
            terms.append(str(node.bits if isinstance(node, BitFields) else 1))
        elif isinstance(node, Load | DualLoad):
            terms.append(f"8 * {type_bytes(element_in_dot(node))}")
        else:
            pending += node.children
    return f"({' + '.join(terms)})" if len(terms) > 1 else (terms or ["0"])[0]


def _staged_bits(factor: Factor, dot: Dot, k_loop: KLoop) -> Formula:
    size = largest(type_bytes(element_in_dot(each.value)) for each in (dot.left, dot.right))
    is_loaded = is_as_loaded(factor.value) and factor.kept is TRUE
    direct = f"{type_bytes(element_in_dot(factor.value))} == {size}" if is_loaded else "False"
    if size.isdigit() and int(size) <= 2 and direct == f"{size} == {size}":
        return "0"
    return f"(64 if {size} > 2 else 0 if {direct} else 8 * {size})"


def is_first_in_registers(dot: Dot, body: Contraction) -> Formula:
    """Whether the factor that goes first reaches the dot from registers, having been worked out, widened or turned."""

    def in_registers(own: Factor, other: Factor) -> Formula:
        if not is_as_loaded(own.value) or own.kept is not TRUE:
            return "True"
        if without_tf32(own.value) is not own.value:  # the dot cannot turn 32-bit elements round itself
            return " or ".join(copy.transposed for _, copy in own.copies) or "True"
        size, other_size = (type_bytes(element_in_dot(each.value)) for each in (own, other))
        return "False" if size == other_size else f"{size} < {other_size}"

    left, right = in_registers(dot.left, dot.right), in_registers(dot.right, dot.left)
    return left if left == right else f"({right}) if {body.settings.swap} else ({left})"
