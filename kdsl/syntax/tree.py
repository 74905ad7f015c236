"""The syntax tree. Its names are not yet resolved."""

from dataclasses import dataclass
from typing import dataclass_transform

from kdsl.diagnostics import Source, Span


@dataclass_transform(eq_default=False, frozen_default=True)
@dataclass(frozen=True, eq=False)
class Node:
    """Each subclass is a frozen dataclass too, compared by identity."""

    span: Span

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Name(Node):
    text: str


class Number(Node):
    value: int | float


class Attribute(Node):
    owner: Name
    member: Name


class Subscript(Node):
    tensor: Name
    subscripts: tuple[Node, ...]


class Call(Node):
    function: Name
    args: tuple[Node, ...]


class Operation(Node):
    operator: str
    operands: tuple[Node, ...]


class Conditional(Node):
    then: Node
    condition: Node
    otherwise: Node


class Binder(Node):
    index: Name
    lo: Node | None
    hi: Node | None


class Domain(Node):
    binders: tuple[Binder, ...]
    predicate: Node | None


class Reduction(Node):
    reducer: Name
    domain: Domain
    args: tuple[Node, ...]


class Equation(Node):
    target: Name
    subscripts: tuple[Node, ...]
    accumulates: bool
    value: Node


class Let(Node):
    name: Name
    subscripts: tuple[Name, ...]
    value: Node


class State(Node):
    name: Name
    subscripts: tuple[Name, ...]
    value: Node
    start: Node | None


class For(Node):
    domain: Domain
    body: tuple[Node, ...]


class Require(Node):
    condition: Node


class Declaration(Node):
    """A name that a kernel's signature introduces."""

    name: Name


class TypeVariable(Declaration):
    choices: tuple[Name, ...]


class Dimension(Node):
    starred: bool
    size: Node


class Promise(Node):
    kind: str  # unique, splits or in
    args: tuple[Node, ...]


class Argument(Declaration):
    """A tensor, or a scalar if it has no shape."""

    element: Name
    shape: tuple[Dimension, ...] | None
    inout: bool
    optional: bool
    promises: tuple[Promise, ...]
    default: Node | None


class Option(Declaration):
    choices: tuple[Node, ...] | None
    default: Node


class Output(Declaration):
    element: Name
    shape: tuple[Dimension, ...] | None
    condition: Node | None


class Kernel(Node):
    name: Name
    type_variables: tuple[TypeVariable, ...]
    parameters: tuple[Argument | Option, ...]
    outputs: tuple[Output, ...]
    doc: str | None
    body: tuple[Node, ...]


class Function(Node):
    name: Name
    parameters: tuple[Name, ...]
    body: Node


class Use(Node):
    path: str
    literal: slice  # where the path and its quotes are in the text


class Setting(Node):
    """A knob of a `tune` block or a name in a workload, with the values it takes."""

    name: Name
    values: tuple[Node, ...]


class With(Node):
    names: tuple[Name, ...]


class Order(Node):
    tensor: Name
    dimensions: tuple[Node, ...]


class Tune(Node):
    kernel: Name
    lines: tuple[Setting | Require, ...]


class Workload(Node):
    kernel: Name
    label: str
    lines: tuple[Setting | Equation | With | Order, ...]


class Grad(Node):
    kernel: Name
    upstream: tuple[Name, ...]
    inputs: tuple[Name, ...]
    backward: Node


class Derive(Node):
    """A `grad` line with no backward kernel."""

    kernel: Name
    inputs: tuple[Name, ...] | None


@dataclass(frozen=True, eq=False)
class File:
    source: Source
    items: tuple[Node, ...]


def descendants(*roots: Node) -> list[Node]:
    """The roots and every node below them, in the order of the text."""
    found: dict[Node, None] = {}
    pending = list(reversed(roots))
    while pending:
        if (node := pending.pop()) not in found:  # a < b < c holds b twice
            found[node] = None
            for value in reversed(vars(node).values()):
                if isinstance(value, Node):
                    pending.append(value)
                elif isinstance(value, tuple):
                    pending += reversed(value)
    return list(found)
