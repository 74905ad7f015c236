"""Values of which some are given by a template, and written out only if they are used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kdsl.emit import steps
from kdsl.emit.operators import both, method
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.emit.values import Values
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics.expr import BOOL, Cast, Expr, Index, Load, Op, Scalar
from kdsl.semantics.printing import Text, call


@dataclass(frozen=True, eq=False)
class _InRange(Expr):
    index: Index
    types = BOOL


class TileValues(Values):
    def __init__(self, plan: Plan, launch: Launch, parameters: Parameters, scopes: Scopes) -> None:
        super().__init__(plan, launch, parameters, scopes)
        self._offered: list[dict[Expr, tuple[str, Callable[[], Text]]]] = [{}]
        self.memory.adds_offsets_first = True
        self._theme: str | None = None

    def offer(self, node: Expr, name: str, value: Callable[[], Text]) -> None:
        self._offered[-1][node] = name, value

    def offer_lanes(self, index: Index, lanes: Callable[[], Text], in_range: Callable[[Text], Text]) -> None:
        self._scopes.current.masks[index] = None
        self.offer(index, index.name, lanes)
        self.offer(_InRange(index), f"{index.name}_mask", lambda: in_range(self.text(index)))

    def bind_scalar(self, index: Index, name: str) -> None:
        self._scopes.current.masks[index] = None
        self.define(index, name)

    def assign(self, wanted: str, value: Text | str, source: Expr | None = None) -> str:
        name = self._scopes.name(wanted)
        self._scopes.current.add(steps.Assign(name, str(value)), None if source is None else self.span_of(source))
        return name

    def name_for(self, node: Expr, wanted: str | None = None) -> str:
        if self._theme is not None and node.is_integer and not isinstance(node, Load):
            wanted = wanted or (
                node.value.name if isinstance(node, Cast) and isinstance(node.value, Scalar) else self._theme
            )
        return super().name_for(node, wanted)

    @contextmanager
    def naming(self, theme: str) -> Iterator[None]:
        """What to call the integers that are worked out meanwhile."""
        self._theme = theme
        yield
        self._theme = None

    def take(self) -> list[steps.Step]:
        """The steps of the current scope since the last time."""
        body = self._scopes.current.body
        taken, body[:] = list(body), []
        return taken

    @contextmanager
    def nested(self) -> Iterator[None]:
        """A scope for a loop or branch, in which indices may be bound anew."""
        self._offered.append({})
        with self._scopes.branch():
            yield
        self._offered.pop()

    @contextmanager
    def forgotten(self) -> Iterator[None]:
        """For one side of a compile-time `if`: the other cannot use what this works out."""
        scope = self._scopes.current
        known = dict(scope.values), dict(scope.addresses), dict(scope.pairs)
        yield
        scope.values, scope.addresses, scope.pairs = known

    def mask(self, indices: Iterable[Index], conditions: Iterable[Expr] = ()) -> Text | None:
        ranges = [self.text(_InRange(index)) for index in self.tiles.tiled(indices)]
        return both([*ranges, *filter(None, [super().mask((), conditions)])])

    def _render(self, node: Expr) -> Text:
        offered = next((each[node] for each in reversed(self._offered) if node in each), None)
        if offered is not None:
            value, home = offered[1](), self._scopes.home(node.reach)
            name = value.text if value.text.isidentifier() else self._scopes.name(offered[0], home)
            if name != value.text:
                home.add(steps.Assign(name, value.text))
            self.define(node, name)
            return Text(name)
        match node:
            case Load():
                return self.memory.load(node, self.span_of(node))
            case Op("call_int", (operand,)):
                return method(self.tensor(operand), "to", self._parameters.int_type)
            case Op("sigmoid", (operand,)):
                return call("kp.sigmoid", self.tensor(operand))
            case Op("fast_tanh", (operand,)):
                return call(
                    "kl.fast_tanh", self.tensor(operand), self._parameters.constant("HAS_TANH", "gpu.capability >= 75")
                )
        return super()._render(node)
