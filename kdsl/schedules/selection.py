"""Which fast schedule takes a kernel, whole or in stages."""

from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.analysis.tiny_matmul import when_tiny
from kdsl.schedules.chaining import chained
from kdsl.schedules.contract import FILLS_TILES, contract_variants, has_product_as_result, sums_whole_products
from kdsl.schedules.formulas import formula, operand
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.variants import arrangements, fallback_arrangement
from kdsl.schedules.plan import Formula, Missed, Scratch, Variant
from kdsl.schedules.stream import stream_variants
from kdsl.schedules.stream.peeling import peel
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import reducers
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Expr, Op, Reduce, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

_MOST_PEELS = 3
_Found = tuple[list[tuple[str, Variant]], Missed | None]


def fast_variants(equations: Equations, rewriter: Rewriter, peels: int = _MOST_PEELS) -> _Found:
    """By schedule, until every call is served. With none, why the first schedule that nearly had some could not."""
    if when_tiny(equations) is TRUE:
        return [], None
    # Each gives no variants for a kernel of another structure, and raises Missed for one that nearly fits.
    schedules = {
        "stream": lambda: stream_variants(without_fast_sums(equations, rewriter), rewriter),
        "contract": lambda: contract_variants(equations, rewriter),
    }
    found: list[tuple[str, Variant]] = []
    missed = None
    is_product = has_product_as_result(equations)
    suits_both = not is_product and sums_whole_products(equations)
    for name, schedule in reversed(schedules.items()) if is_product else schedules.items():
        try:
            found += [(name, variant) for variant in _for_positive_divisors(schedule(), equations, rewriter)]
        except Missed as reason:
            missed = missed or reason
        if _unserved([variant for _, variant in found]) is None and not suits_both:
            break
    # Under a mask, the contract schedule would keep every score in scratch.
    keeps_scores = found and found[0][0] == "contract" and any(map(_is_masked, streams_in(equations)))
    is_poor = not found or keeps_scores or slow_product(found[0][1])
    if peels and is_poor and (staged := _in_stages(equations, rewriter, peels)):
        return [*(("stream", variant) for variant in staged), *found], None
    if suits_both and found and found[0][0] == "stream":
        found = _products_first(found)
    return found, None if found else missed


def _products_first(found: list[tuple[str, Variant]]) -> list[tuple[str, Variant]]:
    """A stream loads one side again for each point of the other, so it is only for calls that leave tiles empty."""
    products = [(name, replace(each, preferred=FILLS_TILES)) for name, each in found if each.name == "product"]
    return [*products, *(pair for pair in found if pair[1].name != "product")]


def _is_masked(reducer: Reduce) -> bool:
    return reducer.predicate is not TRUE or not all(index.is_rectangular for index in reducer.indices)


def slow_product(variant: Variant) -> Reduce | None:
    general = (reducer for launch in variant.launches if launch.body is None for reducer in launch.fusion.reducers)
    return next(filter(is_matmul, general), None)


def _in_stages(equations: Equations, rewriter: Rewriter, peels: int) -> list[Variant]:
    """A launch leaves one stream's results in scratch, and the rest is planned as a kernel of its own."""
    if (peeled := peel(without_fast_sums(equations, rewriter), rewriter)) is None:
        return []
    try:
        streams = _for_positive_divisors(stream_variants(peeled.stream, rewriter), peeled.stream, rewriter)
    except Missed:
        return []
    if not (streams := [each for each in streams if not each.needs_table]):
        return []
    for name in dict.fromkeys(each.tensor.name for stream in streams for each in stream.scratch):
        rewriter.reserve(name)
    fast, missed = fast_variants(peeled.rest, rewriter, peels - 1)
    if missed is not None:
        return []
    later = [variant for _, variant in fast] or [make_variant(each) for each in arrangements(peeled.rest, rewriter)]
    results = tuple(Scratch(each.target) for each in peeled.stream)
    facts = scratch_facts([each.tensor for each in results], with_spans=True)
    later = [replace(each, scratch=results + each.scratch, terms={**facts, **each.terms}) for each in later]
    number = _MOST_PEELS - peels + 1
    suffix = "" if number == 1 else f"_{number}"  # or two orders of the same streams would share a name
    return [
        chained(first, rest, f"staged_{rest.name}" + f"_after_{first.name}{suffix}" * bool(at), number)
        for at, first in enumerate(streams)
        for rest in later
    ]


def _for_positive_divisors(variants: list[Variant], equations: Equations, rewriter: Rewriter) -> list[Variant]:
    """BlockLoop, groups and pages are taken to start at multiples of their size, and a negative divisor's do not."""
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


def with_fallback(fast: list[tuple[str, Variant]], equations: Equations, rewriter: Rewriter) -> list[Variant]:
    """The general schedule takes the calls that no fast variant serves, and is preferred where a product is slight."""
    variants = [variant for _, variant in fast]
    conditions = list(filter(None, [_unserved(variants)]))
    if fast[0][0] == "contract" and (slight := when_tiny(equations)) is not FALSE:
        variants = [replace(each, preferred=f"({each.preferred}) and not {operand(slight)}") for each in variants]
        conditions.append(formula(slight))
    if not conditions:
        return variants
    general = make_variant(fallback_arrangement(equations, rewriter))
    return [*variants, replace(general, applies=" or ".join(conditions))]


def _unserved(variants: list[Variant]) -> Formula | None:
    """When a call is left to the general schedule, if ever."""
    conditions = dict.fromkeys(variant.applies for variant in variants if not variant.needs_table)
    return None if "True" in conditions else " and ".join(f"not ({each})" for each in conditions)


def is_fast_sum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.kind == "fast_sum"


def without_fast_sums(equations: Equations, rewriter: Rewriter) -> Equations:
    """Only the contract schedule has a use for them."""
    found = set(filter(is_fast_sum, walk(*expressions_of(equations))))
    if not found:
        return equations
    return rewriter.apply_to(found, equations, lambda node: reducers.to_primitives(node, rewriter.prover))
