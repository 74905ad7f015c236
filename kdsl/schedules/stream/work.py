"""How much work a stream has in a call, whatever its tiles: the keys that a row sees, and what each of them costs."""

from collections.abc import Iterable
from dataclasses import dataclass

from kdsl.analysis.operands import element_in_attention, is_always_given, stored_alternatives, stored_operand
from kdsl.cost.instructions import instructions
from kdsl.schedules.stream.alignment import is_wide
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.stream.geometry import COLUMNS, ROWS
from kdsl.semantics import build
from kdsl.semantics.expr import (
    F32,
    ONE,
    ZERO,
    Cast,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Scalar,
    Select,
    loads_in,
    rewrite,
)
from kdsl.semantics.formula import Formula, equal, maximum, minimum, type_bytes, where

_UNKNOWN_SCALAR = Const(1024)  # such as a window, whose value the choice of a configuration may not depend on


def columns_seen(stream: Stream) -> tuple[Formula, Formula]:
    """The mean and the most that a row's loop covers, judged by the first row, the middle one and the last."""
    last = maximum(ROWS // maximum(stream.rows_per_step, 1) - 1, 0)
    first, middle, final = (_columns_of_row(stream, position) for position in (ZERO, last // 2, last))
    return (first if first is middle is final else (first + 2 * middle + final) // 4), maximum(first, middle, final)


def _columns_of_row(stream: Stream, position: Formula) -> Formula:
    """Segments are taken to be of equal length, and any other loaded end to be as far as the tensors have room for."""
    spans, rows = stream.spans.looped, stream.rows
    ends = set(loads_in(*(span.hi for span in spans))) - set(loads_in(stream.column.lo))

    def likely(old: Expr, new: Expr) -> Expr:
        match new:
            case _ if old in (rows.first, rows.last):
                return position
            case Index():
                return position * stream.rows_per_step if old is rows.each else ZERO
            case Load(tensor, (segment,)) if tensor.splits is not None:
                return segment * (tensor.splits // maximum(tensor.shape[0] - 1, 1))
            case Load() if new.is_integer:
                return COLUMNS if old in ends else ONE
            case Scalar() if new.is_integer:
                return _UNKNOWN_SCALAR
            case Reduce(body=value) | Cast(value=value) | Op("call_int" | "i32_if_empty", (value,)) if new.is_integer:
                return value
            case Select():
                return build.select(*new.children)
            case Op(name, args) if new.types != F32:
                return build.op(name, *args)
        return new

    seen = rewrite(build.total(span.hi - span.lo for span in spans), likely)
    return maximum(minimum(seen, COLUMNS), 1) if seen.is_static else COLUMNS


def instructions_for(indices: Iterable[Index], *roots: Expr, done: Iterable[Expr] = ()) -> Formula:
    """For one element of a tile over these indices, under the call's options. The nodes in `done` are at hand."""
    wanted, seen, pending, count, choices = frozenset(indices), set(done), list(roots), 0, []
    while pending:
        if (node := pending.pop()) in seen or not node.reach >= wanted or isinstance(node, Index):
            continue
        seen.add(node)
        if isinstance(node, Select) and node.condition.is_static:
            choices.append(node)
        else:
            count += instructions(node)
            pending += node.children
    sides = (
        where(each.condition, *(instructions_for(wanted, side, done=seen) for side in (each.then, each.otherwise)))
        for each in choices
    )
    return build.total((Const(count), *sides))


@dataclass(frozen=True)
class Traffic:
    """What one row of an operand's tile takes: one query, or one key or value."""

    bytes: Formula  # that its loads ask for
    narrow_loads: Formula  # of one element each
    instructions: Formula  # that turn what was loaded into the operand
    held: Formula  # elements that pass through registers

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def traffic(operands: dict[Expr, Index], along: Index, tiles: dict[Index, Formula]) -> Traffic:
    total = Traffic(ZERO, ZERO, ZERO, ZERO)
    for operand, feature in operands.items():
        length, lanes = minimum(build.length(feature), tiles[feature]), tiles[feature]
        loads = [each for each in loads_in(operand) if each.axes >= {along, feature} and is_always_given(each)]
        loads = loads[:1] if stored_alternatives(operand) else loads
        narrow = build.total(where(is_wide(load, feature), 0, 1) for load in loads)
        if (stored := stored_operand(operand)) is not None:
            is_converted = ~equal(type_bytes(stored.tensor.element), type_bytes(element_in_attention(operand)))
            work, held = where(is_converted, 2, 0), narrow
        elif stored_alternatives(operand):
            work, held = ZERO, narrow
        else:
            work, held = instructions_for((along, feature), operand), Const(len(loads))
        size = build.total(type_bytes(load.tensor.element) for load in loads)
        total += Traffic(length * size, lanes * narrow, lanes * work, lanes * held)
    return total
