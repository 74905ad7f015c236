"""The variants of a kernel's staged plans: one for each plan, and each variant of its last stage."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.plan import Scratch, Variant
from kdsl.schedules.plans.chain import after, free_numbers, numbered
from kdsl.schedules.plans.stages import Staging
from kdsl.schedules.selection import Offer, stage_variants
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, Knob, Tensor, Term, walk
from kdsl.semantics.formula import Formula, where
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.polynomial import polynomial
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import scratch_limit


def staged_variants(stagings: Iterable[Staging], kernel: Kernel, rewriter: Rewriter) -> Iterator[Variant]:
    variants = functools.cache(functools.partial(stage_variants, rewriter=rewriter))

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
    tensors = list(scratch)
    return TRUE if all(is_linear(each, kernel) for each in tensors) else scratch_size(tensors) <= most_scratch(kernel)


def is_linear(scratch: Tensor, kernel: Kernel, times: int = 1) -> bool:
    """Whether some argument, taken so many times, is as large in every call."""
    size = polynomial(build.product(scratch.shape))
    return any((polynomial(whole) * times).is_multiple_of(size) for whole in _argument_sizes(kernel))


def scratch_size(scratch: Iterable[Tensor]) -> Formula:
    return build.total(where(each.condition, build.product(each.shape), 0) for each in scratch)


def most_scratch(kernel: Kernel) -> Formula:
    return scratch_limit(_argument_sizes(kernel))


def sized_by_the_call(scratch: Tensor) -> bool:
    """Whether no knob has a say in its size."""
    return not any(isinstance(node, Knob | Term) for node in walk(*scratch.shape, scratch.condition))


def _argument_sizes(kernel: Kernel) -> list[Formula]:
    return [build.product(each.shape) for each in kernel.tensors if not each.optional]
