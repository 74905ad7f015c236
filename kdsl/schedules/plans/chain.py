"""A plan's stages as one variant. Which variant an earlier stage runs is a knob, such as `variant_1`."""

import functools
import graphlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kdsl.schedules.invariance import INVARIANCE
from kdsl.schedules.plan import KnobRange, Launch, Scratch, Variant
from kdsl.schedules.selection import SCHEDULES
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import FALSE, TRUE, Const, Knob, Term, Variable
from kdsl.semantics.formula import Formula, Substitution, equal, replaced, text, where
from kdsl.semantics.graph import descend


def after(stage: Variant, later: Variant) -> Variant:
    """The later variant, with the launches of a `numbered` stage ahead of its own."""
    assert stage.estimate is not None and later.estimate is not None
    terms = {**stage.terms, **later.terms}
    if follows := [
        each.terms[INVARIANCE.follows_sizes] for each in (stage, later) if INVARIANCE.follows_sizes in each.terms
    ]:
        terms[INVARIANCE.follows_sizes] = build.any_of(follows)
    return replace(
        later,
        launches=(*stage.launches, *later.launches),
        scratch=(*stage.scratch, *later.scratch),
        knobs=(*stage.knobs, *later.knobs),
        terms=terms,
        legal=(*later.legal, *stage.legal),
        sensible=(*later.sensible, *stage.sensible),
        applies=stage.applies & later.applies,
        schedule=next((each for each in SCHEDULES if each in (stage.schedule, later.schedule)), ""),
        estimate=stage.estimate + later.estimate,
    )


def free_numbers(later: Iterable[Variant]) -> Iterator[int]:
    """Numbers for earlier stages, which end no name that the last stage has, such as that of an index `j_1`."""
    names = [name for variant in later for name in (*(k.name for k in variant.knobs), *map(text, variant.terms))]
    return (n for n in itertools.count(1) if not any(name.endswith(f"_{n}") for name in names))


def numbered(variants: Sequence[Variant], number: int) -> Variant:
    """One stage that may run any of these variants. Its knobs end in the number."""
    selector = Knob(f"variant_{number}", ValueType.CHOICE)
    choices: list[_Choice] = []
    for variant in variants:
        if _knob_order([*choices, choice := _Choice(variant, number, selector if len(variants) > 1 else None)]):
            choices.append(choice)
    knobs = [_merged(knob, choices) for knob in _knob_order(choices)]
    follows = build.any_of(each.own(each.variant.terms.get(INVARIANCE.follows_sizes, FALSE)) for each in choices)
    terms = {term: value for each in choices for term, value in each.terms.items()}
    return Variant(
        "",
        "",
        tuple(launch for each in choices for launch in each.launches()),
        tuple(scratch for each in choices for scratch in each.scratch()),
        tuple(
            replace(each, group=f"_{number}{each.group}")
            for each in [*_selection(selector, choices, len(variants) > 1), *knobs]
        ),
        terms | ({} if follows is FALSE else {INVARIANCE.follows_sizes: follows}),
        tuple(~each.is_chosen | condition for each in choices for condition in each.legal(knobs)),
        tuple(~each.is_chosen | condition for each in choices for condition in each.sensible(knobs)),
        applies=build.any_of(each.applies for each in choices if each.variant.is_portable),
        schedule=variants[0].schedule,
        estimate=_of_the_chosen(choices, [each.own(each.variant.estimate or Const(float("inf"))) for each in choices]),
    )


@dataclass
class _Choice:
    """A variant of an earlier stage, under the names that it has there."""

    variant: Variant
    number: int
    selector: Knob | None  # None if the stage has no other

    @functools.cached_property
    def is_chosen(self) -> Formula:
        return TRUE if self.selector is None else equal(self.selector, self.variant.name)

    @functools.cached_property
    def names(self) -> Substitution:
        """The choices share their knobs, and the whole plan shares the model's coefficients."""
        own = (term for term in self.variant.terms if not text(term).startswith("fitted."))
        terms = {term: Term(self._private(text(term)), max(term.types)) for term in own}
        return terms | {each.knob: replace(each.knob, name=f"{each.name}_{self.number}") for each in self.variant.knobs}

    @functools.cached_property
    def terms(self) -> Substitution:
        return {self.names.get(term, term): self.own(value) for term, value in self.variant.terms.items()}

    @functools.cached_property
    def knobs(self) -> dict[str, KnobRange]:
        return {knob.name: knob for knob in (each.renamed(self.names) for each in self.variant.knobs)}

    @functools.cached_property
    def applies(self) -> Formula:
        return self.own(self.variant.applies)

    def own(self, formula: Formula) -> Formula:
        return replaced(formula, self.names)

    def legal(self, merged: list[KnobRange]) -> Iterator[Formula]:
        yield from [] if self.selector is None else [self.applies]
        yield from map(self.own, self.variant.legal)
        for knob in merged:
            if (own := self.knobs.get(knob.name)) is not None and len(own.values) < len(knob.values):
                yield build.any_of(equal(knob.knob, value) for value in own.values)

    def sensible(self, merged: list[KnobRange]) -> Iterator[Formula]:
        yield from map(self.own, self.variant.sensible)
        yield from (equal(knob.knob, knob.values[0]) for knob in merged if knob.name not in self.knobs)

    def launches(self) -> Iterator[Launch]:
        tensors = {each.tensor.name: self._private(each.tensor.name) for each in self.variant.scratch}
        written = self.variant.launches[-1].fusion.equations[-1].target.name
        owner = replace(self.variant, name=f"{written}_{self.variant.name}")
        for launch in self.variant.launches:
            yield replace(
                launch,
                when=self.is_chosen & launch.when,
                starts_early=self.own(launch.starts_early),
                renames=self._after(launch.renames),
                passed=tensors | {old: tensors.get(new, new) for old, new in launch.passed.items()},
                owner=owner,
            )

    def scratch(self) -> Iterator[Scratch]:
        for each in self.variant.scratch:
            name, exists = self._private(each.tensor.name), self.is_chosen & each.tensor.condition
            yield replace(
                each, tensor=replace(each.tensor, name=name, condition=exists), renames=self._after(each.renames)
            )

    def needs(self, knob: KnobRange) -> list[str]:
        """The knobs that its default and its alternatives depend on."""
        terms = {text(term): value for term, value in self.terms.items()}

        def below(node: Formula) -> Iterable[Formula]:
            return [terms[text(node)]] if isinstance(node, Variable) and text(node) in terms else node.children

        by_text = {text(each.knob): name for name, each in self.knobs.items()}
        variables = (each for each in descend([knob.default, *knob.alternatives], below) if isinstance(each, Variable))
        return [by_text[text(each)] for each in variables if text(each) in by_text]

    def _private(self, name: str) -> str:
        return f"{name}_{self.number}" if self.selector is None else f"{name}_{self.variant.name}_{self.number}"

    def _after(self, renames: Substitution) -> Substitution:
        """One substitution that makes these changes and then the stage's."""
        changed = {text(each) for each in renames}
        kept = {old: new for old, new in self.names.items() if text(old) not in changed}
        return kept | {old: self.own(new) for old, new in renames.items()}


def _knob_order(choices: list[_Choice]) -> list[str]:
    """Each knob after those that it depends on. Empty if two variants need them in opposite orders."""
    order = graphlib.TopologicalSorter[str]()
    for choice in choices:
        for name, knob in choice.knobs.items():
            order.add(name, *choice.needs(knob))
    try:
        return list(order.static_order())
    except graphlib.CycleError:
        return []


def _selection(selector: Knob, choices: list[_Choice], is_knob: bool) -> list[KnobRange]:
    """By default, the first portable variant that is preferred. Each that is preferred is an alternative."""
    wanted = [each.applies & each.own(each.variant.preferred) for each in choices]
    portable = [at for at, each in enumerate(choices) if each.variant.is_portable]
    ranked = [*((wanted[at], at) for at in portable), *((choices[at].applies, at) for at in portable)]
    default: Formula = Const(choices[0].variant.name)
    for condition, at in reversed(ranked):
        default = where(condition, choices[at].variant.name, default)
    others = tuple(where(when, each.variant.name, default) for when, each in zip(wanted, choices, strict=True))
    return [KnobRange(selector, tuple(each.variant.name for each in choices), default, alternatives=others)] * is_knob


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
