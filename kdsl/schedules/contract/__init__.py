"""The contract schedule: sums of products whose indices are rows, columns and batches, on the tensor cores."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace

from kdsl.schedules.contract.defaults import Defaults
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.contract.estimate import GemmCost
from kdsl.schedules.contract.grouped_gemm import missed_matmuls, with_matmuls
from kdsl.schedules.contract.hopper import hopper_variant
from kdsl.schedules.contract.launches import launches_of, with_partials
from kdsl.schedules.contract.loops import arrange
from kdsl.schedules.contract.matmul import matmuls_in, with_sum_inside
from kdsl.schedules.contract.model import TUNED, Contraction, Settings, points
from kdsl.schedules.contract.partition import Job, plan_jobs
from kdsl.schedules.contract.roles import with_contiguous_axes
from kdsl.schedules.contract.space import CHOICES, Space, tuned_settings
from kdsl.schedules.contract.two_pass import RowReductions, find_row_reductions, within_tiles, worth_keeping
from kdsl.schedules.contract.wave_tail import can_have_tail, with_tail
from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob, untuned_launch
from kdsl.schedules.plan import Missed, Scratch, Variant
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Knob, Reduce, walk
from kdsl.semantics.formula import Terms
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

_MOST_SEGMENTS = 16384  # a program holds a count of tiles for each


def contract_variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    equations = tuple(map(with_sum_inside, equations))
    if not any(isinstance(node, Reduce) and len(node.reach) > 1 for node in walk(*expressions_of(equations))):
        return []
    equations = with_matmuls(equations, rewriter)
    if not matmuls_in(*expressions_of(equations)):
        if missed := missed_matmuls(equations):
            raise Missed(missed[0], "a range or a subscript ties its rows to its columns")
        return []
    found = find_row_reductions(equations)
    once = [] if found is None else list(_single_gemm_variants(equations, found, rewriter))
    try:
        jobs, scratch = plan_jobs(equations, rewriter)
        return [*once, *_variants(jobs, scratch, rewriter), *_batched_variants(jobs, scratch, rewriter)]
    except Missed:
        if not once:
            raise
        return [replace(each, preferred=TRUE) if each.is_portable else each for each in once]


def _single_gemm_variants(equations: Equations, found: RowReductions, rewriter: Rewriter) -> Iterator[Variant]:
    """Variants that compute a GEMM once, though its epilogue needs a reducer over it."""
    with suppress(Missed):
        if (whole := within_tiles(equations, found, rewriter)) is not None:
            variants = _variants(*plan_jobs(whole[0], rewriter, whole_rows=whole[1]), rewriter)
            summary = "each tile has whole rows of the product, and reduces them"
            for each in _named("whole_rows", summary, variants):
                yield replace(each, preferred=found.needed & each.preferred)
    with suppress(Missed):
        variant = _variants(*plan_jobs(equations, rewriter, kept=worth_keeping(equations, found)), rewriter)[0]
        summary = "the product is kept in scratch, and another launch reduces it"
        yield replace(variant, name="kept", summary=summary, preferred=found.needed)


def _batched_variants(jobs: list[Job], scratch: tuple[Scratch, ...], rewriter: Rewriter) -> Iterator[Variant]:
    """In `y[b, o, h, w]`, columns that run through `b` suit no TMA view, and pointers need `w` to fill vectors."""
    job, *others = jobs
    if others or job.roles is None or (roles := with_contiguous_axes(job.roles, job.fusion.accesses)) == job.roles:
        return
    shortened = (new for old, new in ((job.roles.rows, roles.rows), (job.roles.columns, roles.columns)) if old != new)
    is_narrow = build.any_of(points(axis[-1]) % 16 > 0 for axis in shortened)
    with suppress(Missed):
        variants = _variants([replace(job, roles=roles)], scratch, rewriter)
        summary = "each tile lies within one matrix of the batch, so that TMA can move it"
        portable, *hopper = _named("batched", summary, variants)
        yield from (replace(portable, preferred=is_narrow), *hopper)


def _named(name: str, summary: str, variants: list[Variant]) -> Iterator[Variant]:
    """The portable variant of another arrangement, and the Hopper one if it has that."""
    portable, *others = variants
    yield replace(portable, name=name, summary=summary)
    yield from (replace(e, name=f"{name}_{e.name}", summary=f"{summary}, and {e.summary}") for e in others)


def _variants(jobs: list[Job], scratch: tuple[Scratch, ...], rewriter: Rewriter) -> list[Variant]:
    """The portable one first. They differ in the last GEMM, which alone has knobs."""
    tuned = [job for job in jobs if job.roles][-1]
    assert tuned.roles is not None
    others = [_untuned(job, number, rewriter) for number, job in enumerate(jobs, 1) if job is not tuned]
    body = _arranged(tuned, tuned_settings(tuned.roles, topmost(*tuned.fusion.expressions)[0]), "", rewriter)
    terms = scratch_facts([each.tensor for each in scratch])
    # Integers, such as a count of terms, add up to the same bits in any order.
    untuned = [job.fusion for job in jobs if job is not tuned and not all(r.is_integer for r in job.fusion.reducers)]
    if (is_run := build.any_of(each.target.condition for fusion in untuned for each in fusion.equations)) is not FALSE:
        terms[INVARIANCE.follows_sizes] = is_run  # some sum's order is then no knob's to decide

    def with_the_others(variant: Variant) -> Variant:
        parts = [*others[: jobs.index(tuned)], variant, *others[jobs.index(tuned) :]]
        return replace(
            variant,
            launches=tuple(launch for each in parts for launch in each.launches),
            scratch=(*scratch, *(buffer for each in parts for buffer in each.scratch)),
            terms={**terms, **{term: value for each in (*others, variant) for term, value in each.terms.items()}},
            applies=build.all_of(each.applies for each in parts),
        )

    return list(map(with_the_others, filter(None, (_tuned(tuned, body), hopper_variant(tuned, body, rewriter)))))


def _arranged(job: Job, settings: Settings, suffix: str, rewriter: Rewriter) -> Contraction:
    assert job.roles is not None
    return with_partials(arrange(job.fusion.equations, job.roles, settings, rewriter), f"partial{suffix}", rewriter)


def _product(job: Job, space: Space, own: Terms, cost: GemmCost) -> Variant:
    """A portable GEMM's own launches, with no knobs."""
    body = space.body
    return Variant(
        "product",
        "each program multiplies tiles on the tensor cores",
        tuple(launches_of(body, job.fusion, own, cost)),
        tuple(Scratch(load.tensor) for load in body.partials[:1]),
        (),
        space.terms() | cost.terms(),
        (),
        (),
        applies=build.all_of([*space.applies(), points(body.owner) <= _MOST_SEGMENTS if body.owner else TRUE]),
    )


def _tuned(job: Job, body: Contraction) -> Variant:
    space, cost = Space(body, TUNED), GemmCost(body, job.fusion, TUNED, "gemm")
    variant = _product(job, space, TUNED, cost)
    main, *merge = variant.launches
    launches, tail_terms = with_tail(main, body, cost) if can_have_tail(body) else ([main], {})
    return replace(
        variant,
        launches=(*launches, *merge),
        knobs=(*space.knobs(), overlap_knob()),
        terms={**CHOICES, **variant.terms, **tail_terms},
        legal=(*space.legal(), OVERLAP_IS_LEGAL),
        sensible=tuple(space.sensible()),
    )


def _untuned(job: Job, number: int, rewriter: Rewriter) -> Variant:
    """Terms fix its settings at their defaults."""
    if job.roles is None:
        launch, splits = untuned_launch(job.fusion)
        return Variant("", "", (launch,), (), (), splits, (), ())
    own, settings = Terms(f"launch{number}"), Settings(*(Knob(f"launch{number}.{e.name}") for e in fields(Settings)))
    body = _arranged(job, settings, str(number), rewriter)
    variant = _product(job, Space(body, own), own, GemmCost(body, job.fusion, own, f"gemm{number}"))
    defaults = {setting: default for setting, (default, *_) in Defaults(body, own).options().items()}
    return replace(variant, terms={**variant.terms, **defaults})
