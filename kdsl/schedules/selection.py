"""Which fast schedules take a kernel, whole or a stream at a time."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.analysis.tiny_matmul import when_tiny
from kdsl.schedules.contract import FILLS_TILES, contract_variants
from kdsl.schedules.contract.partition import has_matmul_result, sums_whole_matmuls
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.variants import arrangements, fallback_arrangement
from kdsl.schedules.plan import Missed, Scratch, Variant
from kdsl.schedules.stream import stream_variants
from kdsl.schedules.stream.peeling import peel
from kdsl.schedules.tma import scratch_facts
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Knob, Op, Reduce, Term, walk
from kdsl.semantics.formula import Formula, config, replaced, text
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.normalise import without_fast_sums
from kdsl.transforms.rewriter import Equations, Rewriter

_MOST_PEELS = 3


@dataclass(frozen=True)
class Schedule:
    # It gives none for a kernel of another structure, and raises Missed for one that nearly fits.
    variants: Callable[[Equations, Rewriter], list[Variant]]
    goes_first: Callable[[Equations], bool] = lambda _: False
    # Variants to put ahead of an earlier schedule's, even if that serves every call, and when each is preferred.
    overtakes: Callable[[Equations], Mapping[str, Formula]] = lambda _: {}
    is_poor: Callable[[Equations], bool] = lambda _: False  # so that peeling off a stream is worth a try
    loses_to_general: Callable[[Equations], Formula] = lambda _: FALSE


SCHEDULES = {
    "stream": Schedule(lambda equations, rewriter: stream_variants(without_fast_sums(equations, rewriter), rewriter)),
    "contract": Schedule(
        contract_variants,
        goes_first=has_matmul_result,
        # A stream loads one side again for each point of the other, so it is only for calls that leave tiles empty.
        overtakes=lambda equations: {"product": FILLS_TILES} if sums_whole_matmuls(equations) else {},
        is_poor=lambda equations: any(map(_is_masked, streams_in(equations))),  # it would keep every score in scratch
        loses_to_general=when_tiny,
    ),
}


def fast_variants(equations: Equations, rewriter: Rewriter, peeled: int = 0) -> tuple[list[Variant], Missed | None]:
    """By schedule, until every call is served. With none, why the first schedule that nearly had some could not."""
    if when_tiny(equations) is TRUE:
        return [], None
    found: list[Variant] = []
    overtaking: dict[tuple[str, str], Formula] = {}
    missed = None
    for name in sorted(SCHEDULES, key=lambda name: not SCHEDULES[name].goes_first(equations)):
        overtakes = SCHEDULES[name].overtakes(equations) if found else {}
        overtaking |= {(name, variant): when for variant, when in overtakes.items()}
        try:
            found += _offered(name, equations, rewriter) if overtakes or _unserved(found) is not FALSE else []
        except Missed as reason:
            missed = missed or reason
    is_poor = not found or SCHEDULES[found[0].schedule].is_poor(equations) or slow_product(found[0])
    if peeled < _MOST_PEELS and is_poor and (staged := _after_a_stream(equations, rewriter, peeled + 1)):
        return staged + found, None
    ahead = [replace(e, preferred=overtaking[e.schedule, e.name]) for e in found if (e.schedule, e.name) in overtaking]
    return ahead + [each for each in found if (each.schedule, each.name) not in overtaking], None if found else missed


def _is_masked(reducer: Reduce) -> bool:
    return reducer.predicate is not TRUE or not all(index.is_rectangular for index in reducer.indices)


def slow_product(variant: Variant) -> Reduce | None:
    general = (reducer for launch in variant.launches if launch.body is None for reducer in launch.fusion.reducers)
    return next(filter(is_matmul, general), None)


def _after_a_stream(equations: Equations, rewriter: Rewriter, number: int) -> list[Variant]:
    """A launch leaves one stream's results in scratch, and the rest is planned afresh. `number` counts the streams."""
    if (peeled := peel(without_fast_sums(equations, rewriter), rewriter)) is None:
        return []
    stores, rest = peeled
    try:
        streams = [each for each in _offered("stream", stores, rewriter) if each.is_portable]
    except Missed:
        return []
    if not streams:
        return []
    for name in dict.fromkeys(each.tensor.name for stream in streams for each in stream.scratch):
        rewriter.reserve(name)
    fast, missed = fast_variants(rest, rewriter, number)
    if missed is not None:
        return []
    later = fast or [make_variant(each) for each in arrangements(rest, rewriter)]
    results = tuple(Scratch(each.target) for each in stores)
    facts = scratch_facts([each.tensor for each in results], with_spans=True)
    later = [replace(each, scratch=results + each.scratch, terms={**facts, **each.terms}) for each in later]
    suffix = "" if number == 1 else f"_{number}"  # or two orders of the same streams would share a name
    return [
        _chained(first, then, f"staged_{then.name}" + f"_after_{first.name}{suffix}" * bool(at), number)
        for at, first in enumerate(streams)
        for then in later
    ]


def _chained(earlier: Variant, later: Variant, name: str, least_suffix: int) -> Variant:
    """Two variants in turn. The earlier's knobs and terms get the least numeric suffix that avoids a clash."""
    own = [each for each in earlier.knobs if each.knob is not config.overlap]  # that one is shared
    variables = [text(each) for each in (*(each.knob for each in own), *earlier.terms)]
    taken = {text(each) for each in (*(each.knob for each in later.knobs), *later.terms)}
    suffix = next(n for n in itertools.count(least_suffix) if taken.isdisjoint(f"{each}_{n}" for each in variables))
    new_knobs = {each.knob: Knob(f"{each.name}_{suffix}") for each in own}
    names = {**new_knobs, **{term: Term(f"{text(term)}_{suffix}") for term in earlier.terms}}
    knobs = (each.renamed(names) for each in own)
    main, *merges = (replace(each, renames=names) for each in earlier.launches)
    return replace(
        later,
        name=name,
        launches=(replace(main, fusion=replace(main.fusion, purpose="early")), *merges, *later.launches),
        scratch=(*(replace(each, renames=names) for each in earlier.scratch), *later.scratch),
        knobs=(*knobs, *later.knobs),
        terms={**{names[term]: replaced(value, names) for term, value in earlier.terms.items()}, **later.terms},
        legal=(*later.legal, *(replaced(each, names) for each in earlier.legal)),
        sensible=(*later.sensible, *(replaced(each, names) for each in earlier.sensible)),
        applies=replaced(earlier.applies, names) & later.applies,
        schedule=earlier.schedule,
    )


def _offered(schedule: str, equations: Equations, rewriter: Rewriter) -> list[Variant]:
    variants, positive = SCHEDULES[schedule].variants(equations, rewriter), []
    # Blocks, groups and pages are taken to start at multiples of their size, and a negative divisor's do not.
    for node in walk(*expressions_of(equations)) if variants else ():
        if isinstance(node, Op) and node.op in ("//", "%") and node.is_integer and node.axes:
            divisor = node.args[1]
            if divisor.is_static and not rewriter.prover.nonnegative(divisor):
                if rewriter.prover.less(divisor, ZERO):
                    raise Missed(node, "it divides an index by a negative number")
                positive.append(divisor >= 0)
    return [replace(each, applies=build.all_of(positive) & each.applies, schedule=schedule) for each in variants]


def with_fallback(fast: list[Variant], equations: Equations, rewriter: Rewriter) -> list[Variant]:
    """The general schedule takes the calls that no fast variant serves, and those in which it is quicker."""
    is_quicker = SCHEDULES[fast[0].schedule].loses_to_general(equations)
    if (applies := _unserved(fast) | is_quicker) is FALSE:
        return fast
    general = replace(make_variant(fallback_arrangement(equations, rewriter)), applies=applies)
    return [*(replace(each, preferred=each.preferred & ~is_quicker) for each in fast), general]


def _unserved(variants: list[Variant]) -> Formula:
    return build.all_of(~variant.applies for variant in variants if variant.is_portable)
