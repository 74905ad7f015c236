"""The tile IR's values. They are interned and in SSA form, so each has one meaning wherever it is used.

A value has no place in the program until a pass gives it one, and one that no statement uses costs nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from kdsl.ir.names import python_literal
from kdsl.semantics.graph import Node

Operand: TypeAlias = "Arithmetic | bool | int | float | str | tuple[Operand, ...] | None"
Role = Literal["pointer", "scalar", "stride", "size", "count", "constexpr", "descriptor"]
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_BOOLEAN = (*_COMPARISONS, "and", "or", "not", "is not")


class Type(NamedTuple):
    """Extents and element types may be compile-time parameters. What is no number, such as a ring, has no dtype."""

    dtype: Value | None = None
    shape: tuple[Value, ...] = ()
    layout: Value | None = None  # only Gluon states it


def _binary(op: str) -> Callable[[Arithmetic, Operand], Value]:
    def apply(left: Arithmetic, right: Operand) -> Value:
        a, b, neutral = lift(left), lift(right), _NEUTRAL.get(op)
        return a if b is neutral else b if a is neutral and op in "+*&|" else _operator(op, a, b)

    return apply


class Arithmetic:
    """Python's operators build values. `==` stays identity, so `eq` and `ne` compare."""

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_binary, ("+", "-", "*", "//", "%"))
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_binary, _COMPARISONS)
    __and__, __or__ = map(_binary, "&|")

    def __rmul__(self, other: Operand) -> Value:
        return lift(other) * self

    def __invert__(self) -> Value:
        return operator("~", self)

    def to(self, dtype: Value, *keywords: Value) -> Value:
        value = lift(self)
        return Call(Type(dtype, value.shape, value.type.layout), (value, dtype, *keywords), ".to")


class Value(Node, Arithmetic):
    """Its class gives the facts about it, and its arguments may overrule them."""

    type: Type
    args: tuple[Value, ...]

    shape: ClassVar[tuple[Value, ...]]
    definitions: ClassVar[frozenset[Definition]] = frozenset()  # of the variables that it reads
    guards: ClassVar[frozenset[Value]] = frozenset()  # compile-time conditions without which it does not compile
    is_constexpr: ClassVar[bool] = True  # Python works it out while Triton compiles
    is_static: ClassVar[bool] = True  # it reads no memory, variable or scalar argument
    is_tensor: ClassVar[bool] = False  # it is never a Python number, as an option or a size of 1 is
    has_effects: ClassVar[bool] = False

    def __post_init__(self) -> None:
        facts = self.__dict__
        facts["children"], facts["shape"] = self.args, self.type.shape
        for each in self.args:
            if each.definitions:
                facts["definitions"] = self.definitions | each.definitions
            if each.guards:
                facts["guards"] = self.guards | each.guards
            if not each.is_constexpr:
                facts["is_constexpr"] = False
            if not each.is_static:
                facts["is_static"] = False
            if each.is_tensor:
                facts["is_tensor"] = True
            if each.has_effects:
                facts["has_effects"] = True
        self._overrule(facts)

    def _overrule(self, facts: dict[str, object]) -> None:
        """Sets those that depend on its other fields."""


class Constant(Value):
    """A literal, or a name such as `tl.float32`."""

    text: str


class Parameter(Value):
    """An argument of the kernel. A count is a size that is not worth a compile when it is 1 or a multiple of 16."""

    name: str
    role: Role
    source: Any  # what the host takes it from: a tensor, a scalar, a formula, or a TMA view with its condition
    choices: tuple[str, ...]  # of a type variable

    def _overrule(self, facts: dict[str, object]) -> None:
        facts.update(is_constexpr=self.role == "constexpr", is_static=self.role != "scalar")
        facts.update(is_tensor=self.role in ("scalar", "pointer"))


class Variable(Arithmetic):
    """A name that statements assign. As an operand it stands for its latest definition."""

    def __init__(self, name: str, type: Type, is_constexpr: bool = False) -> None:
        self.name, self.is_constexpr, self._count = name, is_constexpr, 0
        self.define(type)

    def define(self, type: Type | None = None) -> Definition:
        self._count += 1
        self.value: Definition = Definition(type or self.value.type, (), self, self._count)
        return self.value


class Definition(Value):
    """What a variable holds after one assignment, on entry to a loop's body, or after a loop or branch."""

    variable: Variable
    number: int

    def _overrule(self, facts: dict[str, object]) -> None:
        known = self.variable.is_constexpr
        facts.update(definitions=frozenset([self]), is_constexpr=known, is_static=False, is_tensor=not known)


class Named(Value):
    """Its argument, with a name for when it is shared or long. Unless `is_hint`, it always gets a local."""

    name: str
    comment: str
    is_hint: bool

    def _overrule(self, facts: dict[str, object]) -> None:
        if not self.is_hint and not self.is_constexpr:
            facts.update(is_static=False, is_tensor=True)


class Guarded(Value):
    """Its argument, which compiles only under a compile-time condition, as an optional tensor's pointer does."""

    guard: Value

    def _overrule(self, facts: dict[str, object]) -> None:
        facts.update(guards=self.guards | {self.guard})


class Results(Value):
    """Its argument, which gives several values."""

    parts: tuple[tuple[str, Type], ...]
    comment: str
    is_static, is_tensor = False, True

    @property
    def items(self) -> list[Item]:
        return [Item(type, (self,), name, at) for at, (name, type) in enumerate(self.parts)]


class Item(Value):
    name: str
    at: int


class Operator(Value):
    op: str


class Choice(Value):
    """`then if condition else otherwise`, of which only one side is compiled."""

    def _overrule(self, facts: dict[str, object]) -> None:
        condition, then, otherwise = self.args
        guards = (then.guards - conjuncts(condition)) | otherwise.guards
        facts.update(guards=guards, is_tensor=then.is_tensor and otherwise.is_tensor)


class Syntax(Value):
    """A tuple, subscript, attribute or keyword argument, as a format string."""

    pattern: str


class Call(Value):
    """Of a pure function of Triton or kdsl.device. A name that starts with a dot is a method of the first argument."""

    function: str
    is_constexpr, is_tensor = False, True


class Elementwise(Call):
    is_tensor = False


class ConstexprCall(Call):
    def _overrule(self, facts: dict[str, object]) -> None:
        facts.update(is_constexpr=True, is_tensor=False)


class Load(Call):
    """By pointers or TMA. It is masked, and what it reads is not yet overwritten, so it may be shared and hoisted."""

    is_static = False


class Dot(Call):
    pass


class Effect(Call):
    """A call that writes, waits or synchronises. It runs once for each statement that has it."""

    is_static, has_effects = False, True


@functools.lru_cache(1024)
def symbol(text: str, dtype: Value | None = None) -> Constant:
    return Constant(Type(dtype), (), text)


BOOL, I32, I64, F32, POINTER = map(symbol, ("tl.int1", "tl.int32", "tl.int64", "tl.float32", "pointer"))
_RANKS: dict[Value | None, int] = {None: 0, BOOL: 1, I32: 2, I64: 4, F32: 5, POINTER: 6}
_LITERAL_TYPES = {bool: BOOL, int: I32, float: F32}


def lift(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Variable):
        return operand.value
    if isinstance(operand, tuple):
        pattern = "({},)" if len(operand) == 1 else f"({', '.join(['{}'] * len(operand))})"
        return Syntax(Type(), tuple(map(lift, operand)), pattern)
    return symbol(python_literal(operand), _LITERAL_TYPES.get(type(operand)))


ZERO, ONE, TRUE, FALSE, NONE = map(lift, (0, 1, True, False, None))
_NEUTRAL = {"+": ZERO, "-": ZERO, "*": ONE, "//": ONE, "&": TRUE, "|": FALSE}


def broadcast(values: Iterable[Value], dtype: Value | None = None) -> Type:
    """The type of an elementwise result. Whether the extents agree is for the verifier to say."""
    return _broadcast(dtype, *[each.type for each in values])


@functools.lru_cache(1024)
def _broadcast(dtype: Value | None, *types: Type) -> Type:
    shape: tuple[Value, ...] = ()
    for each in types:
        pairs = zip(*aligned(shape, each.shape), strict=True)
        shape = tuple(y if x is ONE or (y is not ONE and ONE in extents(x)) else x for x, y in pairs)
    widest = max((each.dtype for each in types), key=lambda each: _RANKS.get(each, 3), default=None)
    return Type(dtype or widest, shape, next((each.layout for each in types if each.layout), None))


def aligned(a: tuple[Value, ...], b: tuple[Value, ...]) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    return (ONE,) * (len(b) - len(a)) + a, (ONE,) * (len(a) - len(b)) + b


def extents(extent: Value) -> set[Value]:
    """Those that it may be, under some setting of the options."""
    return extents(extent.args[1]) | extents(extent.args[2]) if isinstance(extent, Choice) else {extent}


def conjuncts(condition: Value) -> frozenset[Value]:
    if isinstance(condition, Operator) and condition.op == "and":
        return conjuncts(condition.args[0]) | conjuncts(condition.args[1])
    return frozenset([condition])


def operator(op: str, *operands: Operand) -> Value:
    return _operator(op, *map(lift, operands))


@functools.lru_cache(4096)  # a kernel's launches repeat most of one another's arithmetic
def _operator(op: str, *args: Value) -> Value:
    return Operator(broadcast(args, BOOL if op in _BOOLEAN else None), args, op)
