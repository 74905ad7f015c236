"""A spec as it was written. Names mean nothing yet."""

from __future__ import annotations

from dataclasses import dataclass

from kdsl.diagnostics import Source, Span


@dataclass(frozen=True, eq=False)
class Node:
    span: Span


@dataclass(frozen=True, eq=False)
class Name(Node):
    text: str


@dataclass(frozen=True, eq=False)
class Number(Node):
    value: int | float


@dataclass(frozen=True, eq=False)
class Attribute(Node):
    owner: Name
    member: Name


@dataclass(frozen=True, eq=False)
class Subscript(Node):
    tensor: Name
    subscripts: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Call(Node):
    function: Name
    args: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Operation(Node):
    operator: str
    operands: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Conditional(Node):
    then: Node
    condition: Node
    otherwise: Node


@dataclass(frozen=True, eq=False)
class Binder(Node):
    index: Name
    lo: Node | None
    hi: Node | None


@dataclass(frozen=True, eq=False)
class Domain(Node):
    binders: tuple[Binder, ...]
    predicate: Node | None


@dataclass(frozen=True, eq=False)
class Reduction(Node):
    reducer: Name
    domain: Domain
    args: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Equation(Node):
    target: Name
    subscripts: tuple[Node, ...]
    accumulates: bool
    value: Node


@dataclass(frozen=True, eq=False)
class Let(Node):
    name: Name
    value: Node


@dataclass(frozen=True, eq=False)
class For(Node):
    domain: Domain
    body: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Require(Node):
    condition: Node


@dataclass(frozen=True, eq=False)
class Declaration(Node):
    """A name that a kernel's signature introduces."""

    name: Name


@dataclass(frozen=True, eq=False)
class TypeVariable(Declaration):
    choices: tuple[Name, ...]


@dataclass(frozen=True, eq=False)
class Dimension(Node):
    starred: bool
    size: Node


@dataclass(frozen=True, eq=False)
class Promise(Node):
    kind: str  # unique, splits or in
    args: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Argument(Declaration):
    """A tensor, or a scalar if it has no shape."""

    element: Name
    shape: tuple[Dimension, ...] | None
    inout: bool
    optional: bool
    promises: tuple[Promise, ...]
    default: Node | None


@dataclass(frozen=True, eq=False)
class Option(Declaration):
    choices: tuple[Node, ...] | None
    default: Node


@dataclass(frozen=True, eq=False)
class Output(Declaration):
    element: Name
    shape: tuple[Dimension, ...] | None
    condition: Node | None


@dataclass(frozen=True, eq=False)
class Kernel(Node):
    name: Name
    type_variables: tuple[TypeVariable, ...]
    parameters: tuple[Argument | Option, ...]
    outputs: tuple[Output, ...]
    doc: str | None
    body: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Function(Node):
    name: Name
    parameters: tuple[Name, ...]
    body: Node


@dataclass(frozen=True, eq=False)
class Use(Node):
    path: str
    literal: slice  # where the path and its quotes are in the text


@dataclass(frozen=True, eq=False)
class Setting(Node):
    """A knob of a `tune` block or a name in a workload, with the values it takes."""

    name: Name
    values: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class With(Node):
    names: tuple[Name, ...]


@dataclass(frozen=True, eq=False)
class Order(Node):
    tensor: Name
    dimensions: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Tune(Node):
    kernel: Name
    lines: tuple[Setting | Require, ...]


@dataclass(frozen=True, eq=False)
class Workload(Node):
    kernel: Name
    label: str
    lines: tuple[Setting | Equation | With | Order, ...]


@dataclass(frozen=True, eq=False)
class Grad(Node):
    kernel: Name
    upstream: tuple[Name, ...]
    inputs: tuple[Name, ...]
    backward: Node


@dataclass(frozen=True, eq=False)
class File:
    source: Source
    items: tuple[Node, ...]


def descendants(*roots: Node) -> list[Node]:
    """The roots and all below them, in the order of the text."""
    found: dict[Node, None] = {}
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in found:  # a < b < c holds b twice
            found[node] = None
            parts = (
                part for value in vars(node).values() for part in (value if isinstance(value, tuple) else (value,))
            )
            pending += reversed([part for part in parts if isinstance(part, Node)])
    return list(found)
