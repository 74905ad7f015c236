"""Attention's loop over keys, in plain Triton."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from kdsl.ir import ops
from kdsl.ir.values import BOOL, F32, FALSE, I32, ONE, TRUE, Type, Value, Variable
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.blocks import BlockTests
from kdsl.lowering.attention.byte_pairs import weighted_pairs
from kdsl.lowering.attention.keys import Interior
from kdsl.lowering.attention.operands import Operands, weighted_sum
from kdsl.lowering.attention.softmax import RowSums, any_negated, kept_weights
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.parameters import constant, flag
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import FeatureTile, Pass, PortableStream, Sum
from kdsl.schedules.stream.geometry import tiles_fit_blocks
from kdsl.schedules.stream.spans import BlockMask
from kdsl.semantics import expr
from kdsl.semantics.expr import walk
from kdsl.semantics.formula import config


@dataclass(frozen=True)
class KeyLoop:
    scope: Scope
    body: PortableStream
    work: Pass
    sums: list[RowSums]
    queries: dict[FeatureTile, Value]  # none if the features are too many to hold
    interior: Interior
    rows: tuple[Value, Value]
    steps: tuple[Value, Value]
    is_cold: bool  # it must add no registers
    masks_all: bool = False  # so that it can skip a tile, or keep values out of a dot
    is_exact: bool = False

    @property
    def carries(self) -> list[Variable]:
        return [variable for each in self.sums for variable in each.carries]

    @property
    def _options(self) -> dict[str, Any]:
        cold = {"num_stages": 1, "disable_licm": True}
        return cold if self.is_cold else {"num_stages": constant("STAGES", config.stages)}

    def exact(self) -> KeyLoop:
        """The same loop, but keeping NaN and infinity out of the dots."""
        return replace(self, is_cold=True, masks_all=True, is_exact=True)

    def start(self) -> None:
        for each in self.sums:
            each.start(self.scope)

    def run(self) -> None:
        with self.scope.builder.loop("step", *self.steps, carries=self.carries, **self._options) as step:
            self._step(step)

    def run_over_blocks(self, blocks: BlockMask) -> None:
        tests = BlockTests(self.scope, self.interior.keys, blocks, self.rows)
        with tests.visiting(*self.steps, self.carries, **self._options) as (step, is_partial):
            self._step(step, is_partial)

    def _step(self, number: Value, is_partial: Value = FALSE) -> None:
        scope, stream, builder = self.scope.inner(), self.body.stream, self.scope.builder
        start, end = self.interior.keys.tile_at(scope, number)
        builder.pin(start, end)
        for index in (stream.column, stream.key):
            rows.bind(scope, index, start, end)
        offset = ops.named(stream.offset.name, scope.lanes(stream.column).to(F32))
        scope.values |= {stream.end: end, stream.base: start, stream.offset: offset}
        scope.tile_origins[stream.column] = stream.column_origins
        mask = ops.named("mask", scope.mask([stream.row] * self.masks_all, [stream.mask]), scope.comment(stream.mask))
        is_edge = is_seen = TRUE
        if self.masks_all:
            builder.pin(mask)
            is_seen = TRUE if self.is_exact else ops.reduce("tl.max", ops.reduce("tl.max", mask.to(I32), 1), 0)
        else:
            is_edge = any_negated(self.sums, self.interior.is_edge(start, end, is_partial))
            mask = self._load_mask(scope, mask, is_edge) if stream.whole_tiles(stream.mask) else mask
        with builder.only_if(is_seen):
            operands = Operands(stream, {} if self.masks_all else self.body.tma_loads, start, end)
            scores = self._score(scope, operands, mask, is_edge)
            for sums, score in zip(self.sums, scores, strict=True):
                self._accumulate(scope, operands, sums, score, mask)

    def _load_mask(self, scope: Scope, mask: Value, is_edge: Value) -> Value:
        """A mask that is read from a tensor is loaded before the dots. A tile within one block needs just bounds."""
        stream, builder = self.body.stream, scope.builder
        fits = flag("FITS_BLOCKS", tiles_fit_blocks(stream, scope.launch.tiles[stream.row]))
        if is_edge is TRUE:
            builder.pin(mask)
        else:
            loaded = builder.variable("mask", ops.full(scope.shape((stream.row, stream.column)), True, BOOL))
            with builder.only_if(ops.both(ops.negated(fits), is_edge)):
                builder.assign(loaded, mask)
            mask = loaded.value
        return mask if fits is FALSE else ops.choose(fits, mask & scope.mask((), [stream.within_bounds]), mask)

    def _score(self, scope: Scope, operands: Operands, mask: Value, is_edge: Value) -> list[Variable]:
        builder, dots = scope.builder, self.work.dots
        # Loads of whole tiles go before the dots, or Triton gives the softmax their layout.
        builder.pin(*map(scope, self.body.stream.whole_tiles(*(each.rest for each in self.work.weights))))
        for dot in dots:
            if self.body.is_deep:
                scope.define(dot.node, operands.multiply_in_a_loop(scope, dot))
            else:
                scope.define(dot.node, operands.multiply(scope, dot, self.queries))
        scores = {each: each.score(scope) for each in self.sums}
        with builder.only_if(is_edge):
            for sums, score in scores.items():
                sums.mask(score, mask)
        if len(scores) > 1 or not self.masks_all:
            for sums, score in scores.items():
                source = next((dot.node for dot in dots if dot.node in walk(sums.weights.rest)), None)
                if source is not None and dtype_of(sums.weights.sums[0].node) is F32:
                    builder.assign(score, ops.apply("kl.depend_on", score, scope(source), operands.start))
        return list(scores.values())

    def _accumulate(self, scope: Scope, operands: Operands, sums: RowSums, score: Variable, mask: Value) -> None:
        builder, weights = scope.builder, sums.weights
        products = {each: operands.load_values(scope, each) for each in weights.sums if each.feature is not None}
        small = (each.value if each.feature is None else each.scale for each in weights.sums)
        builder.pin(*(scope(each) for each in small if each is not None))
        rescale = builder.declare("rescale", Type(F32, (scope.block(self.body.stream.row),)))
        all_weights = sums.update(scope, score, rescale)
        for each, values in products.items():
            self._add_values(scope, sums, each, kept_weights(scope, each, all_weights), values, rescale, mask)

    def _add_values(
        self, scope: Scope, sums: RowSums, total: Sum, p: Value, values: Value, rescale: Variable, mask: Value
    ) -> None:
        builder, weights = scope.builder, sums.weights
        acc, scale = sums.sums[total], ONE if total.scale is None else scope.tensor(total.scale)
        before = acc.value if sums.row_max is None else acc * ops.expand(rescale.value, 0)
        factor = sums.rounded(p) if scale is ONE else ops.named("p_scaled", ops.where(p.eq(0), 0.0, p * scale))
        finite = ops.named("finite", ops.apply("kl.finite_values", values)) if self.is_exact else values
        builder.when(
            flag("BY_PAIRS", expr.FALSE if self.is_cold else self.body.by_pairs.get(total, expr.FALSE)),
            lambda: builder.assign(acc, weighted_pairs(scope, self.body.stream, weights, total, factor, before)),
            lambda: builder.assign(acc, weighted_sum(weights, total, factor, finite, before)),
        )
        if self.is_exact:
            read = mask if total.read is None else mask & scope(total.read)
            others = ops.call(acc.value.type, "kl.add_nonfinite", sums.rounded(p) * scale, values, acc, read)
            builder.assign(acc, others)
