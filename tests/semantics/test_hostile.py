"""Mangled and enormous specs: each loads or gives a located error, and soon."""

import os
import random
import re
import time
from pathlib import Path

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text
from tests.syntax.faults import HEAD, KERNEL

SPECS = Path(__file__).parents[2] / "specs"
MUTANTS = 12 * int(os.environ.get("KDSL_TEST_EXAMPLES", "40"))
TOKEN = re.compile(r'"[^"\n]*"|[\w]+|\.\.|\*\*|//|\?\?|->|[<>=!+]=|\n *|\S')
WORDS = "0 1 1e999 0.5 true inf i8 bool float sum max attend exp cdiv not in if const inout unique T.max f32[] 9**9**9"
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<<", "&", "<", "==", "??", "and", "or"]


def units() -> list[str]:
    """Each stock kernel with what follows it, under the defs that it may need."""
    texts = [re.sub(r"#.*|use .*", "", path.read_text()) for path in sorted(SPECS.glob("*.kspec"))]
    defs = re.findall(r"^def (\w+)(.*\n)", "".join(texts), re.MULTILINE)
    found = []
    for text in texts:
        for unit in re.split(r"\n(?=kernel (?!\w+_backward))", "\n" + text)[1:]:
            found.append("".join(f"def {name}{rest}" for name, rest in defs if name in unit) + unit)
    return found


def mutate(text: str, rng: random.Random) -> str:
    """Mostly swaps like for like, so that the mutant gets past the parser."""
    tokens = list(TOKEN.finditer(text))
    token = rng.choice(tokens)
    words = [each[0] for each in tokens if each[0].isalnum()]
    word, kind = rng.choice(words if rng.random() < 0.7 else WORDS.split()), rng.random()
    if kind < 0.15:
        new = rng.choice(["", token[0] * 2, rng.choice(tokens)[0], chr(rng.randrange(0x250))])
    elif kind < 0.25:
        lines = text.split("\n")
        lines.insert(rng.randrange(len(lines)), rng.choice(lines))
        return "\n".join(lines)
    elif token[0] in OPERATORS:
        new = rng.choice(OPERATORS)
    elif token[0].isalnum():
        new = rng.choice([word, word, f"{token[0]} {rng.choice(OPERATORS)} {word}", f"{word}({token[0]})"])
    else:
        return mutate(text, rng)
    return text[: token.start()] + new + text[token.end() :]


def test_a_mutant_loads_or_gives_a_located_error() -> None:
    rng, originals, loaded = random.Random(0), units(), 0
    for _ in range(MUTANTS):
        text = rng.choice(originals)
        for _ in range(rng.choice([1, 1, 2])):
            text = mutate(text, rng)
        try:
            load_text(text)
            loaded += 1
        except SpecError as failure:
            for fault in failure.diagnostics:
                assert fault.span is not None and fault.hint, text
                assert 1 <= fault.span.line <= len(fault.span.source.text.split("\n")), text
                assert "^" in str(fault)
        except Exception as failure:
            failure.add_note(text)
            raise
    assert 0 < loaded < MUTANTS


def lets(first: str, step: str, count: int, last: str) -> str:
    lines = [f"let a0 = {first}", *(f"let a{n + 1} = {step.replace('A', f'a{n}')}" for n in range(count))]
    return HEAD + "".join(f"    {line}\n" for line in [*lines, last.replace("A", f"a{count}")])


def defs(step: str, count: int) -> str:
    lines = ["def g0(v) = v + 1", *(f"def g{n + 1}(v) = {step.replace('G', f'g{n}')}" for n in range(count))]
    return "\n".join(lines) + f"\n{HEAD}    y[i] = g{count}(x[i])"


NUMBERS = ", ".join(map(str, range(100)))
ENORMOUS = {
    "long sum": (HEAD + "    y[i] = " + " + ".join(["x[i]"] * 2000), "nested more than 128"),
    "long condition": (HEAD + f"    for i if {' and '.join(['i > 0'] * 2000)}: y[i] = 1", "nested more than 128"),
    "long shape": (KERNEL.replace("y: f32[N]", f"y: f32[{' + '.join(['N'] * 2000)}]"), "nested"),
    "deep calls": (HEAD + "    y[i] = " + "exp(" * 1000 + "1" + ")" * 1000, "nested more than 128"),
    "chain of lets": (lets("x[i]", "A + 1", 500, "y[i] = A"), "nested more than 128"),
    "doubling depth": (defs("G(G(v))", 40), "nested more than 128"),
    "doubling width": (defs("G(v + 1) * G(v * 2)", 30), "20000 operations"),
    "many equations": (HEAD + "".join(f"    y[{n}] = 1\n" for n in range(200)), "at most 128 equations"),
    "many shapes": (KERNEL + f"workload f a:\n    a in {{{NUMBERS}}}\n    N in {{a, {NUMBERS}}}", "4096 shapes"),
    "huge power": (KERNEL + "workload f a:\n    N = 9 ** 9 ** 9", "does not fit"),
}
LARGE = {
    "sum of a hundred": HEAD + "    y[i] = " + " + ".join(["x[i]"] * 100),
    "deep brackets": HEAD + "    y[i] = " + "(" * 1000 + "1" + ")" * 1000,
    "deep subscripts": HEAD.replace("x: f32", "x: i32") + "    y[i] = " + "x[" * 100 + "i" + "]" * 100,
    "shared values": lets("x[i]", "A * A", 50, "y[i] = A"),
    "shared conditions": lets("i > 0", "A and A or A", 30, "for i if A: y[i] = x[i - 1]"),
    "shared branches": lets("x[i]", "A + 1 if A > 0 else A", 30, "y[i] = A"),
    "shared subscripts": lets("2 * i", "A * A", 40, "y[i] = x[A]"),
    "shared scatter": lets("i", "minimum(A, N) + A // 2", 20, "for i < N: y[A] += 1"),
}


@pytest.mark.parametrize("name", ENORMOUS)
def test_past_a_limit_the_refusal_is_quick(name: str) -> None:
    text, message = ENORMOUS[name]
    start = time.process_time()
    with pytest.raises(SpecError, match=message):
        load_text(text)
    assert time.process_time() - start < 10


@pytest.mark.parametrize("name", LARGE)
def test_within_the_limits_sharing_costs_no_exponential_time(name: str) -> None:
    start = time.process_time()
    assert load_text(LARGE[name]).kernels
    assert time.process_time() - start < 10
