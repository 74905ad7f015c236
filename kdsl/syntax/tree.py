"""A spec as it was written. Names mean nothing yet."""

from __future__ import annotations

from dataclasses import dataclass

from kdsl.diagnostics import Source, Span


@dataclass(frozen=True)
class Node:
    span: Span


@dataclass(frozen=True)
class Name(Node):
    text: str


@dataclass(frozen=True)
class Number(Node):
    value: int | float


@dataclass(frozen=True)
class Attribute(Node):
    owner: Name
    member: Name


@dataclass(frozen=True)
class Subscript(Node):
    tensor: Name
    subscripts: tuple[Node, ...]


@dataclass(frozen=True)
class Call(Node):
    function: Name
    args: tuple[Node, ...]


@dataclass(frozen=True)
class Operation(Node):
    operator: str
    operands: tuple[Node, ...]


@dataclass(frozen=True)
class Conditional(Node):
    then: Node
    condition: Node
    otherwise: Node


@dataclass(frozen=True)
class Binder(Node):
    index: Name
    lo: Node | None
    hi: Node | None


@dataclass(frozen=True)
class Domain(Node):
    binders: tuple[Binder, ...]
    predicate: Node | None


@dataclass(frozen=True)
class Reduction(Node):
    reducer: Name
    domain: Domain
    args: tuple[Node, ...]


@dataclass(frozen=True)
class Equation(Node):
    target: Name
    subscripts: tuple[Node, ...]
    accumulates: bool
    value: Node


@dataclass(frozen=True)
class Let(Node):
    name: Name
    value: Node


@dataclass(frozen=True)
class For(Node):
    domain: Domain
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Require(Node):
    condition: Node


@dataclass(frozen=True)
class TypeVariable(Node):
    name: Name
    choices: tuple[Name, ...]


@dataclass(frozen=True)
class Dimension(Node):
    starred: bool
    size: Node


@dataclass(frozen=True)
class Promise(Node):
    kind: str  # unique, splits or in
    args: tuple[Node, ...]


@dataclass(frozen=True)
class Argument(Node):
    """A tensor, or a scalar if it has no shape."""

    name: Name
    element: Name
    shape: tuple[Dimension, ...] | None
    inout: bool
    optional: bool
    promises: tuple[Promise, ...]
    default: Node | None


@dataclass(frozen=True)
class Option(Node):
    name: Name
    choices: tuple[Node, ...] | None
    default: Node


@dataclass(frozen=True)
class Output(Node):
    name: Name
    element: Name
    shape: tuple[Dimension, ...] | None
    condition: Node | None


@dataclass(frozen=True)
class Kernel(Node):
    name: Name
    type_variables: tuple[TypeVariable, ...]
    parameters: tuple[Argument | Option, ...]
    outputs: tuple[Output, ...]
    doc: str | None
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Function(Node):
    name: Name
    parameters: tuple[Name, ...]
    body: Node


@dataclass(frozen=True)
class Use(Node):
    path: str


@dataclass(frozen=True)
class Setting(Node):
    """A knob of a `tune` block or a name in a workload, with the values it takes."""

    name: Name
    values: tuple[Node, ...]


@dataclass(frozen=True)
class With(Node):
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Order(Node):
    tensor: Name
    dimensions: tuple[Node, ...]


@dataclass(frozen=True)
class Tune(Node):
    kernel: Name
    lines: tuple[Setting | Require, ...]


@dataclass(frozen=True)
class Workload(Node):
    kernel: Name
    label: str
    lines: tuple[Setting | Equation | With | Order, ...]


@dataclass(frozen=True)
class Grad(Node):
    kernel: Name
    upstream: tuple[Name, ...]
    inputs: tuple[Name, ...]
    backward: Node


@dataclass(frozen=True)
class File:
    source: Source
    items: tuple[Node, ...]


def descendants(node: Node) -> list[Node]:
    """The node and all below it, parents first."""
    found = [node]
    for value in vars(node).values():
        for child in value if isinstance(value, tuple) else (value,):
            if isinstance(child, Node):
                found += descendants(child)
    return found
