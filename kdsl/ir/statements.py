"""The tile IR's statements and functions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar, dataclass_transform

from kdsl.ir.values import Definition, Parameter, Value
from kdsl.semantics.expr import Tensor
from kdsl.semantics.graph import walk

S = TypeVar("S", bound="Statement")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
@dataclass(frozen=True)
class Statement:
    """Each subclass is a frozen dataclass too."""

    BLOCKS: ClassVar[tuple[str, ...]] = ()  # the fields that hold statements
    comment: str = field(default="", kw_only=True)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @property
    def operands(self) -> tuple[Value, ...]:
        """What it evaluates, outside its blocks."""
        return ()

    def map_blocks(self: S, change: Callable[[Block], Block]) -> S:
        if not self.BLOCKS:
            return self
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in self.BLOCKS}
        return replace(self, **changed)

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.BLOCKS]


Block = list[Statement]


class Evaluate(Statement):
    """For its effects."""

    value: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)


class Let(Evaluate):
    """Computes a pure value here, into a local that later uses read. `names` are those that would suit it."""

    names: tuple[str, ...] = ()


class Assign(Evaluate):
    targets: tuple[Definition, ...]


class Store(Statement):
    pointers: Value
    value: Value
    mask: Value
    is_atomic_add: bool = False
    eviction: Value | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.pointers, self.value, self.mask, *filter(None, [self.eviction])


class Return(Statement):
    values: tuple[Value, ...] = ()

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.values


class If(Statement):
    """Only one side is compiled if the condition is a compile-time value."""

    BLOCKS = ("then", "otherwise")
    condition: Value
    then: Block
    otherwise: Block = field(default_factory=list)
    results: tuple[Definition, ...] = ()  # of the variables that either side assigns

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.condition,)


@dataclass(frozen=True)
class Carry:
    """A variable that one iteration leaves to the next: before the loop, on entry to the body, and after the loop."""

    initial: Definition
    inner: Definition
    result: Definition


class Loop(Statement):
    BLOCKS = ("body",)
    head: Value  # the range of a `For`, or the condition of a `While`
    carries: tuple[Carry, ...]
    body: Block

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.head,)


class While(Loop):
    """Nothing is hoisted out of it, since it is a persistent program's outer loop or a cold one."""


class For(Loop):
    """Triton unrolls it if its index is a compile-time value."""

    index: Definition
    hoists: bool = True


class Region(Statement):
    """Becomes a function of its own, which recomputes the values that it shares with its caller."""

    BLOCKS = ("body",)
    name: str
    summary: str
    body: Block
    results: tuple[Definition, ...] = ()  # what it leaves in the caller's variables
    index: Definition | None = None  # which of a pipeline's consumers it is


class Pipeline(Statement):
    """Warp specialisation: a producer fills the slots of mbarrier rings, and each consumer is a warp group."""

    BLOCKS = ("roles",)
    rings: tuple[Definition, ...]
    roles: Block  # the producer's region and the consumers', and once they are functions, a call for each warp group
    consumers: int
    registers: Value  # for each thread of each consumer

    @property
    def operands(self) -> tuple[Value, ...]:
        return *self.rings, self.registers


@dataclass(frozen=True)
class Function:
    name: str
    summary: str
    body: Block
    is_gluon: bool = False
    tensors: tuple[Tensor, ...] = ()  # the spec's, which give the order of their parameters
    arguments: tuple[Definition, ...] = ()  # from its caller, ahead of the kernel's parameters that it uses
    parameters: tuple[Parameter, ...] = ()
    callees: tuple[Function, ...] = ()
    names: Mapping[Hashable, str] = field(default_factory=dict)  # of its locals, variables and parameters


def statements(block: Block) -> Block:
    """At any depth, in the order of the text."""
    found = []
    for statement in block:
        found.append(statement)
        for name in statement.BLOCKS:
            found += statements(getattr(statement, name))
    return found


def values_in(block: Block) -> list[Value]:
    """Each once, after its arguments."""
    return list(walk(*(value for statement in statements(block) for value in statement.operands)))
