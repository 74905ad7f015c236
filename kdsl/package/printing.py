"""Prints calls and literals as Python, within the line width."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kdsl.codegen.wrapping import WIDTH, filled, string_pieces
from kdsl.ir.names import python_literal

_INDENT = "    "
_WIDEST_PACKED = 60  # a tuple with a wider item has one on each line


@dataclass(frozen=True)
class Name:
    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass
class Call:
    """Its arguments are literals, names, calls and lists. A list stands for a tuple with one item on each line."""

    function: str
    args: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)

    @property
    def arguments(self) -> list[tuple[str, object]]:
        return [("", each) for each in self.args] + [(f"{key}=", each) for key, each in self.keywords.items()]


def statement(start: str, value: object, depth: int = 0) -> str:
    return "\n".join(_lines(value, _INDENT * depth, start, ""))


def _lines(value: object, indent: str, start: str, end: str) -> list[str]:
    flat, inner = _flat(value), indent + _INDENT
    if flat is not None and len(line := f"{indent}{start}{flat}{end}") <= WIDTH:
        return [line]
    if isinstance(value, Call):
        start += value.function
        body = [line for key, each in value.arguments for line in _lines(each, inner, key, ",")]
    elif isinstance(value, tuple) and max(map(len, items := list(map(python_literal, value)))) <= _WIDEST_PACKED:
        body = [inner + row for row in filled([f"{each}," for each in items], WIDTH - len(inner))]
    elif isinstance(value, tuple | list):
        body = [line for each in value for line in _lines(each, inner, "", ",")]
    else:
        body = [inner + each for each in string_pieces(flat or "", WIDTH - len(inner))]
    return [f"{indent}{start}(", *body, f"{indent}){end}"]


def _flat(value: object) -> str | None:
    """On one line, unless it is a list, or a call that is passed a list or a call."""
    if isinstance(value, Call):
        if any(isinstance(each, (Call, list)) for each in (*value.args, *value.keywords.values())):
            return None
        return f"{value.function}({', '.join(key + python_literal(each) for key, each in value.arguments)})"
    return None if isinstance(value, list) else python_literal(value)
