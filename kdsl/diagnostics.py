"""Errors and warnings that point into a spec."""

from __future__ import annotations

import difflib
import heapq
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

MOST_ERRORS = 50
_WIDEST_QUOTE = 160
_MOST_COMPARED = 500  # names; difflib is slow


@dataclass(frozen=True)
class Source:
    path: Path
    text: str = field(repr=False)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def line(self, number: int) -> str:
        return self.lines[number - 1] if number <= len(self.lines) else ""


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
            text, indent = _quote(self.span)
            number = str(self.span.line)
            lines.append(f"  {self.span}")
            lines.append(f"{number} | {text}".rstrip())
            lines.append(f"{' ' * len(number)} | {' ' * indent}^")
        if self.hint is not None:
            lines.append(f"help: {self.hint}")
        return "\n".join(lines)


def _quote(span: Span) -> tuple[str, int]:
    """The span's line, cut short around it and safe for a terminal, and the span's place in that."""
    line = span.source.line(span.line)
    text, at = line.expandtabs(4), len(line[: span.column - 1].expandtabs(4))
    start = max(min(at - _WIDEST_QUOTE // 2, len(text) - _WIDEST_QUOTE), 0)
    shown = "".join(each if each.isprintable() else " " for each in text[start : start + _WIDEST_QUOTE])
    before, after = "..." * (start > 0), "..." * (start + _WIDEST_QUOTE < len(text))
    return before + shown + after, len(before) + at - start


class SpecError(Exception):
    """One or more faults in what the user gave us."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        note = [f"stopped after {MOST_ERRORS} errors"] if len(self.diagnostics) >= MOST_ERRORS else []
        return "\n\n".join([*map(str, self.diagnostics[:MOST_ERRORS]), *note])

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through the compiler."""
        return [str(self)]


def error(message: str, span: Span | None, hint: str) -> SpecError:
    return SpecError(Diagnostic(message, span, hint))


def warning(message: str, span: Span | None, hint: str | None = None) -> Diagnostic:
    return Diagnostic(message, span, hint, "warning")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """A hint that offers the known name nearest to a misspelt one."""
    others, letters = sorted(set(known) - {name}), set(name)
    likely = heapq.nsmallest(_MOST_COMPARED, others, key=lambda each: len(letters.symmetric_difference(each)))
    nearest = [each for each in others if each.lower() == name.lower()] or difflib.get_close_matches(name, likely, n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else otherwise
    # A letter of another alphabet can look just like the one that was meant.
    foreign = next((each for each in name if not each.isascii() and each not in "".join(others)), None)
    return f"{hint} ('{foreign}' is {unicodedata.name(foreign, 'not ASCII').lower()})" if foreign else hint


class ErrorList:
    """Gathers the errors of independent steps, so that one run reports them all."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, Span | None], Diagnostic] = {}

    @contextmanager
    def attempt(self, span: Span | None = None) -> Iterator[None]:
        """An error that has no place of its own is put at `span`."""
        try:
            yield
        except SpecError as failure:
            for each in failure.diagnostics:
                self._add(replace(each, span=each.span or span))
        except RecursionError:
            self._add(Diagnostic("this is nested too deeply", span, "shorten the longest expression"))
        if len(self._found) >= MOST_ERRORS:
            self.raise_if_any()

    def raise_if_any(self) -> None:
        if self._found:
            raise SpecError(*self._found.values())

    def _add(self, diagnostic: Diagnostic) -> None:
        self._found.setdefault((diagnostic.message, diagnostic.span), diagnostic)
