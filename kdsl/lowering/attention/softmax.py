"""A tile of scores, and the sums that take it in: an online softmax, or plain sums of weights."""

import functools
import math
import operator
from collections.abc import Iterable

from kdsl.analysis.contraction import UNSCALED
from kdsl.analysis.operands import without_tf32
from kdsl.ir import ops
from kdsl.ir.values import BOOL, F32, FALSE, TRUE, Type, Value, Variable, lift, symbol
from kdsl.lowering import reducers
from kdsl.lowering.casts import dtype_of, narrowed
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Stream, Sum, Weights
from kdsl.semantics import expr
from kdsl.semantics.expr import Cast, walk


class RowSums:
    """The accumulators of one `Weights`. Each step calls `score`, perhaps `mask`, and `update` before its dots."""

    def __init__(self, scope: Scope, stream: Stream, weights: Weights) -> None:
        self.weights, self._stream, self._builder = weights, stream, scope.builder
        self.sign: Value | None = None  # of the scale, if there is one
        self._rate: Value = symbol("kl.LOG2_E", F32)
        if weights.scale is not UNSCALED:
            split = ops.call(Type(), "kl.sign_and_rate", ops.hinted("softmax_scale", scope.tensor(weights.scale)))
            self.sign, self._rate = ops.results(split, [("sign", Type(F32)), ("rate", Type(F32))])
            scope.builder.pin(self._rate)
        rest = weights.rest
        if weights.row_max is None and all(each.feature for each in weights.sums):
            rest = without_tf32(rest)
        # Weights are rounded after they are masked, so that they reach a dot in the narrow type.
        self._cast = rest if isinstance(rest, Cast) and rest.value.types == expr.F32 and not weights.row_max else None
        self._unrounded = rest if self._cast is None else self._cast.value
        self.row_max = None if weights.row_max is None else scope.builder.declare("row_max", Type())
        names = {each: "acc" if each.feature else f"row_{each.node.kind.partition('_')[0]}" for each in weights.sums}
        self.sums = {each: scope.builder.declare(name, Type()) for each, name in names.items()}

    @property
    def carries(self) -> list[Variable]:
        return [*filter(None, [self.row_max]), *self.sums.values()]

    @property
    def statistics(self) -> list[Variable]:
        """Those with one number for each row."""
        return [*filter(None, [self.row_max]), *(acc for each, acc in self.sums.items() if each.feature is None)]

    @property
    def is_negated(self) -> Value:
        return FALSE if self.sign is None else self.sign.ne(1.0)

    def start(
        self, scope: Scope, row_layout: Value | None = None, layout: Value | None = None, width: Value | None = None
    ) -> None:
        rows = scope.block(self._stream.row)
        if self.row_max is not None:
            self._builder.assign(self.row_max, ops.full((rows,), -math.inf, F32, row_layout))
        for each, acc in self.sums.items():
            shape = (rows, width or scope.block(each.feature)) if each.feature else (rows,)
            self._builder.assign(acc, reducers.start(each.node, shape, layout if each.feature else row_layout))

    def score(self, scope: Scope) -> Variable:
        node, stream = self._unrounded, self._stream
        value = scope.tensor(node) if node.types == expr.F32 else ops.cast(scope(node), dtype_of(node))
        if not any(dot.node in walk(node) for dot in stream.dots):
            value = scope.spanning(value, (stream.row, stream.column))
        return self._builder.variable("score" if self.row_max else "weight", value, scope.comment(node))

    def mask(self, score: Variable, mask: Value) -> None:
        if self.sign is not None and self.row_max is not None:
            with self._builder.only_if(self.is_negated):
                self._builder.assign(score, score * self.sign)
        unseen = -math.inf if self.row_max else reducers.identity(self.weights.sums[0].node)
        self._builder.assign(score, ops.where(mask, score, unseen))

    def rounded(self, weights: Value) -> Value:
        return weights if self._cast is None else narrowed(weights, self._cast.value, self._cast.element)

    def update(self, scope: Scope, score: Variable, rescale: Variable) -> Value:
        """Takes a masked tile into every sum that has no features. Returns the weights for the others."""
        p = tile = lift(score)
        if self.row_max is not None:
            targets = self.row_max, rescale, self._builder.declare("p", tile.type)
            self._builder.assign(targets, ops.call(Type(), "kl.online_softmax_rows", self.row_max, score, self._rate))
            p = tile = targets[2].value
        elif self._cast is not None:
            tile = self.rounded(p).to(dtype_of(self.weights.sums[0].node))
        for each in (each for each in self.sums if each.feature is None):
            acc, value = self.sums[each], each.value
            terms = tile if value is None else ops.where(tile.eq(0), 0.0, tile * scope.local(value, "value"))
            before, own = acc * (rescale if self.row_max else 1), reducers.across(each.node, terms, [1], keep=False)
            self._builder.assign(acc, reducers.merge(each.node, before, own))
        return p

    def define_results(self, scope: Scope, layout: Value | None = None) -> None:
        """A result with one number for each row is laid down a tile, which in Gluon has this layout."""

        def down(variable: Variable) -> Value:
            return ops.expand(variable.value if layout is None else as_rows(variable.value, layout), 0)

        if self.row_max is not None:
            self.define_maximum(scope, down(self.row_max))
        for each, acc in self.sums.items():
            scope.define(each.node, acc if each.feature else ops.hinted(f"{acc.name}_column", down(acc)))

    def define_maximum(self, scope: Scope, column: Value) -> None:
        """From that of the scores before their scale."""
        assert self.weights.row_max is not None
        scale = None if self.sign is None else ops.hinted("softmax_scale", scope.tensor(self.weights.scale))
        row_max = column * (1 if scale is None else ops.apply("kl.size_of_scale", scale))
        scope.define(self.weights.row_max, ops.hinted("max_score", row_max))


def kept_weights(scope: Scope, total: Sum, weights: Value) -> Value:
    """Those that dropout leaves. The row's sum has taken all of them."""
    if total.kept is None:
        return weights
    return ops.named("p_kept", ops.where(scope.local(total.kept, "kept"), weights, 0.0))


def any_negated(sums: Iterable[RowSums], is_edge: Value) -> Value:
    """A scale that is not positive takes the masked path too, which applies its sign."""
    return is_edge if is_edge is TRUE else functools.reduce(operator.or_, (each.is_negated for each in sums), is_edge)


def rows_with_nan(sums: Iterable[RowSums]) -> Value:
    """The rows in which a dot's sum has a NaN that a masked value may have left."""
    found: Value = FALSE
    for state in sums:
        for acc in (acc for each, acc in state.sums.items() if each.feature):
            found |= ops.call(Type(BOOL, acc.value.shape[:1]), "kl.rows_with_nan", acc, *filter(None, [state.row_max]))
    return found


def as_rows(vector: Value, layout: Value) -> Value:
    return ops.call(Type(vector.type.dtype, vector.shape), "hopper.as_rows", vector, layout)
