"""Configurations: a variant and a value for each of its knobs."""

import contextlib
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kdsl.runtime.description import Knob, Value, Variant
from kdsl.runtime.formula import Values, evaluate
from kdsl.runtime.search import nearest, rated_candidates

Config = Mapping[str, Value]  # "variant", then the knobs by name
SLAB_NUMBER = "slab.number"
_MOST_REPAIRS = 20_000


def variant_of(config: Config, variants: tuple[Variant, ...]) -> Variant | None:
    return next((variant for variant in variants if variant.name == config.get("variant")), None)


class _Known(dict[str, Any]):
    """A call's values and some knobs, with the variant's terms worked out when they are asked for."""

    def __init__(self, variant: Variant, values: Values) -> None:
        super().__init__(values)
        self._terms = variant.term_formulas
        self._found: dict[str, Any] = {}  # apart from the values, so that a copy of those shadows no term

    def __missing__(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = evaluate(self._terms[name], self)
        return self._found[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self or name in self._terms:
            self._found.clear()
        super().__setitem__(name, value)


def with_knobs(variant: Variant, config: Config, values: Values) -> dict[str, Any]:
    return _Known(variant, {**values, **{knob.variable: config[knob.name] for knob in variant.knobs}})


def applies(variant: Variant, values: Values) -> bool:
    return _all_hold((variant.applies,), _Known(variant, values))


def offers(knob: Knob, value: object) -> bool:
    return type(value) is type(knob.values[0]) and value in knob.values


def is_legal(variant: Variant, config: Config, values: Values) -> bool:
    if not applies(variant, values) or any(not offers(knob, config.get(knob.name)) for knob in variant.knobs):
        return False
    known = with_knobs(variant, config, values)
    if not _all_hold(variant.legal, known):
        return False
    known[SLAB_NUMBER] = last = evaluate(variant.slabs, known) - 1
    return last == 0 or _all_hold((variant.applies, *variant.legal), known)  # the last slab may be shorter


def allows(variants: tuple[Variant, ...], config: Config, values: Values) -> bool:
    variant = variant_of(config, variants)
    return variant is not None and is_legal(variant, config, values)


def is_sensible(variant: Variant, config: Config, values: Values) -> bool:
    return is_legal(variant, config, values) and _all_hold(variant.sensible, with_knobs(variant, config, values))


def may_be_sensible(variant: Variant, partial: Config, values: Values) -> bool:
    """Whether no condition fails on the knobs that are set so far."""
    known = _Known(
        variant, {**values, **{knob.variable: partial[knob.name] for knob in variant.knobs if knob.name in partial}}
    )
    for condition in (*variant.legal, *variant.sensible):
        with contextlib.suppress(KeyError):
            if not _all_hold((condition,), known):
                return False
    return True


def with_defaults(variant: Variant, partial: Config, values: Values) -> Config:
    known = _Known(variant, values)
    config: dict[str, Value] = {"variant": variant.name}
    for knob in variant.knobs:
        value = partial[knob.name] if knob.name in partial else nearest(knob, evaluate(knob.default, known))
        known[knob.variable] = config[knob.name] = value
    return config


def defaults_given(variant: Variant, config: Config, values: Values) -> Config:
    """The value that each knob would take, given the others."""
    known = with_knobs(variant, config, values)
    return {knob.name: nearest(knob, evaluate(knob.default, known)) for knob in variant.knobs}


def is_preferred(variant: Variant, values: Values) -> bool:
    return _all_hold((variant.preferred,), _Known(variant, values))


def default_config(variants: tuple[Variant, ...], values: Values) -> Config | None:
    """The one with the least estimate. None if a spec's `tune` block rules out everything."""
    return next(ranked(variants, values), None)


def ranked(variants: tuple[Variant, ...], values: Values) -> Iterator[Config]:
    """The candidates of the variants that are preferred, from the least estimate up, and then those of the others."""
    offered = [each for each in variants if applies(each, values)]
    for wanted in (True, False):
        weighed = (each for each in offered if is_preferred(each, values) == wanted)
        rated = [each for variant in weighed for each in _rated(variant, values)]
        yield from (config for _, config in sorted(rated, key=operator.itemgetter(0)))


def variant_default(variant: Variant, values: Values) -> Config | None:
    return min(_rated(variant, values), key=operator.itemgetter(0), default=(0, None))[1]


def candidates(variant: Variant, values: Values) -> list[Config]:
    """The legal configurations in which each knob has its default or an alternative to it."""
    return [config for _, config in rated_candidates(variant, values)]


def _rated(variant: Variant, values: Values) -> Sequence[tuple[float, Config]]:
    """Its candidates, or if none is legal, the nearest configuration that is."""
    rated = rated_candidates(variant, values)
    if variant.slabs != "1":  # the search sees only the first
        rated = [each for each in rated if is_legal(variant, each[1], values)]
    if rated:
        return rated
    repaired = nearest_legal(variant, {}, values)
    return [] if repaired is None else [(estimate(variant, repaired, values), repaired)]


def estimate(variant: Variant, config: Config, values: Values) -> float:
    """Microseconds. Sizes that leave it undefined, as empty tensors may, make it infinite."""
    try:
        return float(evaluate(variant.estimate, with_knobs(variant, config, values)))
    except (ArithmeticError, ValueError):
        return math.inf


def nearest_legal(variant: Variant, fixed: Config, values: Values) -> Config | None:
    """The other knobs' defaults, or the legal configuration nearest to them."""
    if not applies(variant, values):
        return None
    chosen = with_defaults(variant, fixed, values)
    if is_legal(variant, chosen, values):
        return chosen
    smallest = {**chosen, **{knob.name: knob.values[0] for knob in variant.knobs}}
    if not _all_hold(variant.legal[:1], with_knobs(variant, smallest, values)):
        return None  # the first condition is that the tiles fit
    # A plan's stages have too many knobs between them for a search to get far.
    halved = _with_tiles_halved(variant, fixed, values) if any(knob.group for knob in variant.knobs) else ()
    nearby = (each for each in itertools.chain(halved, _outwards(variant, chosen)) if fixed.items() <= each.items())
    return next((each for each in nearby if is_legal(variant, each, values)), None)


def smaller(variant: Variant, config: Config, values: Values) -> Iterator[Config]:
    """Ever smaller legal configurations: stages down to two, the largest tile halved, one stage, narrower merges."""
    knobs = {knob.name: knob for knob in variant.knobs}

    def lowered(name: str) -> Config | None:
        at = knobs[name].values.index(config[name])
        changed = {**config, name: knobs[name].values[at - 1]} if at else None
        return changed if changed is not None and is_legal(variant, changed, values) else None

    def largest_first(kind: str, least: int = 1) -> list[str]:
        names = (name for name in knobs if name.startswith(kind) and int(config[name]) >= least)
        return sorted(names, key=lambda name: -int(config[name]))

    while True:
        order = largest_first("stages", 3) + largest_first("tile.") + largest_first("stages") + largest_first("merge")
        if (found := next(filter(None, map(lowered, order)), None)) is None:
            return
        yield (config := found)


def neighbours(variant: Variant, config: Config) -> Iterator[Config]:
    """The configurations that are one step away in one knob."""
    for knob in variant.knobs:
        at = knob.values.index(config[knob.name])
        for other, value in enumerate(knob.values):
            if abs(other - at) == 1 or (other != at and isinstance(value, str)):
                yield {**config, knob.name: value}


def _with_tiles_halved(variant: Variant, fixed: Config, values: Values) -> Iterator[Config]:
    """For each stage, the defaults that go with ever smaller tiles of its own."""
    for group in dict.fromkeys(knob.group for knob in variant.knobs):
        tiles = [k for k in variant.knobs if k.group == group and k.name.startswith("tile.") and k.name not in fixed]
        config, shrunk = with_defaults(variant, fixed, values), dict(fixed)
        while larger := [knob for knob in tiles if config[knob.name] != knob.values[0]]:
            knob = max(larger, key=lambda each: int(config[each.name]))
            shrunk |= {each.name: config[each.name] for each in tiles}
            shrunk[knob.name] = knob.values[knob.values.index(config[knob.name]) - 1]
            yield (config := with_defaults(variant, shrunk, values))


def _outwards(variant: Variant, start: Config) -> Iterator[Config]:
    queue, seen = deque([start]), {tuple(start.values())}
    while queue and len(seen) < _MOST_REPAIRS:
        yield queue[0]
        for each in neighbours(variant, queue.popleft()):
            if tuple(each.values()) not in seen:
                seen.add(tuple(each.values()))
                queue.append(each)


def _all_hold(conditions: tuple[str, ...], values: Values) -> bool:
    try:
        return all(evaluate(condition, values) for condition in conditions)
    except ArithmeticError:
        return False
