"""Errors and warnings that point into a spec."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Source:
    path: Path
    text: str = field(repr=False)

    def line(self, number: int) -> str:
        lines = self.text.split("\n")
        return lines[number - 1] if number <= len(lines) else ""


@dataclass(frozen=True)
class Span:
    """A stretch of a spec. Lines and columns count from 1."""

    source: Source
    line: int
    column: int
    start: int
    end: int

    @classmethod
    def at(cls, source: Source, offset: int) -> Span:
        line_start = source.text.rfind("\n", 0, offset) + 1
        return cls(source, source.text.count("\n", 0, offset) + 1, offset - line_start + 1, offset, offset + 1)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def one_line(self) -> str:
        """The text without its comments and line breaks."""
        return " ".join(word for line in self.text.split("\n") for word in line.partition("#")[0].split())

    def __str__(self) -> str:
        return f"{self.source.path}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    message: str
    span: Span | None = None
    hint: str | None = None
    severity: str = "error"

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.message}"]
        if self.span is not None:
            text = self.span.source.line(self.span.line)
            number = str(self.span.line)
            indent = len(text[: self.span.column - 1].expandtabs(4))
            lines.append(f"  {self.span}")
            lines.append(f"{number} | {text.expandtabs(4)}".rstrip())
            lines.append(f"{' ' * len(number)} | {' ' * indent}^")
        if self.hint is not None:
            lines.append(f"help: {self.hint}")
        return "\n".join(lines)


class SpecError(Exception):
    """One or more faults in what the user gave us."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


def error(message: str, span: Span | None, hint: str) -> SpecError:
    return SpecError(Diagnostic(message, span, hint))


def warning(message: str, span: Span | None, hint: str | None = None) -> Diagnostic:
    return Diagnostic(message, span, hint, "warning")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """A hint that offers the known name nearest to a misspelt one."""
    others = sorted(set(known) - {name})
    nearest = [each for each in others if each.lower() == name.lower()] or difflib.get_close_matches(name, others, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else otherwise


class ErrorList:
    """Gathers the errors of independent steps, so that one run reports them all."""

    def __init__(self) -> None:
        self._found: dict[Diagnostic, None] = {}

    @contextmanager
    def attempt(self, span: Span | None = None) -> Iterator[None]:
        try:
            yield
        except SpecError as failure:
            self._found.update(dict.fromkeys(failure.diagnostics))
        except RecursionError:
            self._found[Diagnostic("this is nested too deeply", span, "shorten the longest expression")] = None

    def raise_if_any(self) -> None:
        if self._found:
            raise SpecError(*self._found)
