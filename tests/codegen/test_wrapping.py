import ast
import random

import pytest

from kdsl.codegen.wrapping import WIDTH, wrap

OPERATORS = ("+", "-", "*", "//", "%", "&", "|", "<<", "<", "==", "and", "or", "is not")
ATOMS = ("x", "row_start", "partial_sum_stride_0", "-1", "1e-05", 'float("-inf")', '"a ) b, if ["', "'say \"(\"'")
STATEMENTS = ("a = {}", "a, b = {}", "a += {}", "A: tl.constexpr = {}", "tl.store({})", "return {}")
HEADS = ("if {}:", "while {}:", "for i in {}:")


def expression(rng, depth):
    def part():
        return expression(rng, depth - rng.randint(1, 2))

    if depth <= 0:
        return rng.choice(ATOMS)
    return rng.choice(
        [
            lambda: f"{part()} {rng.choice(OPERATORS)} {part()}",
            lambda: f"({part()}) {rng.choice(OPERATORS)} ({part()})",
            lambda: f"tl.where({', '.join(part() for _ in range(rng.randint(1, 4)))}, other={part()})",
            lambda: f"({part()} if ({part()}) else {part()})",
            lambda: f"({part()},)",
            lambda: f"f({part()}).to(INT)[:, None]",
            lambda: f'check({part()}, "{" ".join(rng.choices(("x[(i)]", "is", "out", "or"), k=60))}")',
        ]
    )()


@pytest.mark.parametrize("seed", range(4))
def test_it_keeps_the_syntax_tree_and_the_width(seed):
    rng, wrapped = random.Random(seed), 0
    for _ in range(100):
        line = rng.choice(STATEMENTS + HEADS).format(expression(rng, 5))
        text = f"def f():\n    {line}\n" + "        pass\n" * line.endswith(":")
        assert ast.dump(ast.parse(wrap(text))) == ast.dump(ast.parse(text))
        assert max(map(len, wrap(text).splitlines())) <= WIDTH
        wrapped += wrap(text) != text
    assert wrapped > 50


def test_a_comment_stays_a_comment():
    lines = wrap("    # " + "let y = (x + " * 30).splitlines()
    assert len(lines) > 1
    assert all(line.startswith("    # ") and len(line) <= WIDTH for line in lines)


@pytest.mark.parametrize("line", [f"def {'f' * 130}(", f"a = {'b' * 130}", f'    "{"c" * 130}",'])
def test_what_cannot_be_broken_stays(line):
    assert wrap(line) == line


def test_many_targets_are_bracketed():
    line = f"{', '.join(f'field_{number}' for number in range(20))} = posted"
    assert ast.dump(ast.parse(wrap(line))) == ast.dump(ast.parse(line))
    assert max(map(len, wrap(line).splitlines())) <= WIDTH
