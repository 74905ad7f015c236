"""Parses a spec's text, and words the errors of syntax."""

import contextlib
import functools
import re
import sys
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import lark
from lark.indenter import DedentError, Indenter
from lark.parsers.lalr_interactive_parser import InteractiveParser

from kdsl.diagnostics import MOST_ERRORS, Diagnostic, Source, Span, SpecError, error, suggest
from kdsl.syntax import habits, tree
from kdsl.syntax.builder import TreeBuilder

LANGUAGE_VERSION = 1
MOST_TOKENS = 100_000  # in a line; this refuses a huge expression before all of it is parsed
_VERSION = re.compile(r"(?:\s|#.*)*+(?P<line>kspec[ \t\f]*(?P<number>\.?\d[\w.]*))")
_LAYOUT_IN_USE = threading.Lock()
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
ITEM_KEYWORDS = ("kernel", "def", "use", "tune", "workload", "grad")
_ITEM_START = re.compile(rf"\n(?:{'|'.join(ITEM_KEYWORDS)})[ \t]+[\w\"']")
_TOKEN_NAMES = {
    "_NL": "the end of the line",
    "_INDENT": "an indented block",
    "_DEDENT": "the end of the block",
    "$END": "the end of the file",
    "NAME": "a name",
    "LABEL": "a label",
    "NUMBER": "a number",
    "STRING": "a string",
}
_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb"
_LOOKALIKES = {
    _CURLY_QUOTES: 'a straight quote, "',
    "\u2212\u2010\u2011\u2013\u2014": "a plain minus, -",
    "\u00d7\u00b7\u2217\u22c5": "*",
    "\u00a0\u2009\u202f\u3000": "a plain space",
    "\u2264": "<=",
    "\u2265": ">=",
    "\u2192": "->",
    "\u2026": "..",
    "!": "'not', or != to compare",
    "@": "sum(k: a[m, k] * b[k, n]) for a matrix product",
    "\\": "brackets to continue a line",
    ";": "a new line",
    "\u00b2\u00b3": "** for a power",
    "\u00f7": "/",
    "\u221e": "inf",
    "\u2208": "'in'",
    "\u2211": "sum(k: ...)",
    "\u221a": "sqrt(...)",
    "`": "the spec alone, without Markdown's fences",
    "\u2260": "!=",
}


class _Layout(Indenter):
    """Python's rules for indents and brackets, keeping what an error message needs."""

    NL_type = "_NL"
    OPEN_PAREN_types = ["LPAR", "LSQB", "LBRACE"]  # noqa: RUF012
    CLOSE_PAREN_types = ["RPAR", "RSQB", "RBRACE"]  # noqa: RUF012
    INDENT_type = "_INDENT"
    DEDENT_type = "_DEDENT"
    tab_len = 8
    source: Source

    def process(self, stream: Iterator[lark.Token]) -> Iterator[lark.Token]:
        self.open_brackets: list[lark.Token] = []
        self.offset = in_line = 0
        for token in super().process(self._remember(stream)):
            in_line = 0 if token.type == self.NL_type else in_line + 1
            if in_line > MOST_TOKENS:
                message = f"a line may have at most {MOST_TOKENS} words and symbols"
                raise error(message, Span.at(self.source, self.offset), "write repeated work as a reducer")
            yield token
            if token.type in self.OPEN_PAREN_types:
                self.open_brackets.append(token)
            elif token.type in self.CLOSE_PAREN_types:
                self.open_brackets.pop()

    def _remember(self, stream: Iterator[lark.Token]) -> Iterator[lark.Token]:
        for token in stream:
            self.offset = token.end_pos or 0
            yield token


@functools.cache
def _parser() -> tuple[lark.Lark, _Layout]:
    folder = Path(__file__).parent
    grammar = (folder / "grammar.lark").read_text(encoding="utf-8")
    # Making the tables takes longer than parsing a library. They are pickled, so they are kept where only those
    # who can change this code can write. lark makes them again if the file is missing, stale or damaged.
    tables = folder / "__pycache__" / f"grammar.{sys.implementation.cache_tag}.tables"
    with contextlib.suppress(OSError):
        tables.parent.mkdir(exist_ok=True)
    layout = _Layout()
    return lark.Lark(grammar, parser="lalr", postlex=layout, propagate_positions=True, cache=str(tables)), layout


@functools.lru_cache(16)  # an editor checks each kernel alone, and each would parse the used files again
def parse(source: Source) -> tree.File:
    """The file's tree. After an error it resumes at the next item, so as to report the first error of each."""
    _check_version(source)
    text, faults = source.text, list[Diagnostic]()
    while len(faults) < MOST_ERRORS:
        try:
            with _LAYOUT_IN_USE:
                file = _parse(source, text)
        except SpecError as failure:
            faults += failure.diagnostics
            span = faults[-1].span
            if span is not None and (item := _ITEM_START.search(text, span.start)):
                text = blank(text[: item.start()]) + text[item.start() :]
                continue
        if not faults:
            return file
        break
    raise SpecError(*faults)


@contextlib.contextmanager
def stepwise(source: Source) -> Iterator[InteractiveParser]:
    """A parser that takes one token at a time. Only it can tell a keyword from a name."""
    with _LAYOUT_IN_USE:
        parser, layout = _parser()
        layout.source = source
        yield parser.parse_interactive(source.text)


def tokens(source: Source) -> list[lark.Token]:
    with stepwise(source) as parser:
        return parser.exhaust_lexer()


def soft_keywords() -> set[str]:
    """The terminals that may also be the name that starts a line or a parameter."""
    return {rule.expansion[0].name for rule in _parser()[0].rules if rule.origin.name == "declared"} - {"NAME"}


def terminals() -> dict[str, lark.lexer.Pattern]:
    return {each.name: each.pattern for each in _parser()[0].terminals}


def _check_version(source: Source) -> None:
    """The version is read before parsing, since a later version may have syntax that this one lacks."""
    if (found := _VERSION.match(source.text)) and found["number"] != str(LANGUAGE_VERSION):
        hint = f"this kdsl reads 'kspec {LANGUAGE_VERSION}'; a later version needs a newer kdsl"
        raise error(f"unknown language version {found['number']}", Span.at(source, found.start("line")), hint)


def blank(text: str) -> str:
    """White space of as many lines and characters, so that what follows keeps its place."""
    return ("\n" * text.count("\n")).rjust(len(text))


def _parse(source: Source, text: str) -> tree.File:
    parser, layout = _parser()
    layout.source = source
    try:
        return TreeBuilder(source).transform(parser.parse(text))
    except lark.exceptions.VisitError as failure:
        raise failure.orig_exc from None
    except DedentError:
        hint = "line it up with a line above, and do not mix tabs with spaces"
        raise error("this indent matches no enclosing block", Span.at(source, layout.offset), hint) from None
    except lark.UnexpectedCharacters as failure:
        raise _bad_character(Span.at(source, failure.pos_in_stream or 0)) from None
    except lark.UnexpectedToken as failure:
        raise _bad_token(source, failure, layout) from None


def _bad_character(span: Span) -> SpecError:
    character = span.text
    if character in "\"'":
        rest = span.source.line(span.line)[span.column - 1 :]
        if (curly := max(map(rest.rfind, _CURLY_QUOTES))) > 0:
            return _bad_character(Span.at(span.source, span.start + curly))
        return error("this string is never closed", span, f"end it with {character} on the same line")
    narrow = unicodedata.normalize("NFKC", character)
    otherwise = f"use a plain {narrow}" if narrow.isascii() and narrow.strip() not in ("", character) else "remove it"
    wanted = next((f"use {plain}" for marks, plain in _LOOKALIKES.items() if character in marks), otherwise)
    if character == "\x1b":
        wanted = "this is a terminal's colour code; copy the text without colours"
    if character == "@" and span.column == 1:
        wanted = "there are no decorators: start a kernel with the word 'kernel'"
    name = unicodedata.name(character, "a control character").lower()
    return error(f"unexpected character {character!r} ({name})", span, wanted)


def _bad_token(source: Source, failure: lark.UnexpectedToken, layout: _Layout) -> SpecError:
    token, expected = failure.token, set(failure.accepts or failure.expected)
    span = Span.at(source, token.start_pos or 0)
    is_layout = token.type in ("_NL", "_INDENT", "_DEDENT", "$END")
    if not is_layout and any(span.text in marks for marks in _LOOKALIKES if not marks.isascii()):
        return _bad_character(span)
    if token.type == "_INDENT":
        is_mixed = "\n\t" in source.text and "\n " in source.text
        hint = "only a line that ends in ':' opens a block" + "; do not mix tabs with spaces" * is_mixed
        return error("unexpected indent", Span.at(source, layout.offset), hint)
    if "_INDENT" in expected:
        span = Span.at(source, len(source.text[: layout.offset].rstrip())) if is_layout else span
        return error("expected an indented block", span, "indent the lines under a ':'")
    if layout.open_brackets:
        bracket = layout.open_brackets[-1]
        starts_line = not source.line(span.line)[: span.column - 1].strip()
        is_multiline = source.line(bracket.line or 1).rstrip().endswith(str(bracket))  # by intent, so not the fault
        closer = _BRACKETS[str(bracket)]
        if token.type in ("$END", "_DEDENT") or (starts_line and not is_multiline):
            hint = f"add '{closer}', or the comma or operator that is missing before line {span.line}"
            return error(f"this '{bracket}' is never closed", Span.at(source, bracket.start_pos or 0), hint)
    found = _TOKEN_NAMES[token.type] if is_layout else f"'{source.text[span.start :][: min(len(token), 40)]}'"
    if habit := habits.for_syntax(source.text, span.start):
        hint = habit
    elif "KERNEL" in expected:
        hint = suggest(str(token), ITEM_KEYWORDS, f"a file holds these items: {', '.join(ITEM_KEYWORDS)}")
    elif {"NAME", "NUMBER"} <= expected:
        hint = "expected an expression"
    elif "in range(" in source.line(span.line):
        hint = "write i < hi, or i in lo..hi"
    else:
        if "NAME" in expected:
            expected -= soft_keywords()
        if "PERCENT" in expected:
            expected &= {"_NL", "COMMA", "COLON", "RPAR", "RSQB", "RBRACE", "ELSE"}
            expected.add("an operator")
        hint = "expected " + " or ".join(sorted(map(_describe, expected)))
    return error(f"did not expect {found} here", span, hint)


def _describe(terminal: str) -> str:
    patterns = {name: f"'{pattern.value}'" for name, pattern in terminals().items()}
    return _TOKEN_NAMES.get(terminal) or patterns.get(terminal, terminal)
