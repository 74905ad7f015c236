"""Plans a kernel that has dq, dk and dv of attention: as two streams in turn, or as one that adds to dq atomically."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from kdsl.analysis.attention_gradients import AttentionGradients
from kdsl.diagnostics import Diagnostic
from kdsl.schedules.estimate import with_estimate
from kdsl.schedules.plan import Launch, Missed, Variant
from kdsl.schedules.plans.alignment import with_aligned_operands
from kdsl.schedules.plans.chain import after, free_numbers, numbered
from kdsl.schedules.selection import offer_for, stage_variants
from kdsl.schedules.stream.backward import backward_variant
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ONE, TRUE, Load, reducers_in
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation
from kdsl.transforms.normalise import for_one_stage, for_the_kernel, without_fast_sums
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_like, with_aligned_rows

# The variants, when each output is to be cleared, and the warnings.
Planned = tuple[list[Variant], dict[str, Formula | None], list[Diagnostic]]


class BackwardPlanner:
    """One side has the equations that loop over keys, as dq does, and the other those that loop over queries."""

    def __init__(self, equations: Equations, gradients: AttentionGradients, rewriter: Rewriter) -> None:
        self._gradients, self._rewriter = gradients, rewriter
        self._normalised = functools.cache(lambda equations: for_the_kernel(equations, rewriter))
        with_dk = tuple(filter(self._loops_over_queries, equations))
        self._sides = tuple(each for each in equations if each not in with_dk), with_dk

    def _loops_over_queries(self, equation: Equation) -> bool:
        return any(each.indices == self._gradients.dk.total.indices for each in reducers_in(equation.value))

    def plan(self, plan_side: Callable[[Equations], Planned]) -> Planned:
        offered, cleared, warnings = list[list[Variant]](), dict[str, Formula | None](), list[Diagnostic]()
        for side in self._sides:
            variants, when_cleared, own_warnings = plan_side(self._normalised(side))
            offered.append([each for each in variants if each.slabs is ONE])  # slabs would repeat the other side too
            cleared |= {each.target.name: when_cleared[each.target.name] for each in side}
            warnings += own_warnings
        with_dq, with_dk = offered
        first = numbered(with_dq, next(free_numbers(with_dk)), self._gradients.dq.equation.target.name)
        return [*(after(first, each) for each in with_dk), *self._fused()], cleared, warnings

    def _fused(self) -> Iterator[Variant]:
        """A later stage scales and rounds dq. Other sums over the scores, as for a learned slope, are stages too."""
        gradients, rewriter = self._gradients, self._rewriter
        three = dq, dk, _ = gradients.dq.equation, gradients.dk.equation, gradients.dv.equation
        dq_sum = scratch_like(dq.target, rewriter.reserve(f"{dq.target.name}_sum"), Element.fixed("f32"))
        dq_sum = with_aligned_rows(replace(dq_sum, condition=TRUE), 1)
        with_dq, with_dk = (self._as_a_stream(tuple(each for each in side if each in three)) for side in self._sides)
        try:
            variant = backward_variant(with_dq, with_dk, gradients.dk.operand.tensor, dq_sum, rewriter)
        except Missed:
            return
        applies = dq.target.condition & dk.target.condition & gradients.assumes & variant.applies
        variant = with_estimate(with_aligned_operands(replace(variant, applies=applies), dq.span, rewriter))
        rounding = rewriter.replace((dq,), {gradients.dq.total: Load(dq_sum, dq.subscripts)})
        others = (tuple(each for each in side if each not in three) for side in self._sides)
        yield functools.reduce(self._with_stage, (rounding, *filter(None, others)), variant)

    def _as_a_stream(self, equations: Equations) -> Equations:
        return without_fast_sums(for_one_stage(self._normalised(equations), self._rewriter), self._rewriter)

    def _with_stage(self, variant: Variant, equations: Equations) -> Variant:
        """The stage runs after the variant's own launches, but for those that may redo its results."""
        choices = stage_variants(offer_for(self._normalised(equations), self._rewriter), self._rewriter)
        stage = numbered(choices, next(free_numbers([variant])), equations[0].target.name)
        launches = sorted((*variant.launches, *stage.launches), key=_is_own_redo)
        return replace(after(stage, variant), launches=tuple(launches))


def _is_own_redo(launch: Launch) -> bool:
    return launch.owner is None and launch.fusion.purpose == "redo"
