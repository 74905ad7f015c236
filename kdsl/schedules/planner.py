"""A checked kernel to a plan."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.attention_gradients import find_attention_gradients
from kdsl.analysis.contraction import streams_in
from kdsl.diagnostics import Diagnostic, warning
from kdsl.schedules.bounds.checks import find_faults
from kdsl.schedules.bounds.placement import BoundsChecks, checks_on_states
from kdsl.schedules.invariance import with_invariance
from kdsl.schedules.overrides import apply_tuning
from kdsl.schedules.plan import Plan, Variant
from kdsl.schedules.plans.backward import BackwardPlanner, Planned
from kdsl.schedules.plans.epilogue_selection import selecting_variants
from kdsl.schedules.plans.histograms import histogram_variants
from kdsl.schedules.plans.scatters import with_scatters_as_sums
from kdsl.schedules.plans.slabs import with_slabs
from kdsl.schedules.plans.stages import Staging, sorted_stagings, stagings
from kdsl.schedules.plans.tile_maxima import by_tile_maxima
from kdsl.schedules.plans.variants import sized_by_the_call, staged_variants, when_linear
from kdsl.schedules.scan.planning import plan_states, prefix_variants, without_unread_states
from kdsl.schedules.selection import Offer, general_variants, offer_for, when_served
from kdsl.semantics.expr import FALSE
from kdsl.semantics.kernel import Kernel
from kdsl.transforms import writes
from kdsl.transforms.normalise import for_the_kernel
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.selection import requirements_of


def plan_kernel(kernel: Kernel) -> Plan:
    rewriter = Rewriter(kernel)
    faults = find_faults(kernel, rewriter.prover)
    equations = without_unread_states((*kernel.equations, *checks_on_states(faults)))
    if any(each.target.role == "state" for each in equations):
        (variants, cleared), warnings = plan_states(kernel, equations, rewriter), list[Diagnostic]()
    elif (found := find_attention_gradients(equations)) and (
        planner := BackwardPlanner(equations, found, rewriter)
    ).can_plan:
        variants, cleared, warnings = planner.plan(
            lambda own: _plan_without_states(kernel, own, rewriter), lambda own: _plan_streams(kernel, own, rewriter)
        )
    else:
        variants, cleared, warnings = _plan_with_keys(kernel, equations, rewriter)
    variants, ignored = apply_tuning(variants, kernel.tuning)
    reduces = any(launch.fusion.reducers for variant in variants for launch in variant.launches)
    checks = BoundsChecks(kernel, faults, rewriter)
    return Plan(
        kernel,
        variants[0].schedule or ("reduce" if reduces else "map"),
        tuple(map(checks.placed_in, with_invariance(variants, kernel))),
        {name: condition for name, condition in cleared.items() if condition is not None},
        tuple(rewriter.magnitudes),
        rewriter.origins,
        rewriter.prover,
        (*warnings, *ignored),
        (*checks.requirements, *requirements_of(kernel)),
    )


def _plan_with_keys(kernel: Kernel, written: Equations, rewriter: Rewriter) -> Planned:
    """Adds the variants that count or sort by a loaded key."""
    equations = for_the_kernel(written, rewriter)
    variants, cleared, warnings = _plan_without_states(kernel, equations, rewriter)
    variants += histogram_variants(equations, rewriter)
    if (summed := with_scatters_as_sums(written, rewriter)) != written:
        equations = for_the_kernel(summed, rewriter)
        cleared = writes.for_both(cleared, _when_to_clear(kernel, equations, rewriter))
    return [*variants, *staged_variants(sorted_stagings(equations, rewriter), kernel, rewriter)], cleared, warnings


def _when_to_clear(kernel: Kernel, equations: Equations, rewriter: Rewriter) -> writes.Cleared:
    return {output.name: writes.when_to_clear(output, equations, rewriter) for output in kernel.outputs}


def _plan_without_states(kernel: Kernel, equations: Equations, rewriter: Rewriter) -> Planned:
    whole = offer_for(equations, rewriter)
    is_unserved = ~when_served(whole.fast) if whole.fast else FALSE
    plans = list(stagings(equations, rewriter, is_unserved))
    quick = [each for each in plans if not each.is_slow]
    is_slow = whole.is_slow and not quick
    variants = _variants(kernel, whole, plans if is_slow else quick, rewriter)
    variants = with_slabs(variants, quick, equations, is_unserved, kernel, rewriter)
    warnings = [*(_missed_tensor_cores(kernel, whole, rewriter) if is_slow else ()), *_copies(kernel, variants[0])]
    cleared = _when_to_clear(kernel, whole.equations, rewriter)
    variants += selecting_variants(equations, rewriter)
    variants += staged_variants(by_tile_maxima(equations, rewriter), kernel, rewriter)
    return [*prefix_variants(kernel, equations, rewriter), *variants], cleared, warnings


def _plan_streams(kernel: Kernel, equations: Equations, rewriter: Rewriter) -> Planned:
    """Only the variants that keep their scores in registers, of which there may be none."""
    whole = offer_for(equations, rewriter)
    quick = [each for each in stagings(equations, rewriter, stores_scores=False) if not each.is_slow]
    variants = [*(() if whole.is_slow else whole.fast), *staged_variants(quick, kernel, rewriter)]
    return [each for each in variants if each.schedule == "stream"], {}, []


def _variants(kernel: Kernel, whole: Offer, plans: list[Staging], rewriter: Rewriter) -> list[Variant]:
    """The fused ones first, unless only a staged plan has every matmul on the tensor cores."""
    fused, staged = list(_sparing_scratch(whole, kernel)), list(staged_variants(plans, kernel, rewriter))
    needs_stages = whole.is_slow and not all(each.is_slow for each in plans)
    if not fused and not needs_stages:
        return general_variants(whole, rewriter) + staged
    variants = staged + fused if needs_stages else fused + staged
    return variants + general_variants(whole, rewriter, variants)


def _sparing_scratch(whole: Offer, kernel: Kernel) -> Iterator[Variant]:
    """A GEMM may keep in scratch the scores that a stream would not, so it is a default only while they are small."""
    for variant in whole.fast:
        tensors = (each.tensor for each in variant.scratch if streams_in(whole.equations))
        yield replace(variant, preferred=variant.preferred & when_linear(filter(sized_by_the_call, tensors), kernel))


def _missed_tensor_cores(kernel: Kernel, whole: Offer, rewriter: Rewriter) -> Iterator[Diagnostic]:
    if whole.missed is not None:
        message = f"'{kernel.name}' runs on the general schedule, which is slow for a matrix product"
        yield warning(message, (rewriter.origins.get(whole.missed.node) or kernel).span, whole.missed.reason)
    elif whole.slow_matmul is not None:
        origin, hint = rewriter.origins.get(whole.slow_matmul), "work it out in a kernel of its own"
        yield warning(f"a product in '{kernel.name}' misses the tensor cores", (origin or kernel).span, hint)


def _copies(kernel: Kernel, first: Variant) -> Iterator[Diagnostic]:
    if first.name == "snapshot":
        message = f"'{kernel.name}' copies its inout on every call, since its slices cannot be held in registers"
        written = next(each for each in kernel.equations if each.target.role == "inout")
        yield warning(message, written.span, "write to an output instead")
