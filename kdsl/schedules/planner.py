"""A checked kernel to a plan. `plan_kernel` lists the passes in order."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.diagnostics import Diagnostic, warning
from kdsl.schedules import reducers, simplify, writes
from kdsl.schedules.chaining import chained
from kdsl.schedules.contract import contract_variants, has_product_as_result
from kdsl.schedules.contract.copies import scratch_facts
from kdsl.schedules.formulas import operand, times
from kdsl.schedules.invariance import with_invariance
from kdsl.schedules.knobs import make_variant
from kdsl.schedules.magnitudes import magnitudes
from kdsl.schedules.overrides import apply_tuning
from kdsl.schedules.plan import Formula, Missed, Plan, Scratch, Variant
from kdsl.schedules.rewriter import Equations, Rewriter
from kdsl.schedules.segments import cover_tails
from kdsl.schedules.stream import stream_variants
from kdsl.schedules.stream.peeling import peel
from kdsl.schedules.unrolling import unrolled
from kdsl.schedules.variants import arrangements, fallback_arrangement
from kdsl.semantics.expr import ZERO, Expr, Op, Reduce, walk
from kdsl.semantics.kernel import Kernel, expressions_of
from kdsl.semantics.names import python_name

_MOST_PEELS = 3
_Found = tuple[list[tuple[str, Variant]], Missed | None]


def plan_kernel(kernel: Kernel) -> Plan:
    rewriter = Rewriter(kernel)
    equations, totals = writes.lower_accumulation(kernel.equations, rewriter)
    equations = simplify.guard_zero_divisors(equations, rewriter)
    equations = simplify.guard_loaded_bounds(equations, rewriter)
    equations = writes.store_zeros_inline(equations, rewriter)
    equations = rewriter.apply(equations, simplify.skip_neutral_operand)
    equations = rewriter.apply(equations, lambda node: _to_primitives(node, rewriter))
    equations = simplify.divide_exactly_before_rounding(equations, rewriter)
    equations, whole = cover_tails(equations, rewriter)
    fast, missed = _fast_variants(equations, rewriter)
    equations = _without_fast_sums(equations, rewriter)
    if fast:
        variants = [replace(each, scratch=totals + each.scratch) for _, each in fast]
        if (unserved := _unserved(variants)) is not None:
            variants.append(replace(make_variant(fallback_arrangement(equations, rewriter), totals), applies=unserved))
    else:
        equations = rewriter.apply(equations, lambda node: unrolled(node, rewriter))
        variants = [make_variant(each, totals) for each in arrangements(equations, rewriter)]
    warnings = list(_missed_fast_paths(kernel, variants, missed, rewriter))
    variants, ignored = apply_tuning(variants, kernel.tuning)
    general = "reduce" if any(launch.stage.reducers for launch in variants[-1].launches) else "map"
    schedule = next((name for name, variant in fast if variant.name == variants[0].name), general)
    partial = [output for output in kernel.outputs if output.name not in whole]
    cleared = {output.name: writes.when_to_clear(output, equations, rewriter) for output in partial}
    return Plan(
        kernel,
        schedule,
        tuple(with_invariance(variant, kernel) for variant in variants),
        {name: condition for name, condition in cleared.items() if condition is not None},
        magnitudes(equations),
        rewriter.origins,
        rewriter.prover,
        (*warnings, *ignored),
    )


def _to_primitives(node: Expr, rewriter: Rewriter) -> Expr:
    return node if _is_fast_sum(node) else reducers.to_primitives(node, rewriter.prover)


def _is_fast_sum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.kind == "fast_sum"


def _without_fast_sums(equations: Equations, rewriter: Rewriter) -> Equations:
    """Only the contract schedule has a use for them."""
    found = set(filter(_is_fast_sum, walk(*expressions_of(equations))))
    if not found:
        return equations
    return rewriter.apply(equations, lambda node: reducers.to_primitives(node, rewriter.prover), only=found)


def _fast_variants(equations: Equations, rewriter: Rewriter, peels: int = _MOST_PEELS) -> _Found:
    """By schedule, until every call is served. With none, why the first schedule that nearly had some could not."""
    # Each gives no variants for a kernel of another structure, and raises Missed for one that nearly fits.
    schedules = {
        "stream": lambda: stream_variants(_without_fast_sums(equations, rewriter), rewriter),
        "contract": lambda: contract_variants(equations, rewriter),
    }
    found: list[tuple[str, Variant]] = []
    missed = None
    for name, schedule in reversed(schedules.items()) if has_product_as_result(equations) else schedules.items():
        try:
            found += [(name, variant) for variant in _for_positive_divisors(schedule(), equations, rewriter)]
        except Missed as reason:
            missed = missed or reason
        if _unserved([variant for _, variant in found]) is None:
            break
    if peels and (not found or _has_slow_product(found[0][1])) and (staged := _in_stages(equations, rewriter, peels)):
        return [*(("stream", variant) for variant in staged), *found], None
    return found, None if found else missed


def _has_slow_product(variant: Variant) -> bool:
    general = (launch.stage for launch in variant.launches if launch.body is None)
    return any(reducers.is_matrix_product(reducer) for stage in general for reducer in stage.reducers)


def _in_stages(equations: Equations, rewriter: Rewriter, peels: int) -> list[Variant]:
    """A launch leaves one stream's results in scratch, and the rest is planned as a kernel of its own."""
    if (peeled := peel(_without_fast_sums(equations, rewriter), rewriter)) is None:
        return []
    try:
        streams = _for_positive_divisors(stream_variants(peeled.stream, rewriter), peeled.stream, rewriter)
    except Missed:
        return []
    if not streams:
        return []
    for each in streams[0].scratch:
        rewriter.reserve(each.tensor.name)
    fast, missed = _fast_variants(peeled.rest, rewriter, peels - 1)
    if missed is not None:
        return []
    later = [variant for _, variant in fast] or [make_variant(each, ()) for each in arrangements(peeled.rest, rewriter)]
    results = tuple(Scratch(each.target) for each in peeled.stream)
    facts = {name: fact for each in results for name, fact in scratch_facts(each.tensor).items()}
    facts |= {f"span.{python_name(e.tensor.name)}": times(map(operand, e.tensor.shape)) for e in results}
    later = [replace(each, scratch=results + each.scratch, terms={**facts, **each.terms}) for each in later]
    return [chained(streams[0], each, _MOST_PEELS - peels + 1) for each in later]


def _for_positive_divisors(variants: list[Variant], equations: Equations, rewriter: Rewriter) -> list[Variant]:
    """Blocks, groups and pages are taken to start at multiples of their size, and a negative divisor's do not."""
    conditions = []
    for node in walk(*expressions_of(equations)) if variants else ():
        if isinstance(node, Op) and node.op in ("//", "%") and node.is_integer and node.axes:
            divisor = node.args[1]
            if divisor.is_static and not rewriter.prover.nonnegative(divisor):
                if rewriter.prover.less(divisor, ZERO):
                    raise Missed(node, "it divides an index by a negative number")
                conditions.append(f"{operand(divisor)} >= 0")
    if not conditions:
        return variants
    positive = " and ".join(dict.fromkeys(conditions))
    return [replace(each, applies=f"{positive} and ({each.applies})") for each in variants]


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
    if variants[0].name == "snapshot":
        message = f"'{kernel.name}' copies its inout on every call, since its slices cannot be held in registers"
        written = next(each for each in kernel.equations if each.target.role == "inout")
        yield warning(message, written.span, "write to an output instead")
