"""The words that may come at a place in a document."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from kdsl.editor import vocabulary
from kdsl.editor.hover import declaration
from kdsl.editor.planning import Planned
from kdsl.editor.symbols import Symbol, Symbols

_LIMITS = {"max": "the type's greatest finite value", "min": "the type's least finite value"}
_TEXT = re.compile(rf"""{vocabulary.STRING}|(?P<open>["'#].*)""")
_TYPE_POSITION = re.compile(r"[:|]\s*$")


class Completion(NamedTuple):
    word: str
    kind: str  # a symbol's, or keyword, function, reducer, type, constant or knob
    detail: str = ""


def completions(symbols: Symbols, offset: int, planned: Planned) -> list[Completion]:
    """The editor narrows them to those that match what is typed. `planned` is of the kernel at the offset."""
    document = symbols.document
    item = document.item_at(offset)
    typed = item.text[: offset - item.start]
    if any(m.start() < len(typed) < m.end() + bool(m["open"]) for m in _TEXT.finditer(item.text)):
        return []
    before = typed[: len(typed) - len(re.split(r"\W", typed)[-1])]
    line = before.rpartition("\n")[2]
    if owner := re.search(r"(\w+)\.$", line):
        if item.keyword == "tune" and owner[1] in ("tile", "split"):
            return _of_symbols(symbols.indices_of(document.kernel_of(item)))
        return [] if owner[1].isdigit() else _of_words(_LIMITS, "constant")
    words, takes_name = vocabulary.expected_after(before if line else "")
    keywords = [Completion(word, "keyword") for word in words]
    if not takes_name or re.fullmatch(r"\s*(kernel|def|let|state)\s+", line):
        return keywords
    if item.names_a_kernel and line.split() == [item.keyword]:
        return _of_symbols(symbols.kernels)
    if item.keyword == "tune" and not line.strip():
        return [*keywords, *(Completion(knob, "knob") for knob in planned.knobs)]
    if item.keyword == "tune" and line.split()[0] == "variant":
        return [*keywords, *(Completion(variant, "knob") for variant in planned.variants)]
    names = _of_symbols(symbols.visible_at(offset))
    if not item.parsed.nodes:  # its own names are not known, so offer the words that it has
        own = item.words - {*vocabulary.KEYWORDS.values(), *vocabulary.BUILT_IN, typed[len(before) :]}
        names += [Completion(word, "parameter") for word in sorted(own)]
    types = _of_words(vocabulary.TYPE_WORDS, "type")
    if item.keyword == "kernel" and _TYPE_POSITION.search(line) and not re.search(r"\)\s*:", before):
        return [*(each for each in names if each.kind == "type variable" or not item.parsed.nodes), *types]
    kernels = _of_symbols(symbols.kernels) if item.keyword == "grad" else []
    built_in = [
        *_of_words(vocabulary.FUNCTION_WORDS, "function"),
        *_of_words(vocabulary.REDUCER_WORDS, "reducer"),
        *_of_words(vocabulary.CONSTANT_WORDS, "constant"),
    ]
    return list({each.word: each for each in (*keywords, *types, *built_in, *kernels, *names)}.values())


def _of_symbols(symbols: Mapping[str, Symbol]) -> list[Completion]:
    return [Completion(name, each.kind, declaration(each)) for name, each in symbols.items() if name != "_"]


def _of_words(words: Mapping[str, str], kind: str) -> list[Completion]:
    return [Completion(word, kind, detail) for word, detail in words.items()]
