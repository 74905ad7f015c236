"""The variants that the schedules offer for one set of equations. The estimate picks among them for each call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.analysis.tiny_matmul import has_only_thin_matmuls, when_tiny
from kdsl.schedules import select
from kdsl.schedules.contract import contract_variants
from kdsl.schedules.contract.partition import matmul_results
from kdsl.schedules.estimate import with_estimate
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.variants import arrangements, fallback_arrangement
from kdsl.schedules.plan import Missed, Scratch, Variant
from kdsl.schedules.plans.alignment import with_aligned_operands
from kdsl.schedules.plans.streams import weights_and_values
from kdsl.schedules.stream import stream_variants
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Op, Reduce, walk
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.normalise import for_one_stage, without_fast_sums
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.selection import selections_in
from kdsl.transforms.unrolling import unrolled

# Each gives no variants for a kernel of another structure, and raises Missed for one that nearly fits.
SCHEDULES: dict[str, Callable[[Equations, Rewriter], list[Variant]]] = {
    "stream": lambda equations, rewriter: stream_variants(without_fast_sums(equations, rewriter), rewriter),
    "contract": contract_variants,
}


@dataclass(frozen=True, eq=False)
class Offer:
    equations: Equations  # as the general schedule takes them
    fast: tuple[Variant, ...]
    missed: Missed | None  # with no fast variants, why the first schedule that nearly had some could not
    slow_matmul: Reduce | None  # one that every fast variant keeps off the tensor cores

    @property
    def is_slow(self) -> bool:
        return self.missed is not None or self.slow_matmul is not None


def offer_for(equations: Equations, rewriter: Rewriter) -> Offer:
    equations = for_one_stage(equations, rewriter)
    fast: dict[str, Variant] = {}
    missed = select.missed_dots(equations)
    for schedule in SCHEDULES if when_tiny(equations) is not TRUE and not selections_in(equations) else ():
        try:
            for variant in _offered(schedule, equations, rewriter):
                name = f"{variant.name}_{schedule}" if variant.name in fast else variant.name
                variant = with_aligned_operands(replace(variant, name=name), equations[0].span, rewriter)
                fast[name] = _finished(variant, equations)
        except Missed as reason:
            missed = missed or reason
    slow = {name: _slow_matmul(variant, equations) for name, variant in fast.items()}
    slow_matmul = next(iter(slow.values()), None) if all(slow.values()) else None
    kept = [each for each in fast.values() if slow_matmul or not slow[each.name] or each.schedule != "stream"]
    # The first names the kernel's schedule. A stream with no values that one GEMM can take is a GEMM.
    if not any(weights_and_values(each)[1] for each in streams_in(equations)) and any(map(_is_one_gemm, kept)):
        kept.sort(key=lambda each: each.schedule == "stream")
    return Offer(without_fast_sums(equations, rewriter), tuple(kept), None if fast else missed, slow_matmul)


def general_variants(offer: Offer, rewriter: Rewriter, others: Iterable[Variant] | None = None) -> list[Variant]:
    """With no fast variants or only thin matmuls, all of the general schedule's. Or else one, for tiny matmuls.

    Given the `others` that a kernel has, that one also takes the calls that they leave.
    """
    if (not offer.fast and others is None) or has_only_thin_matmuls(offer.equations):
        equations = rewriter.apply(offer.equations, lambda node: unrolled(node, rewriter))
        general = select.variants(equations, rewriter) or map(make_variant, arrangements(equations, rewriter))
        return [_finished(each, equations) for each in general]
    applies = when_tiny(offer.equations) | (FALSE if others is None else ~when_served(others))
    if applies is FALSE:
        return []
    fallback = make_variant(fallback_arrangement(offer.equations, rewriter))
    return [_finished(replace(fallback, applies=applies), offer.equations)]


def stage_variants(offer: Offer, rewriter: Rewriter) -> tuple[Variant, ...]:
    """All that one stage of a plan may run as."""
    return (*offer.fast, *general_variants(offer, rewriter))


def when_served(variants: Iterable[Variant]) -> Formula:
    """By those that run on any GPU. A condition on a variant's own terms means nothing to another, and is left out."""
    portable = (each for each in variants if each.is_portable)
    return build.any_of(each.applies for each in portable if each.terms.keys().isdisjoint(walk(each.applies)))


def _finished(variant: Variant, equations: Equations) -> Variant:
    """With its estimate, and with scratch for the totals that a `+=` adds to."""
    totals = list(
        dict.fromkeys(each.target for each in equations if each.accumulates and each.target.role == "scratch")
    )
    scratch = (*(Scratch(each, zeroed=True) for each in totals), *variant.scratch)
    return with_estimate(replace(variant, scratch=scratch, terms={**scratch_facts(totals), **variant.terms}))


def _is_one_gemm(variant: Variant) -> bool:
    written = (equation.target for each in variant.launches if each.body for equation in each.fusion.equations)
    return variant.schedule == "contract" and all(each.role != "scratch" for each in written)


def _slow_matmul(variant: Variant, equations: Equations) -> Reduce | None:
    """One in a loop nest, or one outside a stream's loop, which its programs would add up term by term."""
    general = [reducer for launch in variant.launches if launch.body is None for reducer in launch.fusion.reducers]
    beside = matmul_results(equations) if variant.schedule == "stream" else []
    return next(filter(is_matmul, general + beside), None)


def _offered(schedule: str, equations: Equations, rewriter: Rewriter) -> list[Variant]:
    variants, positive = SCHEDULES[schedule](equations, rewriter), []
    # Blocks, groups and pages are taken to start at multiples of their size, and a negative divisor's do not.
    for node in walk(*expressions_of(equations)) if variants else ():
        if isinstance(node, Op) and node.op in ("//", "%") and node.is_integer and node.axes:
            divisor = node.args[1]
            if divisor.is_static and not rewriter.prover.nonnegative(divisor):
                if rewriter.prover.less(divisor, ZERO):
                    raise Missed(node, "it divides an index by a negative number")
                positive.append(divisor >= 0)
    return [replace(each, applies=build.all_of(positive) & each.applies, schedule=schedule) for each in variants]
