"""The tile IR's values. They are interned and in SSA form, so each has one meaning wherever it is used.

A value has no place in the program until a pass gives it one, and one that no statement uses costs nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias

from kdsl.semantics.graph import Node

Operand: TypeAlias = "Arithmetic | bool | int | float | str | tuple[Operand, ...] | None"
Role = Literal["pointer", "scalar", "stride", "size", "count", "constexpr", "descriptor"]
_NONE: frozenset[Any] = frozenset()
_BOOLEAN = ("<", "<=", ">", ">=", "==", "!=", "and", "or", "not", "is not")


class Type(NamedTuple):
    """Extents and element types may be compile-time parameters. What is no number, such as a ring, has no dtype."""

    dtype: Value | None = None
    shape: tuple[Value, ...] = ()
    layout: Value | None = None  # only Gluon states it


class Arithmetic:
    """Python's operators build values. `==` stays identity, so `eq` and `ne` compare."""

    def _apply(self, op: str, other: Operand, neutral: Value | None = None) -> Value:
        a, b = lift(self), lift(other)
        return a if b is neutral else b if a is neutral and op in "+*&|" else operator(op, a, b)

    def __add__(self, other: Operand) -> Value:
        return self._apply("+", other, ZERO)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("-", other, ZERO)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("*", other, ONE)

    def __rmul__(self, other: Operand) -> Value:
        return lift(other) * self

    def __floordiv__(self, other: Operand) -> Value:
        return self._apply("//", other, ONE)

    def __mod__(self, other: Operand) -> Value:
        return self._apply("%", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply("&", other, TRUE)

    def __or__(self, other: Operand) -> Value:
        return self._apply("|", other, FALSE)

    def __lt__(self, other: Operand) -> Value:
        return self._apply("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._apply("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._apply(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._apply(">=", other)

    def __invert__(self) -> Value:
        return operator("~", self)

    def eq(self, other: Operand) -> Value:
        return self._apply("==", other)

    def ne(self, other: Operand) -> Value:
        return self._apply("!=", other)

    def to(self, dtype: Value, *keywords: Value) -> Value:
        value = lift(self)
        return Call(Type(dtype, value.shape, value.type.layout), (value, dtype, *keywords), ".to")


class Value(Node, Arithmetic):
    type: Type
    args: tuple[Value, ...]

    if TYPE_CHECKING:
        shape: ClassVar[tuple[Value, ...]]
        definitions: ClassVar[frozenset[Definition]]  # of the variables that it reads
        guards: ClassVar[frozenset[Value]]  # compile-time conditions without which it does not compile
        is_constexpr: ClassVar[bool]  # Python works it out while Triton compiles
        is_static: ClassVar[bool]  # it reads no memory, variable or scalar argument
        is_tensor: ClassVar[bool]  # it is never a Python number, as an option or a size of 1 is
        has_effects: ClassVar[bool]

    def __post_init__(self) -> None:
        definitions = guards = _NONE
        is_constexpr = is_static = True
        is_tensor = has_effects = False
        for each in self.args:
            if each.definitions and not each.definitions <= definitions:
                definitions = definitions | each.definitions
            if each.guards:
                guards = guards | each.guards
            is_constexpr, is_static = is_constexpr and each.is_constexpr, is_static and each.is_static
            is_tensor, has_effects = is_tensor or each.is_tensor, has_effects or each.has_effects
        facts = vars(self)
        facts.update(children=self.args, shape=self.type.shape, definitions=definitions, guards=guards)
        facts.update(is_constexpr=is_constexpr, is_static=is_static, is_tensor=is_tensor, has_effects=has_effects)
        facts.update(self._facts())

    def _facts(self) -> dict[str, object]:
        """Those that do not follow from the arguments'."""
        return {}


class Constant(Value):
    """A literal, or a name such as `tl.float32`."""

    text: str


class Parameter(Value):
    """An argument of the kernel. A count is a size that is not worth a compile when it is 1 or a multiple of 16."""

    name: str
    role: Role
    source: Any  # what the host takes it from: a tensor, a scalar, a formula, or a TMA view with its condition
    choices: tuple[str, ...]  # of a type variable

    def _facts(self) -> dict[str, object]:
        return {
            "is_constexpr": self.role == "constexpr",
            "is_static": self.role != "scalar",
            "is_tensor": self.role in ("scalar", "pointer"),
        }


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

    def _facts(self) -> dict[str, object]:
        known = self.variable.is_constexpr
        return {"definitions": frozenset([self]), "is_constexpr": known, "is_static": False, "is_tensor": not known}


class Named(Value):
    """Its argument, with a name for when it is shared or long. Unless `is_hint`, it always gets a local."""

    name: str
    comment: str
    is_hint: bool

    def _facts(self) -> dict[str, object]:
        return {} if self.is_hint or self.args[0].is_constexpr else {"is_static": False, "is_tensor": True}


class Guarded(Value):
    """Its argument, which compiles only under a compile-time condition, as an optional tensor's pointer does."""

    guard: Value

    def _facts(self) -> dict[str, object]:
        return {"guards": self.args[0].guards | {self.guard}}


class Results(Value):
    """Its argument, which gives several values."""

    parts: tuple[tuple[str, Type], ...]
    comment: str

    def _facts(self) -> dict[str, object]:
        return {"is_static": False, "is_tensor": True}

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

    def _facts(self) -> dict[str, object]:
        condition, then, otherwise = self.args
        guards = (then.guards - conjuncts(condition)) | otherwise.guards
        return {"guards": guards, "is_tensor": then.is_tensor and otherwise.is_tensor}


class Syntax(Value):
    """A tuple, subscript, attribute or keyword argument, as a format string."""

    pattern: str


class Call(Value):
    """Of a pure function of Triton or kdsl.device. A name that starts with a dot is a method of the first argument."""

    function: str

    def _facts(self) -> dict[str, object]:
        return {"is_constexpr": False, "is_tensor": True}


class Elementwise(Call):
    def _facts(self) -> dict[str, object]:
        return {"is_constexpr": False}


class ConstexprCall(Call):
    def _facts(self) -> dict[str, object]:
        return {"is_constexpr": True, "is_tensor": False}


class Load(Call):
    """By pointers or TMA. It is masked, and what it reads is not yet overwritten, so it may be shared and hoisted."""

    def _facts(self) -> dict[str, object]:
        return super()._facts() | {"is_static": False}


class Dot(Call):
    pass


class Effect(Call):
    """A call that writes, waits or synchronises. It runs once for each statement that has it."""

    def _facts(self) -> dict[str, object]:
        return super()._facts() | {"is_static": False, "has_effects": True}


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
    text = repr(operand)
    if isinstance(operand, str) and '"' not in operand and "\\" not in text:
        text = f'"{operand}"'
    return symbol(f'float("{text}")' if text in ("inf", "-inf", "nan") else text, _LITERAL_TYPES.get(type(operand)))


ZERO, ONE, TRUE, FALSE, NONE = map(lift, (0, 1, True, False, None))


def broadcast(values: Iterable[Value], dtype: Value | None = None) -> Type:
    """The type of an elementwise result. Whether the extents agree is for the verifier to say."""
    shape: tuple[Value, ...] = ()
    widest = layout = None
    for own, other, placed in [each.type for each in values]:
        widest = own if own is not widest and _RANKS.get(own, 3) > _RANKS.get(widest, 3) else widest
        layout = layout or placed
        if not shape or not other or other == shape:
            shape = shape or other
            continue
        pairs = zip(*aligned(shape, other), strict=True)
        shape = tuple([y if x is ONE or (y is not ONE and ONE in extents(x)) else x for x, y in pairs])
    return Type(dtype or widest, shape, layout)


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
    args = tuple(map(lift, operands))
    return Operator(broadcast(args, BOOL if op in _BOOLEAN else None), args, op)
