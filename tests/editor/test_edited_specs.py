"""The language server's analyses, on random programs and on specs that are half typed."""

import random
from pathlib import Path

import pytest

from kdsl.diagnostics import SpecError
from kdsl.editor import hover
from kdsl.editor.completion import completions
from kdsl.editor.document import Document
from kdsl.editor.planning import Planned
from kdsl.editor.symbols import Symbols
from kdsl.editor.units import errors_of, units_of
from kdsl.semantics import load_text
from kdsl.semantics.expr import walk
from kdsl.semantics.kernel import expressions_of
from kdsl.syntax import make_source
from tests.editor.test_formatting import TIDY
from tests.editor.test_server import SPEC
from tests.random_programs.strategies import SCHEDULES, numbered

PATH = Path("a.kspec")
WHOLE = SPEC.replace('use "defs.kspec"', "def grow(x) = x * 2") + "grad norm -> (x)\n"
CLASHING = "kernel k<T: float>(x: T[N], i16: i16[N], const float = 2) -> (y: T[N]):\n    y[pi] = x[pi] * float\n"
PIECES = [*"()[]:,.#\"'\n\t?\u00e9", '"""', "\nkernel ", "\ngrad", "\nuse ", "    ", " for ", "let ", "state ", "x"]


def outline(text):
    """A program's graphs, without their names."""
    return [[type(node) for node in walk(*expressions_of(each.equations))] for each in load_text(text).kernels]


def with_every_symbol_renamed(text):
    names = {}
    for start, end, symbol in sorted(Symbols(Document(make_source(PATH, text))).mentions, key=lambda m: -m.start):
        text = text[:start] + names.setdefault(symbol, f"name{len(names)}") + text[end:]
    return text


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_program_is_the_same_with_every_symbol_renamed(schedule):
    for text in (WHOLE, CLASHING, *(numbered(27, number, schedule).text for number in range(4))):
        renamed = with_every_symbol_renamed(text)
        assert outline(renamed) == outline(text)
        assert load_text(renamed).kernels[0].name.startswith("name")


def check_edited(text, rng):
    at = rng.randrange(len(text))
    rest = rng.choice([text[at:], text[at + rng.randint(1, 9) :], "\n" + text[at:].partition("\n")[2], ""])
    document = Document(make_source(PATH, text := text[:at] + rng.choice(["", *PIECES]) + rest))
    units, symbols = units_of(document), Symbols(document)
    try:
        wanted = [] if load_text(text, PATH) else None
    except SpecError as failure:
        wanted = [each.span.line for each in failure.diagnostics[:1]]
    found = [each.span.line for each in errors_of(units)]
    assert set(wanted) <= set(found) if wanted else not found, text
    for offset in (at, rng.randrange(len(document.source.text))):
        assert all(each.word.strip() for each in completions(symbols, offset, Planned()))
        unit = next(each for each in units if each.name == document.kernel_of(document.item_at(offset)))
        if (mention := symbols.at(offset)) is not None:
            assert hover.describe(unit, mention.start, mention.symbol)


def test_an_edit_gets_the_compilers_first_error_and_every_request_an_answer():
    rng = random.Random(0)
    for _ in range(60):
        check_edited(rng.choice([WHOLE, WHOLE, TIDY]), rng)
