"""One statement's spaces and line breaks. The author's breaks stay, and a line that is too long gets more."""

from collections.abc import Iterator
from typing import NamedTuple

from kdsl.editor.words import Statement
from kdsl.semantics.printing import PRECEDENCE

WIDTH = 120
INDENT = "    "
_NARROWEST_OPENED = 30  # a shorter bracket reads better whole, even on a line that is too long
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
_OPERAND_ENDS = ("NAME", "NUMBER", "RPAR", "RSQB")
_PREFIXES = ("+", "-", "~", "*")
_SEPARATORS = (",", ":")
# A line breaks at the loosest of its operators.
_UNBROKEN = {PRECEDENCE[word] for word in ("not", "<", "neg", "**", "atom")}
_BREAKS = {word: level for word, level in PRECEDENCE.items() if level not in _UNBROKEN}
_BREAKS |= {"else": PRECEDENCE["if"] - 2, "if": PRECEDENCE["if"] - 1, "??": PRECEDENCE["if"]}
_AFTER_A_SEPARATOR = _BREAKS["else"] - 1


class _Bracket(NamedTuple):
    """Positions among a statement's words."""

    start: int
    end: int


def statement_lines(statement: Statement) -> Iterator[str]:
    layout = _Layout(statement)
    for line in layout.wrapped():
        first, last = statement.words[line[0]], statement.words[line[-1]]
        comment_indent = layout.indent(line[0]) + INDENT * (first.text in _CLOSERS)
        yield from (comment_indent + each.text for each in first.above if each.text)
        yield layout.text(line) + (f"  {last.comment}" if last.comment else "")


class _Layout:
    def __init__(self, statement: Statement) -> None:
        self._words, self._depth = statement.words, statement.depth
        self._is_signature = self._words[0].kind == "KERNEL"
        self._angles = self._type_brackets()
        self._spaced = [at > 0 and self._has_space_before(at) for at in range(len(self._words))]
        self._around = self._enclosing_brackets()
        self._breaks: set[int] = set()  # the words that start a line
        self._opened: set[_Bracket] = set()  # those whose contents have lines of their own
        for at, word in enumerate(self._words):
            if word.starts_line:
                self._breaks.add(at)
                self._open(self._around[at][-1])

    def wrapped(self) -> Iterator[range]:
        pending = self._lines(range(len(self._words)))[::-1]
        while pending:
            line = pending.pop()
            if not self._fits(line) and (self._break_at_an_operator(line) or self._open_a_bracket(line)):
                pending += self._lines(line)[::-1]
            else:
                yield line

    def indent(self, at: int) -> str:
        return INDENT * (self._depth + sum(each in self._opened and at < each.end for each in self._around[at]))

    def text(self, line: range) -> str:
        pieces = (" " * (self._spaced[at] and at > line[0]) + self._words[at].text for at in line)
        return self.indent(line[0]) + "".join(pieces)

    def _lines(self, words: range) -> list[range]:
        starts = [words[0], *(at for at in words[1:] if at in self._breaks)]
        return list(map(range, starts, [*starts[1:], words.stop]))

    def _fits(self, line: range) -> bool:
        return len(line) <= WIDTH and len(self.text(line)) <= WIDTH

    def _open(self, bracket: _Bracket) -> None:
        self._opened.add(bracket)
        self._breaks |= {bracket.start + 1, bracket.end}

    def _break_at_an_operator(self, line: range) -> bool:
        """Only directly inside an opened bracket. The first line is filled."""
        levels = {at: level for at in line[1:] if (level := self._break_level(at)) is not None}
        loosest = min(levels.values(), default=None)
        if not (places := [at for at, level in levels.items() if level == loosest]):
            return False
        self._breaks.add(max((at for at in places if self._fits(range(line[0], at))), default=places[0]))
        return True

    def _break_level(self, at: int) -> int | None:
        word = self._words[at]
        if not self._around[at] or self._around[at][-1] not in self._opened or word.text in _CLOSERS:
            return None
        if self._words[at - 1].text in _SEPARATORS:
            # A reducer's colon parts its domain from its terms, but a parameter's colon is within that parameter.
            return _AFTER_A_SEPARATOR - (self._words[at - 1].text == ("," if self._is_signature else ":"))
        return None if word.kind == "NAME" or self._is_prefix(at) else _BREAKS.get(word.text)

    def _open_a_bracket(self, line: range) -> bool:
        """A kernel's parameters, or else the longest, if what comes before it then fits. Subscripts are kept whole."""
        starts = (self._around[at + 1][-1] for at in line if self._words[at].text in ("(", "{"))
        closed = [each for each in starts if each not in self._opened and each.start + 1 < each.end <= line[-1]]
        outermost = (each for each in closed if self._opened.issuperset(self._around[each.start]))
        fitting = (each for each in outermost if self._fits(range(line[0], each.start + 1)))
        widths = {each: len(self.text(range(*each))) for each in fitting}
        if not (useful := [each for each, width in widths.items() if width >= _NARROWEST_OPENED]):
            return False
        self._open(useful[0] if self._is_signature else max(useful, key=widths.__getitem__))
        return True

    def _enclosing_brackets(self) -> list[tuple[_Bracket, ...]]:
        """For each word, the outermost first. A closer is inside its own bracket."""
        starts, ends = [], {}
        for at, word in enumerate(self._words):
            if word.text in _OPENERS:
                starts.append(at)
            elif word.text in _CLOSERS:
                ends[starts.pop()] = at
        around: list[tuple[_Bracket, ...]] = [()]
        for at, word in enumerate(self._words):
            outer = around[at][:-1] if word.text in _CLOSERS else around[at]
            around.append((*outer, _Bracket(at, ends[at])) if at in ends else outer)
        return around

    def _type_brackets(self) -> tuple[int, ...]:
        """The `<` and `>` around a kernel's type variables."""
        texts = [word.text for word in self._words]
        return (2, texts.index(">")) if self._is_signature and texts[2] == "<" else ()

    def _is_prefix(self, at: int) -> bool:
        return self._words[at].text in _PREFIXES and self._words[at - 1].kind not in _OPERAND_ENDS

    def _has_space_before(self, at: int) -> bool:
        before, word = self._words[at - 1], self._words[at]
        if ".." in (before.text, word.text):
            lo, hi = (self._words[at - (word.text != "..") + side].text for side in (-1, 1))
            return lo.endswith(".") or hi.startswith(".")  # or the dots would run together
        if at in self._angles or at - 1 in self._angles or self._is_prefix(at - 1):
            return False
        if before.text in (*_OPENERS, ".") or word.text in (*_CLOSERS, *_SEPARATORS, "[", ".", "?"):
            return False
        return word.text != "(" or before.kind != "NAME"
