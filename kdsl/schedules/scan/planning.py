"""The variants of a kernel with states, or with reducers over a prefix: its sweeps, chained with its other stages."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from kdsl.diagnostics import SpecError
from kdsl.schedules.bounds.placement import own_launch
from kdsl.schedules.estimate import with_estimate
from kdsl.schedules.plan import BoundsCheck, Launch, Variant, knob_for
from kdsl.schedules.plans.chain import after, free_numbers, numbered
from kdsl.schedules.plans.variants import when_linear
from kdsl.schedules.scan import geometry
from kdsl.schedules.scan.chunks import chunked_variants
from kdsl.schedules.scan.hopper_loop import hopper_loop_variant
from kdsl.schedules.scan.linear import NotLinear, combines_of
from kdsl.schedules.scan.matrix import matrix_along, matrix_of
from kdsl.schedules.scan.matrix_cuts import stored_type
from kdsl.schedules.scan.prefixes import with_prefix_states
from kdsl.schedules.scan.readouts import is_large
from kdsl.schedules.scan.row_variants import row_variant
from kdsl.schedules.scan.stages import Stages, stages_in_chunks, stages_of
from kdsl.schedules.scan.stepwise import stepwise_variant
from kdsl.schedules.scan.sweep import Sweep
from kdsl.schedules.scan.variants import loop_variant, scan_variant
from kdsl.schedules.selection import Offer, offer_for, stage_variants, when_served
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Const, Term
from kdsl.semantics.formula import Formula, equal
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.states import read_states, recurrences_in
from kdsl.transforms.accumulation import lower_accumulation
from kdsl.transforms.normalise import for_the_kernel, normalise_checks, without_fast_sums
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.writes import when_to_clear

_PLAN = Term("scan.plan")  # which of a kernel's ways of cutting it a variant has


class Recurrences(NamedTuple):
    variants: list[Variant]
    cleared: dict[str, Formula | None]  # when each output has elements that no store reaches


def without_unread_states(equations: Equations) -> Equations:
    read = descend(
        read_states(each for each in equations if each.target.role != "state"),
        lambda state: read_states(each for each in equations if each.target == state),
    )
    return tuple(each for each in equations if each.target.role != "state" or each.target in read)


def plan_states(kernel: Kernel, equations: Equations, rewriter: Rewriter) -> Recurrences:
    """The equations are as the spec has them, with the bounds checks that read a state."""
    equations = _with_sums(equations, rewriter)
    stages = stages_of(equations, normalise_checks, rewriter, in_checkpoints=True)
    plans = [*_in_chunks(kernel, equations, stages, rewriter), *_by_sweeps(kernel, equations, stages, rewriter)]
    return plans[0] if len(plans) == 1 else _together(plans)


def _together(plans: list[Recurrences]) -> Recurrences:
    """An output is cleared only for the variants that need it."""
    variants, conditions = list[Variant](), {name: list[Formula]() for name in plans[0].cleared}
    for number, plan in enumerate(plans):
        variants += [replace(each, terms={**each.terms, _PLAN: Const(number)}) for each in plan.variants]
        for name, when in plan.cleared.items():
            conditions[name] += [] if when is None else [equal(_PLAN, number) & when]
    return Recurrences(variants, {name: build.any_of(each) if each else None for name, each in conditions.items()})


def _in_chunks(kernel: Kernel, equations: Equations, usual: Stages, rewriter: Rewriter) -> Iterator[Recurrences]:
    """For a matrix that its own sweep could not read on the tensor cores."""
    large = {state.name for each in filter(is_large, recurrences_in(equations)) for state in each.states}
    if all(matrix_of(each, rewriter) for each in usual.sweeps if each.states[0].name in large):
        return
    with contextlib.suppress(NotLinear, SpecError):
        stages = stages_in_chunks(equations, normalise_checks, rewriter)
        if sum(each.resumes for each in stages.sweeps) == 1:
            yield _checkpointed(_planned(kernel, stages, _sweep_variants, rewriter))


def _by_sweeps(kernel: Kernel, equations: Equations, stages: Stages, rewriter: Rewriter) -> Iterator[Recurrences]:
    """With each sweep as it is cut by itself, or with the one that runs back over it."""
    replaying = [each for each in stages.sweeps if each.replay is not None]
    if not replaying:
        yield _planned(kernel, stages, _sweep_variants, rewriter)
        return
    # Only a loop in registers runs a chunk again. A state that is too large for that has every step kept.
    whole = stages_of(equations, normalise_checks, rewriter)
    if not all(map(geometry.fits_registers, replaying)):
        yield _planned(kernel, whole, _sweep_variants, rewriter)
        return
    plain = _planned(kernel, whole, lambda sweep, _: [_finished(stepwise_variant(sweep, rewriter))], rewriter)
    yield (sparing := _checkpointed(_planned(kernel, stages, _sweep_variants, rewriter)))
    is_unserved = ~when_served(sparing.variants)
    yield plain._replace(variants=[replace(each, applies=each.applies & is_unserved) for each in plain.variants])


def _checkpointed(plan: Recurrences) -> Recurrences:
    return plan._replace(variants=[replace(each, name=f"checkpointed_{each.name}") for each in plan.variants])


def _planned(
    kernel: Kernel, stages: Stages, variants_of: Callable[[Sweep, Rewriter], Iterable[Variant]], rewriter: Rewriter
) -> Recurrences:
    def offer(equations: Equations) -> Offer:
        return offer_for(for_the_kernel(equations, rewriter), rewriter)

    checks = normalise_checks(tuple(each for each in stages.rest if isinstance(each, BoundsCheck)), rewriter)
    asserting = tuple(own_launch(each, rewriter) for each in checks if isinstance(each, BoundsCheck))
    rest = tuple(each for each in stages.rest if not isinstance(each, BoundsCheck))
    last = offer(rest) if rest else None
    offered = [list(variants_of(each, rewriter)) if isinstance(each, Sweep) else offer(each) for each in stages.earlier]
    written = (*(store for each in stages.sweeps for store in each.stores), *(last.equations if last else ()))
    tailed = {store.target for each in stages.sweeps for store in each.tailed}
    cleared = {each.name: None if each in tailed else when_to_clear(each, written, rewriter) for each in kernel.outputs}
    return Recurrences(_chained(stages, offered, asserting, last, rewriter), cleared)


def prefix_variants(kernel: Kernel, equations: Equations, rewriter: Rewriter) -> list[Variant]:
    """For normalised equations with no states. A loop would add up a long row with more error than a sum may have."""
    if (running := with_prefix_states(equations, rewriter)) == equations:
        return []
    try:
        stages, offered = stages_of(running, without_fast_sums, rewriter), list[list[Variant] | Offer]()
    except SpecError:  # its steps would have to be kept, and nothing bounds them
        return []
    for stage in stages.earlier:
        if not isinstance(stage, Sweep):
            offered.append(offer_for(stage, rewriter))
        elif geometry.fits_registers(stage) and (combines := combines_of(stage)) is not None:
            offered.append([_finished(scan_variant(stage, combines, rewriter))])
        else:
            return []
    last = offer_for(stages.rest, rewriter) if stages.rest else None
    is_small = when_linear((each.tensor for each in stages.scratch), kernel)
    return [replace(each, applies=each.applies & is_small) for each in _chained(stages, offered, (), last, rewriter)]


def _with_sums(equations: Equations, rewriter: Rewriter) -> Equations:
    """A `+=` that is really a sum may be a readout."""
    result: Equations = ()
    for target in dict.fromkeys(each.target for each in equations):
        own = tuple(each for each in equations if each.target == target)
        summed = lower_accumulation(own, rewriter)
        result += own if any(each.accumulates for each in summed) else summed
    return result


def _sweep_variants(sweep: Sweep, rewriter: Rewriter) -> Iterator[Variant]:
    is_held: Formula = FALSE
    if sweep.resumes:
        yield _finished(row_variant(sweep, rewriter))
        return
    if sweep.replay is not None:  # a matrix has a plan for the tensor cores
        is_matrix = matrix_of(replace(sweep.replay.sweep, during=()), rewriter) is not None
        yield from map(
            _finished, filter(None, [loop_variant(sweep), None if is_matrix else hopper_loop_variant(sweep)])
        )
        return
    if sweep.chunking is not None:
        matrix = matrix_along(sweep, sweep.chunking.rows, sweep.chunking.columns, rewriter)
        yield from map(_finished, chunked_variants(sweep, matrix, rewriter))
        return
    if geometry.fits_registers(sweep):
        if (found := matrix_of(sweep, rewriter)) is not None:
            yield from map(_finished, chunked_variants(sweep, found, rewriter))
        elif (combines := combines_of(sweep)) is not None:
            yield _finished(scan_variant(sweep, combines, rewriter))
        yield _finished(loop := loop_variant(sweep))
        yield from map(_finished, filter(None, [hopper_loop_variant(sweep)]))
        is_held = loop.applies
    if is_held is not TRUE:
        yield _finished(replace(stepwise_variant(sweep, rewriter), preferred=~is_held))


def _finished(variant: Variant) -> Variant:
    return with_estimate(replace(variant, schedule="scan"))


def _chained(
    stages: Stages,
    offered: list[list[Variant] | Offer],
    checks: tuple[Launch, ...],
    last: Offer | None,
    rewriter: Rewriter,
) -> list[Variant]:
    """A variant for each of the main sweep's. Those of the other stages are knobs."""
    at = stages.earlier.index(stages.main)
    earlier, main, later = offered[:at], offered[at], [*offered[at + 1 :], *([] if last is None else [last])]
    assert isinstance(main, list)
    chunkings = [each.chunking for each in stages.sweeps if each.chunking is not None]
    types = {term: value for each in chunkings for term, value in stored_type(each.element)[1].items()}
    shared = [knob_for("tile", stages.main.time.name)] * stages.main.resumes  # the earlier stages' defaults follow it
    numbers = free_numbers(main)

    def stage(offer: list[Variant] | Offer) -> Variant:
        variants = offer if isinstance(offer, list) else list(stage_variants(offer, rewriter))
        return numbered(variants, next(numbers), variants[0].main.fusion.equations[0].target.name)

    ahead, behind = list(map(stage, earlier)), list(map(stage, later))
    facts, found = scratch_facts([each.tensor for each in stages.scratch], with_spans=True), []
    for variant in main:
        chain = functools.reduce(after, [*ahead, replace(variant, launches=variant.launches + checks), *behind])
        found.append(
            replace(
                chain,
                name=variant.name,
                summary=variant.summary,
                schedule="scan",
                scratch=(*stages.scratch, *chain.scratch),
                knobs=tuple(sorted(chain.knobs, key=lambda each: each.knob not in shared)),
                terms={**types, **facts, **chain.terms},
            )
        )
    return found
