"""Plans a kernel that has dq, dk and dv of attention: as two streams in turn, or as one that adds to dq atomically."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from kdsl.analysis.attention_gradients import AttentionGradients
from kdsl.analysis.contraction import streams_in
from kdsl.diagnostics import Diagnostic
from kdsl.schedules.estimate import with_estimate
from kdsl.schedules.plan import Launch, Missed, Variant
from kdsl.schedules.plans.alignment import with_aligned_operands
from kdsl.schedules.plans.backward_operands import StoredOperands
from kdsl.schedules.plans.chain import after, free_numbers, numbered
from kdsl.schedules.plans.streams import is_attention
from kdsl.schedules.selection import offer_for, stage_variants, when_served
from kdsl.schedules.stream.backward import backward_variant
from kdsl.schedules.stream.backward_body import place_of_sum
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, TRUE, Load, reducers_in
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.transforms.normalise import for_one_stage, for_the_kernel, without_fast_sums
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_like, with_aligned_rows
from kdsl.transforms.writes import Cleared, for_both, when_to_clear

# The variants, when each output is to be cleared, and the warnings.
Planned = tuple[list[Variant], Cleared, list[Diagnostic]]
_Planner = Callable[[Equations], Planned]

_MOST_STREAMED = 256  # features, above which GEMMs on stored scores may beat two streams


class BackwardPlanner:
    """One side has the equations that loop over keys, as dq does, and the other those that loop over queries."""

    def __init__(self, equations: Equations, gradients: AttentionGradients, rewriter: Rewriter) -> None:
        self._equations, self._gradients, self._rewriter = equations, gradients, rewriter
        self._normalised = functools.cache(lambda equations: for_the_kernel(equations, rewriter))
        with_dk = tuple(filter(self._loops_over_queries, equations))
        self._sides = tuple(each for each in equations if each not in with_dk), with_dk

    def _loops_over_queries(self, equation: Equation) -> bool:
        return any(each.indices == self._gradients.dk.total.indices for each in reducers_in(equation.value))

    @property
    def can_plan(self) -> bool:
        """A side would store zeros in the rest of an output that it seems to have to itself, unless it has a slice."""
        first, second = ({each.target for each in side} for side in self._sides)
        shared = (each for side in self._sides for each in self._normalised(side) if each.target in first & second)
        return not any(set(each.subscripts) <= set(each.indices) for each in shared)

    def plan(self, plan_fully: _Planner, plan_streams: _Planner) -> Planned:
        """With no mask the scores may be stored, as an MLP's hidden layer is. Both sides then read the one copy."""
        may_store = not any(map(is_attention, streams_in(self._normalised(self._sides[0]))))
        variants, warnings = self._in_turn(plan_streams if may_store else plan_fully)
        both = tuple(each for side in self._sides for each in self._as_a_stream(side))
        cleared = {each.target.name: when_to_clear(each.target, both, self._rewriter) for each in both}
        fused = list(self._fused())
        if may_store:
            stored, also_cleared, stored_warnings = plan_fully(self._normalised(self._equations))
            warnings = warnings if variants else stored_warnings
            variants += self._beside(stored, variants + fused)
            cleared = for_both(cleared, also_cleared)
        return variants + fused, cleared, warnings

    def _in_turn(self, planner: _Planner) -> tuple[list[Variant], list[Diagnostic]]:
        offered, warnings = list[list[Variant]](), list[Diagnostic]()
        for side in self._sides:
            variants, _, own_warnings = planner(self._normalised(side))
            offered.append([each for each in variants if each.slabs is ONE])  # slabs would repeat the other side too
            warnings += own_warnings
        with_dq, with_dk = offered
        if not with_dq or not with_dk:
            return [], []
        first = numbered(with_dq, next(free_numbers(with_dk)), self._gradients.dq.equation.target.name)
        return [after(first, each) for each in with_dk], warnings

    def _beside(self, stored: list[Variant], streams: list[Variant]) -> list[Variant]:
        """Each variant that is weighed delays a first call, so those that store scores are only where they may win."""
        is_weighed = ~when_served(streams) | (self._gradients.dq.feature.hi > _MOST_STREAMED)
        names = {each.name: f"{each.name}_stored" for each in streams}
        return [replace(e, name=names.get(e.name, e.name), preferred=is_weighed & e.preferred) for e in stored]

    def _fused(self) -> Iterator[Variant]:
        """Earlier stages store computed operands, and a later one scales and rounds dq.

        Other sums over the scores, as for a learned slope, are later stages too.
        """
        gradients, rewriter = self._gradients, self._rewriter
        three = dq, dk, _ = gradients.dq.equation, gradients.dk.equation, gradients.dv.equation
        try:
            operands = StoredOperands(gradients, rewriter)
            dq_sum = self._dq_sum(operands.query)
            with_dq, with_dk = (self._as_a_stream(operands.loading(side)) for side in self._sides)
            variant = backward_variant(
                with_dq, with_dk, operands.query.tensor, dq_sum.tensor, operands.scratch, rewriter
            )
        except Missed:
            return
        assumes = dq.target.condition & dk.target.condition & gradients.assumes & operands.assumes
        variant = replace(variant, applies=assumes & variant.applies)
        variant = with_estimate(with_aligned_operands(variant, dq.span, rewriter))
        for store in operands.stores:
            variant = after(self._stage((store,), variant), variant)
        rounding = rewriter.replace((dq,), {gradients.dq.total: dq_sum})
        others = (tuple(each for each in side if each not in three) for side in self._sides)
        yield functools.reduce(self._with_later_stage, (rounding, *filter(None, others)), variant)

    def _dq_sum(self, query: Load) -> Load:
        """Each element of dq is added up at its query's place, in scratch that has just the queries of a packed qkv."""
        dq, rewriter = self._gradients.dq.equation, self._rewriter
        tensor = scratch_like(query.tensor, rewriter.reserve(f"{dq.target.name}_sum"), Element.fixed("f32"))
        shape = tuple(ONE if at.is_static else size for at, size in zip(query.subscripts, tensor.shape, strict=True))
        place = place_of_sum(query, with_aligned_rows(replace(tensor, shape=shape, condition=TRUE), 1))
        adding = replace(dq, target=place.tensor, subscripts=place.subscripts)
        if not determined_indices(adding, rewriter.prover).issuperset(dq.indices):
            raise Missed(query, "several elements of dq have one query")
        return place

    def _as_a_stream(self, equations: Equations) -> Equations:
        return without_fast_sums(for_one_stage(self._normalised(equations), self._rewriter), self._rewriter)

    def _stage(self, equations: Equations, beside: Variant) -> Variant:
        choices = stage_variants(offer_for(self._normalised(equations), self._rewriter), self._rewriter)
        return numbered(choices, next(free_numbers([beside])), equations[0].target.name)

    def _with_later_stage(self, variant: Variant, equations: Equations) -> Variant:
        """The stage runs after the variant's own launches, but for those that may redo its results."""
        stage = self._stage(equations, variant)
        launches = sorted((*variant.launches, *stage.launches), key=_is_own_redo)
        return replace(after(stage, variant), launches=tuple(launches))


def _is_own_redo(launch: Launch) -> bool:
    return launch.owner is None and launch.fusion.purpose == "redo"
