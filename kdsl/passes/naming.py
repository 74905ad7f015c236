"""Gives each parameter, variable and local a Python name, the one that it asks for wherever Triton allows that.

Two may share a name if they are never live together. But a name outlives an `if` or an unrolled loop in Triton, and a
later loop or run-time `if` that assigned it would then carry it, perhaps with another type.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from kdsl.ir import statements as ir
from kdsl.ir.names import RESERVED, ascii_name, numbered
from kdsl.ir.values import Definition, Item, Named, Operator, Results, Value, Variable


class _Scope(NamedTuple):
    """The blocks around a statement, each by its position."""

    loops: tuple[int, ...] = ()
    run_time: tuple[int, ...] = ()  # loops and branches that Triton compiles as such
    closed: frozenset[int] = frozenset()  # those whose names end with them
    sides: frozenset[tuple[int, int]] = frozenset()  # of compile-time branches
    unrolled: frozenset[int] = frozenset()

    def is_hidden_from(self, other: _Scope) -> bool:
        return not self.closed <= other.closed or any((at, 1 - side) in other.sides for at, side in self.sides)

    def entering(self, statement: ir.Statement, at: int, side: int) -> _Scope:
        if isinstance(statement, ir.If) and statement.condition.is_constexpr:
            return self._replace(sides=self.sides | {(at, side)})
        loops = (*self.loops, at) if isinstance(statement, ir.Loop) else self.loops
        if isinstance(statement, ir.For) and statement.index.is_constexpr:
            return self._replace(loops=loops, unrolled=self.unrolled | {at})
        closed = self.closed | {at} if _ends_its_names(statement) else self.closed
        return self._replace(loops=loops, run_time=(*self.run_time, 2 * at + side), closed=closed)


def _ends_its_names(statement: ir.Statement) -> bool:
    """An `if` and its `else` would have to agree on a name that they share. An `and` may never reach run time."""
    if not isinstance(statement, ir.If):
        return isinstance(statement, ir.Loop)
    is_lazy = isinstance(statement.condition, Operator) and statement.condition.op in ("and", "or")
    return statement.condition.is_tensor and not statement.otherwise and not is_lazy


@dataclass(slots=True)
class _Range:
    """A live range, in positions of statements."""

    scope: _Scope
    start: float
    end: float

    def interferes(self, other: _Range) -> bool:
        first, second = (self, other) if self.start < other.start else (other, self)
        return first.end > second.start or first.start == second.start or self.would_be_carried(other)

    def would_be_carried(self, other: _Range) -> bool:
        """Whether a loop or `if` around the later one would take the earlier one for its own."""
        a, b = (self.scope, other.scope) if self.start < other.start else (other.scope, self.scope)
        if a.run_time == b.run_time:
            return False
        return not a.is_hidden_from(b) or (bool(a.unrolled & b.unrolled) and not b.is_hidden_from(a))


@dataclass(slots=True)
class _Local:
    """A local or variable that needs a name."""

    wanted: tuple[str, ...]
    ranges: list[_Range]
    is_unused: bool  # it is one of several results, and nothing reads it


def name_locals(function: ir.Function) -> ir.Function:
    taken: dict[str, list[_Range]] = defaultdict(list)
    reserved = {*RESERVED, *(each.name for each in function.callees)}  # and the constants, which nothing may assign

    def choose(local: _Local) -> str:
        if local.is_unused and not any(a.would_be_carried(b) for a in local.ranges for b in taken["_"]):
            return "_"
        *preferred, last = map(ascii_name, local.wanted)
        allowed = (each for each in chain(preferred, numbered(last)) if each not in reserved)
        return next(name for name in allowed if not any(a.interferes(b) for a in local.ranges for b in taken[name]))

    names: dict[Hashable, str] = {}
    for parameter in function.parameters:
        names[parameter] = name = choose(_Local((parameter.name,), [], False))
        reserved.add(name)
    for key, local in sorted(_Liveness(function).locals.items(), key=_rank):
        names[key] = name = choose(local)
        taken[name] += local.ranges
        if isinstance(key, Named) and key.is_constexpr:
            reserved.add(name)
    return replace(function, names=names)


def _rank(entry: tuple[Hashable, _Local]) -> tuple[bool, int]:
    """Those that were built with a name choose first, and of those the inner ones."""
    key, local = entry
    return not isinstance(key, (Named, Item, Variable)), -len(local.ranges[-1].scope.closed)


class _Liveness:
    def __init__(self, function: ir.Function) -> None:
        self.locals: dict[Hashable, _Local] = {}
        self._position = 0
        self._lasting: dict[int, list[_Range]] = defaultdict(list)  # through each loop, since they are used in it
        self._assign(function.arguments, _Scope())
        self._visit(function.body, _Scope())

    def _define(self, key: Hashable, names: tuple[str, ...], scope: _Scope, may_be_unused: bool = False) -> _Local:
        if (local := self.locals.get(key)) is None:
            local = self.locals[key] = _Local(names, [], may_be_unused)
        local.ranges.append(_Range(scope, self._position, self._position))
        return local

    def _assign(self, definitions: Sequence[Definition], scope: _Scope, may_be_unused: bool = False) -> None:
        """A variable has one range, in the scope of its first assignment."""
        for variable in (each.variable for each in definitions):
            if local := self.locals.get(variable):
                local.ranges[0].end = max(local.ranges[0].end, self._position + 0.5)
                local.is_unused = False
            else:
                self._define(variable, (variable.name,), scope, may_be_unused)

    def _read(self, values: Iterable[Value], loops: tuple[int, ...]) -> None:
        """The locals and variables that the values' text mentions."""
        pending = list(values)
        for value in pending:
            if local := self.locals.get(value.variable if isinstance(value, Definition) else value):
                live, local.is_unused = local.ranges[-1], False
                live.end = max(live.end, self._position)
                for loop in loops:
                    if loop > live.start:
                        self._lasting[loop].append(live)
            else:
                pending += value.args

    def _visit(self, block: ir.Block, scope: _Scope) -> None:
        for statement in block:
            self._position = at = self._position + 1
            if isinstance(statement, ir.Let):
                self._let(statement, scope)
                continue
            self._read(statement.operands, (*scope.loops, at) if isinstance(statement, ir.While) else scope.loops)
            if isinstance(statement, ir.Loop):
                self._read([each.initial for each in statement.carries], (*scope.loops, at))
            else:
                self._assign(statement.defines, scope, isinstance(statement, ir.Assign) and len(statement.targets) > 1)
            if isinstance(statement, ir.For):
                index = statement.index.variable
                self._define(index, (index.name,), scope).ranges[0].start -= 0.5  # apart from what the range reads
            for side, inner in enumerate(statement.blocks):
                self._visit(inner, scope.entering(statement, at, side))
            for live in self._lasting.pop(at, ()):
                live.end = self._position + 0.5

    def _let(self, statement: ir.Let, scope: _Scope) -> None:
        self._read((value := statement.value).args, scope.loops)
        if isinstance(value, Results):
            for each in value.items:
                self._define(each, (each.name,), scope, may_be_unused=True)
        else:
            self._define(value, statement.names, scope)
