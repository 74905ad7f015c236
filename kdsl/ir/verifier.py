"""Checks the tile IR's invariants. A failure is a fault of the compiler, never of the spec."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from kdsl.ir import statements as ir
from kdsl.ir import values
from kdsl.ir.printing import Texts, key_of, name_of
from kdsl.ir.values import BOOL, ONE, POINTER, Definition, Item, Results, Value
from kdsl.semantics.graph import walk


class InvalidIR(AssertionError):
    pass


def verify(function: ir.Function) -> None:
    for callee in function.callees:
        verify(callee)
    for value in ir.values_in(function.body):
        for fault in _type_faults(value):
            raise InvalidIR(f"{function.name}: {fault} in {_show(value)}")
    scope = _Scope(function.names)
    scope.define((*function.arguments, *function.parameters))
    for fault in scope.faults(function.body):
        raise InvalidIR(f"{function.name}: {fault}")


def _show(value: Value) -> str:
    return Texts(walk(value), {each: name_of(each) for each in walk(*value.args) if name_of(each)})[value]


def _agree(a: tuple[Value, ...], b: tuple[Value, ...], broadcasts: bool = True) -> bool:
    pairs = ((values.extents(x), values.extents(y)) for x, y in zip(*values.aligned(a, b), strict=True))
    return all(x & y or (broadcasts and {ONE} in (x, y)) for x, y in pairs)


def _type_faults(value: Value) -> Iterator[str]:
    function = value.function if isinstance(value, values.Call) else ""
    if isinstance(value, values.Operator | values.Elementwise) or function in ("tl.where", "tl.load"):
        if not all(_agree(each.shape, value.shape) for each in value.args):
            yield "tiles of different extents meet"
        if len({each.type.layout for each in value.args if each.shape} - {None}) > 1:
            yield "tiles of different layouts meet"
    if function == "tl.load" and value.args[0].type.dtype is not POINTER:
        yield "a load has no pointers"
    if isinstance(value, values.Choice) and value.args[0].shape:
        yield "a compile-time choice has a tile for its condition"
    if isinstance(value, values.Dot):
        a, b = (each.shape for each in value.args[:2])
        if (len(a), len(b)) != (2, 2) or not _agree((a[1], a[0], b[1]), (b[0], *value.shape), broadcasts=False):
            yield "a dot's tiles do not fit together"


def _statement_faults(statement: ir.Statement) -> Iterator[str]:
    match statement:
        case ir.Let(value) if value.has_effects:
            yield f"{_show(value)} has effects, and cannot be moved"
        case ir.Store(pointers, value, mask):
            if pointers.type.dtype is not POINTER or mask.type.dtype is not BOOL:
                yield f"a store has no pointers or no mask: {_show(pointers)}, {_show(mask)}"
            if not all(_agree(pointers.shape, each.shape) for each in (value, mask)):
                yield f"a store's tiles differ in extent: {_show(pointers)}, {_show(value)}"
        case ir.If(condition) if set(condition.shape) - {ONE}:
            yield f"{_show(condition)} is a tile, and no condition"
        case ir.Pipeline(rings, roles) if not all(set(rings) <= set(ir.values_in([role])) for role in roles):
            yield "a pipeline has a ring that one of its roles never touches"


def _written(statement: ir.Statement) -> Iterable[Value]:
    if isinstance(statement, ir.Let):
        return [statement.value, *(statement.value.items if isinstance(statement.value, Results) else ())]
    return statement.defines


@dataclass
class _Scope:
    """What may be used at one point. Until the passes have placed and named the locals, none can be overwritten."""

    names: Mapping[Hashable, str]
    guards: frozenset[Value] = frozenset()
    known: set[Value] = field(default_factory=set)  # definitions and locals
    held: dict[Hashable, Value | None] = field(default_factory=dict)  # by each name, or variable if it has none yet

    def define(self, defined: Iterable[Value]) -> None:
        for each in defined:
            self.known.add(each)
            self.held[self._slot(each)] = each

    def _slot(self, value: Value) -> Hashable:
        return self.names.get(key_of(value), key_of(value))

    def faults(self, block: ir.Block) -> Iterator[str]:
        for statement in block:
            yield from _statement_faults(statement)
            if isinstance(statement, ir.Let) and self.names:
                yield from [f"{_show(statement.value)} is computed twice"] * (statement.value in self.known)
                yield from self._use_faults(statement.operands, statement.value)
            elif not isinstance(statement, ir.While):
                yield from self._use_faults(statement.operands)
            if statement.BLOCKS:
                yield from self._block_faults(statement)
            self.define(_written(statement))

    def _use_faults(self, operands: Iterable[Value], being_computed: Value | None = None) -> Iterator[str]:
        for value in operands:
            for guard in value.guards - self.guards:
                yield f"{_show(value)} is used where {_show(guard)} may not hold"
            for definition in value.definitions - self.known:
                yield f"{definition.variable.name} is used out of scope in {_show(value)}"
            pending = [value] if self.names else []
            for part in pending:
                if part is being_computed or not (isinstance(part, Definition | Item) or part in self.names):
                    pending += part.args
                elif self.held.get(self._slot(part)) is not part:
                    yield f"{self._slot(part)} has been overwritten, or is not yet computed, in {_show(value)}"

    def _block_faults(self, statement: ir.Statement) -> Iterator[str]:
        inside = [each for inner in ir.statements([statement])[1:] for each in (*inner.binds, *_written(inner))]
        changed = dict.fromkeys(map(self._slot, (*statement.binds, *inside)))
        for side, block in enumerate(statement.blocks):
            inner = replace(self, known=set(self.known), held=dict(self.held))
            if isinstance(statement, ir.If) and not side:
                inner.guards |= values.conjuncts(statement.condition)
            if isinstance(statement, ir.Loop):
                inner.held |= changed  # by the iteration before
            inner.define(statement.binds)
            yield from inner._use_faults(statement.operands if isinstance(statement, ir.While) else ())
            yield from inner.faults(block)
            if isinstance(statement, ir.Loop):
                yield from self._carry_faults(statement, inner)
        if not isinstance(statement, ir.Region | ir.Pipeline):
            self.held |= changed

    def _carry_faults(self, loop: ir.Loop, end: _Scope) -> Iterator[str]:
        carried = {each.inner.variable: each.initial for each in loop.carries}
        for variable in {each.variable for each in self.known if isinstance(each, Definition)}:
            slot = self.names.get(variable, variable)
            before, after = carried.get(variable, self.held[slot]), end.held[slot]
            if variable not in carried and after is not before and after and key_of(after) is variable:
                yield f"a loop assigns {variable.name} and does not carry it"
            if variable in carried and before and after and not _agree(before.shape, after.shape, broadcasts=False):
                yield f"a loop changes the extents of {variable.name}"
