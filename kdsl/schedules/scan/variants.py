"""The variants that keep a sweep's states in registers: a loop, and a scan."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from kdsl.schedules.nest.extents import ELEMENTS
from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.plan import THREADS, Fusion, KnobRange, Launch, Scratch, Tiling, Variant, knob_for, part_of
from kdsl.schedules.scan import estimates, geometry
from kdsl.schedules.scan.bodies import Loop, Scan, Totals
from kdsl.schedules.scan.linear import Combine
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, ONE, TRUE, ZERO, Const, Index, Knob, Load, Operand, Tensor, substitute
from kdsl.semantics.formula import (
    Formula,
    cdiv,
    config,
    equal,
    fit,
    gpu,
    maximum,
    next_power_of_2,
    where,
)
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import layout

_SPLITS = geometry.TILES[:11]
# In elements.
_MOST_HELD = 32768
_MOST_SCANNED = 1024  # at each step, beyond which a scan's tile would have too few steps to pay


def loop_variant(sweep: Sweep) -> Variant:
    launch, held = _launch(sweep, Loop(sweep), ())
    launch = estimates.with_loop_estimate(launch, sweep)
    knobs = _grid_knobs(sweep, [maximum(each // held, 1) for each in (4096, 1024, 256, 64)])
    stages = where(geometry.step_count(sweep) > 8, 4, 1)
    variant = _variant(
        "loop", "each program steps through its sequences, with the state in registers", launch, knobs, stages, held
    )
    return replace(variant, applies=held <= _MOST_HELD)


def scan_variant(sweep: Sweep, combines: tuple[Combine, ...], rewriter: Rewriter) -> Variant:
    time, steps = sweep.time, geometry.step_count(sweep)
    body = _split(Scan(sweep, combines, None, None, ()), rewriter)
    launch, held = _launch(sweep, body, (time,))
    length = knob_for("tile", time.name)
    if time in launch.tiling.contiguous:
        across = _grid_knobs(sweep, [maximum(each // (held * length), 1) for each in (1024, 1)])
        knobs = [_knob(length, steps, [maximum(each // held, 32) for each in (2048, 4096)]), *across]
    else:
        across = _grid_knobs(sweep, [maximum(each // held, 1) for each in (128, 32)])
        width = held * build.product(each.knob for each in across)
        knobs = [*across, _knob(length, steps, [maximum(4096 // width, 2)])]
    launches, sensible = [launch], list[Formula]()
    if body.part is not None and body.earlier is not None:
        split, tiles = knob_for("split", time.name), cdiv(steps, length)
        programs = maximum(build.product(map(launch.tile_count, launch.fusion.grid)), 1)
        most = fit(tiles, maximum(8 * gpu.sms // programs, 1))
        knobs.append(KnobRange(split, _SPLITS, ONE, alternatives=(fit(most, length),)))
        sensible.append(split <= next_power_of_2(tiles))
        launches = _split_launches(launch, body, body.part, body.earlier)
    first, *others = (estimates.with_scan_estimate(each, _scan_of(each)) for each in launches)
    streamed = [each for each in geometry.accesses_of(sweep) if time in each.axes]  # each takes shared memory
    variant = _variant(
        "scan",
        "each program scans a tile of steps at a time",
        first,
        knobs,
        where(steps > 2 * length, 3 if len(streamed) <= 3 else 2, 1),
    )
    scratch = tuple(Scratch(place.tensor) for each in body.totals for place in each.places)
    fits = () if body.part is None else (ELEMENTS // length * body.part.hi <= geometry.LARGEST_TILE,)
    return replace(
        variant,
        launches=(first, *others),
        scratch=scratch,
        legal=(*variant.legal, *fits),
        sensible=(*variant.sensible, *sensible),
        applies=held <= _MOST_SCANNED,
    )


def _launch(sweep: Sweep, body: Loop | Scan, scanned: tuple[Index, ...]) -> tuple[Launch, Formula]:
    """With the elements that its largest value has along the indices that are held whole."""
    tiled = (*geometry.tiled_grid(sweep), *scanned)
    order = geometry.in_memory_order((*tiled, *sweep.inner), sweep)
    tiling = geometry.tiling_of(sweep, {index: at for at, index in enumerate(order)}, sweep.nodes)
    held = geometry.held_tiles(sweep.inner)
    tiles = held | {each: knob_for("tile", each.name) for each in tiled}
    fusion = Fusion("", sweep.equations, geometry.grid_of(sweep, sweep.grid), frozenset(held))
    launch = Launch(fusion, tiling, tiles, config.warps, body=body)
    return replace(launch, programs=geometry.program_count(sweep, launch)), geometry.elements_in(tiling, held)


def _knob(knob: Knob, length: Formula, limits: Iterable[Operand]) -> KnobRange:
    default, *others = (fit(length, each) for each in limits)
    return KnobRange(knob, geometry.TILES, default, alternatives=tuple(others))


def _grid_knobs(sweep: Sweep, limits: list[Formula]) -> list[KnobRange]:
    """From the innermost out. Each limit is on the product of the tiles."""
    knobs: list[KnobRange] = []
    for index in reversed(geometry.tiled_grid(sweep)):
        taken = build.product(each.knob for each in knobs)
        own = [maximum(each // taken, 1) for each in limits]
        knobs.append(_knob(knob_for("tile", index.name), build.length(index), own))
    return knobs


def _variant(
    name: str, summary: str, launch: Launch, knobs: list[KnobRange], stages: Formula, vector: Formula = ZERO
) -> Variant:
    tiles = {each.knob: index for each in knobs for index, tile in launch.tiles.items() if tile is each.knob}
    lengths = {knob: build.length(index) for knob, index in tiles.items() if index.is_rectangular}
    is_across_warps = launch.fusion.reducers or _scans_across_rows(launch)
    for_a_warp = 1024 if is_across_warps else 512  # a sum across warps needs barriers
    # Triton lays a matrix out as it does a vector that has an element for each thread, and every sum then crosses them.
    fewest = where(16 * vector <= ELEMENTS, 2 * vector // gpu.warp_size, 1)
    return Variant(
        name,
        summary,
        (launch,),
        (),
        (
            *knobs,
            KnobRange(config.warps, (1, 2, 4, 8, 16), fit(16, maximum(ELEMENTS // for_a_warp, fewest, 1))),
            KnobRange(config.stages, (1, 2, 3, 4), stages),
            overlap_knob(),
        ),
        {ELEMENTS: geometry.elements_in(launch.tiling, launch.tiles)},
        (ELEMENTS <= geometry.LARGEST_TILE, THREADS <= 1024, OVERLAP_IS_LEGAL),
        (
            *(knob <= next_power_of_2(length) for knob, length in lengths.items()),
            equal(config.warps, 1) | (THREADS <= ELEMENTS),
            ELEMENTS <= 128 * THREADS,
        ),
    )


def _scans_across_rows(launch: Launch) -> bool:
    return isinstance(launch.body, Scan) and launch.body.sweep.time not in launch.tiling.contiguous


def _split(body: Scan, rewriter: Rewriter) -> Scan:
    """With scratch for the totals of its parts, unless one part could overwrite the start that another reads."""
    sweep = body.sweep
    if any(each.target.role == "inout" for each in sweep.stores):
        return body
    part = part_of(sweep.time)

    def place(step: Equation, name: str, element: Element) -> Load:
        places = {**layout(sweep.elements(step), rewriter.prover), part: part.hi}
        name = rewriter.reserve(f"{step.target.name}_{name}")
        return Load(Tensor(name, element, tuple(places.values()), "scratch", condition=part.hi > 1), tuple(places))

    def totals(step: Equation, combine: Combine) -> Totals:
        decay = None if combine.decay is None else place(step, "decays", step.target.element)
        keeps = None if combine.keeps is TRUE else place(step, "keeps", Element.fixed("i32"))
        is_float = step.target.element.value_types == F32
        exponent = place(step, "exponents", step.target.element) if decay is not None and is_float else None
        return Totals(place(step, "parts", step.target.element), decay, exponent, keeps)

    earlier = replace(part, name=f"{sweep.time.name}_earlier")
    return replace(body, part=part, earlier=earlier, totals=tuple(map(totals, sweep.steps, body.combines)))


def _split_launches(launch: Launch, body: Scan, part: Index, earlier: Index) -> list[Launch]:
    """A launch for each state's totals, which need those of the states before it, and then the scan itself."""
    sweep = body.sweep
    places = [place for each in body.totals for place in each.places]
    derived = (*places, *(substitute(each, {part: earlier}) for each in places))
    fusion = replace(launch.fusion, grid=(*launch.fusion.grid, part), derived=derived)
    dimensions: Mapping[Index, int] = {**launch.tiling.dimensions, earlier: launch.tiling.dimensions[sweep.time]}
    tiling = Tiling(dimensions, launch.tiling.footprints, launch.tiling.contiguous)
    last = replace(launch, fusion=fusion, tiling=tiling, tiles={**launch.tiles, earlier: part.hi})
    last = replace(last, programs=geometry.program_count(sweep, last))
    launches = []
    for number, (step, totals) in enumerate(zip(sweep.steps, body.totals, strict=True)):
        indices = (*sweep.elements(step), part)
        stores = (
            Equation(each.tensor, each.subscripts, Const(0), indices, TRUE, False, step.span) for each in totals.places
        )
        own = replace(fusion, purpose="totals", equations=(*sweep.starts, *sweep.steps, *stores))
        launches.append(replace(last, fusion=own, body=replace(body, totalled=number), when=part.hi > 1, programs=None))
    return [*launches, last]


def _scan_of(launch: Launch) -> Scan:
    assert isinstance(launch.body, Scan)
    return launch.body
