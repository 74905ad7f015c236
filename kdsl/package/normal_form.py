"""A definition's text with no comments or docstrings, and with its names taken out.

The text has one layout, since it is the printer's or `ast.unparse`'s, so patterns can do what a walk of its syntax
tree would take ten times as long over.
"""

import re
from dataclasses import dataclass

_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_PROSE = re.compile(r"""\n *+(?:#.*|("{3}|'{3})(?:\\.|[^\\])*?\1)?(?=\n)""")  # and blank lines
_WORD = re.compile(rf"({_STRING}|(?<![\w.])[^\W\d][\w.]*+=?)")
_TARGETS = re.compile(r"\n([\w, ()]++)(?:: [\w.]+ )?= "), re.compile(r" for ([\w, ()]+?) in ")


@dataclass(frozen=True)
class NormalForm:
    text: str  # with a $ for each name
    names: list[str]  # a dotted name is one, a keyword argument ends with `=`, and a string has its quotes
    bound: set[str]  # its own name, its parameters, and what it assigns
    parameters: dict[str, int]  # from 1


def normal_form(text: str, name: str) -> NormalForm:
    text, parameters = _PROSE.sub("", f"\n{text}\n"), list[str]()
    head, keyword, rest = text.partition(f"\ndef {name}")
    if keyword:
        signature, colon, body = rest.partition(":\n")
        parameters = re.findall(r"[(,][\s*]*([^\W\d]\w*)", re.sub(r"\[.*?\]+", "", signature))  # not `tuple[a, b]`
        # `do_not_specialize` names parameters, and one with a default is no keyword argument.
        text = re.sub("['\"]", "", head) + keyword + signature.replace("=", " = ") + colon + body
    code = re.sub(_STRING, "", text)
    bound = {name, *parameters, *re.findall(r"\w+", " ".join(x for each in _TARGETS for x in each.findall(code)))}
    parts = _WORD.split(text + name)  # an assignment may have several targets, of which this is one
    return NormalForm("$".join(parts[::2]), parts[1::2], bound, {each: at for at, each in enumerate(parameters, 1)})
