"""A consumer's online softmax, whose shift lags behind the maximum. Its device helpers say how."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kdsl.ir import ops
from kdsl.ir.values import BOOL, F32, Type, Value, Variable, lift, symbol
from kdsl.lowering.attention.softmax import RowSums, as_rows
from kdsl.lowering.parameters import constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.stream.factors import by_reciprocal
from kdsl.semantics import build, expr
from kdsl.semantics.formula import config, equal

UNDER = constant("UNDER", equal(config.weights, "under"))
_PARTIAL_LAYOUT = symbol("hopper.PARTIAL_LAYOUT")

Rescale = Callable[[Value], None]  # multiplies each row of the accumulators by its factor


def by_rows(layout: Value) -> Value:
    """The layout of a vector with one number for each row."""
    return ops.constexpr("gl.SliceLayout", 1, layout)


def scaled_rows(tile: Variable, factors: Value) -> Value:
    return ops.call(tile.value.type, "hopper.scaled_rows", tile, factors)


class LazySoftmax(RowSums):
    """`row_max` holds the shift. A call that `speculates` never finds the maximum, and so must not need it."""

    def __init__(self, scope: Scope, stream: Stream, layout: Value, dtype: Value, speculates: Value) -> None:
        super().__init__(scope, stream, stream.weights[0])
        assert self.row_max is not None
        self.speculates, self._layout, self._shift = speculates, layout, self.row_max
        self._headroom = ops.named("HEADROOM", ops.constexpr("hopper.headroom", dtype))
        (self._total,) = (each for each in self.sums if each.feature is None)
        self._row_sum = self.sums[self._total]
        self._partial = Type(F32, (scope.block(stream.row), lift(8)), _PARTIAL_LAYOUT)
        self._top = scope.builder.declare("top", self._partial)

    @property
    def carries(self) -> list[Variable]:
        return [*super().carries, self._top]

    def begin(self, score: Variable) -> Value:
        """The weights of a tile's first step."""
        self._builder.assign(self._top, self._partial_max(score))
        self._builder.assign(self._shift, self._maximum(self._layout))
        p = self._weights(score)
        self._builder.assign(self._row_sum, self._partial_sum(p))
        return p

    @contextmanager
    def checking_first(self, score: Variable, rescale: Rescale) -> Iterator[Value]:
        """Gives a step's weights. The block must wait for the accumulators, which are rescaled after it."""
        builder, top = self._builder, self._top
        builder.assign(top, ops.apply("kl.maximum", top, self._partial_max(score)))
        excess = ops.call(self._partial, "hopper.excess_of_scores", top, self._shift, self._rate, self._headroom)
        excess = builder.let("excess", excess)
        has_excess = self._any(excess)
        factors = builder.variable("rescale", ops.full(self._shift.value.shape, 1.0, F32, by_rows(self._layout)))
        with builder.only_if(has_excess):
            builder.assign(factors, self._raise_shift(top.value, excess))
        p = self._weights(score)
        builder.assign(self._row_sum, self._row_sum + self._partial_sum(p))
        yield p
        with builder.only_if(has_excess):
            rescale(factors.value)

    def speculate(
        self, score: Variable, wait: Callable[[], None], keep: Callable[[Value], None], rescale: Rescale
    ) -> None:
        """Tries the shift as it is, and does the step again if the weights come out too large.

        The scores stay in registers for that, so before the `wait` there is room for only half of the weights.
        """
        builder = self._builder
        half = Type(F32, (score.value.shape[0], score.value.shape[1] // 2))
        left, right = (ops.call(half, "hopper.half_of_weights", score, self._shift, self._rate, at) for at in (0, 1))
        with builder.only_if(ops.negated(UNDER)):
            wait()
        left = builder.define("p_left", left)
        with builder.only_if(UNDER):
            builder.call("hopper.compute_here", left, ops.PROGRAM)
            wait()
        both = ops.call(score.value.type, "hopper.side_by_side", left, right)
        p = builder.define("p", ops.call(both.type, "gl.convert_layout", both, self._layout))
        own = builder.variable("step_sum", self._partial_sum(p))
        keep(p)
        excess = ops.call(self._partial, "hopper.excess_of_weights", own, self._shift, self._headroom)
        excess = builder.let("excess", excess)
        with builder.only_if(self._any(excess)):
            rescale(self._raise_shift(self._partial_max(score), excess))
            builder.assign(own, self._partial_sum(p := self._weights(score)))
            keep(p)
        builder.assign(self._row_sum, self._row_sum + own)

    def _raise_shift(self, top: Value, excess: Value) -> Value:
        """Rescales the row's sum, and returns the factors for the accumulators."""
        builder, shift = self._builder, self._shift
        raised = builder.define("raised", ops.call(shift.value.type, "hopper.raised_shift", shift, top, excess))
        factors = builder.define("factors", self._rescale_between(shift.value, raised))
        builder.assign(self._row_sum, scaled_rows(self._row_sum, factors))
        builder.assign(shift, raised)
        return factors

    def _any(self, excess: Value) -> Value:
        return self._builder.define("has_excess", ops.effect("hopper.any_excess", excess, type=Type(BOOL)))

    def _weights(self, score: Variable) -> Value:
        p = ops.call(score.value.type, "kl.softmax_weights", score, self._shift, self._rate)
        return self._builder.define("p", p)

    def _partial_max(self, score: Variable) -> Value:
        return ops.call(self._partial, "hopper.partial_max", score)

    def _partial_sum(self, p: Value) -> Value:
        return ops.call(self._partial, "hopper.partial_sum", p)

    def _maximum(self, layout: Value) -> Value:
        return ops.call(Type(F32, self._partial.shape[:1]), "hopper.row_maximum", self._top, layout)

    def _rescale_between(self, old: Value, new: Value) -> Value:
        return ops.call(new.type, "kl.softmax_rescale", old, new, self._rate)

    def finish(self) -> Value:
        """Adds up the threads' partial sums. Returns each row's, which is NaN if one of its scores is."""
        self._builder.assign(self._row_sum, ops.reduce("tl.sum", self._row_sum.value, 1))
        return self._row_sum.value

    def define_results(self, scope: Scope, layout: Value | None = None) -> None:
        """The sums are brought from the shift to the maximum, where that is known. Their ratio does not need it."""
        assert layout is not None
        (product,), total = self._stream.products, self._total.node
        acc, shift = self.sums[product], as_rows(self._shift.value, layout)
        row_sum = ops.hinted("row_sum_column", ops.expand(as_rows(self._row_sum.value, layout), 0))
        attended = build.select(build.op("==", total, expr.ZERO), expr.ZERO, by_reciprocal(product.node / total))
        scope.define(attended, ops.call(acc.value.type, "hopper.normalised", acc, self._row_sum))
        row_max = ops.hinted("row_max", ops.choose(self.speculates, shift, self._maximum(layout)))
        factors = ops.choose(self.speculates, 1.0, ops.expand(self._rescale_between(shift, row_max), 0))
        self.define_maximum(scope, ops.expand(row_max, 0))
        scope.define(total, row_sum * ops.hinted("to_max", factors))
        scope.define(product.node, acc * ops.hinted("to_max", factors))
