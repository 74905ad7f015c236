import ast
import random
from pathlib import Path

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_files, load_text
from kdsl.syntax import make_source, parse, read_source, tree
from tests.syntax.faults import HEAD, KERNEL

SPEC = """\
# Caf\u00e9
kernel f(
    x: f32[M, N],  # a comment inside brackets
) -> (y: f32[M, N]):
    \"\"\"Na\u00efve.

    More.
    \"\"\"
    for m < M:

  # a comment at another indent
        y[m, n] = x[m, n] * 2
"""
SAVED = {
    "crlf": SPEC.replace("\n", "\r\n").encode(),
    "cr": SPEC.replace("\n", "\r").encode(),
    "bom": SPEC.encode("utf-8-sig"),
    "utf-16": SPEC.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with bom": ("\ufeff" + SPEC).encode("utf-16-be"),
    "utf-16-le": SPEC.encode("utf-16-le"),
    "utf-16-be": SPEC.encode("utf-16-be"),
    "utf-32": SPEC.encode("utf-32"),
    "windows-1252": SPEC.encode("cp1252"),
    "decomposed accents": SPEC.replace("\u00ef", "i\u0308").encode(),
    "tabs": SPEC.replace("    ", "\t").encode(),
    "two spaces": SPEC.replace("    ", "  ").encode(),
    "no last newline": SPEC.rstrip().encode(),
    "last line a comment": (SPEC + "   # the end").encode(),
    "blank margins": f"\n  \nkspec 1\n{SPEC}    \n\t".encode(),
    "trailing spaces": SPEC.replace(":\n", ":  \n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_however_it_was_saved_a_spec_means_the_same(saved: str, tmp_path: Path) -> None:
    path = tmp_path / "m\u00f6del spec.kspec"
    path.write_bytes(SAVED[saved])
    kernel, plain = load_files([path]).kernels[0], load_text(SPEC).kernels[0]
    assert kernel.doc == "Na\u00efve.\n\nMore."
    assert kernel.equations[0].expressions == plain.equations[0].expressions


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_short_or_long_spec_keeps_its_few_accents(encoding: str, tmp_path: Path) -> None:
    marks = ["\u00e9", "it\u2019s", "\u00dc\u00dca \u00fca", "\u20ac", "\u00c0\u00c9", "coding: latin-1 \u00e9"]
    marks += [] if encoding == "cp1252" else ["\u250c ", "\u2211\u03bc", "\u65e5\u672c\u8a9e", "\u2705"]
    for text in (*(f"# {mark}\n{KERNEL}\n" for mark in marks), "#\n" * 150_000 + SPEC):
        (tmp_path / "a.kspec").write_bytes(text.encode(encoding))
        assert read_source(tmp_path / "a.kspec").text == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"# \x81\n", "not valid UTF-8"),
        (SPEC.encode("utf-16")[:-1], "not valid UTF-8"),
        (b"#\n\x1b[31m# red\x1b[0m\n", "(?s)kspec:2:1.*colour codes"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        (None, "cannot read"),
    ],
    ids=["bytes", "cut", "colours", "size", "missing"],
)
def test_unreadable_file(data: bytes | None, message: str, tmp_path: Path) -> None:
    if data is not None:
        (tmp_path / "a.kspec").write_bytes(data)
    with pytest.raises(SpecError, match=message):
        read_source(tmp_path / "a.kspec")


@pytest.mark.parametrize(
    ("literal", "text"),
    [(r'"a \"b\" \\ {{ c }}"', 'a "b" \\ {{ c }}'), ("'a # b'", "a # b"), ("'''it's'''", "it's"), (r'"\sum"', r"\sum")],
)
def test_docstring_stays_text(literal: str, text: str) -> None:
    assert load_text(f"{HEAD}    {literal}\n    y[i] = 1").kernels[0].doc == text


def bracketed(node: tree.Node) -> str:
    if not isinstance(node, tree.Operation):
        return node.span.text
    parts = [bracketed(operand) for operand in node.operands]
    return f"({parts[0]} {node.operator} {parts[1]})" if len(parts) == 2 else f"({node.operator} {parts[0]})"


def body_of(expression: str) -> tree.Node:
    (function,) = parse(make_source(Path("a.kspec"), f"def f() = {expression}")).items
    assert isinstance(function, tree.Function)
    return function.body


def test_precedence_is_pythons() -> None:
    rng = random.Random(0)
    operators = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"]
    for _ in range(200):
        terms = [f"{rng.choice(['', '', '-', '~'])}{name} {rng.choice(operators)} " for name in "abcde"]
        terms[rng.randrange(5)] = f"(g {rng.choice(operators)} h) {rng.choice(['<', '==', 'and not', 'or', '*'])} "
        text = "".join(terms) + "z"
        body = body_of(text)
        assert ast.dump(ast.parse(bracketed(body))) == ast.dump(ast.parse(text))
        for part in tree.descendants(body):
            assert ast.dump(ast.parse(part.span.text)) == ast.dump(ast.parse(bracketed(part)))


def test_fallback_binds_between_or_and_if() -> None:
    body = body_of("a or b ?? c ?? d if e else f")
    assert isinstance(body, tree.Conditional)
    assert bracketed(body.then) == "((a or b) ?? (c ?? d))"


@pytest.mark.parametrize("text", ["1_000", "0xFF", "0b101", "1.", ".5", "1e-6", "2.5E3"])
def test_numbers_read_as_in_python(text: str) -> None:
    body = body_of(text)
    assert isinstance(body, tree.Number)
    assert repr(body.value) == repr(ast.literal_eval(text))


def test_caret_allows_for_tabs() -> None:
    with pytest.raises(SpecError) as caught:
        load_text(KERNEL.replace("    ", "\t").replace("x[i]\n", "z[i]\n"))
    assert str(caught.value).splitlines()[2:4] == ["2 |     y[i] = z[i]", "  |            ^"]


def test_a_form_feed_is_blank_space() -> None:
    text = KERNEL + "\f\n" + KERNEL.replace(" f(", " g(")
    assert [kernel.name for kernel in load_text(text).kernels] == ["f", "g"]
