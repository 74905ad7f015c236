"""The selection primitives on tiles: of a row that is held, and of one that is looped over."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import F32, I64, NONE, Type, Value, lift
from kdsl.lowering import memory, reducers
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.parameters import INT, constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.nest import selection
from kdsl.semantics.expr import ZERO, Expr, Index, Load, Reduce
from kdsl.semantics.formula import equal
from kdsl.transforms.selection import Nth


def select_held(scope: Scope, node: Nth) -> Value:
    keys, axis = _keys(scope, node), _axis(scope, node)
    rank, type = scope.tensor(node.rank), Type(dtype_of(node), scope.shape(node.reach))
    if node.kind == "best":
        shape = _shape_of_best(scope, node)
        best = ops.call(Type(type.dtype, shape), "kl.best_of", keys, axis, shape, _rank_axis(scope, node))
        found = _at_rank(scope, node, best)
    elif selection.searches_by_bits(node):
        found = ops.call(type, "kl.search_bits", keys, rank, axis, type.shape)
    else:
        found = ops.call(type, "kl.search", keys, _weights(scope, node), rank, axis, type.shape)
    if (steps := selection.extraction_steps(node)) is not None:
        count, lanes = constant("RANKS", steps), NONE if node.has_distinct_keys else scope.lanes(node.index)
        found = ops.choose(count > 0, ops.call(type, "kl.extract", keys, lanes, rank, axis, count), found)
    return ops.named("selected", found, scope.comment(node))


def merged_key(scope: Scope, start: Expr, lane: Expr, *places: Expr) -> Value:
    assert isinstance(start, Load) and isinstance(lane, Index)
    row, _ = memory.access(scope, replace(start, subscripts=start.subscripts[:-1]), exists=True)
    type = Type(dtype_of(start), scope.shape(start.reach | {lane}))
    arguments = map(scope.tensor, (start.subscripts[-1], lane, *places))
    return ops.named("merged", ops.read(type, "kl.merged_key", row, *arguments))


def best_first(scope: Scope, keys: Expr, _greatest: Expr, index: Expr, count: Expr) -> Value:
    assert isinstance(index, Index)
    inside = ops.named("keys", ops.where(scope.mask([index]), scope(keys), ops.constexpr("kl.lowest", I64)))
    axis, ranks = scope.launch.tiling.dimensions[index], constant("RANKS", count)
    return ops.named("selected", ops.call(inside.type, "kl.extract", inside, NONE, scope(index), axis, ranks))


def claim_slots(scope: Scope, length: Expr, counts: Expr) -> Value:
    assert isinstance(length, Load)
    pointer, _ = memory.access(scope, length, exists=True)
    return ops.named("first_slot", ops.read(scope(counts).type, "kl.claim_slots", pointer, scope(counts)))


@contextmanager
def accumulating(scope: Scope, nodes: Sequence[Reduce]) -> Iterator[dict[Reduce, reducers.Accumulator]]:
    """Goes around a loop: starts its reducers, and finishes them. A search has a loop to itself, and repeats it."""
    if nodes and selection.is_search(node := nodes[0]):
        with _searching(scope, node) as sides:
            yield {node: sides}
        return
    found = reducers.start_accumulators(scope, [each for each in nodes if not isinstance(each, Nth)])
    found |= {each: _Best(scope, each) for each in nodes if isinstance(each, Nth)}
    yield found
    for accumulator in dict.fromkeys(found.values()):
        accumulator.finish(scope)


@contextmanager
def _searching(scope: Scope, node: Nth) -> Iterator[reducers.Accumulator]:
    """Each pass moves one end of a range on to a key of the row, so far fewer are needed than a key has bits."""
    builder, rank, axis, shape = scope.builder, scope.tensor(node.rank), _axis(scope, node), scope.shape(node.reach)
    keys, weights = Type(dtype_of(node), shape), Type(F32, shape)
    types = {"low": keys, "high": keys, "surplus": weights, "deficit": weights}
    low, high, *_ = state = [builder.declare(*each) for each in types.items()]
    comment = "The key that is wanted lies between low and high."
    builder.assign(state, ops.call(Type(), "kl.whole_range", rank, shape, dtype_of(node)), comment)
    with builder.loop_while(lambda: ops.any(low < high), state):
        pivot = builder.let("pivot", ops.call(keys, "kl.next_pivot", *state))
        yield (sides := _Sides(scope, node, pivot))
        pairs = zip(("tl.sum", "tl.min", "tl.max"), sides.carries, strict=True)
        weight, above, below = (ops.reduce(function, each.value, axis, keep=True) for function, each in pairs)
        builder.assign(state, ops.call(Type(), "kl.narrowed_range", *state, weight, rank, above, below))
    scope.define(node, low)


class _Sides(reducers.Accumulator):
    """The weight of the keys at or above a pivot, the least of them, and the greatest of the others."""

    def __init__(self, scope: Scope, node: Nth, pivot: Value) -> None:
        self._node, self._pivot = node, pivot
        shape, (lowest, highest) = reducers.block_shape(scope, (*node.reach, node.index)), _limits(node)
        self.carries = [
            scope.builder.variable("weight", ops.full(shape, 0, INT if node.value is None else I64)),
            scope.builder.variable("above", ops.full(shape, highest, dtype_of(node))),
            scope.builder.variable("below", ops.full(shape, lowest, dtype_of(node))),
        ]

    def update(self, scope: Scope) -> None:
        terms = _keys(scope, self._node), _weights(scope, self._node), self._pivot
        scope.builder.assign(self.carries, ops.call(Type(), "kl.add_sides", *self.carries, *terms))


class _Best(reducers.Accumulator):
    """The greatest keys so far, in order."""

    def __init__(self, scope: Scope, node: Nth) -> None:
        self._node = node
        none = ops.full(_shape_of_best(scope, node), _limits(node)[0], dtype_of(node))
        self.carries = [scope.builder.variable("best", none)]

    def update(self, scope: Scope) -> None:
        (best,), node = self.carries, self._node
        tiles = best, _rank_axis(scope, node), _keys(scope, node), _axis(scope, node)
        merged = ops.call(best.value.type, "kl.merge_best", *tiles)
        scope.builder.assign(best, merged, scope.comment(node))

    def finish(self, scope: Scope) -> None:
        node = self._node
        scope.define(node, scope.builder.let("selected", _at_rank(scope, node, self.carries[0].value)))


def _at_rank(scope: Scope, node: Nth, best: Value) -> Value:
    """Where the rank is an index whose lanes are those of the keys, there is nothing to look up."""
    launch, index, axis, shape = scope.launch, node.rank, _rank_axis(scope, node), scope.shape(node.reach)
    rank, is_held = scope.tensor(node.rank), index in launch.fusion.held - node.row_reach
    if isinstance(index, Index) and is_held and index.lo is ZERO:
        rank = ops.choose(constant("ALL_RANKS", equal(launch.tiles[index], selection.kept_keys(node))), None, rank)
    for_each_rank = ops.broadcast_to(best, (*shape[:axis], best.shape[axis], *shape[axis + 1 :]))
    return ops.call(Type(dtype_of(node), shape), "kl.at_rank", for_each_rank, rank, axis, shape)


def _shape_of_best(scope: Scope, node: Nth) -> tuple[Value, ...]:
    shape = list(reducers.block_shape(scope, node.row_reach))
    shape[_rank_axis(scope, node)] = constant("BEST", selection.kept_keys(node))
    return tuple(shape)


def _keys(scope: Scope, node: Nth) -> Value:
    keys = ops.where(reducers.mask_of(scope, node), ops.cast(scope(node.body), dtype_of(node)), _limits(node)[0])
    shape = reducers.block_shape(scope, (*node.row_reach, node.index))
    return ops.named("keys", ops.broadcast_to(keys, shape), scope.comment(node))


def _weights(scope: Scope, node: Nth) -> Value:
    """Those outside the domain may be anything, since no pivot is as low as their key."""
    return lift(1) if node.value is None else scope.local(node.value, "weights")


def _limits(node: Nth) -> tuple[Value, Value]:
    """Of the keys' type. The first stands for no point."""
    return ops.constexpr("kl.lowest", dtype_of(node)), ops.constexpr("kl.highest", dtype_of(node))


def _axis(scope: Scope, node: Nth) -> int:
    return scope.launch.tiling.dimensions[node.index]


def _rank_axis(scope: Scope, node: Nth) -> int:
    """The dimension that the best keys lie along: that of the ranks, if they have one."""
    dimensions, own = scope.launch.tiling.dimensions, node.reach - node.row_reach
    return max((dimensions[index] for index in own if index in dimensions), default=_axis(scope, node))
