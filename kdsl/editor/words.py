"""A spec as statements of words, with the comments and line breaks that the syntax tree leaves out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import lark

from kdsl.syntax import make_source, parse
from kdsl.syntax.parser import tokens
from kdsl.syntax.source import BOM, LINE_END, saved_column

_TAB = 8  # as the parser counts it
_BLANKS = " \t\f"


class Aside(NamedTuple):
    """A line with no code: a comment, or a blank line."""

    text: str
    column: int = 0


@dataclass(eq=False)
class Word:
    kind: str  # a terminal of the grammar
    text: str  # as it was saved
    starts_line: bool
    above: list[Aside]
    comment: str = ""  # that follows it on its line


@dataclass
class Statement:
    """A logical line. The last of a file has no words, and holds the comments that end it."""

    indents: tuple[int, ...]  # the column of each block that it is in, the file first
    above: list[Aside]
    words: list[Word] = field(default_factory=list)

    @property
    def depth(self) -> int:
        return len(self.indents) - 1


def read_statements(path: Path, text: str) -> list[Statement]:
    """Raises the file's errors of syntax, if it has any."""
    parse(source := make_source(path, text))
    lines = LINE_END.split(text.removeprefix(BOM))
    statements: list[Statement] = []
    indents, is_new, end = [0], True, (0, 0)
    last: Word | None = None
    for token in tokens(source):
        if token.type == "_INDENT":
            indents.append(len(token.expandtabs(_TAB)))
        elif token.type == "_DEDENT":
            indents.pop()
        elif token.type == "_NL":
            is_new = True
        else:
            start, stop = _places(token, lines)
            above = _asides(last, _between(lines, end, start)[:-1])
            if is_new:
                statements.append(Statement(tuple(indents), above))
            own_text = "\n".join(_between(lines, start, stop))
            last = Word(token.type, own_text, not is_new and start[0] > end[0], [] if is_new else above)
            statements[-1].words.append(last)
            is_new, end = False, stop
    rest = _between(lines, end, (len(lines) - 1, len(lines[-1])))
    return [*statements, Statement((0,), _asides(last, rest))]


def content(statements: list[Statement]) -> Iterator[tuple[object, str]]:
    """All that is not layout: each word, comment and statement's depth, in order."""
    for statement in statements:
        yield from (("comment", each.text) for each in statement.above if each.text)
        yield statement.depth, ""
        for word in statement.words:
            yield from (("comment", each.text) for each in word.above if each.text)
            yield from ((word.kind, word.text), ("comment", word.comment))


def _places(token: lark.Token, lines: list[str]) -> list[tuple[int, int]]:
    """The line and column of its start and its end in the saved text, from 0."""
    ends = ((token.line or 1, token.column or 1), (token.end_line or 1, token.end_column or 1))
    return [(line - 1, saved_column(lines[line - 1], column - 1)) for line, column in ends]


def _between(lines: list[str], start: tuple[int, int], end: tuple[int, int]) -> list[str]:
    pieces = lines[start[0] : end[0] + 1]
    pieces[-1] = pieces[-1][: end[1]]
    pieces[0] = pieces[0][start[1] :]
    return pieces


def _asides(last: Word | None, gap: list[str]) -> list[Aside]:
    """The gap's first piece is the rest of the last word's line, so that word takes its comment."""
    if last is not None and gap:
        last.comment, gap = gap[0].strip(_BLANKS), gap[1:]
    return [Aside(line.strip(_BLANKS), len(line.partition("#")[0].expandtabs(_TAB))) for line in gap]
