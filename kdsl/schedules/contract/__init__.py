"""The contract schedule: sums of products whose indices are rows, columns and batches, on the tensor cores."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from kdsl.schedules.contract.epilogue_reduction import tile_size, topmost
from kdsl.schedules.contract.grouped_gemm import missed_matmuls, with_matmuls
from kdsl.schedules.contract.hopper import hopper_variant
from kdsl.schedules.contract.launches import launches_of, with_partials
from kdsl.schedules.contract.loops import arrange
from kdsl.schedules.contract.matmul import matmuls_in, with_sum_inside
from kdsl.schedules.contract.model import Axis, Contraction, Settings, points
from kdsl.schedules.contract.partition import Job, has_product_as_result, plan_jobs, sums_whole_products
from kdsl.schedules.contract.roles import main_matmul
from kdsl.schedules.contract.space import CHOICES, Space, tuned_settings, untuned_settings
from kdsl.schedules.contract.two_pass import Statistics, find_statistics, within_tiles, worth_keeping
from kdsl.schedules.contract.wave_tail import can_have_tail, tail_launch, tail_terms
from kdsl.schedules.formulas import formula, operand
from kdsl.schedules.invariance import FOLLOWS_SIZES
from kdsl.schedules.nest.knobs import BODY_OVERLAP, OVERLAP_IS_LEGAL, untuned_launch
from kdsl.schedules.plan import Formula, Launch, Missed, Scratch, Variant
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Reduce, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter

__all__ = ["FILLS_TILES", "contract_variants", "has_product_as_result", "sums_whole_products"]

FILLS_TILES = "min(launch.height, launch.width) >= 32"
_IS_WIDE_ENOUGH = "(launch.width >= 16 or launch.batches == 1)"  # or else several matrices had better share a tile
_IS_WORTH_KEEPING = "launch.length >= 512"  # a shorter sum is quicker to work out again than to write and read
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
    found = find_statistics(equations)
    once = [] if found is None else list(_without_repeats(equations, found, rewriter))
    try:
        return [*once, *_variants(*plan_jobs(equations, rewriter), rewriter)]
    except Missed:
        if not once:
            raise
        return [replace(each, preferred="True") for each in once]


def _without_repeats(equations: Equations, found: Statistics, rewriter: Rewriter) -> Iterator[Variant]:
    """Variants that work a product out once, though its results need a reducer over it."""
    when = "" if found.needed is TRUE else f"{operand(found.needed)} and "
    with suppress(Missed):
        if (whole := within_tiles(equations, found, rewriter)) is not None:
            variant = _variants(*plan_jobs(whole[0], rewriter, whole_rows=whole[1]), rewriter)[0]
            summary = "each tile has whole rows of the product, and reduces them"
            yield replace(variant, name="whole_rows", summary=summary, preferred=when + _IS_WIDE_ENOUGH)
    with suppress(Missed):
        variant = _variants(*plan_jobs(equations, rewriter, kept=worth_keeping(equations, found)), rewriter)[0]
        summary = "the product is kept in scratch, and another launch reduces it"
        yield replace(variant, name="kept", summary=summary, preferred=when + _IS_WORTH_KEEPING)


def _variants(jobs: list[Job], scratch: tuple[Scratch, ...], rewriter: Rewriter) -> list[Variant]:
    tuned = [job for job in jobs if job.roles][-1]
    launches: list[Launch] = []
    terms = CHOICES | scratch_facts([each.tensor for each in scratch])
    applies: list[Formula] = []
    for number, job in enumerate(jobs, 1):
        if job.roles is None:
            launch, splits = untuned_launch(job.fusion)
            launches.append(launch)
            terms = splits | terms
            continue
        prefix, suffix = ("launch", "") if job is tuned else (f"launch{number}", str(number))
        settings = _knob_settings(job) if job is tuned else untuned_settings(prefix)
        body = arrange(job.fusion.equations, job.roles, settings, rewriter)
        body = with_partials(body, f"partial{suffix}", rewriter)
        scratch += tuple(Scratch(load.tensor) for load in body.partials[:1])
        main, *merges = launches_of(body, job.fusion, prefix)
        space = Space(body, prefix)
        terms |= space.terms() | _tile_sizes(body)
        has_tail = job is tuned and can_have_tail(body)
        terms |= tail_terms(body) if has_tail else {}
        launches += [main, *([tail_launch(main, body)] if has_tail else []), *merges]
        applies += space.applies()
        applies += [f"{formula(points(body.owner))} <= {_MOST_SEGMENTS}"] if body.owner else []
        if job is tuned:
            tuned_space = space
        else:
            terms |= {getattr(settings, name): default for name, default in space.defaults().items()}
    untuned = [job.fusion for job in jobs if job is not tuned and _order_matters(job)]
    if (is_run := build.any_of(each.target.condition for fusion in untuned for each in fusion.equations)) is not FALSE:
        terms[FOLLOWS_SIZES] = formula(is_run)
    terms["estimate.cost"] = tuned_space.cost()
    hopper = hopper_variant(tuned, tuned_space.body, BODY_OVERLAP, rewriter) if len(jobs) == 1 else None
    return [
        Variant(
            "product",
            "each program multiplies tiles on the tensor cores",
            tuple(map(_overlapped, launches)),
            scratch,
            (*tuned_space.knobs(), BODY_OVERLAP),
            terms,
            tuple(dict.fromkeys((*tuned_space.legal(), OVERLAP_IS_LEGAL))),
            tuple(tuned_space.sensible()),
            "True",
            " and ".join(dict.fromkeys(applies)) or "True",
        ),
        *filter(None, [hopper]),
    ]


def _order_matters(job: Job) -> bool:
    """Integers, such as a count of terms, add up to the same bits in any order."""
    return any(isinstance(node, Reduce) and not node.is_integer for node in walk(*job.fusion.expressions))


def _knob_settings(job: Job) -> Settings:
    assert job.roles is not None
    total = topmost(*job.fusion.expressions)[0]
    axes = (job.roles.rows, job.roles.columns, (main_matmul(total) or total).indices, total.indices)
    return tuned_settings(*(Axis(each).name for each in axes))


def _tile_sizes(body: Contraction) -> dict[str, Formula]:
    numbered = (pair for tally in body.tile_reductions for pair in zip(tally.indices, tally.tiles, strict=True))
    rows, columns = body.settings.rows, body.settings.columns
    return {tile_size(number): rows if index in body.rows.members else columns for index, number in numbered}


def _overlapped(launch: Launch) -> Launch:
    """A merge is too short to be hurt by where its programs land, so they may wait there from the start."""
    body = launch.body
    if isinstance(body, Contraction) and body.partials:
        overlap = f"'early' if config.overlap == 'late' and {body.settings.split} > 1 else config.overlap"
        return replace(launch, overlap=overlap)
    return launch
