"""One variant from two that run in turn. The earlier one's knobs and terms get names of their own."""

import itertools
from dataclasses import replace

from kdsl.schedules.formulas import knob_variable, renamed
from kdsl.schedules.plan import Variant

_SHARED_KNOB = "overlap"


def chained(earlier: Variant, later: Variant, name: str, least: int) -> Variant:
    """They end in the first number from `least` that the later variant has no use for."""
    own = [knob for knob in earlier.knobs if knob.name != _SHARED_KNOB]
    variables = (*(knob_variable(knob.name) for knob in own), *earlier.terms)
    taken = {*(knob_variable(knob.name) for knob in later.knobs), *later.terms}
    number = next(n for n in itertools.count(least) if taken.isdisjoint(f"{each}_{n}" for each in variables))
    names = {each: f"{each}_{number}" for each in variables}
    knobs = (replace(knob, name=f"{knob.name}_{number}", default=renamed(knob.default, names)) for knob in own)
    main, *merges = (replace(each, renames=names) for each in earlier.launches)
    return replace(
        later,
        name=name,
        launches=(replace(main, fusion=replace(main.fusion, purpose="early")), *merges, *later.launches),
        scratch=(*(replace(each, renames=names) for each in earlier.scratch), *later.scratch),
        knobs=(*knobs, *later.knobs),
        terms={**{renamed(name, names): renamed(term, names) for name, term in earlier.terms.items()}, **later.terms},
        legal=tuple(dict.fromkeys((*later.legal, *(renamed(each, names) for each in earlier.legal)))),
        sensible=(*later.sensible, *(renamed(each, names) for each in earlier.sensible)),
        applies=" and ".join(f"({each})" for each in (renamed(earlier.applies, names), later.applies)),
    )
