"""A checked kernel to a plan. `plan_kernel` lists the passes in order."""

from collections.abc import Iterator

from kdsl.diagnostics import Diagnostic, warning
from kdsl.schedules import reducers, simplify, writes
from kdsl.schedules.knobs import make_variant
from kdsl.schedules.magnitudes import magnitudes
from kdsl.schedules.overrides import apply_tuning
from kdsl.schedules.plan import Plan, Variant
from kdsl.schedules.rewriter import Rewriter
from kdsl.schedules.variants import arrangements
from kdsl.semantics.expr import Reduce, walk
from kdsl.semantics.kernel import Kernel, expressions_of


def plan_kernel(kernel: Kernel) -> Plan:
    rewriter = Rewriter(kernel)
    equations, totals = writes.lower_accumulation(kernel.equations, rewriter)
    equations = simplify.guard_zero_divisors(equations, rewriter)
    equations = simplify.guard_loaded_bounds(equations, rewriter)
    equations = writes.store_zeros_inline(equations, rewriter)
    equations = rewriter.apply(equations, simplify.skip_neutral_operand)
    equations = rewriter.apply(equations, lambda node: reducers.to_primitives(node, rewriter.prover))
    equations = simplify.divide_exactly_before_rounding(equations, rewriter)
    variants = [make_variant(each, totals) for each in arrangements(equations, rewriter)]
    variants, ignored = apply_tuning(variants, kernel.tuning)
    cleared = {output.name: writes.when_to_clear(output, equations, rewriter) for output in kernel.outputs}
    return Plan(
        kernel,
        "reduce" if any(launch.stage.reducers for launch in variants[-1].launches) else "map",
        tuple(variants),
        {name: condition for name, condition in cleared.items() if condition is not None},
        magnitudes(equations),
        rewriter.origins,
        rewriter.prover,
        (*_missed_fast_paths(kernel, variants), *ignored),
    )


def _missed_fast_paths(kernel: Kernel, variants: list[Variant]) -> Iterator[Diagnostic]:
    nodes = walk(*expressions_of(kernel.equations))
    product = next((node for node in nodes if isinstance(node, Reduce) and reducers.is_matrix_product(node)), None)
    if product is not None:
        message = f"'{kernel.name}' runs on the general schedule, which is slow for a matrix product"
        yield warning(
            message,
            kernel.origins[product].span if product in kernel.origins else kernel.span,
            "no schedule uses tensor cores yet",
        )
    if variants[-1].name == "snapshot":
        message = f"'{kernel.name}' copies its inout when a slice is too long to hold in registers"
        yield warning(message, kernel.equations[0].span, "write to an output instead, if the slices are long")
