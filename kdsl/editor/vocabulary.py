"""The language's words, taken from the grammar and from the checker's tables."""

import contextlib
from pathlib import Path

import lark
from lark.indenter import DedentError
from lark.parsers.lalr_interactive_parser import InteractiveParser

from kdsl.diagnostics import Source, SpecError, count
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES
from kdsl.semantics.names import CONSTANTS, NUMBERS
from kdsl.semantics.ops import BUILTINS, OPS, OpInfo, Rule
from kdsl.semantics.reducers import REDUCERS
from kdsl.syntax.parser import soft_keywords, stepwise, terminals

_TERMINALS = terminals()
KEYWORDS = {name: pattern.value for name, pattern in _TERMINALS.items() if pattern.value.isalpha()}  # by terminal
OPERATOR_WORDS = ("if", "else", "and", "or", "not", "in")  # the other keywords are good names too
NAME, NUMBER, STRING, COMMENT, LABEL = (
    _TERMINALS[name].value for name in ("NAME", "NUMBER", "STRING", "COMMENT", "LABEL")
)
SYMBOLS = sorted(each.value for each in _TERMINALS.values() if each.type == "str" and not each.value.isalpha())


def _arguments(row: OpInfo) -> str:
    return f"1 to {row.arity} integers" if row.rule is Rule.RANDOM else count(row.arity, "argument")


# Each with what an editor says of it.
FUNCTION_WORDS = {name: f"built-in function of {_arguments(OPS[name])}" for name in BUILTINS}
FUNCTION_WORDS["given"] = "whether an optional argument is present"
REDUCER_WORDS = {name: f"reducer, written {name}(j: {', '.join(row.arguments)})" for name, row in REDUCERS.items()}
TYPE_WORDS = {
    **{name: f"type of {count(each.size, 'byte')}, from {each.min} to {each.max}" for name, each in DTYPES.items()},
    **{name: f"class of types: {' | '.join(choices)}" for name, choices in TYPE_CLASSES.items()},
}
CONSTANT_WORDS = dict.fromkeys((*CONSTANTS, *NUMBERS), "constant")
BUILT_IN = FUNCTION_WORDS | REDUCER_WORDS | TYPE_WORDS | CONSTANT_WORDS


def expected_after(text: str) -> tuple[list[str], bool]:
    """The keywords that may come next, and whether a name may. After an error of syntax, only a name may."""
    with stepwise(Source(Path(), text + "_\n")) as parser:
        reached = 0
        with contextlib.suppress(SpecError, DedentError):
            try:
                reached = next(at for each in parser.iter_parse() if (at := each.start_pos or 0) >= len(text))
            except lark.UnexpectedInput as failure:
                reached = failure.pos_in_stream or 0
        if reached < len(text):
            return [], True
        accepted = parser.accepts()
        words = [word for name, word in KEYWORDS.items() if name in accepted and _is_keyword(name, parser)]
        return words, "NAME" in accepted


def _is_keyword(terminal: str, parser: InteractiveParser) -> bool:
    """The parser also accepts some keywords as the name that starts a line, but then no other name follows."""
    if terminal not in soft_keywords():
        return True
    after = parser.copy()
    after.feed_token(lark.Token(terminal, KEYWORDS[terminal]))
    return "NAME" in after.choices()
