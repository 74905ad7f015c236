"""The variants of a kernel's staged plans: one for each plan, and each variant of its last stage."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.plan import Scratch, Variant
from kdsl.schedules.plans.chain import after, free_numbers, numbered
from kdsl.schedules.plans.stages import Staging
from kdsl.schedules.selection import Offer, general_variants
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, Tensor
from kdsl.semantics.formula import Formula, maximum, where
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.polynomial import polynomial
from kdsl.transforms.rewriter import Rewriter

_MOST_GROWTH = 16  # elements of scratch for each of the arguments', which an MLP's hidden layer stays within
_NEGLIGIBLE = 2**18  # elements of the arguments


def staged_variants(stagings: Iterable[Staging], kernel: Kernel, rewriter: Rewriter) -> Iterator[Variant]:
    variants = functools.cache(lambda offer: (*offer.fast, *general_variants(offer, rewriter)))

    @functools.cache
    def stage(offer: Offer, number: int) -> Variant:
        return numbered(variants(offer), number, offer.equations[0].target.name)

    for staging in stagings:
        last, is_small = variants(staging.last), when_linear(staging.scratch, kernel)
        earlier = list(map(stage, staging.earlier, free_numbers(last)))
        *others, final = (each.name for each in staging.scratch)
        names = f"{', '.join(others)} and {final}" if others else final
        for variant in last:
            chain = functools.reduce(lambda later, each: after(each, later), reversed(earlier), variant)
            terms = {**scratch_facts(staging.scratch, with_spans=True), **chain.terms}
            yield replace(
                chain,
                name=f"{staging.name}_{variant.name}",
                summary=f"with {names} in scratch from earlier launches, {variant.summary}",
                scratch=(*map(Scratch, staging.scratch), *chain.scratch),
                terms=terms if is_small is TRUE else terms | {INVARIANCE.outgrows_plan: ~is_small},
                applies=staging.assumes & is_small & chain.applies,
            )


def when_linear(scratch: Iterable[Tensor], kernel: Kernel) -> Formula:
    """When the scratch is no more than a few times as large as the arguments, as attention's scores would not be."""
    arguments = [build.product(each.shape) for each in kernel.tensors if not each.optional]
    sizes = {each: build.product(each.shape) for each in scratch}
    if all(any(polynomial(whole).is_multiple_of(polynomial(size)) for whole in arguments) for size in sizes.values()):
        return TRUE
    total = build.total(where(each.condition, size, 0) for each, size in sizes.items())
    return total <= _MOST_GROWTH * maximum(build.total(arguments), _NEGLIGIBLE)
