"""The primitive reducers on tiles. One that is looped over starts, is updated by each tile, and finishes.

Partial results go through the same update, since a merge is a reducer over the parts.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from kdsl.ir import ops
from kdsl.ir.values import F32, ONE, Type, Value, lift, operator, symbol
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.parameters import constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.plan import is_part
from kdsl.semantics import build, expr
from kdsl.semantics.expr import Index, Reduce
from kdsl.semantics.formula import divides, gpu, where
from kdsl.semantics.ops import OPS
from kdsl.semantics.primitives import PRIMITIVES
from kdsl.semantics.reducers import UNWEIGHTED, maximum_of
from kdsl.transforms.split_reduction import state_of

# By the op that merges two results: the function that reduces a tile's dimension, and a name for what it gives.
_ACROSS = {
    "+": ("tl.sum", "total"),
    "*": ("kl.prod", "product"),
    "maximum": ("kl.max", "row_max"),
    "minimum": ("kl.min", "row_min"),
}


def name_of(scope: Scope, node: Reduce) -> str:
    online = {"first_at_max": "position", "sum_of_exp": "row_sum" if node.value is UNWEIGHTED else "weighted"}
    online |= {"deviations": "squares", "count": "count"}
    return scope.name(node, online.get(node.kind) or _ACROSS[PRIMITIVES[node.kind].merge][1])


def identity(node: Reduce) -> Value:
    """What a lane outside the domain contributes."""
    value = PRIMITIVES[node.kind].identity
    if node.types == expr.F32 or math.isfinite(value):
        return lift(value if node.types == expr.F32 else int(value))
    return ops.constexpr("kl.lowest" if value < 0 else "kl.highest", dtype_of(node))


def start(node: Reduce, shape: tuple[Value, ...], layout: Value | None = None) -> Value:
    return ops.full(shape, identity(node) if PRIMITIVES[node.kind].identity else 0, dtype_of(node), layout)


def merge(node: Reduce, a: Value, b: Value) -> Value:
    return ops.apply(OPS[PRIMITIVES[node.kind].merge].triton or "", a, b)


def across(node: Reduce, tile: Value, dimensions: Sequence[int], keep: bool = True) -> Value:
    function, result = _ACROSS[PRIMITIVES[node.kind].merge][0], tile
    for dimension in dimensions:
        result = ops.reduce(function, result, dimension, keep)
    return ops.call(result.type, "kl.at_once", result, tile, symbol(function)) if len(dimensions) > 1 else result


def masked_body(scope: Scope, node: Reduce) -> Value:
    return ops.where(mask_of(scope, node), _typed_body(scope, node), identity(node))


def _typed_body(scope: Scope, node: Reduce) -> Value:
    return scope(node.body) if node.types == expr.F32 else ops.cast(scope(node.body), dtype_of(node))


def mask_of(scope: Scope, node: Reduce) -> Value:
    return ops.hinted("mask", scope.mask(node.indices, [node.predicate]))


def _dimensions(scope: Scope, node: Reduce) -> list[int]:
    return sorted((scope.launch.tiling.dimensions[index] for index in node.indices), reverse=True)


def reduce_held(scope: Scope, node: Reduce) -> Value:
    """A reducer whose indices are whole in a tile."""
    terms, dimensions = masked_body(scope, node), _dimensions(scope, node)
    value = across(node, terms, dimensions)
    if _merges_a_statistic(scope, node):
        function = symbol(_ACROSS[PRIMITIVES[node.kind].merge][0])
        value = ops.call(value.type, "kl.reduce_to_scalar", terms, *dimensions, function)
    elif _may_force_its_layout(scope, node):
        value = ops.apply("kl.as_scalar_if_one", value)
    return ops.named(name_of(scope, node), value, scope.comment(node))


def sum_together(scope: Scope, a: Reduce, b: Reduce) -> None:
    """Two held sums for the barriers of one."""
    if a not in scope.values and b not in scope.values:
        terms, (dimension,) = [masked_body(scope, each) for each in (a, b)], _dimensions(scope, a)
        type = across(a, terms[0] + terms[1], [dimension]).type
        _define_both(scope, (a, b), ops.call(Type(), "kl.sum_both", *terms, dimension), type)


def _define_both(scope: Scope, nodes: tuple[Reduce, Reduce], call: Value, type: Type) -> None:
    results = ops.results(call, [(name_of(scope, each), type) for each in nodes], scope.comment(nodes[0]))
    scope.values |= dict(zip(nodes, results, strict=True))
    scope.builder.pin(*results)


def _merges_a_statistic(scope: Scope, node: Reduce) -> bool:
    """Whether it merges one number for each row, beside a merge of the row's features."""
    fusion = scope.launch.fusion
    is_merge = fusion.is_merge and len(node.indices) == 1 and is_part(node.indices[0])
    return is_merge and any(each.indices == node.indices and node.reach < each.reach for each in fusion.reducers)


def _may_force_its_layout(scope: Scope, node: Reduce) -> bool:
    """Whether Triton may lay a larger tile out as it does this result.

    It does with one of several sums of parts, and with a row that lies along the same dimension as a group.
    """
    fusion = scope.launch.fusion
    if scope.launch.body is not None:
        return False
    if any(map(is_part, node.indices)):
        sums = [each for each in fusion.reducers if each.kind == "sum" and each.indices == node.indices]
        return not fusion.is_merge and node in sums and len(sums) > 1
    groups = (each for each in fusion.reducers if node.reach < each.reach and each.indices != node.indices)
    return any(_dimensions(scope, each) == _dimensions(scope, node) for each in groups)


def block_shape(scope: Scope, indices: Iterable[Index]) -> tuple[Value, ...]:
    dimensions = scope.launch.tiling.dimensions
    blocks = {dimensions[index]: scope.block(index) for index in indices if index in dimensions}
    return tuple(blocks.get(each, ONE) for each in range(scope.launch.tiling.rank))


class Accumulator:
    """What a reducer carries through its loops. Each lane accumulates alone, and lanes are merged once, at the end."""

    def __init__(self, scope: Scope, node: Reduce) -> None:
        self.node, shape = node, block_shape(scope, (*node.reach, *node.indices))
        self.carries = [scope.builder.variable(f"{name_of(scope, node)}_acc", start(node, shape))]

    def update(self, scope: Scope) -> None:
        (acc,), node = self.carries, self.node
        merged = merge(
            node, acc.value, _typed_body(scope, node)
        )  # masked afterwards, a product and its sum are one FMA
        scope.builder.assign(acc, ops.where(mask_of(scope, node), merged, acc.value), scope.comment(node))

    def finish(self, scope: Scope) -> None:
        value = across(self.node, self.carries[0].value, _dimensions(scope, self.node))
        scope.define(self.node, scope.builder.let(name_of(scope, self.node), value))


class _FirstAtMax(Accumulator):
    def __init__(self, scope: Scope, node: Reduce) -> None:
        super().__init__(scope, node)
        shape, dtype = self.carries[0].value.shape, dtype_of(node.body)
        self.carries.append(scope.builder.variable("best", ops.full(shape, ops.constexpr("kl.lowest", dtype), dtype)))

    def update(self, scope: Scope) -> None:
        (first, best), node, body = self.carries, self.node, self.node.body
        value = scope.tensor(body) if body.types == expr.F32 else ops.cast(scope(body), dtype_of(body))
        assert node.value is not None
        kept = ops.call(Type(), "kl.keep_best", best, first, value, scope(node.value), mask_of(scope, node))
        scope.builder.assign((best, first), kept, scope.comment(node))

    def finish(self, scope: Scope) -> None:
        (first, best), dimension = self.carries, _dimensions(scope, self.node)[0]
        value = ops.call(across(self.node, first.value, [dimension]).type, "kl.first_best", best, first, dimension)
        scope.define(self.node, scope.builder.let(name_of(scope, self.node), value))


class _OnlineSoftmax(Accumulator):
    """A score's running maximum, with all the sums of its exponentials, which are rescaled as that grows.

    Down columns each lane has its own maximum, since other warps may have the other lanes.
    """

    def __init__(self, scope: Scope, node: Reduce, sums: list[Reduce]) -> None:
        self.node, self._sums = node, [Accumulator(scope, each) for each in sums]
        self._by_lane = scope.launch.body is None and scope.launch.tiling.contiguous.isdisjoint(node.indices)
        shape = block_shape(scope, node.reach.union(node.indices if self._by_lane else ()))
        row_max = scope.builder.variable("row_max", start(node, shape))
        self.carries = [row_max, *(each.carries[0] for each in self._sums)]

    def update(self, scope: Scope) -> None:
        row_max, node, builder = self.carries[0], self.node, scope.builder
        score = ops.named("score", masked_body(scope, node), scope.comment(node))
        rescale, p = builder.declare("rescale", row_max.value.type), builder.declare("p", score.type)
        tile_max = score if self._by_lane else across(node, score, _dimensions(scope, node))
        step = ops.call(Type(), "kl.online_softmax", row_max, tile_max, score)
        builder.assign((row_max, rescale, p), step)
        for each in self._sums:
            (acc,), value = each.carries, each.node.value
            assert value is not None
            term = p if value is UNWEIGHTED else ops.where(mask_of(scope, node), p * scope(value), 0.0)
            builder.assign(acc, acc * rescale + term)

    def finish(self, scope: Scope) -> None:
        row_max: Value = self.carries[0].value
        if self._by_lane:
            lanes, row_max = (
                row_max,
                scope.builder.let("greatest", across(self.node, row_max, _dimensions(scope, self.node))),
            )
            rescale = scope.builder.let("rescale", ops.call(lanes.type, "kl.rescaling", lanes, row_max))
            for (acc,) in (each.carries for each in self._sums):
                scope.builder.assign(acc, acc * rescale)
        scope.define(self.node, row_max)
        for each in self._sums:
            each.finish(scope)


class _RowSoftmax(Accumulator):
    """One plain sum of exponentials along memory. In a long tile each thread has running maxima of its own."""

    def __init__(self, scope: Scope, node: Reduce) -> None:
        (index,), launch = node.indices, scope.launch
        self.node, self._rows = node, block_shape(scope, node.reach)[:-1]
        # `kl.add_exponentials` takes aligned runs of four, so the tile must be a multiple of four times the count.
        threads = launch.warps * gpu.warp_size
        has_vectors = divides(8, build.length(index)) | (launch.margin(index) > 0)
        has_runs = (launch.tiles[index] >= 32 * threads) & has_vectors
        count = constant("MAXIMA", where(has_runs, 2 * threads, 1))
        maxima = ops.full((*self._rows, count), -math.inf, F32)
        totals = ops.full((*self._rows, ops.choose(count.eq(1), scope.block(index), count)), 0, F32)
        self.carries = [scope.builder.variable("maxima", maxima), scope.builder.variable("totals", totals)]

    def update(self, scope: Scope) -> None:
        score = ops.named("score", masked_body(scope, maximum_of(self.node)), scope.comment(self.node))
        scope.builder.assign(self.carries, ops.call(Type(), "kl.add_exponentials", *self.carries, score))

    def finish(self, scope: Scope) -> None:
        both = ops.call(Type(), "kl.finish_exponentials", *self.carries)
        _define_both(scope, (maximum_of(self.node), self.node), both, Type(F32, (*self._rows, ONE)))


class _Deviations(Accumulator):
    """A value's count, its sum, and its squared deviations from its mean.

    Down columns each lane has its own, and a tile's columns share the divisions. Along rows, each row has.
    """

    def __init__(self, scope: Scope, node: Reduce) -> None:
        dimensions, reduced = scope.launch.tiling.dimensions, _dimensions(scope, node)
        is_row = all(dimensions.get(index, -1) < max(reduced) for index in node.reach)
        self.node, self._in_each_step, self._at_the_end = node, reduced * is_row, reduced * (not is_row)
        counted = node.predicate.reach.union(*(index.reach for index in node.indices)) - set(node.indices)
        lanes = () if is_row else node.indices
        spans = {"count": node.reach if is_row else counted, "total": node.reach, "squares": node.reach}
        shapes = {name: block_shape(scope, (*indices, *lanes)) for name, indices in spans.items()}
        self.carries = [scope.builder.variable(f"{name}_acc", start(node, each)) for name, each in shapes.items()]

    def update(self, scope: Scope) -> None:
        mask, x = mask_of(scope, self.node), scope(self.node.body)
        parts = self._merged(ops.cast(mask, F32), ops.where(mask, x, 0.0), lift(0.0), self._in_each_step)
        step = ops.call(Type(), "kl.add_deviations", *self.carries, *parts)
        scope.builder.assign(self.carries, step, scope.comment(self.node))

    def finish(self, scope: Scope) -> None:
        count, total, squares = (each.value for each in self.carries)
        for node, value in zip(state_of(self.node), self._merged(count, total, squares, self._at_the_end), strict=True):
            scope.define(node, scope.builder.let(name_of(scope, node), value))

    def _merged(self, count: Value, total: Value, squares: Value, dimensions: list[int]) -> tuple[Value, Value, Value]:
        """Across lanes. Within a step each has at most one point, whose mean takes no division."""
        if not dimensions:
            return count, total, squares
        counts, totals = count, total
        for dimension in dimensions:  # summed alone, a mask would take the layout of its sum, in every thread
            type = across(self.node, counts + totals, [dimension]).type
            both = ops.call(Type(), "kl.sum_both", counts, totals, dimension)
            counts, totals = ops.results(both, [("points", type), ("sums", type)])
        if len(dimensions) > 1:
            both = ops.call(Type(), "kl.both_at_once", counts, totals, count, total)
            counts, totals = ops.results(both, [("points", type), ("sums", type)])
        own = total if dimensions is self._in_each_step else operator("/", total, ops.maximum(count, 1))
        shift = ops.named("shift", own - operator("/", totals, ops.maximum(counts, 1)))
        return counts, totals, across(self.node, squares + count * shift * shift, dimensions)


def start_accumulators(scope: Scope, nodes: Collection[Reduce]) -> dict[Reduce, Accumulator]:
    """The accumulators of the reducers that one loop starts and finishes. Those with one body may share one."""
    found: dict[Reduce, Accumulator] = {}
    softmaxes: dict[Reduce, list[Reduce]] = {}
    for node in (each for each in nodes if each.kind == "sum_of_exp"):
        softmaxes.setdefault(maximum_of(node), []).append(node)
    for row_max, sums in softmaxes.items():
        is_plain = [each.value for each in sums] == [UNWEIGHTED] and _runs_along_memory(scope, row_max)
        shared = _RowSoftmax(scope, sums[0]) if is_plain else _OnlineSoftmax(scope, row_max, sums)
        found |= dict.fromkeys((row_max, *sums), shared)
    for node in (each for each in nodes if each.kind == "deviations"):
        found |= dict.fromkeys(state_of(node), _Deviations(scope, node))
    for node in (each for each in nodes if each not in found):
        found[node] = (_FirstAtMax if node.kind == "first_at_max" else Accumulator)(scope, node)
    return found


def _runs_along_memory(scope: Scope, node: Reduce) -> bool:
    """Whether it is over one index, in the last dimension, whose range starts at 0 and is known on the host."""
    tiling, (index, *others) = scope.launch.tiling, node.indices
    is_last = not others and index in tiling.contiguous and tiling.dimensions[index] == tiling.rank - 1
    return is_last and index.lo is expr.ZERO and index.hi.is_static
