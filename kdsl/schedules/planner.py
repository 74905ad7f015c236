"""A checked kernel to a plan. `plan_kernel` lists the passes in order."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.diagnostics import Diagnostic, warning
from kdsl.schedules import reducers, simplify, writes
from kdsl.schedules.knobs import make_variant
from kdsl.schedules.magnitudes import magnitudes
from kdsl.schedules.overrides import apply_tuning
from kdsl.schedules.plan import Formula, Missed, Plan, Variant
from kdsl.schedules.rewriter import Equations, Rewriter
from kdsl.schedules.segments import cover_tails
from kdsl.schedules.stream import stream_variants
from kdsl.schedules.variants import arrangements, fallback_arrangement
from kdsl.semantics.kernel import Kernel

# Each gives no variants for a kernel of another structure, and raises Missed for one that nearly fits.
_FAST_SCHEDULES = {"stream": stream_variants}


def plan_kernel(kernel: Kernel) -> Plan:
    rewriter = Rewriter(kernel)
    equations, totals = writes.lower_accumulation(kernel.equations, rewriter)
    equations = simplify.guard_zero_divisors(equations, rewriter)
    equations = simplify.guard_loaded_bounds(equations, rewriter)
    equations = writes.store_zeros_inline(equations, rewriter)
    equations = rewriter.apply(equations, simplify.skip_neutral_operand)
    equations = rewriter.apply(equations, lambda node: reducers.to_primitives(node, rewriter.prover))
    equations = simplify.divide_exactly_before_rounding(equations, rewriter)
    covered, whole = cover_tails(equations, rewriter)
    schedule, variants, missed = _fast_variants(covered, rewriter)
    if variants:
        equations = covered
        variants = [replace(each, scratch=totals + each.scratch) for each in variants]
        if (unserved := _unserved(variants)) is not None:
            variants.append(replace(make_variant(fallback_arrangement(equations, rewriter), totals), applies=unserved))
    else:
        whole = set()
        variants = [make_variant(each, totals) for each in arrangements(equations, rewriter)]
        schedule = "reduce" if any(launch.stage.reducers for launch in variants[-1].launches) else "map"
    warnings = list(_missed_fast_paths(kernel, variants, missed, rewriter))
    variants, ignored = apply_tuning(variants, kernel.tuning)
    partial = [output for output in kernel.outputs if output.name not in whole]
    cleared = {output.name: writes.when_to_clear(output, equations, rewriter) for output in partial}
    return Plan(
        kernel,
        schedule,
        tuple(variants),
        {name: condition for name, condition in cleared.items() if condition is not None},
        magnitudes(equations),
        rewriter.origins,
        rewriter.prover,
        (*warnings, *ignored),
    )


def _fast_variants(equations: Equations, rewriter: Rewriter) -> tuple[str, list[Variant], Missed | None]:
    """Those of the first schedule that takes the kernel, or else why the first that nearly did could not."""
    missed = None
    for name, schedule in _FAST_SCHEDULES.items():
        try:
            if variants := schedule(equations, rewriter):
                return name, variants, None
        except Missed as reason:
            missed = missed or reason
    return "", [], missed


def _unserved(variants: list[Variant]) -> Formula | None:
    """When a call is left to the general schedule, if ever."""
    conditions = dict.fromkeys(variant.applies for variant in variants if not variant.needs_table)
    return None if "True" in conditions else " and ".join(f"not ({each})" for each in conditions)


def _missed_fast_paths(
    kernel: Kernel, variants: list[Variant], missed: Missed | None, rewriter: Rewriter
) -> Iterator[Diagnostic]:
    if missed is not None:
        origin = rewriter.origins.get(missed.node)
        message = f"'{kernel.name}' runs on the general schedule, which is slow for a matrix product"
        yield warning(message, origin.span if origin else kernel.span, missed.reason)
    if variants[-1].name == "snapshot":
        message = f"'{kernel.name}' copies its inout when a slice is too long to hold in registers"
        yield warning(message, kernel.equations[0].span, "write to an output instead, if the slices are long")
