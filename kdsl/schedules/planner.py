"""A checked kernel to a plan."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.diagnostics import Diagnostic, warning
from kdsl.schedules.bounds.placement import BoundsChecks
from kdsl.schedules.estimate import with_estimate
from kdsl.schedules.invariance import with_invariance
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.l2_resident import with_rows_in_l2
from kdsl.schedules.nest.variants import arrangements
from kdsl.schedules.overrides import apply_tuning
from kdsl.schedules.plan import Missed, Plan, Scratch, Variant
from kdsl.schedules.selection import fast_variants, slow_product, with_fallback
from kdsl.semantics.kernel import Kernel
from kdsl.transforms import writes
from kdsl.transforms.normalise import equation_stages, without_fast_sums
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.unrolling import unrolled


def plan_kernel(kernel: Kernel) -> Plan:
    rewriter = Rewriter(kernel)
    *_, (_, equations) = equation_stages(kernel.equations, rewriter)
    # So far, the only scratch is for the totals of `+=`.
    totals = dict.fromkeys(each.target for each in equations if each.target.role == "scratch")
    fast, missed = fast_variants(equations, rewriter)
    equations = without_fast_sums(equations, rewriter)
    if fast:
        variants = with_fallback(fast, equations, rewriter)
    else:
        equations = rewriter.apply(equations, lambda node: unrolled(node, rewriter))
        variants = [make_variant(each) for each in arrangements(equations, rewriter)]
    variants = [replace(each, scratch=(*(Scratch(t, zeroed=True) for t in totals), *each.scratch)) for each in variants]
    warnings = list(_missed_fast_paths(kernel, variants, missed, rewriter))
    variants, ignored = apply_tuning(variants, kernel.tuning)
    variants = variants if fast else with_rows_in_l2(variants)
    general = "reduce" if any(launch.fusion.reducers for launch in variants[-1].launches) else "map"
    cleared = {output.name: writes.when_to_clear(output, equations, rewriter) for output in kernel.outputs}
    variants = [with_estimate(with_invariance(variant, kernel)) for variant in variants]
    checks = BoundsChecks(kernel, rewriter)
    return Plan(
        kernel,
        variants[0].schedule or general,
        tuple(map(checks.placed_in, variants)),
        {name: condition for name, condition in cleared.items() if condition is not None},
        tuple(rewriter.magnitudes),
        rewriter.origins,
        rewriter.prover,
        (*warnings, *ignored),
        checks.requirements,
    )


def _missed_fast_paths(
    kernel: Kernel, variants: list[Variant], missed: Missed | None, rewriter: Rewriter
) -> Iterator[Diagnostic]:
    if missed is not None:
        origin = rewriter.origins.get(missed.node)
        message = f"'{kernel.name}' runs on the general schedule, which is slow for a matrix product"
        yield warning(message, origin.span if origin else kernel.span, missed.reason)
    elif (slow := slow_product(variants[0])) is not None and any(each.body for each in variants[0].launches):
        origin, hint = rewriter.origins.get(slow), "work it out in a kernel of its own"
        yield warning(f"a product in '{kernel.name}' misses the tensor cores", (origin or kernel).span, hint)
    if variants[0].name == "snapshot":
        message = f"'{kernel.name}' copies its inout on every call, since its slices cannot be held in registers"
        written = next(each for each in kernel.equations if each.target.role == "inout")
        yield warning(message, written.span, "write to an output instead")
