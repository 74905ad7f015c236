"""From the shapes and strides of a call that is not warm to its launches, by two traces and two look-ups.

The first trace checks the sizes and gives their class, which has a configuration. The second gives that configuration's
grids and arguments, and what its binaries are specialised on. Where a guard fails, the usual code runs and is traced
again, so it alone explains what is wrong with a call.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kdsl.runtime import configs, formula, symbolic
from kdsl.runtime.binding import Binding, Solver, named_faults
from kdsl.runtime.call import Call
from kdsl.runtime.chooser import Setback
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Signature
from kdsl.runtime.geometry import geometry_of
from kdsl.runtime.internals import TRITON_LOCK
from kdsl.runtime.internals.compiler import Failure, Request, depends_on_configuration
from kdsl.runtime.layout import Layout
from kdsl.runtime.trace import Trace, example, varying

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Kernel

Views = Sequence[Any]  # for each tensor None, or its shape and its strides
_Traced = Callable[[Views], Any]
_Place = tuple[int, int, int]  # of a number in the views: the tensor, its shape or its strides, and the dimension
_MOST_TRACES, _MOST_CLASSES = 32, 65536
_SHAPE, _STRIDES = 0, 1
_ILLEGAL = (None, None)


@dataclass(eq=False)
class Plan:
    """A configuration, for the calls of one path."""

    config: Config
    traces: list[_Traced] = field(default_factory=list)
    outcomes: dict[Any, Call | Setback] = field(default_factory=dict)  # by what the binaries are specialised on


@dataclass(eq=False)
class _Path:
    """The calls whose checks take the same branches, as those with a batch of 1 may not."""

    classify: _Traced
    describe: _Traced  # the nominal call
    plans: dict[tuple[Any, ...], Plan] = field(default_factory=dict)  # by configuration
    chosen: dict[tuple[Any, ...], Plan] = field(default_factory=dict)  # by class, and the setbacks so far


@dataclass(frozen=True)
class Missing:
    """Binaries that a call needs, and that have not been loaded."""

    plan: Plan
    specialisation: Any
    views: Views = field(compare=False)


class Dispatcher:
    """For the calls of a kernel that differ only in shapes and strides."""

    def __init__(self, kernel: Kernel, first: Binding) -> None:
        self._kernel, self._first, self.device = kernel, first, first.device
        self._scalars = [0 if first.values[f"given.{each.name}"] else None for each in kernel.signature.scalars]
        self._options = [first.values.get(each.name, each.default) for each in kernel.signature.options]
        self._chooser = kernel.chooser(first.gpu)
        self._paths: list[_Path] = []
        self._first_seen: dict[_Place, int] = {}
        self._varied: set[_Place] = set()

    def call_for(self, views: Views) -> Call:
        while isinstance(found := self.find(views), Missing):
            self.load(found)
        return found

    def find(self, views: Views) -> Call | Missing:
        """It compiles nothing."""
        path, size_class = self._classify(views)
        setbacks: tuple[Setback, ...] = ()
        while True:
            plan = path.chosen.get((size_class, setbacks)) or self._choose(path, size_class, setbacks, views)
            specialisation, geometry = self._launches(plan, views)
            outcome = plan.outcomes.get(specialisation)
            if outcome is None:
                return Missing(plan, specialisation, views)
            if isinstance(outcome, Call):
                return outcome.resized(geometry)
            setbacks += (outcome,)

    def requests(self, missing: Missing) -> list[Request]:
        return [step.request for step in self._kernel.launches(self.bind(missing.views), missing.plan.config).steps]

    def load(self, missing: Missing) -> None:
        with TRITON_LOCK:
            outcome = self._attempt(self.bind(missing.views), missing.plan.config)
        missing.plan.outcomes[missing.specialisation] = outcome

    def bind(self, views: Views, trace: Trace | None = None) -> Binding:
        kernel, passed = self._kernel, {}
        for tensor, view in zip(kernel.signature.tensors, views, strict=True):
            if view is not None:
                like = self._first.layouts[tensor.name]
                passed[tensor] = Layout(like.dtype, tuple(view[_SHAPE]), view[_STRIDES], like.aligned)
        with named_faults(kernel.name):
            solver = (_TracedSolver if trace else Solver)(kernel.signature, passed, self._scalars, self._options)
            solver.values |= {formula.TRACE: trace} if trace else {}
            return replace(self._first, layouts=solver.solve(), values=solver.values, defaults=solver.defaults())

    def _attempt(self, binding: Binding, config: Config) -> Call | Setback:
        """An entry was tuned on another call, and a default goes by estimates, so either may fail to compile."""
        kernel = self._kernel
        if self._chooser.is_fixed:
            return kernel.prepare(binding, config)
        if (setback := kernel.known_setback(binding, config)) is None:
            try:
                return kernel.prepare(binding, config)
            except Exception as failure:
                setback = kernel.known_setback(binding, config)
                if setback is None and not depends_on_configuration(failure):
                    raise
                setback = setback or Setback(config, Failure.of(failure))
        if setback.failure is not None and not setback.failure.depends_on_configuration:
            fault = f"{kernel.name}: '{config['variant']}' does not compile, so calls take the next best"
            warnings.warn(f"{fault}\n{setback.failure.message}", RuntimeWarning, stacklevel=1)
        return setback

    def _classify(self, views: Views) -> tuple[_Path, Any]:
        for path in self._paths:
            if (size_class := path.classify(views)) is not None:
                if path is not self._paths[0]:
                    self._paths = _with_first(path, self._paths)
                return path, size_class
        self.bind(views)
        nominal = self._chooser.nominal(self.bind(_as_symbols(views, trace := Trace(), ()), trace))
        layouts = {name: (each.dtype, each.shape, each.strides, each.aligned) for name, each in nominal.layouts.items()}
        classify = trace.function(varying((nominal.values, layouts)))
        trace.assume_guards()
        known = {name: value for name, value in nominal.known.items() if name != formula.TRACE}
        path = _Path(classify, trace.function((known, layouts)))
        self._paths = _with_first(path, self._paths)
        return path, _on_its_example(path.classify, views)

    def _choose(self, path: _Path, size_class: Any, setbacks: tuple[Setback, ...], views: Views) -> Plan:
        shared = self._chooser.for_class(self._nominal(path, views), setbacks)
        choice = shared or self._chooser.for_call(self.bind(views), setbacks)
        if (plan := path.plans.get(name := tuple(choice.config.items()))) is None:
            plan = path.plans[name] = Plan(choice.config, outcomes={None: Setback(choice.config)})
        if len(path.chosen) >= _MOST_CLASSES:
            path.chosen.clear()
        if shared:
            path.chosen[size_class, setbacks] = plan
        return plan

    def _nominal(self, path: _Path, views: Views) -> Binding:
        if (described := path.describe(views)) is None:
            return self._chooser.nominal(self.bind(views))
        known, layouts = described
        return self._first.knowing(known, {name: Layout(*each) for name, each in layouts.items()})

    def _launches(self, plan: Plan, views: Views) -> Any:
        for traced in plan.traces:
            if (found := traced(views)) is not None:
                if traced is not plan.traces[0]:
                    plan.traces = _with_first(traced, plan.traces)
                return found
        traced = self._trace_launches(plan.config, views)
        plan.traces = _with_first(traced, plan.traces)
        return _on_its_example(traced, views)

    def _trace_launches(self, config: Config, views: Views) -> _Traced:
        kernel, trace = self._kernel, Trace()
        binding = self.bind(_as_symbols(views, trace, self._steady(views)), trace)
        self._chooser.nominal(binding)
        trace.assume_guards()
        if not configs.allows(kernel.variants, config, binding.known):
            return trace.function(_ILLEGAL)
        program = kernel.launches(binding, config)
        specialised = varying(tuple(step.request.specialised() for step in program.steps))
        geometry = geometry_of(kernel.name, kernel.signature, binding, program)
        return trace.function(((object(), *specialised), geometry))

    def _steady(self, views: Views) -> set[_Place]:
        """Once some numbers have changed between calls, the rest are taken for constants, such as a model's widths."""
        numbers = {
            (at, part, dimension): number
            for at, view in enumerate(views)
            for part in ((_SHAPE, _STRIDES) if view else ())
            for dimension, number in enumerate(view[part])
        }
        self._varied |= {place for place, own in numbers.items() if self._first_seen.setdefault(place, own) != own}
        return numbers.keys() - self._varied if self._varied else set()


class _TracedSolver(Solver):
    def solution(self, text: str, unknown: str, length: int) -> Any:
        """One that cannot be written as a formula stays as it is. The dimension is checked against it afterwards."""
        examples = {name: example(value) for name, value in self.values.items() if name != formula.TRACE}
        if (size := formula.solve(text, unknown, example(length), examples)) is None:
            return None
        if (inverse := symbolic.invert(formula.parse(text), unknown, length, self.values)) is not None:
            return inverse
        with contextlib.suppress(ArithmeticError):
            at_0, at_1 = (formula.evaluate(text, self.values | {unknown: each}) for each in (0, 1))
            if example(linear := (length - at_0) // (at_1 - at_0)) == size:
                return linear
        return int(size)


def views_of(signature: Signature, binding: Binding) -> Views:
    layouts = (binding.layouts[each.name] if each.name in binding.supplied else None for each in signature.tensors)
    return tuple(layout and (layout.shape, layout.strides) for layout in layouts)


def _as_symbols(views: Views, trace: Trace, steady: Container[_Place]) -> Views:
    def traced(at: int, part: int) -> tuple[Any, ...]:
        may_vary = [(at, part, dimension) not in steady for dimension in range(len(views[at][part]))]
        return trace.inputs(f"views[{at}][{part}]", views[at][part], may_vary)

    return [view and (traced(at, _SHAPE), traced(at, _STRIDES)) for at, view in enumerate(views)]


def _with_first(first: Any, items: list[Any]) -> list[Any]:
    """A new list, since other threads may be going through the old one."""
    return [first, *(each for each in items if each is not first)][:_MOST_TRACES]


def _on_its_example(traced: _Traced, views: Views) -> Any:
    found = traced(views)
    assert found is not None, "a trace does not hold for the call that it was made from"
    return found
