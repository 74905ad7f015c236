"""Equations as stores and atomic sums."""

from kdsl.diagnostics import Span
from kdsl.emit import operators, steps
from kdsl.emit.parameters import Parameters
from kdsl.emit.values import Values
from kdsl.schedules.plan import BoundsCheck, Launch
from kdsl.semantics import build, printing
from kdsl.semantics.expr import FALSE, TRUE, Expr, loads_in
from kdsl.semantics.kernel import Equation
from kdsl.semantics.printing import Text, call

_LONGEST_STORE = 64


class Stores:
    def __init__(self, launch: Launch, parameters: Parameters, values: Values) -> None:
        self._launch = launch
        self._parameters = parameters
        self._values = values
        self._loaded = {load.tensor for load in loads_in(*launch.fusion.expressions)}

    def prepare(self, equations: tuple[Equation, ...]) -> list[tuple[steps.Step, Span | None]]:
        """Computes the values and addresses here, and returns the steps that store them, each with its spec line."""
        values = self._values
        together: list[tuple[Equation, steps.Step]] = []
        unless: dict[Equation, Expr] = {}
        for pair, even, odd in values.pairs.among_stores(equations):
            halves = (values.memory.spanning(self._rounded(e), [e.value], e.indices) for e in (even, odd))
            value = call("tl.interleave", *halves)
            address, mask = values.pairs.access(pair, even.indices, even.predicate)
            store = steps.Store(address.text, value.text, mask.text, False, self._policy(even))
            together.append((even, self._when(pair.condition, store)))
            unless[even] = unless[odd] = pair.condition
        needed = [(each, build.negate(unless.get(each, FALSE))) for each in equations]
        alone = [(each, self._when(when, self._store(each))) for each, when in needed if when is not FALSE]
        stores = [(step, _span_of(equation)) for equation, step in alone + together]
        overwrites = any(equation.target in self._loaded for equation in equations)
        return [(steps.Barrier(), None), *stores] if overwrites else stores

    def _when(self, condition: Expr, step: steps.Step) -> steps.Step:
        return step if condition is TRUE else steps.When(self._values.text(condition).text, [step])

    def _rounded(self, equation: Equation) -> Text:
        value, element = self._values.tensor(equation.value), equation.target.element
        return operators.narrowed(value, equation.value, element, self._parameters.element(element))

    def _policy(self, equation: Equation) -> str | None:
        if "cache" not in self._launch.knobs or equation.target.role == "scratch" or equation.accumulates:
            return None
        return self._parameters.constant("EVICT_STORES", "'evict_first' if config.cache == 'bypass' else ''")

    def _store(self, equation: Equation) -> steps.Step:
        target, values = equation.target, self._values
        if isinstance(equation, BoundsCheck):
            step, is_needed = assertion(equation, values), self._parameters.presence_of(target)
            return step if is_needed is None else steps.When(is_needed, [step])
        value = self._rounded(equation)
        present = self._parameters.presence_of(target)
        address, mask = values.memory.access(target, equation.subscripts, equation.indices, equation.predicate)
        if self._launch.fusion.reducers and self._launch.tiling.dimensions.keys().isdisjoint(equation.indices):
            address = call("tl.broadcast_to", address, values.tiles.shape(()))  # reductions keep their dimensions
        if present is None and len(f"{address}{value}{mask}") > _LONGEST_STORE:
            address = values.memory.named_address(target, address, equation.indices, _span_of(equation))
        policy = self._policy(equation)
        store = steps.Store(address.text, value.text, mask.text if mask else None, equation.accumulates, policy)
        return store if present is None else steps.When(present, [store])


def assertion(check: BoundsCheck, values: Values, traps: str | None = None) -> steps.Step:
    fails = values.mask(check.indices, [check.value]) if values.mask(check.indices) else values.tensor(check.value)
    assert fails is not None
    return steps.Assert(printing.apply("~", fails).text, check.message, traps)


def _span_of(equation: Equation) -> Span | None:
    return None if equation.target.role in ("scratch", "check") else equation.span
