"""Enormous specs, through the whole build. Work that grew exponentially with any of them would never end."""

import re

import pytest

from kdsl.diagnostics import MOST_ERRORS, SpecError
from kdsl.package import render_package
from kdsl.semantics import limits, load_text
from tests.package.mutants import ROOT, builds
from tests.syntax.faults import HEAD, KERNEL


def each(pattern: str, count: int, separator: str = ", ") -> str:
    return separator.join(pattern.replace("@", str(n)) for n in range(count))


def taking(parameters: str) -> str:
    return KERNEL.replace("x: f32[N]", f"x: f32[N], {parameters}")


def loops(count: int) -> str:
    return HEAD + f"    y[i] = sum({each('k@ < N', count)}: x[i] * ({each('x[k@]', count, ' + ')}))"


def lets(first: str, step: str, count: int, last: str) -> str:
    lines = [f"let a0 = {first}", *(f"let a{n + 1} = {step.replace('A', f'a{n}')}" for n in range(count))]
    return HEAD + "".join(f"    {line}\n" for line in [*lines, last.replace("A", f"a{count}")])


def defs(step: str, count: int) -> str:
    lines = ["def g0(v) = v + 1", *(f"def g{n + 1}(v) = {step.replace('G', f'g{n}')}" for n in range(count))]
    return "\n".join(lines) + f"\n{HEAD}    y[i] = g{count}(x[i])"


NUMBERS = each("1@", 64)
ENORMOUS = {
    "long sum": (HEAD + "    y[i] = " + " + ".join(["x[i]"] * 2000), "nested more than 128"),
    "long line": (HEAD + "    y[i] = (" + "1 +\n" * 60_000 + "1)", "at most 100000 words"),
    "long condition": (HEAD + f"    for i if {' and '.join(['i > 0'] * 2000)}: y[i] = 1", "nested more than 128"),
    "long shape": (KERNEL.replace("y: f32[N]", f"y: f32[{' + '.join(['N'] * 2000)}]"), "nested"),
    "deep calls": (HEAD + "    y[i] = " + "exp(" * 1000 + "1" + ")" * 1000, "nested more than 128"),
    "chain of lets": (lets("x[i]", "A + 1", 500, "y[i] = A"), "nested more than 128"),
    "doubling depth": (defs("G(G(v))", 40), "nested more than 128"),
    "doubling width": (defs("G(v + 1) * G(v * 2)", 30), "20000 operations"),
    "many equations": (HEAD + "".join(f"    y[{n}] = 1\n" for n in range(200)), "at most 128 equations"),
    "many requires": (KERNEL + each("    require N > -@\n", 129, ""), "128 require lines"),
    "many parameters": (taking(each("a@: f32", 300)), "256 parameters"),
    "many dimensions": (taking(f"w: f32[{each('N', 17)}]"), "16 dimensions"),
    "many choices": (taking(f"const a in {{0, {NUMBERS}}} = 0"), "64 choices"),
    "many indices": (HEAD + "    y[i] = " + each("sum(k@: x[k@])", 64, " + "), "64 index names"),
    "deep loops": (loops(17), "loops nest more than 16"),
    "long name": (KERNEL.replace("x", "x" * 129), "128 characters"),
    "doubling sizes": (lets("N", "A * A + A", 30, "y[i] = x[i] * A"), "passes 2000 operations"),
    "doubling requirement": (lets("N > 1", "A and N > 2 or A", 30, "require A\n    y[i] = 1"), "2000 operations"),
    "many shapes": (KERNEL + each(f"workload f w@:\n a in {{{NUMBERS}}}\n N in {{a, {NUMBERS}}}\n", 5, ""), "16384"),
    "long workload": (KERNEL + "workload f a:\n" + each("    a@ = 1\n", 129, ""), "128 lines"),
    "many knob values": (KERNEL + f"tune f:\n    stages in {{1, {NUMBERS}}}", "64 values"),
    "large knob space": (KERNEL + "tune f:\n" + each(f"    split.k@ in {{{NUMBERS}}}\n", 4, ""), "1000000 config"),
    "huge power": (KERNEL + "workload f a:\n    N = 9 ** 9 ** 9", "does not fit"),
}
LARGE = {
    "sum of a hundred": HEAD + "    y[i] = " + " + ".join(["x[i]"] * 100),
    "deep loops": loops(16),
    "long name": KERNEL.replace(" f(", f" {'f' * 128}("),
    "deep brackets": HEAD + "    y[i] = " + "(" * 1000 + "1" + ")" * 1000,
    "deep subscripts": HEAD.replace("x: f32", "x: i32") + "    y[i] = " + "x[" * 100 + "i" + "]" * 100,
    "shared values": lets("x[i]", "A * A", 50, "y[i] = A"),
    "shared conditions": lets("i > 0", "A and A or A", 30, "for i if A: y[i] = x[i - 1]"),
    "shared branches": lets("x[i]", "A + 1 if A > 0 else A", 30, "y[i] = A"),
    "shared subscripts": lets("2 * i", "A * A", 40, "y[i] = x[A]"),
    "shared scatter": lets("i", "minimum(A, N) + A // 2", 20, "for i < N: y[A] += 1"),
}


@pytest.mark.parametrize("name", ENORMOUS)
def test_past_a_limit_a_spec_is_refused_at_its_place(name: str) -> None:
    text, message = ENORMOUS[name]
    with pytest.raises(SpecError, match=message) as caught:
        render_package(load_text(text))
    assert caught.value.diagnostics[0].span is not None
    assert max(map(len, str(caught.value).split("\n"))) < 200


@pytest.mark.parametrize("name", LARGE)
def test_within_the_limits_a_spec_builds(name: str) -> None:
    assert builds(LARGE[name])


@pytest.mark.parametrize("item", ["def g@(v) = h@(v)\n", "def g@(v) = +\n"])
def test_a_flood_of_errors_is_cut_short(item: str) -> None:
    with pytest.raises(SpecError, match=f"stopped after {MOST_ERRORS} errors$") as caught:
        load_text(each(item, 2 * MOST_ERRORS, ""))
    assert [fault.span.line for fault in caught.value.diagnostics] == list(range(1, MOST_ERRORS + 1))


def test_the_manual_states_every_limit() -> None:
    table = (ROOT / "docs/language.md").read_text(encoding="utf-8").partition("## Limits")[2]
    stated = set(re.findall(r"\| ([\d,]+) \|$", table, re.M))
    assert {f"{value:,}" for name, value in vars(limits).items() if name.startswith("MOST_")} <= stated
