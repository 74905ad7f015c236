"""Gives each parameter, variable and local a Python name, the one that it asks for wherever Triton allows that.

Two may share a name if they are never live together. But a name outlives an `if` or an unrolled loop in Triton, and a
later loop or run-time `if` that assigned it would then carry it, perhaps with another type.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from kdsl.ir import statements as ir
from kdsl.ir.names import RESERVED, ascii_name, numbered
from kdsl.ir.printing import key_of
from kdsl.ir.values import Definition, Item, Named, Results, Value


@dataclass(frozen=True)
class _Scope:
    """The blocks around a statement, each by its number."""

    run_time: tuple[int, ...] = ()  # loops and branches that Triton compiles as such
    closed: frozenset[int] = frozenset()  # those whose names end with them
    sides: frozenset[tuple[int, int]] = frozenset()  # of compile-time branches
    unrolled: frozenset[int] = frozenset()

    def is_hidden_from(self, other: _Scope) -> bool:
        excludes = any(a == b and x != y for a, x in self.sides for b, y in other.sides)
        return excludes or not self.closed <= other.closed


@dataclass
class _Range:
    """A live range, in positions of statements."""

    scope: _Scope
    start: float
    end: float
    loops: list[int] = field(default_factory=list)  # those that it lives through, since it is used in them

    def interferes(self, other: _Range) -> bool:
        a, b = sorted((self, other), key=lambda each: each.start)
        if a.end > b.start or a.start == b.start:
            return True
        is_over = a.scope.is_hidden_from(b.scope) and (
            not a.scope.unrolled & b.scope.unrolled or b.scope.is_hidden_from(a.scope)
        )
        return a.scope.run_time != b.scope.run_time and not is_over


def name_locals(function: ir.Function) -> ir.Function:
    liveness = _Liveness(function)
    taken: dict[str, list[_Range]] = defaultdict(list)
    reserved = {*RESERVED, *(each.name for each in function.callees)}
    names: dict[Hashable, str] = {}
    for key, wanted in sorted(liveness.wanted.items(), key=lambda each: liveness.ranks[each[0]]):
        ranges, wanted = liveness.ranges[key], tuple(map(ascii_name, wanted))
        if all(each.end == each.start for each in ranges) and key in liveness.unpacked:
            names[key] = "_"
            continue
        candidates = itertools.chain(wanted[:-1], numbered(wanted[-1]))
        free = (each for each in candidates if each not in reserved)
        names[key] = name = next(n for n in free if not any(a.interferes(b) for a in ranges for b in taken[n]))
        taken[name] += ranges
        reserved |= {name} if key in liveness.constants else set()
    return replace(function, names=names)


class _Liveness:
    def __init__(self, function: ir.Function) -> None:
        self.wanted: dict[Hashable, tuple[str, ...]] = {}
        self.ranks: dict[Hashable, tuple[int, int]] = {}  # parameters choose first, then named values, inner ones first
        self.ranges: dict[Hashable, list[_Range]] = defaultdict(list)
        self.constants: set[Hashable] = set(function.parameters)  # Triton lets nothing assign these again
        self.unpacked: set[Hashable] = set()
        self._locals = {each.value for each in ir.statements(function.body) if isinstance(each, ir.Let)}
        self._position = 0
        self._ends: dict[int, int] = {}
        for each in function.parameters:
            self._define(each, (each.name,), _Scope(), 0)
        for argument in function.arguments:
            self._assign(argument, _Scope())
        self._visit(function.body, _Scope(), ())
        for live in (each for ranges in self.ranges.values() for each in ranges):
            live.end = max(live.end, *(self._ends[loop] + 0.5 for loop in live.loops), 0)

    def _define(self, key: Hashable, names: tuple[str, ...], scope: _Scope, rank: int) -> None:
        self.wanted[key], self.ranks[key] = names, (rank, -len(scope.closed))
        self.ranges[key].append(_Range(scope, self._position, self._position))

    def _assign(self, definition: Definition, scope: _Scope) -> None:
        """A variable has one range, in the scope of its first assignment."""
        if (variable := definition.variable) not in self.ranges:
            self._define(variable, (variable.name,), scope, 1)
        live = self.ranges[variable][0]
        live.end = max(live.end, self._position + 0.5 * (live.start < self._position))

    def _use(self, value: Value, loops: tuple[int, ...]) -> None:
        live = self.ranges[key_of(value)][-1]
        live.end = max(live.end, self._position)
        live.loops += [each for each in loops if each > live.start]

    def _reads(self, values: tuple[Value, ...], loops: tuple[int, ...]) -> None:
        """Uses the locals and variables that the values' text mentions."""
        for each in values:
            if isinstance(each, Definition | Item) or each in self._locals:
                self._use(each, loops)
            else:
                self._reads(each.args, loops)

    def _visit(self, block: ir.Block, scope: _Scope, loops: tuple[int, ...]) -> None:
        for statement in block:
            self._position = at = self._position + 1
            inside = (*loops, at) if isinstance(statement, ir.Loop) else loops
            if isinstance(statement, ir.Let):
                self._reads(statement.value.args, loops)
                self._let(statement, scope)
                continue
            self._reads(statement.operands, inside if isinstance(statement, ir.While) else loops)
            for each in getattr(statement, "carries", ()):
                self._use(each.initial, inside)
            for each in (*getattr(statement, "targets", ()), *getattr(statement, "results", ())):
                self._assign(each, scope)
                self.unpacked |= {each.variable} if len(getattr(statement, "targets", ())) > 1 else set()
            if isinstance(statement, ir.For):
                self._assign(statement.index, scope)
                self.unpacked.add(statement.index.variable)
                self.ranges[statement.index.variable][0].start -= 0.5
            for side, inner in enumerate(statement.blocks):
                self._visit(inner, _entering(scope, statement, at, side), inside)
            self._ends[at] = self._position

    def _let(self, statement: ir.Let, scope: _Scope) -> None:
        value = statement.value
        for each in value.items if isinstance(value, Results) else ():
            self._define(each, (each.name,), scope, 1)
            self.unpacked.add(each)
        if not isinstance(value, Results):
            self._define(value, statement.names, scope, 1 if isinstance(value, Named) else 2)
            self.constants |= {value} if value.is_constexpr else set()


def _entering(scope: _Scope, statement: ir.Statement, at: int, side: int) -> _Scope:
    if isinstance(statement, ir.If) and statement.condition.is_constexpr:
        return replace(scope, sides=scope.sides | {(at, side)})
    if isinstance(statement, ir.For) and statement.index.is_constexpr:
        return replace(scope, unrolled=scope.unrolled | {at})
    # Both sides of a run-time `if` would have to agree on a name that they share. An `and` may never reach run time.
    is_branch = isinstance(statement, ir.If) and not statement.otherwise and statement.condition.is_tensor
    is_closed = isinstance(statement, ir.Loop) or (
        is_branch and getattr(statement.operands[0], "op", "") not in ("and", "or")
    )
    closed = scope.closed | {at} if is_closed else scope.closed
    return replace(scope, run_time=(*scope.run_time, 2 * at + side), closed=closed)
