"""Prints calls and literals as Python, within the line width."""

from collections.abc import Mapping, Sequence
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


@dataclass(frozen=True)
class Interpolation:
    """An f-string."""

    text: str

    def __repr__(self) -> str:
        return f"f{python_literal(self.text)}"


def interpolated(parts: Sequence[str | Name | Interpolation]) -> str | Interpolation:
    """Strings, and names that stand for strings, end to end."""
    if all(isinstance(each, str) for each in parts):
        return "".join(map(str, parts))
    return Interpolation("".join(map(_as_interpolated, parts)))


def _as_interpolated(part: str | Name | Interpolation) -> str:
    if isinstance(part, str):
        return part.replace("{", "{{").replace("}", "}}")
    return f"{{{part}}}" if isinstance(part, Name) else part.text


@dataclass
class Call:
    """Its arguments are literals, names, calls and containers. A list stands for a tuple with an item on each line."""

    function: str
    args: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)

    def including(self, **keywords: object) -> "Call":
        return Call(self.function, self.args, {**self.keywords, **keywords})

    @property
    def arguments(self) -> list[tuple[str, object]]:
        return [("", each) for each in self.args] + [(f"{key}=", each) for key, each in self.keywords.items()]


def statement(start: str, value: object, depth: int = 0) -> str:
    return "\n".join(_lines(value, _INDENT * depth, start, ""))


def _lines(value: object, indent: str, start: str, end: str) -> list[str]:
    flat, inner = _flat(value), indent + _INDENT
    if flat is not None and len(line := f"{indent}{start}{flat}{end}") <= WIDTH:
        return [line]
    if isinstance(value, dict):
        body = [line for key, each in value.items() for line in _lines(each, inner, f"{python_literal(key)}: ", ",")]
        return [f"{indent}{start}{{", *body, f"{indent}}}{end}"]
    if isinstance(value, Call):
        start += value.function
        body = [line for key, each in value.arguments for line in _lines(each, inner, key, ",")]
    elif isinstance(value, tuple) and max(map(len, items := list(map(python_literal, value)))) <= _WIDEST_PACKED:
        body = [inner + row for row in filled([f"{each}," for each in items], WIDTH - len(inner))]
    elif isinstance(value, tuple | list):
        body = [line for each in value for line in _lines(each, inner, "", ",")]
    elif isinstance(value, Interpolation):
        pieces = string_pieces(python_literal(value.text), WIDTH - len(inner) - len("f"))
        body = [inner + "f" * ("{" in each or "}" in each) + each for each in pieces]
    else:
        body = [inner + each for each in string_pieces(flat or "", WIDTH - len(inner))]
    return [f"{indent}{start}(", *body, f"{indent}){end}"]


def _flat(value: object) -> str | None:
    """On one line, unless it is a list or a dictionary, or a call that is passed a list or a call."""
    if isinstance(value, Call):
        if any(isinstance(each, (Call, list)) for each in (*value.args, *value.keywords.values())):
            return None
        return f"{value.function}({', '.join(key + python_literal(each) for key, each in value.arguments)})"
    return None if isinstance(value, list | dict) else python_literal(value)
