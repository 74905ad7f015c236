"""Which keys a tile of rows loops over, and which of its steps need a mask."""

from __future__ import annotations

from dataclasses import dataclass, field

from kdsl.ir import ops
from kdsl.ir.values import FALSE, ONE, TRUE, ZERO, Type, Value, Variable
from kdsl.lowering.attention import rows
from kdsl.lowering.parameters import INT, stride
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Stream, TmaLoad
from kdsl.schedules.stream.spans import Prepass
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, Op, walk


@dataclass
class KeyRange:
    """The loop's intervals, in order. Each is cut into tiles from its start."""

    stream: Stream
    block: Value
    bounds: list[tuple[Value, Value]] = field(default_factory=list)
    steps_before: list[Value] = field(default_factory=list)  # each interval but the first
    steps: Value = ZERO
    unsure: Value | None = None  # how many of the prepass's columns some row may not see

    @property
    def fields(self) -> list[Value]:
        bounds = (end for pair in self.bounds for end in pair)
        return [self.steps, *bounds, *self.steps_before, *filter(None, [self.unsure])]

    def replaced(self, new: dict[Value, Value]) -> KeyRange:
        bounds, before = [(new[lo], new[hi]) for lo, hi in self.bounds], [new[each] for each in self.steps_before]
        return KeyRange(self.stream, self.block, bounds, before, new[self.steps], self.unsure and new[self.unsure])

    def tile_at(self, scope: Scope, step: Value) -> tuple[Value, Value]:
        """Where a step's tile starts, and where the interval that it lies in ends."""
        (lo, end), *others = self.bounds
        start = lo if step is ZERO else lo + step * self.block
        for (lo, hi), before in zip(others, self.steps_before, strict=True):
            start = ops.where(step < before, start, lo + (step - before) * self.block)
            end = ops.named("end", ops.where(step < before, end, hi))
        key, derived = self.stream.key, walk(*scope.launch.fusion.derived)
        is_divided = any(isinstance(n, Op) and n.op in ("//", "%") and key in n.axes for n in derived)
        if is_divided and self.stream.rows.prover.nonnegative(self.stream.column.lo):
            start = ops.maximum(start, 0)  # shows the compiler that a shift can divide it
        return ops.named("start", start), end


def find_keys(scope: Scope, stream: Stream, by_lanes: bool) -> KeyRange:
    keys, names = KeyRange(stream, scope.block(stream.column)), (f"{stream.column.name}_lo", f"{stream.column.name}_hi")
    for span in stream.spans.looped:
        lo = scope.builder.define(names[0], _bound(scope, span.lo, names[0]))
        keys.bounds.append((lo, scope.builder.define(names[1], _bound(scope, span.hi, names[1]))))
    if stream.spans.prepass is not None:
        first, last, sure = _prepass(scope, stream.spans.prepass, keys.bounds[0][0], keys.bounds[-1][1], by_lanes)
        if stream.starts_in_fours:
            scope.builder.assign(first, first - ((first - keys.bounds[0][0]) & 3))
        for at, (lo, hi) in enumerate(keys.bounds):
            # The minimum shows the compiler when there is one step at most.
            lo = scope.builder.define(names[0], ops.minimum(ops.maximum(lo, first), hi))
            keys.bounds[at] = lo, scope.builder.define(names[1], ops.maximum(ops.minimum(hi, last), lo))
        keys.unsure = scope.builder.define("unsure", last - first - sure)
    for lo, hi in keys.bounds:
        if keys.steps is not ZERO:
            keys.steps_before.append(keys.steps)
        keys.steps = scope.builder.define("steps", keys.steps + ops.apply("tl.cdiv", hi - lo, keys.block))
    return keys


def split_steps(scope: Scope, stream: Stream, steps: Value, shared: Value, is_split: Value) -> tuple[Value, Value]:
    """Where this program's steps start and end. Under split-KV it has its part of `shared` of them."""
    if stream.split_kv is None:
        return ZERO, steps
    part, parts = scope(stream.split_kv.index), scope(stream.split_kv.index.hi)
    first = scope.builder.define("first_step", ops.choose(is_split, part * shared // parts, 0))
    return first, scope.builder.define("end_step", ops.choose(is_split, (part + 1) * shared // parts, steps))


def _bound(scope: Scope, node: Expr, name: str) -> Value:
    return ops.cast(ops.hinted(name, scope(node)), INT)


def _prepass(outer: Scope, prepass: Prepass, lo: Value, hi: Value, by_lanes: bool) -> list[Variable]:
    """What `kl.extend_span` finds. Keeping a result for each lane is quicker, where there are registers for that."""
    scope, builder, block = outer.inner(), outer.builder, outer.block(prepass.index)
    zero = ops.full((ONE, block), 0, INT) if by_lanes else lo * 0
    first = builder.variable("first", zero + hi, "Narrows the loop to the columns that some row may see.")
    found = [first, builder.variable("last", zero + lo), builder.variable("sure", zero)]
    with builder.loop("prepass_start", lo, hi, block, carries=found) as start:
        rows.bind(scope, prepass.index, start, hi)
        may = ops.hinted("may_be_seen", scope.mask([prepass.index], [prepass.some_row_may_see]))
        surely = ops.hinted("is_seen", scope.mask([prepass.index], [prepass.every_row_sees]))
        builder.assign(found, ops.call(Type(), "kl.extend_span", *found, scope(prepass.index), may, surely))
    if by_lanes:
        for variable, function in zip(found, ("tl.min", "tl.max", "tl.sum"), strict=True):
            builder.assign(variable, ops.reduce(function, variable.value))
    return found


class Interior:
    """The columns that every row of a tile sees. A step that stays inside them needs no mask."""

    def __init__(self, scope: Scope, keys: KeyRange) -> None:
        self.keys, self._spans, column = keys, keys.stream.spans, keys.stream.column
        self._unmasked = [
            (None if span.lo is column.lo else scope.local(span.lo, "unmasked_lo"), scope.local(span.hi, "unmasked_hi"))
            for span in self._spans.unmasked
        ]
        ends = () if (span := self._spans.certain) is None else ((span.lo, "certain_lo"), (span.hi, "certain_hi"))
        self._certain = [ops.named(name, _bound(scope, node, name)) for node, name in ends]
        scope.builder.pin(*(each for pair in self._unmasked for each in pair if each), *self._certain)

    def is_edge(self, start: Value, end: Value, is_partial: Value = FALSE) -> Value:
        """`is_partial` is what a block mask says of the tile."""
        spans, past = self._spans, start + self.keys.block
        outside = ops.all_of((FALSE if lo is None else start < lo) | (past > hi) for lo, hi in self._unmasked)
        outside |= past > end if self._unmasked[1:] or spans.prepass else FALSE
        outside |= (FALSE if self.keys.unsure is None else self.keys.unsure.ne(0)) | is_partial
        if spans.has_left_overs and not spans.prepass:
            outside = TRUE
        if self._certain:
            outside &= (start < self._certain[0]) | (past > ops.minimum(self._certain[1], end))
        return outside

    def rows_differ(self) -> Value:
        """Whether only some rows may see one of the loop's columns. It is true if there is no quick test."""
        if self.keys.bounds[1:] or self._spans.has_left_overs:
            return TRUE
        (lo, hi), (inner_lo, inner_hi) = self.keys.bounds[0], self._unmasked[0]
        return (FALSE if inner_lo is None else lo < inner_lo) | (hi > inner_hi)


def name_row_bounds(scope: Scope, stream: Stream) -> None:
    """Names the bounds of each row in the mask, which are the same at every step."""
    for node in walk(stream.mask):
        if isinstance(node, Op) and node.op in (">=", "<") and node.args[0] is stream.column:
            for bound in (x for x in walk(node.args[1]) if isinstance(x, Op) and x.op == "call_int"):
                if stream.column not in bound.reach:
                    scope.define(bound, scope.local(bound, "row_lo" if node.op == ">=" else "row_hi"))


def tma_rows(scope: Scope, load: TmaLoad, start: Value, end: Value) -> tuple[Value, ...]:
    """The arguments of `kl.clipped_rows` for the tile from `start`."""
    tensor = load.view.tensor
    if load.is_inside is not expr.TRUE:
        end = ops.where(scope(load.is_inside), end, start)
    start, end = scope(load.shift) + start, ops.minimum(scope(load.shift) + end, scope(tensor.shape[load.dimension]))
    offset = sum((scope(each) * stride(tensor, at) for at, each in load.subscripts.items()), ZERO)
    return ops.hinted(f"{tensor.name}_offset", offset), stride(tensor, load.dimension), start, end
