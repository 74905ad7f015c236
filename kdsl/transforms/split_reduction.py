"""Splits a reducer over programs: each stores its part's result, and a later launch merges the parts in order."""

from dataclasses import dataclass, replace

from kdsl.diagnostics import Span
from kdsl.schedules.nest.fusion import part_of, strided
from kdsl.schedules.plan import Scratch
from kdsl.semantics import build, reducers
from kdsl.semantics.dtypes import INT_ELEMENT, Element
from kdsl.semantics.expr import F32, INT, TRUE, Expr, Index, Load, Reduce, Tensor, axes_in_order, substitute
from kdsl.semantics.kernel import Equation
from kdsl.semantics.primitives import ONLINE
from kdsl.transforms.rewriter import Rewriter, as_indices

_MOST_SPLIT_INDICES = 2


@dataclass(frozen=True)
class Partial:
    scratch: Scratch
    equation: Equation
    load: Load


def can_split(reducer: Reduce) -> bool:
    """Its parts need a rectangular buffer of one type."""
    typed = all(len(each.types) == 1 for each in (reducer, reducer.body))
    return typed and all(index.is_rectangular for index in reducer.reach) and reducer.reach.isdisjoint(reducer.indices)


def split_indices(reducer: Reduce) -> tuple[Index, ...]:
    independent = [index for index in reducer.indices if index.reach.isdisjoint(set(reducer.indices) - {index})]
    return tuple({index.name: index for index in independent}.values())[:_MOST_SPLIT_INDICES]


class Splitter:
    def __init__(self, rewriter: Rewriter, span: Span) -> None:
        self.partials: dict[Reduce, Partial] = {}
        self._rewriter = rewriter
        self._span = span

    def merged(self, reducer: Expr) -> Expr:
        """What takes the reducer's place."""
        assert isinstance(reducer, Reduce)
        # A launch may merge all the parts of one reducer while it works on one part of the next.
        every = {part: replace(part, name=f"{part.name}s") for part in map(part_of, split_indices(reducer))}
        needed = (reducers.maximum_of(reducer), reducer) if reducer.kind in ONLINE else (reducer,)
        loads = (substitute(self._partial(each).load, every) for each in needed)
        return Reduce(reducer.kind, tuple(every.values()), TRUE, *loads)

    def _partial(self, reducer: Reduce) -> Partial:
        if reducer not in self.partials:
            split = split_indices(reducer)
            changes: dict[Index, Expr] = {index: strided(index) for index in split}
            indices = as_indices(*(self._rewriter.substitute(index, changes) for index in reducer.indices))
            predicate, body, *value = (
                self._rewriter.substitute(each, changes) for each in reducer.children[len(indices) :]
            )
            part = Reduce(reducer.kind, indices, predicate, body, *value)
            self._rewriter.moved(reducer, part)
            axes = (*map(part_of, split), *axes_in_order(reducer))
            name = self._rewriter.fresh_name(f"partial_{reducer.kind}{len(self.partials) or ''}")
            shape = tuple(reducers.points_in(axis, self._rewriter.prover) for axis in axes)
            tensor = Tensor(name, _element(reducer), shape, "scratch")
            subscripts = tuple(build.op("-", axis, axis.lo) for axis in axes)
            origin = self._rewriter.origins.get(reducer)
            equation = Equation(tensor, subscripts, part, axes, TRUE, False, origin.span if origin else self._span)
            self.partials[reducer] = Partial(Scratch(tensor), equation, Load(tensor, subscripts))
        return self.partials[reducer]


def _element(reducer: Reduce) -> Element:
    if reducer.types == INT:
        return INT_ELEMENT
    return Element.fixed("f32" if reducer.types == F32 else "i64")
