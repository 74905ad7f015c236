"""One set of rules for highlighting, as a Pygments lexer and as a TextMate grammar.

`python -m kdsl.editor.highlighting` prints the grammar, which the VS Code extension keeps a copy of.
"""

import json
import re
from collections.abc import Iterable
from enum import Enum
from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Token

from kdsl.editor import vocabulary
from kdsl.editor.vocabulary import NAME, OPERATOR_WORDS
from kdsl.syntax.parser import ITEM_KEYWORDS


class _Style(Enum):
    """Pygments's token and TextMate's scope."""

    SPACE = Token.Text.Whitespace, None
    NAME = Token.Name, None
    COMMENT = Token.Comment.Single, "comment.line.number-sign"
    STRING = Token.String, "string.quoted"
    NUMBER = Token.Number, "constant.numeric"
    ITEM = Token.Keyword.Declaration, "storage.type"
    KEYWORD = Token.Keyword, "keyword.control"
    FUNCTION = Token.Name.Function, "entity.name.function"
    LABEL = Token.Name.Label, "entity.name.tag"
    REDUCER = Token.Name.Builtin.Pseudo, "support.function.reducer"
    BUILT_IN = Token.Name.Builtin, "support.function"
    TYPE = Token.Keyword.Type, "support.type"
    CONSTANT = Token.Keyword.Constant, "constant.language"
    OPERATOR = Token.Operator, "keyword.operator"
    PUNCTUATION = Token.Punctuation, "punctuation"


def _any_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(words, key=lambda word: (-len(word), word))))})"


_PUNCTUATION = set("()[]{},:.")
_SOFT = _any_of(set(vocabulary.KEYWORDS.values()) - {*OPERATOR_WORDS, *ITEM_KEYWORDS})
_INFIX = _any_of({*OPERATOR_WORDS, "from"} - {"not"})
_NAMED_ITEMS = _any_of(set(ITEM_KEYWORDS) - {"use", "workload"})
_TRIPLE_QUOTES = ('"""', "'''")

# The first that matches wins. Each has one style, or one for each of its groups.
_RULES: list[tuple[str, *tuple[_Style, ...]]] = [
    (vocabulary.COMMENT, _Style.COMMENT),
    (vocabulary.STRING, _Style.STRING),
    (
        rf"^(workload)([ \t]+)({NAME})([ \t]*)({vocabulary.LABEL})?",
        *(_Style.ITEM, _Style.SPACE, _Style.FUNCTION, _Style.SPACE, _Style.LABEL),
    ),
    (rf"^({_NAMED_ITEMS})([ \t]+)({NAME})", _Style.ITEM, _Style.SPACE, _Style.FUNCTION),
    (rf"^{_any_of((*ITEM_KEYWORDS, 'kspec'))}\b", _Style.ITEM),
    (rf"{_any_of(OPERATOR_WORDS)}\b", _Style.KEYWORD),
    # The other keywords may be names. But no name comes before an operand, and no name after a shape.
    (rf"{_SOFT}(?=[ \t]+(?!{_INFIX}\b)[-~]?[\w(.])|(?<=[\]?] ){_SOFT}\b", _Style.KEYWORD),
    (rf"{_any_of(vocabulary.REDUCER_WORDS)}(?=[ \t]*\()", _Style.REDUCER),
    (rf"{_any_of(vocabulary.FUNCTION_WORDS)}(?=[ \t]*\()", _Style.BUILT_IN),
    (rf"{_any_of(vocabulary.TYPE_WORDS)}\b", _Style.TYPE),
    (rf"{_any_of(vocabulary.CONSTANT_WORDS)}\b", _Style.CONSTANT),
    (rf"{NAME}(?=\()", _Style.FUNCTION),
    (NAME, _Style.NAME),
    (vocabulary.NUMBER, _Style.NUMBER),
    (_any_of(set(vocabulary.SYMBOLS) - _PUNCTUATION), _Style.OPERATOR),
    (_any_of(_PUNCTUATION), _Style.PUNCTUATION),
    (r"\s+", _Style.SPACE),
]


class KspecLexer(RegexLexer):  # type: ignore[misc]
    """For kdsl's specs."""

    name = "kspec"
    aliases = ("kspec",)
    filenames = ("*.kspec",)
    tokens: ClassVar = {
        "root": [
            (pattern, bygroups(*(each.value[0] for each in styles)) if styles[1:] else styles[0].value[0])
            for pattern, *styles in _RULES
        ]
    }


def textmate_grammar() -> str:
    """TextMate matches a line at a time, so a string of several lines needs a rule of its own."""
    escape = {"match": r"\\."}
    strings = [{"begin": each, "end": each, **_scope(_Style.STRING), "patterns": [escape]} for each in _TRIPLE_QUOTES]
    patterns: list[dict[str, Any]] = [*strings]
    for pattern, *styles in _RULES:
        captures = {str(group): _scope(style) for group, style in enumerate(styles, 1) if _scope(style)}
        patterns.append({"match": pattern, **({"captures": captures} if styles[1:] else _scope(styles[0]))})
    origin = "Written by python -m kdsl.editor.highlighting"
    return json.dumps({"comment": origin, "scopeName": "source.kspec", "patterns": patterns}, indent=2)


def _scope(style: _Style) -> dict[str, str]:
    return {"name": f"{style.value[1]}.kspec"} if style.value[1] else {}


if __name__ == "__main__":
    print(textmate_grammar())
