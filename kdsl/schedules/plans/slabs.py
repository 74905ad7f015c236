"""Plans whose scratch would outgrow the arguments run their launches again and again, on a slab of one index each."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.plan import SLAB_NUMBER, Variant
from kdsl.schedules.plans.chain import after, free_numbers, numbered
from kdsl.schedules.plans.stages import Staging, stagings
from kdsl.schedules.plans.variants import is_linear, most_scratch, scratch_size, sized_by_the_call, staged_variants
from kdsl.schedules.selection import offer_for, stage_variants
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Index, Tensor, Term, walk
from kdsl.semantics.formula import Formula, cdiv, equal, maximum, minimum, where
from kdsl.semantics.kernel import Kernel, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.slabs import Slab, in_slabs

_SLAB_ELEMENTS = 2**27  # of scratch; enough for a GEMM to run at full speed
_MOST_SLABS = 256
_TILE, _VECTOR = 256, 16  # a slab is a multiple of the first where it can be, and else of the second
_MOST_INDICES = 2
_MOST_FIELDS = 32  # in a packed word; unpacked weights grow no faster than the words do
_COUNT, _STEP = Term("slab.count"), Term("slab.step")


def with_slabs(
    variants: list[Variant],
    plans: list[Staging],
    equations: Equations,
    is_unserved: Formula,
    kernel: Kernel,
    rewriter: Rewriter,
) -> list[Variant]:
    """Adds those of the first plan that has such scratch. Where they are wanted, none that holds it whole is."""
    plan = next((each for each in plans if _outgrowing(each.scratch, kernel)), None)
    if plan is None or any(each.target.role != "output" for each in equations):
        return variants
    large, slabbed, wanted = _outgrowing(plan.scratch, kernel), [], []
    size, most = scratch_size(large), most_scratch(kernel)
    for slab in _slabs(equations, large, rewriter):
        is_wanted = (size > most) | ((size > _SLAB_ELEMENTS) & (slab.index.hi >= 2 * _TILE))
        for variant in staged_variants(_stagings(slab, is_unserved, rewriter), kernel, rewriter):
            if variant.schedule and not _needs_clearing(variant, slab):
                repeated = _repeated(variant, slab, _step(slab.index.hi, size, most), rewriter)
                slabbed.append(replace(repeated, preferred=is_wanted & repeated.preferred))
                wanted.append(is_wanted)

    def spared(variant: Variant) -> Variant:
        holds = _outgrowing((each.tensor for each in variant.scratch if sized_by_the_call(each.tensor)), kernel)
        return replace(variant, preferred=variant.preferred & ~build.any_of(wanted)) if holds else variant

    return [*map(spared, variants), *slabbed]


def _outgrowing(scratch: Iterable[Tensor], kernel: Kernel) -> list[Tensor]:
    return [each for each in scratch if not is_linear(each, kernel, _MOST_FIELDS)]


def _stagings(slab: Slab, is_unserved: Formula, rewriter: Rewriter) -> list[Staging]:
    """The first plan for a slab that has the tensor cores, and scratch for that slab alone."""
    quick = (each for each in stagings(slab.repeated, rewriter, is_unserved) if not each.is_slow)
    own = (each for each in quick if any(slab.length in walk(*tensor.shape) for tensor in each.scratch))
    return list(itertools.islice(own, 1))


def _step(length: Formula, size: Formula, most: Formula) -> Formula:
    """The length of each slab but the last, given the elements of scratch that the whole range would need."""
    for_each = maximum(cdiv(size, maximum(length, 1)), 1)
    longest = minimum(maximum(_SLAB_ELEMENTS // for_each, _TILE), most // for_each, length // 2)
    rounded = where(longest >= _TILE, longest // _TILE * _TILE, longest // _VECTOR * _VECTOR)
    return maximum(rounded, maximum(cdiv(length, _MOST_SLABS * _VECTOR), 1) * _VECTOR)


def _slabs(equations: Equations, large: list[Tensor], rewriter: Rewriter) -> list[Slab]:
    """The innermost index that needs no totals, or else each of the two innermost."""
    lengths = [size for size in large[-1].shape if all(size in each.shape for each in large)]
    indices = (each for each in walk(*expressions_of(equations)) if isinstance(each, Index) and each.lo is ZERO)
    along = sorted((each for each in indices if each.hi in lengths), key=lambda each: lengths.index(each.hi))
    found = list(filter(None, (in_slabs(equations, each, rewriter) for each in along)))
    return [each for each in found if not each.has_totals][-1:] or found[-_MOST_INDICES:]


def _needs_clearing(variant: Variant, slab: Slab) -> bool:
    """Scratch is cleared once for a call, which suits only the totals."""
    totals = {each.target.name for each in slab.repeated}
    return any(each.zeroed and each.tensor.name not in totals for each in variant.scratch)


def _repeated(variant: Variant, slab: Slab, step: Formula, rewriter: Rewriter) -> Variant:
    length = slab.index.hi
    terms = {
        _STEP: step,
        _COUNT: maximum(cdiv(length, _STEP), 1),
        SLAB_NUMBER: ZERO,  # the first is the longest, so knobs and the estimate go by it
        slab.start: SLAB_NUMBER * _STEP,
        slab.length: minimum(_STEP, length - slab.start),
        INVARIANCE.outgrows_plan: TRUE,
    }
    repeated = replace(
        variant,
        name=f"slabs_{slab.index.name}_{variant.name.removeprefix('staged_')}",
        summary=f"for each slab of {slab.index.name} in turn, {variant.summary}",
        terms={**variant.terms, **terms},
        estimate=None if variant.estimate is None else _COUNT * variant.estimate,
        slabs=_COUNT,
    )
    if not slab.final:
        return repeated
    choices = stage_variants(offer_for(slab.final, rewriter), rewriter)
    final = numbered(choices, next(free_numbers([repeated])), slab.final[0].target.name)
    last = (replace(each, when=each.when & equal(SLAB_NUMBER, _COUNT - 1)) for each in final.launches)
    return replace(after(final, repeated), launches=(*repeated.launches, *last))
