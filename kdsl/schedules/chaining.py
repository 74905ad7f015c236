"""Joins two variants that run in turn into one."""

import itertools
from dataclasses import replace

from kdsl.schedules.plan import Variant
from kdsl.semantics.expr import Knob, Term
from kdsl.semantics.formula import config, replaced, text


def chained(earlier: Variant, later: Variant, name: str, least_suffix: int) -> Variant:
    """The earlier variant's knobs and terms get a numeric suffix, the least that clashes with none of the later's."""
    own = [each for each in earlier.knobs if each.knob is not config.overlap]  # that one is shared
    variables = [text(each) for each in (*(each.knob for each in own), *earlier.terms)]
    taken = {text(each) for each in (*(each.knob for each in later.knobs), *later.terms)}
    suffix = next(n for n in itertools.count(least_suffix) if taken.isdisjoint(f"{each}_{n}" for each in variables))
    new_knobs = {each.knob: Knob(f"{each.name}_{suffix}") for each in own}
    names = {**new_knobs, **{term: Term(f"{text(term)}_{suffix}") for term in earlier.terms}}
    knobs = (replace(each, knob=new_knobs[each.knob], default=replaced(each.default, names)) for each in own)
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
