"""Reads a kernel's formulas to find calls: those on each side of a size threshold, and one that a variant serves."""

import ast
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kdsl import runtime
from kdsl.reference.cases import changed, choices_of
from kdsl.runtime import configs
from kdsl.runtime.binding import Binding
from kdsl.runtime.description import Formula, Variant
from kdsl.runtime.formula import Values, evaluate, variables
from kdsl.runtime.internals import gpu
from kdsl.semantics import Case, Kernel, build, static
from kdsl.semantics.expr import Index, Load, Reduce, Size, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.names import python_name
from kdsl.semantics.workloads import size_fault
from kdsl.tuning.offline import case_binding

_DOUBLINGS = 24
_ROUND_SIZES = (16, 32, 64, 128, 256)
_STEP_WEIGHT = 64  # the reference runs many copies of a state, to bound its error


@dataclass(frozen=True)
class Threshold:
    """The condition changes between two values of one size or option, and no call has a value between them."""

    condition: Formula
    name: str
    sides: tuple[int, int]


class Calls:
    """The calls of a kernel on a device, as cases."""

    def __init__(self, kernel: Kernel, built: runtime.Kernel, device: gpu.Device) -> None:
        self.kernel, self.built, self.device = kernel, built, device
        free = (each.name for each in kernel.options if each.choices is None and type(each.default) is int)
        self._names = {python_name(name): name for name in (*kernel.sizes, *free)}

    def binding(self, case: Case) -> Binding:
        return case_binding(self.kernel, self.built, case, self.device)

    def elements(self, case: Case) -> int:
        return sum(each.count for each in self.binding(case).layouts.values())

    def points(self, case: Case) -> int:
        """About how many are in the largest domain. A loaded range counts as the longest dimension it is in."""
        nodes = list(walk(*expressions_of(self.kernel.equations)))
        loads = (each for each in nodes if isinstance(each, Load))
        dimensions = [pair for each in loads for pair in zip(each.subscripts, each.tensor.shape, strict=True)]

        def length(index: Index) -> int:
            own, addressed = build.length(index), [size for at, size in dimensions if index in at.axes]
            lengths = [1]
            for size in [own] if own.is_static else addressed or [Size(name) for name in self.kernel.sizes]:
                with contextlib.suppress(ArithmeticError, ValueError):  # in a branch that the options do not take
                    lengths.append(int(static.evaluate(size, case.values, case.given)))
            return max(lengths)

        domains = [{*each.indices, *each.reach} for each in nodes if isinstance(each, Reduce)]
        counts = [math.prod(map(length, each)) for each in domains]
        for each in self.kernel.equations:
            counts.append(math.prod(map(length, each.indices)) * (_STEP_WEIGHT if each.target.role == "state" else 1))
        return max(counts)

    def serves(self, variant: Variant, case: Case) -> bool:
        return configs.variant_default(variant, self.binding(case).known) is not None

    def thresholds(self, variant: Variant, case: Case) -> Iterator[Threshold]:
        """In whether the variant applies, whether it is preferred, and what its launches do, whatever its knobs."""
        known, knobs = self.binding(case).known, {knob.variable for knob in variant.knobs}
        step = functools.cache(functools.partial(self.step, case))
        for condition in _comparisons(variant):
            if knobs.isdisjoint(_variables(variant, condition)):
                for name in self.sizes_in(variant, condition):
                    holds = functools.partial(value_at, variant, condition, known, name)
                    start = int(case.values[name])
                    least = 0 if name in self.kernel.sizes else -abs(start)
                    if (sides := _first_change(holds, start, step(name), least)) is not None:
                        yield Threshold(condition, name, sides)

    def sizes_in(self, variant: Variant, formula: Formula) -> list[str]:
        """With the options that may be any integer."""
        return [self._names[each] for each in _variables(variant, formula) if each in self._names]

    def step(self, case: Case, name: str) -> int:
        """How far it is to the next value that the kernel accepts, or 1 if other sizes must change with it."""
        value = int(case.values[name])
        steps = (step for step in range(1, max(value, 1024) + 1) if value % step == 0 or step.bit_count() == 1)
        moved = ((step, replace(case, values={**case.values, name: value + step})) for step in steps)
        return next((step for step, each in moved if size_fault(self.kernel, each) is None), 1)

    def served_by(self, variant: Variant, case: Case) -> Case | None:
        """A small case near this one. Each change is the one that leaves the fewest parts of `applies` failing."""
        parts, facts = _conjuncts(variant.applies), self.device.values
        if any(facts.keys() >= {*variables(part)} and not evaluate(part, facts) for part in parts):
            return None

        def badness(each: Case) -> tuple[int, int]:
            known = without_knobs(variant, self.binding(each).known)
            return sum(not _value(part, known) for part in parts), self.elements(each)

        while failing := badness(case)[0]:
            best = min(self._neighbours(variant, case), key=badness, default=case)
            if badness(best)[0] >= failing:
                return None
            case = best
        return case if self.serves(variant, case) else None

    def _neighbours(self, variant: Variant, case: Case) -> Iterator[Case]:
        kernel = self.kernel
        values = [(name, value) for name, each in choices_of(kernel).items() for value in each]
        values += itertools.product(self._names.values(), _ROUND_SIZES)
        values += [(each.name, side) for each in self.thresholds(variant, case) for side in each.sides if side]
        moved = [changed(kernel, case, {name: value}) for name, value in dict.fromkeys(values)]
        moved += [changed(kernel, replace(case, given=case.given ^ {name}), {}) for name in kernel.optional_names]
        moved += [changed(kernel, transposed(kernel, case, [each.name]), {}) for each in kernel.inputs]
        return filter(None, moved)


def transposed(kernel: Kernel, case: Case, names: Iterable[str]) -> Case:
    """With the last two dimensions of these inputs swapped in memory."""
    ranks = {each.name: len(each.shape) for each in kernel.inputs if not each.optional or each.name in case.given}
    orders = {name: (*range(rank - 2), rank - 1, rank - 2) for name in names if (rank := ranks.get(name, 0)) > 1}
    return replace(case, orders={**case.orders, **orders})


def without_knobs(variant: Variant, known: Values) -> Values:
    return configs.with_knobs(replace(variant, knobs=()), {}, known)


def uses_knobs(variant: Variant, formula: Formula) -> bool:
    return not {knob.variable for knob in variant.knobs}.isdisjoint(_variables(variant, formula))


def value_at(variant: Variant, formula: Formula, known: Values, name: str, value: int) -> Any:
    """The formula's value if one size were another. None if it would have none."""
    return _value(formula, without_knobs(variant, {**known, python_name(name): value}))


def _value(formula: Formula, known: Values) -> Any:
    try:
        return evaluate(formula, known)
    except (ArithmeticError, ValueError, KeyError):  # a KeyError is for a fact about a tensor that is absent
        return None


def _first_change(holds: Callable[[int], Any], start: int, step: int, least: int) -> tuple[int, int] | None:
    """By doubling and then bisection, among the values that are a whole number of steps from the start."""
    ladder = [start - (start - least) // step * step, start, *(start + (step << n) for n in range(_DOUBLINGS))]
    rungs = ((value, truth) for value in ladder if (truth := holds(value)) is not None)
    for (low, below), (high, above) in itertools.pairwise(rungs):
        if below != above:
            while high - low > step:
                middle = low + (high - low) // step // 2 * step
                low, high = (middle, high) if holds(middle) == below else (low, middle)
            return low, high
    return None


def _comparisons(variant: Variant) -> list[Formula]:
    """Those of order. `fit(length, limit)` counts as one, since past the limit a loop takes a second tile."""
    formulas = [variant.applies, variant.preferred, *(each.exists or "True" for each in variant.scratch)]
    for launch in (*variant.checks, *variant.launches):
        formulas += [launch.programs, launch.checkers, *launch.values, *(each.when for each in launch.descriptors)]
    terms = dict(variant.terms)
    formulas += [terms[name] for name in _variables(variant, *formulas) if name in terms]
    return list(dict.fromkeys(found for each in formulas for found in _comparisons_in(each)))


@functools.cache
def _comparisons_in(formula: Formula) -> list[Formula]:
    found = []
    for node in ast.walk(ast.parse(formula, mode="eval")):
        match node:
            case ast.Compare(_, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], _):
                found.append(ast.unparse(node))
            case ast.Call(ast.Name("fit"), [length, _]):
                found.append(f"({ast.unparse(length)}) <= {ast.unparse(node)}")
    return found


def _variables(variant: Variant, *formulas: Formula) -> list[str]:
    """With those of the terms that they use."""
    terms, found = dict(variant.terms), list(dict.fromkeys(name for each in formulas for name in variables(each)))
    for name in found:
        found += [each for each in variables(terms.get(name, "0")) if each not in found]
    return found


def _conjuncts(formula: Formula) -> list[Formula]:
    match ast.parse(formula, mode="eval").body:
        case ast.BoolOp(ast.And(), parts):
            return [each for part in parts for each in _conjuncts(ast.unparse(part))]
    return [formula]
