"""A definition's text with no comments or docstrings, and with its names taken out.

The text has one layout, since it is the printer's or `ast.unparse`'s, so patterns suffice. Parsing the
generated functions and walking their trees was a tenth of a build.
"""

import re
from typing import NamedTuple

_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_PROSE = re.compile(r"""\n *+(?:#.*|("{3}|'{3})(?:\\.|[^\\])*?\1)?(?=\n)""")  # and blank lines
_WORD = re.compile(rf"([\w.]++=?|{_STRING})")
_TARGETS = re.compile(r"\n([\w, ()]++)(?:: [\w.]+ )?= "), re.compile(r" for ([\w, ()]+?) in ")


class NormalForm(NamedTuple):
    text: str  # with a $ for each word
    words: list[str]  # literals, dotted names, and keyword arguments with their `=`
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
