"""A checked kernel to a plan. `plan_kernel` lists the passes in order."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.diagnostics import Diagnostic, warning
from kdsl.schedules.bounds.placement import BoundsChecks
from kdsl.schedules.invariance import with_invariance
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.l2_resident import with_rows_in_l2
from kdsl.schedules.nest.variants import arrangements
from kdsl.schedules.overrides import apply_tuning
from kdsl.schedules.plan import Missed, Plan, Variant
from kdsl.schedules.selection import fast_variants, is_fast_sum, slow_product, with_fallback, without_fast_sums
from kdsl.semantics import reducers
from kdsl.semantics.expr import Expr
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Kernel
from kdsl.transforms import simplify, writes
from kdsl.transforms.accumulation import lower_accumulation
from kdsl.transforms.loaded_bounds import end_capped_ranges, guard_loaded_bounds
from kdsl.transforms.logsumexp import add_logarithm_last
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import cover_tails
from kdsl.transforms.unrolling import unrolled
from kdsl.transforms.widening import widen_integers


def plan_kernel(kernel: Kernel) -> Plan:
    rewriter = Rewriter(kernel)
    equations, totals = lower_accumulation(end_capped_ranges(kernel.equations, rewriter), rewriter)
    magnitudes: list[Formula] = []
    equations = _lower(equations, rewriter, magnitudes)
    equations, whole = cover_tails(equations, rewriter)
    fast, missed = fast_variants(equations, rewriter)
    equations = without_fast_sums(equations, rewriter)
    if fast:
        variants = with_fallback(fast, equations, rewriter)
    else:
        equations = rewriter.apply(equations, lambda node: unrolled(node, rewriter))
        variants = [make_variant(each) for each in arrangements(equations, rewriter)]
    variants = [replace(each, scratch=totals + each.scratch) for each in variants]
    warnings = list(_missed_fast_paths(kernel, variants, missed, rewriter))
    variants, ignored = apply_tuning(variants, kernel.tuning)
    variants = variants if fast else with_rows_in_l2(variants)
    general = "reduce" if any(launch.fusion.reducers for launch in variants[-1].launches) else "map"
    partial = [output for output in kernel.outputs if output.name not in whole]
    cleared = {output.name: writes.when_to_clear(output, equations, rewriter) for output in partial}
    variants = [with_invariance(variant, kernel) for variant in variants]
    checks = BoundsChecks(
        kernel, rewriter, lambda each: without_fast_sums(_lower(each, rewriter, magnitudes), rewriter)
    )
    return Plan(
        kernel,
        variants[0].schedule or general,
        tuple(map(checks.placed_in, variants)),
        {name: condition for name, condition in cleared.items() if condition is not None},
        tuple(dict.fromkeys(magnitudes)),
        rewriter.origins,
        rewriter.prover,
        (*warnings, *ignored),
        checks.requirements,
    )


def _lower(equations: Equations, rewriter: Rewriter, magnitudes: list[Formula]) -> Equations:
    """Adds to `magnitudes` those that decide whether a call is in 64 bits."""
    equations = simplify.guard_zero_divisors(equations, rewriter)
    equations = guard_loaded_bounds(equations, rewriter)
    equations = writes.store_zeros_inline(equations, rewriter)
    equations = rewriter.apply(equations, simplify.skip_neutral_operand)
    equations = rewriter.apply(equations, lambda node: _to_primitives(node, rewriter))
    equations = rewriter.apply(equations, add_logarithm_last)
    equations = simplify.divide_exactly_before_rounding(equations, rewriter)
    equations, found = widen_integers(equations, rewriter)
    magnitudes += found
    return equations


def _to_primitives(node: Expr, rewriter: Rewriter) -> Expr:
    return node if is_fast_sum(node) else reducers.to_primitives(node, rewriter.prover)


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
