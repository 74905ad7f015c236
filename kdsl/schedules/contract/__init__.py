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
from kdsl.schedules.contract.model import Settings, points
from kdsl.schedules.contract.partition import Job, plan_jobs
from kdsl.schedules.contract.roles import with_contiguous_axes
from kdsl.schedules.contract.space import CHOICES, Space, tuned_settings
from kdsl.schedules.contract.two_pass import RowReductions, find_row_reductions, within_tiles, worth_keeping
from kdsl.schedules.contract.wave_tail import can_have_tail, with_tail
from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob, untuned_launch
from kdsl.schedules.plan import Launch, Missed, Scratch, Variant
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Knob, Reduce, walk
from kdsl.semantics.formula import Formula, Terms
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
        return [replace(each, preferred=TRUE) for each in once]


def _single_gemm_variants(equations: Equations, found: RowReductions, rewriter: Rewriter) -> Iterator[Variant]:
    """Variants that compute a GEMM once, though its epilogue needs a reducer over it."""
    with suppress(Missed):
        if (whole := within_tiles(equations, found, rewriter)) is not None:
            variant = _variants(*plan_jobs(whole[0], rewriter, whole_rows=whole[1]), rewriter)[0]
            summary = "each tile has whole rows of the product, and reduces them"
            yield replace(variant, name="whole_rows", summary=summary, preferred=found.needed)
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
        variant = _variants([replace(job, roles=roles)], scratch, rewriter)[0]
        summary = "each tile lies within one matrix of the batch, so that TMA can move it"
        yield replace(variant, name="batched", summary=summary, preferred=is_narrow)


def _variants(jobs: list[Job], scratch: tuple[Scratch, ...], rewriter: Rewriter) -> list[Variant]:
    tuned = [job for job in jobs if job.roles][-1]
    launches: list[Launch] = []
    terms = {**CHOICES, **scratch_facts([each.tensor for each in scratch])}
    applies: list[Formula] = []
    for number, job in enumerate(jobs, 1):
        if job.roles is None:
            launch, splits = untuned_launch(job.fusion)
            launches.append(launch)
            terms = splits | terms
            continue
        suffix = "" if job is tuned else str(number)
        own = Terms(f"launch{suffix}")
        if job is tuned:
            settings = tuned_settings(job.roles, topmost(*job.fusion.expressions)[0])
        else:  # terms fix these knobs at their defaults
            settings = Settings(*(Knob(f"launch{suffix}.{field.name}") for field in fields(Settings)))
        body = with_partials(arrange(job.fusion.equations, job.roles, settings, rewriter), f"partial{suffix}", rewriter)
        scratch += tuple(Scratch(load.tensor) for load in body.partials[:1])
        space, cost = Space(body, own), GemmCost(body, job.fusion, own, f"gemm{suffix}")
        own_launches = launches_of(body, job.fusion, own, cost)
        terms |= space.terms() | cost.terms()
        if job is not tuned:
            terms |= {setting: default for setting, (default, *_) in Defaults(body, own).options().items()}
        else:
            tuned_space = space
            if can_have_tail(body):
                own_launches[:1], tail_terms = with_tail(own_launches[0], body, cost)
                terms |= tail_terms
        launches += own_launches
        applies += [*space.applies(), points(body.owner) <= _MOST_SEGMENTS if body.owner else TRUE]
    # Integers, such as a count of terms, add up to the same bits in any order.
    untuned = [job.fusion for job in jobs if job is not tuned and not all(r.is_integer for r in job.fusion.reducers)]
    if (is_run := build.any_of(each.target.condition for fusion in untuned for each in fusion.equations)) is not FALSE:
        terms[INVARIANCE.follows_sizes] = is_run  # some sum's order is then no knob's to decide
    portable = Variant(
        "product",
        "each program multiplies tiles on the tensor cores",
        tuple(launches),
        scratch,
        (*tuned_space.knobs(), overlap_knob()),
        terms,
        (*tuned_space.legal(), OVERLAP_IS_LEGAL),
        tuple(tuned_space.sensible()),
        applies=build.all_of(applies),
    )
    hopper = hopper_variant(tuned, tuned_space.body, rewriter) if len(jobs) == 1 else None
    return [portable, hopper] if hopper else [portable]
