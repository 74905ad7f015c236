"""How much work a stream has in a call, whatever its tiles: the keys that a row sees, and what each of them costs."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

from kdsl.analysis.operands import element_in_attention, is_always_given, stored_alternatives, stored_operand
from kdsl.analysis.subscripts import steps_by_one
from kdsl.cost.instructions import instructions
from kdsl.schedules.estimate import with_shared_terms
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.stream.alignment import is_wide, lanes_sharing
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.stream.geometry import COLUMNS, ROWS, Tiles
from kdsl.schedules.tma import stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import (
    F32,
    FALSE,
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
    Term,
    loads_in,
    rewrite,
)
from kdsl.semantics.formula import Formula, equal, maximum, minimum, type_bytes, where

MEAN_SEEN, MOST_SEEN = Term("stream.mean_seen"), Term("stream.most_seen")  # the columns that a row's loop covers

_FEW_COLUMNS = 64
_FROM_L1 = 0.25  # of the cost of a narrow load from L2
_UNKNOWN_SCALAR = Const(1024)  # such as a window, whose value the choice of a configuration may not depend on


def terms(stream: Stream) -> dict[Formula, Formula]:
    """Judged by the first row, the middle one and the last."""
    last = maximum(ROWS // maximum(stream.rows_per_step, 1) - 1, 0)
    named, seen = dict[Formula, Formula](), []
    for name, position in (("first", ZERO), ("middle", last // 2), ("last", last)):
        columns, parts = with_shared_terms(_columns_of_row(stream, position), f"{name}_row")
        seen.append(Term(f"stream.{name}_row_sees"))
        named |= parts | {seen[-1]: columns}
    return named | {MEAN_SEEN: (build.total(seen) + seen[1]) // 4, MOST_SEEN: maximum(*seen)}


def is_uneven(stream: Stream) -> Formula:
    """Whether some tiles of rows are likely to take many more steps than others."""
    is_ragged = FALSE if stream.segments is None else stream.rows_per_step < ROWS
    return (MEAN_SEEN + _FEW_COLUMNS < MOST_SEEN) | is_ragged | is_sparse(stream)


def is_sparse(stream: Stream) -> Formula:
    """Whether what a tensor holds decides how many of those columns a tile of rows skips."""
    spans = stream.spans
    return stream.mask_varies if spans.blocks or (spans.prepass and not spans.certain) else FALSE


def _columns_of_row(stream: Stream, position: Formula) -> Formula:
    """Segments are taken to be of equal length, and any other loaded end to be as far as the tensors have room for."""
    spans, rows = stream.spans.looped, stream.rows
    if stream.spans.prepass and stream.spans.certain:  # the other keys that a prepass finds are taken to be few
        spans = (stream.spans.certain,)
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
    """What one query, one key with its value, or one score takes."""

    bytes: Formula = ZERO  # that its loads ask for
    narrow_loads: Formula = ZERO  # of one element each
    instructions: Formula = ZERO  # that turn what was loaded into the operand
    held: Formula = ZERO  # elements that pass through registers

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, count: Formula) -> "Traffic":
        return Traffic(*(count * each for each in vars(self).values()))


def operand_traffic(operands: dict[Expr, Index], along: Index, tiles: Tiles) -> Traffic:
    total = Traffic()
    for operand, feature in operands.items():
        loads = [each for each in loads_in(operand) if each.axes >= {along, feature} and is_always_given(each)]
        loads = loads[:1] if stored_alternatives(operand) else loads
        sharing = {load: lanes_sharing(load, feature, tiles[feature]) for load in loads}
        narrow = build.total(where(is_wide(load, feature) | (sharing[load] > 1), 0, 1) for load in loads)
        if stored_operand(operand) or stored_alternatives(operand):
            sizes = (type_bytes(load.tensor.element) for load in loads)
            conversions = build.total(where(each < type_bytes(element_in_attention(operand)), 1, 0) for each in sizes)
            lane = Traffic(ZERO, narrow, conversions, narrow)
        else:
            held = build.total(where(each > 1, 0, 1) for each in sharing.values())
            lane = Traffic(ZERO, narrow, instructions_for((along, feature), operand), held)
        length = minimum(build.length(feature), tiles[feature])
        size = build.total(type_bytes(load.tensor.element) * length // sharing[load] for load in loads)
        total += lane * tiles[feature] + Traffic(size)
    return total


def score_traffic(stream: Stream) -> Traffic:
    """For a bias or a mask that has an element for each score."""
    total, blocks = Traffic(), stream.spans.blocks
    is_seldom_read = (
        blocks is not None and blocks.is_all and blocks.height is not ZERO
    )  # only by tiles that span blocks
    for load in stream.whole_tiles(*stream.scores, stream.within_bounds if is_seldom_read else stream.mask):
        if any(each.axes >= {stream.row, stream.column} for each in load.subscripts):  # a table, which stays in L1
            amounts: tuple[Formula, ...] = ZERO, Const(_FROM_L1), ZERO, ONE
        else:
            is_dense = equal(stride_of(load.tensor, len(load.subscripts) - 1), 1)
            is_dense &= any(steps_by_one(load.subscripts[-1], each) for each in (stream.column, stream.row))
            amounts = type_bytes(load.tensor.element), where(is_dense, 0, 1), ZERO, ONE
        total += Traffic(*(if_present(load.tensor, each) for each in amounts))
    return total


def round_trips(stream: Stream) -> int:
    """To memory, for a tile of keys. Through a page table there are two."""
    loads = (each for each in loads_in(*stream.keys_and_values(with_rest=False)) if stream.key in each.axes)
    return 1 + any(stream.key in each.axes for load in loads for each in loads_in(*load.subscripts))


def steps_ahead(stream: Stream, stages: Formula) -> Formula:
    """How early Triton starts to load a tile of keys. It divides the stages among the round trips."""
    return maximum((stages - 1) // round_trips(stream), 1)
