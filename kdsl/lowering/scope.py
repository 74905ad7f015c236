"""What a spec's indices and expressions stand for at one point of a launch's function."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from kdsl.diagnostics import Span
from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.values import FALSE, ONE, TRUE, Operand, Value, aligned, broadcast, lift
from kdsl.lowering.casts import dtype_of
from kdsl.lowering.parameters import INT, Variables, constant
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics.expr import Expr, Index, Knob, Load, conjuncts

Rule = Callable[["Scope", Expr], Value]


class PeeledTile(NamedTuple):
    """The current tile of a launch's `Peeling`."""

    start: Value  # counted from the boundary before the row
    lanes: Value
    vectors: Value  # as `kl.peel` describes them


class Scope:
    """`rule` lowers a node that is neither bound nor defined. No value depends on the conditions around it."""

    def __init__(self, plan: Plan, launch: Launch, rule: Rule) -> None:
        self.plan, self.launch, self.rule = plan, launch, rule
        self.builder = Builder()
        self.variables = Variables(plan.kernel, launch.fusion)
        self.values: dict[Expr, Value] = {}
        self.masks: dict[Index, Value] = {}  # which lanes of each bound index are in range
        self.tile_starts: dict[Index, Value] = {}  # in a loop nest
        # For an index whose lanes count up by one: its tile starts a multiple of 4 past one of these, if it has 4.
        self.tile_origins: dict[Index, tuple[Expr, ...]] = {}
        self.reread: frozenset[Index] = frozenset()  # the indices of loops that a later loop goes over again
        self.aligned_rows: Collection[Load] = ()  # the accesses whose rows start at a known multiple
        self.live_rows: dict[Load, Expr] = {}  # in a loop nest, where a load's rows are not padding
        self.peeled: PeeledTile | None = None

    def inner(self) -> Scope:
        """A scope for a loop or branch, whose bindings end with it."""
        scope = copy.copy(self)
        scope.values, scope.masks, scope.tile_starts = dict(self.values), dict(self.masks), dict(self.tile_starts)
        scope.tile_origins = dict(self.tile_origins)
        return scope

    def bind(self, index: Index, value: Operand, mask: Value = TRUE) -> None:
        if index in self.masks:
            self.values = {node: each for node, each in self.values.items() if index not in node.reach}
        self.values[index], self.masks[index] = lift(value), mask
        self.tile_origins.pop(index, None)

    def bind_lanes(self, index: Index, lanes: Value, end: Value, even: Value = FALSE) -> None:
        """The lanes are in range below `end`, or all of them where the tile is `even`."""
        lanes = ops.named(index.name, lanes)
        self.bind(index, lanes, ops.named(f"{index.name}_mask", (lanes < end) | even))

    def define(self, node: Expr, value: Operand) -> None:
        """Gives a node the value that statements have worked out."""
        self.values[node] = lift(value)

    def __call__(self, node: Expr) -> Value:
        if (value := self.values.get(node)) is None:
            value, origin = self.rule(self, node), self.plan.origins.get(node)
            if origin is not None and origin.let_name is not None and not node.is_static:
                value = ops.named(origin.let_name, value, spec_line(origin.let_span) if origin.let_span else "")
            self.values[node] = value
        return value

    def tensor(self, node: Expr) -> Value:
        """The node's value as a tensor, even if it is known at compile time."""
        value = self(node)
        return value if value.is_tensor else ops.cast(value, dtype_of(node))

    def local(self, node: Expr, name: str) -> Value:
        """The node's value in a local of this name, unless it has one or is static."""
        return self(node) if node.is_static else ops.named(name, self(node))

    def name(self, node: Expr, otherwise: str) -> str:
        origin = self.plan.origins.get(node)
        return (origin and origin.let_name) or otherwise

    def comment(self, node: Expr) -> str:
        origin = self.plan.origins.get(node)
        return "" if origin is None else spec_line(origin.let_span or origin.span)

    def mask(self, indices: Iterable[Index], conditions: Iterable[Expr] = ()) -> Value:
        """Where these indices are in range and the conditions hold."""
        wanted, dimensions = set(indices), self.launch.tiling.dimensions
        ordered = sorted((i for i in self.launch.fusion.indices if i in wanted), key=lambda i: dimensions.get(i, -1))
        parts = [self(part) for condition in conditions for part in conjuncts(condition)]
        return ops.all_of([*(self.masks[index] for index in ordered), *parts])

    def block(self, index: Index) -> Value:
        """The size of the index's tile."""
        size = self.launch.tiles[index]
        name = size.name.removeprefix("tile.") if isinstance(size, Knob) and "tile." in size.name else index.name
        return constant(f"BLOCK_{name.upper()}", size)

    def lanes(self, index: Index, layout: Value | None = None) -> Value:
        """0, 1, ... along the index's dimension."""
        tiling = self.launch.tiling
        return ops.lanes(self.block(index), INT, tiling.dimensions[index], tiling.rank, layout)

    def shape(self, indices: Iterable[Index]) -> tuple[Value, ...]:
        """The shape of a tile with a lane for each point of these indices, as they are bound."""
        return aligned(broadcast(map(self, indices)).shape, (ONE,) * self.launch.tiling.rank)[0]

    def spanning(self, value: Value, indices: Iterable[Index]) -> Value:
        return ops.broadcast_to(value, self.shape(indices))

    def from_start(self, index: Index, position: Value) -> Value:
        return self(index.lo) + position

    def wait_for_previous_launch(self) -> None:
        self.builder.call("kl.pdl_wait", constant("OVERLAP", self.launch.overlap))


def spec_line(span: Span) -> str:
    words = span.source.line(span.line).partition("#")[0].split()
    return "".join(filter(str.isprintable, " ".join(words)))
