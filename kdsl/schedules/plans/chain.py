"""A plan's stages as one variant. Which variant an earlier stage runs is a knob, such as `variant_1`."""

import functools
import graphlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.plan import KnobRange, Variant
from kdsl.schedules.plans.substitution import substituted
from kdsl.schedules.selection import SCHEDULES, when_served
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import FALSE, TRUE, Const, Knob, Tensor, Term, Variable
from kdsl.semantics.formula import Formula, equal, text, where
from kdsl.semantics.graph import descend


def after(stage: Variant, later: Variant) -> Variant:
    """The later variant, with the launches of a `numbered` stage ahead of its own."""
    return replace(
        later,
        launches=(*stage.launches, *later.launches),
        scratch=(*stage.scratch, *later.scratch),
        knobs=(*stage.knobs, *later.knobs),
        terms=_terms_of([stage, later]),
        legal=(*later.legal, *stage.legal),
        sensible=(*later.sensible, *stage.sensible),
        applies=stage.applies & later.applies,
        schedule=next((each for each in SCHEDULES if each in (stage.schedule, later.schedule)), ""),
        estimate=_estimate(stage) + _estimate(later),
    )


def free_numbers(later: Iterable[Variant]) -> Iterator[int]:
    """Numbers for earlier stages, which end no name that the last stage has, such as that of an index `j_1`."""
    names = [name for variant in later for name in (*(k.name for k in variant.knobs), *map(text, variant.terms))]
    return (n for n in itertools.count(1) if not any(name.endswith(f"_{n}") for name in names))


def numbered(variants: Sequence[Variant], number: int, written: str) -> Variant:
    """One stage that may run any of these variants. Its knobs end in the number, and `written` names its functions."""
    selector = Knob(f"variant_{number}", ValueType.CHOICE)
    choices: list[_Choice] = []
    for variant in variants:
        is_chosen = equal(selector, variant.name) if len(variants) > 1 else TRUE
        choice = _Choice(_renamed(variant, number, is_chosen, written), is_chosen)
        if _knob_order([*choices, choice]) is None:
            choice = _Choice(_renamed(variant, number, is_chosen, written, shares_knobs=False), is_chosen)
        choices.append(choice)
    knobs = [_merged(name, choices) for name in _knob_order(choices) or ()]
    selection = [_selection(selector, choices)] if len(variants) > 1 else []
    return Variant(
        "",
        "",
        tuple(launch for each in choices for launch in each.variant.launches),
        tuple(scratch for each in choices for scratch in each.variant.scratch),
        tuple(replace(each, group=f"_{number}{each.group}") for each in (*selection, *knobs)),
        _terms_of([each.variant for each in choices]),
        tuple(~each.is_chosen | condition for each in choices for condition in each.legal(knobs)),
        tuple(~each.is_chosen | condition for each in choices for condition in each.sensible(knobs)),
        applies=when_served(each.variant for each in choices),
        schedule=variants[0].schedule,
        estimate=_of_the_chosen(choices, [_estimate(each.variant) for each in choices]),
    )


def _renamed(variant: Variant, number: int, is_chosen: Formula, written: str, shares_knobs: bool = True) -> Variant:
    """A stage's variants share their knobs, and a plan its coefficients. Other terms and scratch are their own."""
    suffix = f"_{number}" if is_chosen is TRUE else f"_{variant.name}_{number}"
    private = (each for each in variant.terms if not text(each).startswith(("fitted.", "invariance.")))
    terms = {each: Term(text(each) + suffix, max(each.types)) for each in private}
    knob_suffix = f"_{number}" if shares_knobs else suffix
    knobs = {each.knob: replace(each.knob, name=each.name + knob_suffix) for each in variant.knobs}
    tensors = {each.tensor.name: each.tensor.name + suffix for each in variant.scratch}
    owner = replace(variant, name=f"{written}_{variant.name}")
    launches = (
        replace(
            each,
            when=is_chosen & each.when,
            passed=tensors | {old: tensors[new] for old, new in each.passed.items()},
            owner=owner,
        )
        for each in variant.launches
    )

    def own(tensor: Tensor) -> Tensor:
        return replace(tensor, name=tensors.get(tensor.name, tensor.name), condition=is_chosen & tensor.condition)

    scratch = (replace(e, tensor=own(e.tensor), otherwise=e.otherwise and own(e.otherwise)) for e in variant.scratch)
    ranges = (
        variant.knobs if shares_knobs else tuple(replace(each, group=suffix + each.group) for each in variant.knobs)
    )
    return substituted(replace(variant, launches=tuple(launches), scratch=tuple(scratch), knobs=ranges), terms | knobs)


def _terms_of(variants: list[Variant]) -> dict[Formula, Formula]:
    terms = {term: value for each in variants for term, value in each.terms.items()}
    follows_sizes = build.any_of(each.terms.get(INVARIANCE.follows_sizes, FALSE) for each in variants)
    return terms if follows_sizes is FALSE else terms | {INVARIANCE.follows_sizes: follows_sizes}


def _estimate(variant: Variant) -> Formula:
    return Const(math.inf) if variant.estimate is None else variant.estimate


@dataclass
class _Choice:
    """A variant of an earlier stage, under the names that it has there."""

    variant: Variant
    is_chosen: Formula

    @functools.cached_property
    def knobs(self) -> dict[str, KnobRange]:
        return {each.name: each for each in self.variant.knobs}

    @functools.cached_property
    def needs(self) -> dict[str, list[str]]:
        """For each knob, those that its default and its alternatives depend on."""
        terms = {text(term): value for term, value in self.variant.terms.items()}
        names = {text(each.knob): each.name for each in self.variant.knobs}

        def below(node: Formula) -> Iterable[Formula]:
            return [terms[text(node)]] if isinstance(node, Variable) and text(node) in terms else node.children

        def needed_by(knob: KnobRange) -> list[str]:
            used = (text(each) for each in descend([knob.default, *knob.alternatives], below) if not each.children)
            return [names[each] for each in used if each in names]

        return {each.name: needed_by(each) for each in self.variant.knobs}

    def legal(self, merged: list[KnobRange]) -> Iterator[Formula]:
        yield from (self.variant.applies, *self.variant.legal)
        for knob in merged:
            if (own := self.knobs.get(knob.name)) is not None and len(own.values) < len(knob.values):
                yield build.any_of(equal(knob.knob, value) for value in own.values)

    def sensible(self, merged: list[KnobRange]) -> Iterator[Formula]:
        yield from self.variant.sensible
        yield from (equal(knob.knob, knob.values[0]) for knob in merged if knob.name not in self.knobs)


def _knob_order(choices: list[_Choice]) -> list[str] | None:
    """Each knob after those that it depends on. None if two variants need them in opposite orders."""
    order = graphlib.TopologicalSorter[str]()
    for name, needed in (each for choice in choices for each in choice.needs.items()):
        order.add(name, *needed)
    try:
        return list(order.static_order())
    except graphlib.CycleError:
        return None


def _selection(selector: Knob, choices: list[_Choice]) -> KnobRange:
    """By default, the first portable variant that is preferred. Each that is preferred is an alternative."""
    variants = [each.variant for each in choices]
    portable = [each for each in variants if each.is_portable]
    ranked = [(each.applies & each.preferred, each) for each in portable] + [(each.applies, each) for each in portable]
    default: Formula = Const(variants[0].name)
    for condition, variant in reversed(ranked):
        default = where(condition, variant.name, default)
    others = tuple(where(each.applies & each.preferred, each.name, default) for each in variants)
    return KnobRange(selector, tuple(each.name for each in variants), default, alternatives=others)


def _merged(name: str, choices: list[_Choice]) -> KnobRange:
    """A knob with every choice's values. Under a choice that lacks it, it takes the first."""
    own = [each.knobs.get(name) for each in choices]
    present = list(filter(None, own))
    values = list(dict.fromkeys(value for each in present for value in each.values))
    values = values if isinstance(values[0], str) else sorted(values)
    offers = [(each.default, *each.alternatives) if each else (Const(values[0]),) for each in own]
    places = range(max(map(len, offers)))
    default, *others = (_of_the_chosen(choices, [each[min(at, len(each) - 1)] for each in offers]) for at in places)
    return replace(
        present[0],
        values=tuple(values),
        default=default,
        alternatives=tuple(others),
        is_fragile=any(each.is_fragile for each in present),
        splits_batch=all(each.splits_batch for each in present),
    )


def _of_the_chosen(choices: list[_Choice], formulas: list[Formula]) -> Formula:
    result = formulas[-1]
    for choice, formula in zip(reversed(choices[:-1]), reversed(formulas[:-1]), strict=True):
        result = where(choice.is_chosen, formula, result)
    return result
