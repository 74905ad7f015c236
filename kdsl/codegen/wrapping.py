"""Breaks a long line of Python at its loosest operators, or else inside its brackets."""

import itertools
import re
import textwrap
from collections.abc import Iterator

WIDTH = 120
_TOKENS = re.compile(
    r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[][(){}]| (?:if|else|or|and|is|[-+*/%&|^<>=!]+)(?= )|,(?= )"""
)
# From the loosest. A line ends with a comma, or the next starts with its operator.
_LEVELS = (",", "if else", "or", "and", "< <= > >= == != is", "|", "^", "&", "<< >>", "+ -", "* / // %")
_LEVEL_OF = {op: level for level, ops in enumerate(_LEVELS) for op in ops.split()}
_STATEMENT = re.compile(r"^((?:el)?if |while |return |for \w+ in |[\w, :.]+ [-+*|&]?= )?(.*?)(:?)$")


def wrap(text: str) -> str:
    """Each of its lines is a statement, or else ends with a comma inside brackets."""
    return "\n".join([line if len(line) <= WIDTH else "\n".join(_statement(line)) for line in text.split("\n")])


def _statement(line: str) -> list[str]:
    code = line.lstrip()
    indent = line[: len(line) - len(code)]
    if code.startswith(("#", '"""')):
        return textwrap.wrap(line, WIDTH, subsequent_indent=indent + "# " * (code[0] == "#"), break_long_words=False)
    if code.endswith(","):  # it is already in brackets
        return _expression(code, indent)
    ((head, body, colon),) = _STATEMENT.findall(code)
    if head.endswith(" = ") and "," in head and len(head) > len(body):
        head = f"({head.removesuffix(' = ')}) = "
    return _brackets(head + (f"({body})" if _split(body) else body) + colon, indent)


def _top_level(text: str) -> list[re.Match[str]]:
    """The operators outside all brackets, and the outermost brackets. One that closes at its start is passed over."""
    found, depth = [], 0
    for token in _TOKENS.finditer(text, text.startswith((")", "]", "}"))):
        depth -= token[0] in ")]}"
        if not depth:
            found.append(token)
        depth += token[0] in "([{"
    return found


def _split(text: str) -> list[str]:
    operators = [each for each in _top_level(text.removesuffix(",")) if each[0].strip() in _LEVEL_OF]
    loosest = min((_LEVEL_OF[each[0].strip()] for each in operators), default=None)
    cuts = [each.start() + (each[0] == ",") for each in operators if _LEVEL_OF[each[0].strip()] == loosest]
    return [text[a:b].strip() for a, b in itertools.pairwise([0, *cuts, len(text)]) if cuts]


def _expression(text: str, indent: str) -> list[str]:
    if len(indent + text) <= WIDTH:
        return [indent + text]
    if not (parts := _split(text)) and text[0] in "\"'":
        return [indent + each for each in string_pieces(text, WIDTH - len(indent))]
    if not parts:
        return _brackets(text, indent)
    return [line for row in filled(parts, WIDTH - len(indent)) for line in _expression(row, indent)]


def filled(parts: list[str], width: int) -> list[str]:
    """As many parts on each row as fit."""
    rows = parts[:1]
    for part in parts[1:]:
        rows[-1:] = [f"{rows[-1]} {part}"] if len(rows[-1]) + len(part) < width else [rows[-1], part]
    return rows


def _brackets(text: str, indent: str) -> list[str]:
    """Opens the longest pair. A line with none, such as `def name(`, stays as long as it is."""
    marks = [each.start() for each in _top_level(text) if each[0] in "()[]{}"]
    first, last = max(zip(marks[::2], marks[1::2], strict=False), key=lambda pair: pair[1] - pair[0], default=(0, 0))
    if last - first < 2 or len(indent + text) <= WIDTH:
        return [indent + text]
    inside = _expression(text[first + 1 : last], indent + "    ")
    return [*_brackets(text[: first + 1], indent), *inside, *_brackets(text[last:], indent)]


def string_pieces(literal: str, width: int) -> Iterator[str]:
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
