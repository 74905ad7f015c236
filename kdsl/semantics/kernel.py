"""A checked kernel: all that the reference and the schedules need to know."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kdsl.diagnostics import Span
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import Expr, Index, Load, Tensor
from kdsl.syntax import tree

Value = bool | int | float | str


@dataclass(frozen=True)
class ScalarParameter:
    name: str
    type: ValueType
    default: Expr | None
    optional: bool


@dataclass(frozen=True)
class OptionParameter:
    """A `const`. A choice of function or type is its name, as a string."""

    name: str
    default: Value
    choices: tuple[Value, ...] | None
    is_type: bool = False


Parameter = Tensor | ScalarParameter | OptionParameter


def takes_none(parameter: Parameter) -> bool:
    if isinstance(parameter, ScalarParameter):
        return parameter.optional or parameter.default is not None
    return isinstance(parameter, Tensor) and parameter.optional


@dataclass(frozen=True)
class Equation:
    """`target[subscripts] = value` at each point of `indices` where `predicate` holds.

    The bounds of an index use only those before it. Storing rounds to the target's element type.
    """

    target: Tensor
    subscripts: tuple[Expr, ...]
    value: Expr
    indices: tuple[Index, ...]
    predicate: Expr
    accumulates: bool
    span: Span

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.indices, self.predicate, *self.subscripts, self.value)

    @property
    def destination(self) -> Load:
        """The element that it writes, as a load would read it."""
        return Load(self.target, self.subscripts)


def expressions_of(equations: Iterable[Equation]) -> tuple[Expr, ...]:
    return tuple(part for equation in equations for part in equation.expressions)


def map_equation(equation: Equation, change: Callable[[Expr], Expr]) -> Equation:
    subscripts, value = tuple(map(change, equation.subscripts)), change(equation.value)
    indices = tuple(each for each in map(change, equation.indices) if isinstance(each, Index))
    assert len(indices) == len(equation.indices), "a rewrite turned an index into a value"
    return replace(equation, subscripts=subscripts, value=value, indices=indices, predicate=change(equation.predicate))


@dataclass(frozen=True)
class Requirement:
    """A static condition that a call must meet, and what to say if it does not."""

    condition: Expr
    message: str
    span: Span


class KnobSetting(NamedTuple):
    name: str
    values: tuple[Value, ...]
    span: Span


@dataclass(frozen=True)
class Tuning:
    knobs: tuple[KnobSetting, ...] = ()
    requirements: tuple[Requirement, ...] = ()


@dataclass(frozen=True)
class Case:
    """One shape to run a kernel on: a point of a workload."""

    label: str
    # Every type variable, size and option, and the scalars and one-element tensors that were given a value.
    values: Mapping[str, Value]
    # The optional arguments that are present.
    given: frozenset[str] = frozenset()
    # Equations that give whole tensors. Each may read those before it.
    fills: tuple[Equation, ...] = ()
    # A tensor's dimensions in memory order, slowest first.
    orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def type_of(self, element: Element) -> str:
        return element.name if element.is_fixed else str(self.values[element.name])


@dataclass(frozen=True)
class Gradient:
    """`grad kernel(upstream) -> (inputs) = backward(arguments)`. An argument is a name, or a literal in a tuple.

    `upstream` may stop short of the last outputs. A gradient that reaches one of those is an error.
    """

    upstream: tuple[str, ...]
    inputs: tuple[str, ...]
    backward: str
    arguments: tuple[str | tuple[Value | None], ...]


@dataclass(frozen=True)
class GradientRequest:
    """A `grad NAME` line. `kdsl.gradients` answers it with a `DerivedGradient`."""

    inputs: tuple[str, ...]  # none stands for all
    definitions: Mapping[str, str]  # the text of each `def` that the kernel's choices of function need
    span: Span


class BackwardStep(NamedTuple):
    """A kernel of a derived backward. It takes its arguments by name."""

    kernel: str
    unread: tuple[str, ...]  # the forward's tensors of which it needs only the shape and type
    flags: tuple[tuple[str, str], ...]  # outputs, each with the option that asks for it
    read_for: tuple[tuple[str, tuple[str, ...]], ...]  # the forward's tensors that only some outputs read, with those
    scatters: bool


class DerivedGradient(NamedTuple):
    forward: str  # the kernel that runs where a gradient is needed, which may have more outputs
    switches: tuple[str, ...]  # options that are then set, for the outputs that they add
    upstream: tuple[tuple[str, str], ...]  # outputs, each with the name of its gradient
    steps: tuple[BackwardStep, ...]
    results: tuple[tuple[str, str], ...]  # inputs, likewise


class Origin(NamedTuple):
    """Where a value was written, and the `let` that names it, if one does."""

    span: Span
    let_name: str | None = None
    let_span: Span | None = None


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    doc: str | None
    span: Span
    type_variables: tuple[Element, ...]
    sizes: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    outputs: tuple[Tensor, ...]
    equations: tuple[Equation, ...]
    # The limits of options, the spec's `require` lines, then what keeps writes apart and subscripts in range.
    requirements: tuple[Requirement, ...]
    origins: Mapping[Expr, Origin]
    tuning: Tuning = Tuning()
    cases: tuple[Case, ...] = ()
    gradients: tuple[Gradient, ...] = ()
    request: GradientRequest | None = None
    derived: DerivedGradient | None = None
    derived_from: str | None = None  # the kernel whose gradient it is a part of
    written: Mapping[tree.Node, Expr] = field(default_factory=dict)  # the body's values, for an editor to show
    differentiable: tuple[Equation, ...] = ()  # the equations with each `detach`, which `equations` lack

    @property
    def gradient_kernels(self) -> list[str]:
        """The kernels that its gradients run."""
        derived = (self.derived.forward, *(each.kernel for each in self.derived.steps)) if self.derived else ()
        return [name for name in (*(each.backward for each in self.gradients), *derived) if name != self.name]

    @property
    def gradient_inputs(self) -> list[str]:
        derived = dict(self.derived.results) if self.derived else {}
        return [*(name for each in self.gradients for name in each.inputs), *derived]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensor parameters, `inout` ones included."""
        return tuple(each for each in self.parameters if isinstance(each, Tensor))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def scalars(self) -> tuple[ScalarParameter, ...]:
        return tuple(each for each in self.parameters if isinstance(each, ScalarParameter))

    @property
    def optional_names(self) -> tuple[str, ...]:
        """The optional tensors, then the optional scalars."""
        return tuple(each.name for group in (self.inputs, self.scalars) for each in group if each.optional)

    @property
    def options(self) -> tuple[OptionParameter, ...]:
        return tuple(each for each in self.parameters if isinstance(each, OptionParameter))
