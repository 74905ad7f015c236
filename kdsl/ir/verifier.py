"""Checks the tile IR's invariants. A failure is a fault of the compiler, never of the spec."""

from collections.abc import Hashable, Iterable, Iterator

from kdsl.ir import statements as ir
from kdsl.ir.printing import texts_of
from kdsl.ir.values import (
    BOOL,
    ONE,
    POINTER,
    Call,
    Choice,
    Definition,
    Dot,
    Elementwise,
    Load,
    Operator,
    Value,
    Variable,
    aligned,
    conjuncts,
    extents,
)
from kdsl.semantics.graph import walk


class InvalidIR(AssertionError):
    pass


def verify(function: ir.Function) -> None:
    for callee in function.callees:
        verify(callee)
    for value in ir.values_in(function.body):
        for fault in _type_faults(value):
            raise InvalidIR(f"{function.name}: {fault} in {_show(value)}")
    current = {each.variable: each for each in function.arguments}
    for fault in _Scope(current, set(function.arguments), frozenset(), bool(function.names)).faults(function.body):
        raise InvalidIR(f"{function.name}: {fault}")


def _show(value: Value) -> str:
    names: dict[Hashable, str] = {each: each.name for each in walk(*value.args) if hasattr(each, "name")}
    return texts_of(walk(value), names)[value].text


def _agree(a: Iterable[Value], b: Iterable[Value], broadcasts: bool = True) -> bool:
    pairs = ((extents(x), extents(y)) for x, y in zip(*aligned(tuple(a), tuple(b)), strict=True))
    return all(x & y or (broadcasts and {ONE} in (x, y)) for x, y in pairs)


def _type_faults(value: Value) -> Iterator[str]:
    is_where = isinstance(value, Call) and value.function == "tl.where"
    is_load = isinstance(value, Load) and value.function == "tl.load"
    if isinstance(value, Operator | Elementwise) or is_where or is_load:
        if not all(_agree(each.shape, value.shape) for each in value.args):
            yield "tiles of different extents meet"
        if len({each.type.layout for each in value.args if each.shape} - {None}) > 1:
            yield "tiles of different layouts meet"
    if is_load and value.args[0].type.dtype is not POINTER:
        yield "a load has no pointers"
    if isinstance(value, Choice) and value.args[0].shape:
        yield "a compile-time choice has a tile for its condition"
    if isinstance(value, Dot):
        a, b = (each.shape for each in value.args[:2])
        if (len(a), len(b)) != (2, 2) or not _agree((a[1], a[0], b[1]), (b[0], *value.shape), broadcasts=False):
            yield "a dot's tiles do not fit together"


class _Scope:
    """`known` has the definitions in scope. `is_placed` once the passes have put every local where it is computed."""

    def __init__(
        self, current: dict[Variable, Definition], known: set[Value], guards: frozenset[Value], is_placed: bool
    ) -> None:
        self._current, self._known, self._guards, self._is_placed = current, known, guards, is_placed
        self._locals: set[Value] = set()

    def _inner(self, definitions: Iterable[Definition | None] = (), guards: Iterable[Value] = ()) -> "_Scope":
        scope = _Scope(dict(self._current), set(self._known), self._guards.union(guards), self._is_placed)
        scope._locals |= self._locals
        scope._define(filter(None, definitions))
        return scope

    def _define(self, definitions: Iterable[Definition]) -> None:
        for each in definitions:
            self._current[each.variable] = each
            self._known.add(each)

    def _use_faults(self, value: Value) -> Iterator[str]:
        for guard in value.guards - self._guards:
            yield f"{_show(value)} is used where {_show(guard)} may not hold"
        for each in value.definitions - self._known:
            yield f"{each.variable.name} is used out of scope in {_show(value)}"
        for part in walk(value, skipping=self._locals) if self._is_placed and value.definitions else ():
            if isinstance(part, Definition) and self._current[part.variable] is not part:
                yield f"{part.variable.name} has been overwritten before {_show(value)}"

    def faults(self, block: ir.Block) -> Iterator[str]:
        for statement in block:
            if not isinstance(statement, ir.While):
                for value in statement.operands:
                    yield from self._use_faults(value)
            match statement:
                case ir.Let(value):
                    self._locals.add(value)
                    if value.has_effects:
                        yield f"{_show(value)} has effects, and cannot be moved"
                case ir.Assign(_, targets):
                    self._define(targets)
                case ir.Store(pointers, value, mask):
                    if pointers.type.dtype is not POINTER or mask.type.dtype is not BOOL:
                        yield f"a store has no pointers or no mask: {_show(pointers)}, {_show(mask)}"
                    if not all(_agree(pointers.shape, each.shape) for each in (value, mask)):
                        yield f"a store's tiles differ in extent: {_show(pointers)}, {_show(value)}"
                case ir.If(condition, then, otherwise, results):
                    if set(condition.shape) - {ONE}:
                        yield f"{_show(condition)} is a tile, and no condition"
                    yield from self._inner(guards=conjuncts(condition)).faults(then)
                    yield from self._inner().faults(otherwise)
                    self._define(results)
                case ir.Loop():
                    yield from self._loop_faults(statement)
                case ir.Region(_, _, body, results, index):
                    yield from self._inner([index]).faults(body)
                    self._define(results)
                case ir.Pipeline(rings, roles):
                    for role in roles:
                        if not set(rings) <= set(ir.values_in([role])):
                            yield "a pipeline has a ring that one of its roles never touches"
                    yield from self._inner().faults(roles)

    def _loop_faults(self, loop: ir.Loop) -> Iterator[str]:
        inner = self._inner([*(each.inner for each in loop.carries), getattr(loop, "index", None)])
        if isinstance(loop, ir.While):
            yield from inner._use_faults(loop.head)
        yield from inner.faults(loop.body)
        carried = {each.inner.variable for each in loop.carries}
        for variable, before in self._current.items():
            after = inner._current[variable]
            if after is not before and variable not in carried:
                yield f"a loop assigns {variable.name} and does not carry it"
            if variable in carried and not _agree(before.shape, after.shape, broadcasts=False):
                yield f"a loop changes the extents of {variable.name}"
        self._define(each.result for each in loop.carries)
