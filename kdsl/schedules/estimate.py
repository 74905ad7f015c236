"""A variant's estimate, from those of its launches."""

from collections import Counter
from dataclasses import replace

from kdsl.cost.model import coefficients_in
from kdsl.schedules.plan import Launch, Variant
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import Const, Expr, Term, rewrite, walk
from kdsl.semantics.formula import Formula, replaced, where

_WORTH_A_NAME = 6  # nodes


def when_it_runs(launch: Launch, microseconds: Formula) -> Formula:
    """A time of the launch's, in its variant's names. It is 0 in a call that has no use for the launch."""
    return replaced(where(launch.is_needed, microseconds, Const(0.0)), launch.renames)


def with_estimate(variant: Variant) -> Variant:
    variant = _with_layout_facts(variant)
    times = [when_it_runs(each, each.estimate.microseconds) for each in variant.launches if each.estimate]
    if len(times) < len(variant.launches):
        return variant
    total, shared = with_shared_terms(build.total(times), "estimate")
    terms = {**variant.terms, **shared}
    return replace(variant, estimate=total, terms={**terms, **coefficients_in([total, *terms.values()])})


def _with_layout_facts(variant: Variant) -> Variant:
    """Scratch is packed, unless the variant has said otherwise."""
    used = set(
        walk(
            variant.applies,
            variant.preferred,
            *(each.estimate.microseconds for each in variant.launches if each.estimate),
        )
    )
    facts = ((scratch, *fact) for scratch in variant.scratch for fact in scratch_facts([scratch.tensor]).items())
    packed = {term: replaced(value, scratch.renames) for scratch, term, value in facts if term in used}
    return replace(variant, terms={**packed, **variant.terms})


def with_shared_terms(formula: Formula, prefix: str) -> tuple[Formula, dict[Formula, Formula]]:
    """Formulas are printed as trees, so a part that is used twice gets a name."""
    uses = Counter(child for node in walk(formula) for child in node.children)
    terms: dict[Formula, Formula] = {}

    def named(old: Expr, new: Expr) -> Expr:
        if uses[old] < 2 or new.length < _WORTH_A_NAME:
            return new
        terms[term := Term(f"{prefix}.part{len(terms)}", max(new.types))] = new
        return term

    return rewrite(formula, named), terms
