"""The tile IR's statements and functions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from kdsl.ir.values import Definition, Parameter, Value
from kdsl.semantics.expr import Tensor
from kdsl.semantics.graph import walk


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
@dataclass(frozen=True, eq=False)
class Statement:
    """Each subclass is a frozen dataclass too."""

    BLOCKS: ClassVar[tuple[str, ...]] = ()  # the fields that hold statements
    operands: ClassVar[Sequence[Value]] = ()  # what it evaluates, outside its blocks
    binds: ClassVar[Sequence[Definition]] = ()  # on entry to its blocks
    defines: ClassVar[Sequence[Definition]] = ()  # for the statements after it
    comment: str = field(default="", kw_only=True)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.BLOCKS]

    def map_blocks(self, change: Callable[..., Block], *args: object) -> Self:
        if not self.BLOCKS:
            return self
        changed: dict[str, Any] = {name: change(getattr(self, name), *args) for name in self.BLOCKS}
        return self if list(changed.values()) == self.blocks else replace(self, **changed)


Block = list[Statement]


def _derived(compute: Callable[[Any], Sequence[Value]]) -> Any:
    """A property in place of one of `Statement`'s empty sequences."""
    return property(compute)


class Evaluate(Statement):
    """For its effects."""

    value: Value
    operands = _derived(lambda self: (self.value,))


class Let(Evaluate):
    """Computes a pure value here, into a local that later uses read. `names` are those that would suit it."""

    names: tuple[str, ...] = ()


class Assign(Evaluate):
    targets: tuple[Definition, ...]
    defines = _derived(attrgetter("targets"))


class Store(Statement):
    pointers: Value
    value: Value
    mask: Value
    is_atomic_add: bool = False
    eviction: Value | None = None
    operands = _derived(lambda self: (self.pointers, self.value, self.mask, *filter(None, [self.eviction])))


class Return(Statement):
    values: tuple[Value, ...] = ()
    operands = _derived(attrgetter("values"))


class If(Statement):
    """Only one side is compiled if the condition is a compile-time value."""

    BLOCKS = ("then", "otherwise")
    condition: Value
    then: Block
    otherwise: Block = field(default_factory=list)
    results: tuple[Definition, ...] = ()  # of the variables that either side assigns
    operands = _derived(lambda self: (self.condition,))
    defines = _derived(attrgetter("results"))


class Carry(NamedTuple):
    """A variable that one iteration leaves to the next: before the loop, on entry to the body, and after the loop."""

    initial: Definition
    inner: Definition
    result: Definition


class Loop(Statement):
    BLOCKS = ("body",)
    head: Value  # the range of a `For`, or the condition of a `While`
    carries: tuple[Carry, ...]
    body: Block
    operands = _derived(lambda self: (self.head,))
    defines = _derived(lambda self: [each.result for each in self.carries])


class While(Loop):
    """Nothing is hoisted out of it, since it is a persistent program's outer loop or a cold one."""

    binds = _derived(lambda self: [each.inner for each in self.carries])


class For(Loop):
    """Triton unrolls it if its index is a compile-time value."""

    index: Definition
    hoists: bool = True
    binds = _derived(lambda self: [self.index, *(each.inner for each in self.carries)])


class Region(Statement):
    """Becomes a function of its own, which recomputes the values that it shares with its caller."""

    BLOCKS = ("body",)
    name: str
    summary: str
    body: Block
    results: tuple[Definition, ...] = ()  # what it leaves in the caller's variables
    index: Definition | None = None  # which of a pipeline's consumers it is
    binds = _derived(lambda self: [self.index] if self.index else [])
    defines = _derived(attrgetter("results"))


class Pipeline(Statement):
    """Warp specialisation: a producer fills the slots of mbarrier rings, and each consumer is a warp group."""

    BLOCKS = ("roles",)
    rings: tuple[Definition, ...]
    roles: Block  # the producer's region and the consumers', and once they are functions, a call for each warp group
    consumers: int
    registers: Value  # for each thread of each consumer
    running: Value | None = None  # how many of the consumers, if a configuration decides that
    operands = _derived(lambda self: (*self.rings, self.registers, *filter(None, [self.running])))


class Multiples(Statement):
    """Tells Triton that some of the kernel's parameters are multiples of a number. Their values stay the same."""

    parameters: tuple[Value, ...]
    of: Value
    operands = _derived(lambda self: (*self.parameters, self.of))


@dataclass(frozen=True)
class Function:
    """Outlining sets the fields from `arguments` to `values`, and the passes after it only place and name values."""

    name: str
    summary: str
    body: Block
    is_gluon: bool = False
    tensors: tuple[Tensor, ...] = ()  # the spec's, which give the order of their parameters
    plain_strides: frozenset[Parameter] = frozenset()  # those that Triton is not to specialise on
    arguments: tuple[Definition, ...] = ()  # from its caller, ahead of the kernel's parameters that it uses
    parameters: tuple[Parameter, ...] = ()
    callees: tuple[Function, ...] = ()
    values: Sequence[Value] = ()  # all that its body uses, each after its arguments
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
    return list(walk(*[value for statement in statements(block) for value in statement.operands]))
