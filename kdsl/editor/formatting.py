"""The formatter. It changes nothing but white space between words."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from kdsl.diagnostics import SpecError, error
from kdsl.editor.words import Aside, Statement, content, read_statements
from kdsl.editor.wrapping import INDENT, statement_lines
from kdsl.syntax.source import BOM, LINE_END


def format_text(text: str, path: Path = Path("spec.kspec")) -> str:
    """Keeps any BOM, and ends each line as the first one ends."""
    statements = read_statements(path, text)
    lines = []
    for before, statement in zip([None, *statements], statements, strict=False):
        lines += _lines_above(before, statement)
        lines += statement_lines(statement) if statement.words else ()
    line_end = found[0] if (found := LINE_END.search(text)) else "\n"
    formatted = BOM * text.startswith(BOM) + "".join(f"{line}\n" for line in lines).replace("\n", line_end)
    if formatted != text and not _has_content(formatted, statements, path):
        raise error(f"formatting would change the meaning of {path}", None, "this is a fault in kdsl; please report it")
    return formatted


def _has_content(text: str, statements: list[Statement], path: Path) -> bool:
    try:
        return list(content(read_statements(path, text))) == list(content(statements))
    except SpecError:
        return False


def _lines_above(before: Statement | None, statement: Statement) -> list[str]:
    """Comments, and no two blank lines in a row. A blank line sets off each item that has a block."""
    lines = list(_indented(statement.above, before or statement, statement))
    if before is not None and statement.depth == 0 and (before.depth > 0 or _opens_a_block(statement)):
        inner = max((at + 1 for at, line in enumerate(lines) if line.startswith(INDENT)), default=0)
        if "" not in lines[inner:]:
            lines.insert(inner, "")
    lines = [line for line, same in groupby(lines) for _ in (same if line else [line])]
    if lines[:1] == [""] and (before is None or _opens_a_block(before)):
        del lines[0]
    if lines[-1:] == [""] and not statement.words:
        del lines[-1]
    return lines


def _indented(asides: list[Aside], before: Statement, statement: Statement) -> Iterator[str]:
    """A comment takes the next statement's indent, unless it is indented as part of a block that ends there."""
    depth = before.depth
    for text, column in asides:
        if text:
            depth = min(depth, sum(each <= column for each in before.indents) - 1)
        yield text and INDENT * max(depth, statement.depth) + text


def _opens_a_block(statement: Statement) -> bool:
    return [word.text for word in statement.words[-1:]] == [":"]
