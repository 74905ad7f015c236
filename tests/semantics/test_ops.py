"""Every row of the op and reducer tables, against the runtime's formulas, the reference and generated kernels."""

import itertools

import pytest
import torch
import triton.language as tl
from triton.language.extra import libdevice

from kdsl.device import language
from kdsl.runtime import formula
from kdsl.semantics import printing
from kdsl.semantics.ops import BUILTINS, OPS, Rule, apply_on_host
from kdsl.semantics.primitives import SELECTIONS
from kdsl.semantics.printing import Text
from kdsl.semantics.reducers import REDUCERS
from tests.building import build_text

FLOATS, INTEGERS = (0.25, 2.5, 7.0, -1.5), (3, 12, 1, -6)
OPERATORS = [name for name in OPS if name in printing.PRECEDENCE]


def outcome(function, *args):
    try:
        return function(*args)
    except (ArithmeticError, ValueError):
        return None


@pytest.mark.parametrize("name", [name for name, row in OPS.items() if row.evaluate])
def test_a_formula_gives_what_the_compiler_folds(name):
    row = OPS[name]
    samples = {Rule.LOGICAL: [(True, False)], Rule.NUMERIC: [FLOATS, INTEGERS], Rule.COMPARISON: [FLOATS, INTEGERS]}
    is_float = row.rule in (Rule.FLOAT, Rule.ROUNDING)
    operands = [Text("a"), Text("b")][: row.arity]
    text = "a" if row.formula == "" else printing.apply(row.formula or name, *operands).text
    for values in samples.get(row.rule, [FLOATS if is_float else INTEGERS]):
        for args in itertools.product(values, repeat=row.arity):
            folded = outcome(apply_on_host, name, *args)
            assert outcome(formula.evaluate, text, dict(zip("ab", args, strict=False))) == pytest.approx(folded), args


def test_each_triton_spelling_is_an_operator_or_a_function():
    modules = {"tl": tl, "libdevice": libdevice, "kl": language}
    for spelling in {row.triton for row in OPS.values()} - {None, *printing.PRECEDENCE}:
        module, function = spelling.split(".")
        assert hasattr(modules[module], function), spelling


def use_of(name):
    row = OPS[name]
    if name == "bitcast":
        return "bitcast(x[i], i32)"
    if name == "uniform":
        return "uniform(k[i], i)"
    operands = {Rule.INTEGER: ("k[i]", "k[N - 1 - i]"), Rule.LOGICAL: ("k[i] > 2", "x[i] > 1")}
    return printing.apply(name, *(Text(f"({each})") for each in operands.get(row.rule, ("x[i]", "k[i]"))[: row.arity]))


def check_kernel(values, folder):
    """Every variant of a kernel with these outputs is checked against the reference, and compiled."""
    outputs = ", ".join(f"y{at}: f32[N]" for at in range(len(values)))
    equations = "".join(f"    y{at}[i] = {value}\n" for at, value in enumerate(values))
    built = build_text(f"kernel every(x: f32[N], k: i32[N], w: f32[N, J]) -> ({outputs}):\n{equations}", folder)
    w = torch.randn(13, 37, generator=torch.Generator().manual_seed(0))
    inputs = {"x": torch.linspace(0.1, 2.9, 13), "k": torch.arange(13, dtype=torch.int32) % 5 + 1, "w": w}
    built.check("every", inputs)
    assert built.compile("every", inputs)


def test_every_operator_and_built_in_has_a_reference_and_a_lowering(tmp_path):
    check_kernel([use_of(name) for name in (*OPERATORS, *BUILTINS)], tmp_path)


def test_every_reducer_has_a_reference_and_a_lowering(tmp_path):
    def use_of_reducer(name, row):
        term = "w[i, j] > -2" if row.rule is Rule.LOGICAL else "w[i, j]"
        others = {"rank": "k[i]", "weight": "abs(w[i, j])", "mass": "x[i]"}
        return f"{name}(j: {', '.join(others.get(each, term) for each in row.arguments)})"

    uses = {name: use_of_reducer(name, row) for name, row in REDUCERS.items()}
    for selects in (False, True):  # a kernel that selects has other variants
        check_kernel([use for name, use in uses.items() if (name in SELECTIONS) == selects], tmp_path / f"k{selects}")
