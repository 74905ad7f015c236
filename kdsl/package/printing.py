"""Prints calls and literals as Python, within the line width."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kdsl.emit.templates import python_literal

WIDTH = 120
_INDENT = "    "
_WIDEST_PACKED = 60  # a tuple with a wider item has one on each line


@dataclass(frozen=True)
class Name:
    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Call:
    """Its arguments are literals, names, calls and tuples. A list stands for a tuple with one item on each line."""

    function: str
    args: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)

    @property
    def arguments(self) -> list[tuple[str, object]]:
        return [("", each) for each in self.args] + [(f"{key}=", each) for key, each in self.keywords.items()]


def statement(start: str, value: object, depth: int = 0) -> str:
    return "\n".join(_lines(value, _INDENT * depth, start, ""))


def _lines(value: object, indent: str, start: str, end: str) -> Iterator[str]:
    flat, inner = _flat(value), indent + _INDENT
    if flat is not None and len(line := f"{indent}{start}{flat}{end}") <= WIDTH:
        yield line
    elif isinstance(value, Call | tuple | list):
        yield f"{indent}{start}{value.function if isinstance(value, Call) else ''}("
        items = value.arguments if isinstance(value, Call) else [("", each) for each in value]
        if flat is not None and isinstance(value, tuple) and max(len(_flat(e) or "") for e in value) <= _WIDEST_PACKED:
            yield from packed([_flat(each) or "" for each in value], inner)
        else:
            yield from (line for key, each in items for line in _lines(each, inner, key, ","))
        yield f"{indent}){end}"
    else:
        yield f"{indent}{start}("
        yield from (inner + each for each in _pieces(flat or "", WIDTH - len(inner)))
        yield f"{indent}){end}"


def packed(items: list[str], indent: str = _INDENT) -> list[str]:
    """As many items on each line as fit."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= WIDTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{indent}{item},")
    return lines


def _flat(value: object) -> str | None:
    """On one line, unless it has a list."""
    if isinstance(value, list):
        return None if value else "()"
    if not isinstance(value, Call | tuple):
        return python_literal(value)
    parts = []
    for key, each in value.arguments if isinstance(value, Call) else (("", each) for each in value):
        if (flat := _flat(each)) is None:
            return None
        parts.append(key + flat)
    if isinstance(value, Call):
        return f"{value.function}({', '.join(parts)})"
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def _pieces(literal: str, width: int) -> Iterator[str]:
    """A string as adjacent literals. Each ends outside as many brackets as it can, and by choice before a keyword."""
    quote = literal[0]
    while len(literal) > width:
        breaks, depth = [], 0
        for found in re.finditer(r"[()]| (?:(?=(if|else|and|or) ))?", literal[: width - 1]):
            depth += {"(": 1, ")": -1}.get(found[0], 0)
            if found[0] == " " and found.start() > 1:
                breaks.append((found.start() > width // 3, -depth, bool(found[1]), found.start()))
        if not breaks:
            break
        *_, at = max(breaks)
        yield literal[:at] + quote
        literal = quote + literal[at:]
    yield literal
