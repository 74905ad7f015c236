"""What the cost model expects of a kernel's workloads, and the warning for one that is far from its roofline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kdsl.cost.model import Limit, coefficients_in
from kdsl.cost.roofline import Roofline, roofline_of
from kdsl.diagnostics import Diagnostic, Span, warning
from kdsl.package.description import describe_variant
from kdsl.package.printing import Call
from kdsl.package.workloads import known_values
from kdsl.runtime import configs, description, formula
from kdsl.runtime.configs import Config
from kdsl.runtime.targets import TARGETS
from kdsl.schedules.estimate import when_it_runs, with_shared_terms
from kdsl.schedules.plan import Launch, Plan, Variant
from kdsl.semantics import Case
from kdsl.semantics.expr import walk
from kdsl.semantics.formula import Formula, text
from kdsl.transforms.selection import selections_in

_TARGET = TARGETS["sm90"]  # a build does not look for a GPU, so that it gives the same warnings everywhere
MOST_WORKLOADS = 32  # of a kernel, that a build checks or `kdsl explain` shows
_FAR = 4  # times the roofline
_FOR_A_SELECTION = 3  # times the whole limit
_NEGLIGIBLE = 25.0  # microseconds over the roofline, which a few launches' fixed costs can come to


@dataclass(frozen=True)
class WorkloadEstimate:
    """An untuned call on a workload's inputs."""

    plan: Plan
    case: Case
    config: Config
    described: description.Variant
    known: formula.Values

    @cached_property
    def microseconds(self) -> float:
        return configs.estimate(self.described, self.config, self.known)

    @cached_property
    def variant(self) -> Variant:
        return next(each for each in self.plan.variants if each.name == self.described.name)

    @cached_property
    def roofline(self) -> Roofline:
        return roofline_of(self.plan.kernel, self.case, self.known)

    @property
    def share(self) -> float:
        """Of the roofline's speed."""
        return min(self.roofline.microseconds / self.microseconds, 1) if self.microseconds else 1

    @property
    def is_far(self) -> bool:
        """No method of selection comes near the roofline's one pass, so each row that is selected from adds leeway."""
        rows = {(each.index, each.body) for each in selections_in(self.plan.kernel.equations)}
        share = self.microseconds / (1 + _FOR_A_SELECTION * len(rows))
        return share > _NEGLIGIBLE and share > _FAR * self.roofline.microseconds + _NEGLIGIBLE

    @cached_property
    def bottleneck(self) -> tuple[str, Span]:
        """The cause of the greatest limit of any launch, and the line that it comes from."""
        limits = [(each, limit) for each in self.variant.launches if each.estimate for limit in each.estimate.limits]
        launch, limit = max(limits, key=lambda pair: self._evaluate(when_it_runs(pair[0], pair[1].microseconds)))
        return limit.cause, self._span(launch, limit)

    def _evaluate(self, microseconds: Formula) -> float:
        root, terms = with_shared_terms(microseconds, "limit")
        values = configs.with_knobs(self.described, self.config, self.known)
        for term, value in (coefficients_in([microseconds]) | terms).items():
            try:
                values[text(term)] = formula.evaluate(text(value), values)
            except (ArithmeticError, ValueError, KeyError):  # it is in a branch that this call does not take
                continue
        return float(formula.evaluate(text(root), values))

    def _span(self, launch: Launch, limit: Limit) -> Span:
        origins = self.plan.origins
        written = [node for node in walk(limit.node) if node in origins] if limit.node is not None else []
        longest = max(launch.fusion.equations, key=lambda each: len(list(walk(each.value))))
        return origins[written[-1]].span if written else longest.span


def estimate_workloads(plan: Plan, cases: tuple[Case, ...], gpu: Mapping[str, float]) -> Iterator[WorkloadEstimate]:
    """Those for which some configuration is legal. `gpu` has the card's `gpu.*` and `rate.*` values."""
    described = (describe_variant(each, [], []) for each in (plan.variants if cases else ()))
    variants = tuple(_built(each.including(digest="", launches=())) for each in described)
    for case in cases:
        known = known_values(plan.kernel, case) | dict(gpu)
        if (config := configs.default_config(variants, known)) and (variant := configs.variant_of(config, variants)):
            yield WorkloadEstimate(plan, case, config, variant, known)


def warnings_of(plan: Plan) -> tuple[Diagnostic, ...]:
    """The planner's own, which already say why a kernel is slow, or else one for its slowest workload."""
    return plan.warnings or tuple(_slow_workload(plan))


def _slow_workload(plan: Plan) -> Iterator[Diagnostic]:
    far = [each for each in estimate_workloads(plan, plan.kernel.cases[:MOST_WORKLOADS], _TARGET.values) if each.is_far]
    if (worst := min(far, key=lambda each: each.share, default=None)) is not None:
        (cause, span), least = worst.bottleneck, worst.roofline
        yield warning(
            f"'{plan.kernel.name}' is slow on {worst.case.label}: {cause}",
            span,
            f"its best plan takes an estimated {worst.microseconds:.0f} µs on an {_TARGET.card}, "
            f"and its {least.resource} alone would take {least.microseconds:.1f}",
        )


def _built(value: Any) -> Any:
    """What importing the printed call would give."""
    if isinstance(value, Call):
        kind = getattr(description, value.function.removeprefix("runtime."))
        return kind(*map(_built, value.args), **{key: _built(each) for key, each in value.keywords.items()})
    return tuple(map(_built, value)) if isinstance(value, list) else value
